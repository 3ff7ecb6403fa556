"""A loaded config. It is complete, and mm never changes it: `with_values` makes a copy."""

from typing import Any

import torch

from mm.common.errors import UserError
from mm.config.conditions import AUDIO_FILE, FILE_KINDS, REFERENCE_SLOTS, ConditionsConfig
from mm.config.keys import free
from mm.config.registry import is_plugin
from mm.config.schema import RawConfig
from mm.device.base import DTYPES, Device
from mm.families.spec import ModelSpec
from mm.loading.recipe_sections import DistillConfig, DpoConfig, VaeConfig

NO_TEACHER = "distill.teacher is missing: a run, a diffusers folder or a hub id."


class Config(RawConfig):
    """What `mm.load_config` returns: every key, checked, with the model's parts resolved."""

    vae: VaeConfig | None = free(None, "For `recipe=vae`.")
    distill: DistillConfig | None = free(None, "For `recipe=distill`.")
    dpo: DpoConfig | None = free(None, "For `recipe=dpo`.")

    @property
    def spec(self) -> ModelSpec:
        """The diffusion model's parts."""
        if not self.is_diffusion and not is_plugin(self.recipe):
            raise UserError(f"This needs a diffusion model, and recipe={self.recipe} has none.")
        if self.recipe == "distill" and not self.predictor:
            raise UserError(NO_TEACHER)
        needed = ("ae", "text_encoder", "predictor", "diffusion")
        if missing := [key for key in needed if not getattr(self, key)]:
            raise UserError(
                f"The config has no {', '.join(missing)}. Set from_pretrained to a diffusers "
                "pipeline, or start from a preset."
            )
        config: Any = self  # Loading gave the parts their real types, which the schema cannot name.
        return ModelSpec(
            ae=config.ae,
            text_encoders=config.text_encoder,
            predictor=config.predictor,
            diffusion=config.diffusion,
            image_encoder=config.image_encoder,
            audio_ae=config.audio_ae,
            plugin_conditioners=config.conditioner,
            condition_probs=self.condition_probs,
            task=self.task,
            fps=self.data.fps or 1.0,
            stream_text_encoders=bool(self.stream_text_encoders),
        )

    @property
    def condition_probs(self) -> ConditionsConfig:
        return self.conditions or ConditionsConfig()

    @property
    def file_kinds(self) -> list[str]:
        """The kinds of file and condition that are read from the manifest, as `scan` takes them."""
        if not (self.is_diffusion and self.predictor):
            return []
        conditioning = self.spec.conditioning
        kinds = [
            f"{kind}_path" if kind in conditioning.files else kind
            for kind in (*FILE_KINDS, *sorted(conditioning.columns))
            if kind in conditioning.required
            or (kind in conditioning.kinds and self.condition_probs.of(kind) != 0)
        ]
        if conditioning.several and "reference" in kinds:
            kinds += REFERENCE_SLOTS[1:]
        if self.spec.audio_ae:
            kinds.append(AUDIO_FILE)
        return kinds

    @property
    def micro_batch_size(self) -> int:
        """Lower than the key only where samples cannot share a pass, which changes no result."""
        return 1 if self.spec.one_at_a_time else self.train.micro_batch_size

    @property
    def clips_per_pass(self) -> int:
        return self.train.micro_batch_size * self.data.clips_per_sample

    def for_device(self, device: Device) -> "Config":
        """With that device's defaults for what was left open. Sets its process-wide switches."""
        return self.with_values({"train": device.configure(self.train)})

    @property
    def dtype(self) -> torch.dtype:
        assert self.train.precision, "for_device fills this in"
        return DTYPES[self.train.precision]
