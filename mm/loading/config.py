"""A loaded config. It is complete, and mm never changes it: `with_values` makes a copy."""

from typing import Any

import torch

from mm.common.errors import UserError
from mm.config.conditions import FILE_KINDS, ConditionsConfig
from mm.config.registry import is_plugin
from mm.config.schema import RawConfig
from mm.device.base import DTYPES, Device
from mm.families.spec import ModelSpec

NO_TEACHER = "distill.teacher is missing: a run, a diffusers folder or a hub id."


class Config(RawConfig):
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
        parts: list[Any] = [getattr(self, key) for key in (*needed, "image_encoder", "conditioner")]
        more: dict[str, Any] = {"audio_ae": self.audio_ae, "condition_probs": self.condition_probs}
        return ModelSpec(*parts, task=self.task, fps=self.data.fps or 1.0, **more)  # type: ignore[misc]

    @property
    def condition_probs(self) -> ConditionsConfig:
        return self.conditions or ConditionsConfig()

    @property
    def file_kinds(self) -> list[str]:
        """The kinds of condition whose files are read, where a manifest names them."""
        taken = self.spec.conditioning.kinds if self.is_diffusion and self.predictor else ()
        return [
            kind
            for kind in FILE_KINDS
            if kind in taken and getattr(self.condition_probs, kind) != 0
        ]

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
