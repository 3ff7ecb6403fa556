"""The `dpo` recipe: Diffusion-DPO on pairs of a chosen and a rejected clip.

The model is rewarded for denoising the chosen clip better, and the rejected one worse, than its
reference does. A micro-batch holds each pair's clips in turn, and both have one seed. A clip's
error covers its video and its sound, as the `sora` recipe's loss does.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from mm.common.errors import UserError
from mm.device import current
from mm.loading.config import Config
from mm.loading.recipe import MODEL_SECTIONS, Passes, Roles
from mm.loading.recipe_sections import DpoConfig
from mm.nn.features import VIDEO, Features, Latents, Tensors, by_name
from mm.recipes.losses import stream_losses, total_loss
from mm.recipes.noising import NoisedBatch, stream_names
from mm.recipes.sora import SoraRecipe


class DpoRecipe(SoraRecipe):
    sections: ClassVar = (*MODEL_SECTIONS, "dpo")
    defaults: ClassVar = {
        "data": {"pairs": True, "caption_dropout": 0.0},
        "train": {"max_loss_growth": 1000.0},  # beta magnifies a healthy step's loss too
    }
    fine_tuning_lr: ClassVar = 1e-6
    lora_lr: ClassVar = 1e-5
    takes_pairs: ClassVar = True
    figures: ClassVar = ("accuracy", "margin", "chosen_loss", "rejected_loss")
    _logs_stream_losses: ClassVar = False  # A pair's loss is no sum over the streams.

    @classmethod
    def complete(cls, config: Config, read_published: bool) -> None:
        config.dpo = config.dpo or DpoConfig()
        if not config.data.pairs:
            raise UserError("recipe=dpo trains on pairs. Remove data.pairs.")

    @classmethod
    def check(cls, config: Config) -> None:
        super().check(config)
        predictor = config.spec.predictor
        if not predictor.from_pretrained:
            raise UserError("recipe=dpo tunes a trained model. Set from_pretrained.")
        quantised = predictor.quantize or any(
            e.config.stored_formats() for e in predictor.experts()
        )
        if quantised and not config.lora:
            raise UserError(
                "recipe=dpo: a quantised reference would differ from the model that trains. "
                "Use weights that are not quantised, or train a LoRA."
            )

    @classmethod
    def resume_identity(cls, config: Config) -> dict[str, object]:
        """The reference has the adapter that the run starts from."""
        if not config.lora:
            return {}
        return {"lora.from_pretrained": config.lora.from_pretrained and "set"}

    @classmethod
    def roles(cls, config: Config) -> Roles:
        if config.lora and config.lora.from_pretrained:
            return Roles(trained=("reference",))  # a copy of that adapter, which is never updated
        return Roles(frozen=("reference",))

    @classmethod
    def passes(cls, config: Config) -> Passes:
        return Passes(1, 1 + super().passes(config).without_gradients)

    def add_noise(self, samples: Sequence[Features]) -> NoisedBatch:
        clips: list[Features] = []
        for pair in zip(samples[::2], samples[1::2], strict=True):
            # A clip that could not be read has no weight, and stands for its partner too.
            unread = min(pair, key=lambda clip: clip.weight)
            clips += self._with_shared_streams(pair) if unread.weight else [unread, unread]
        # A dataset's factor is for the pair's loss. On the errors, it would act as another beta.
        batch = super().add_noise([replace(clip, loss_weight=1.0) for clip in clips])
        reference = self._errors(by_name(self.networks["reference"](batch.inputs)), batch)
        weights = current().upload(torch.tensor([clip.weight for clip in clips]))
        factors = current().upload(torch.tensor([clip.loss_weight for clip in clips]))
        extras = {"reference": reference, "weights": weights, "loss_weights": weights * factors}
        return batch._replace(extras=extras)

    def loss(self, prediction: Tensor, batch: NoisedBatch) -> Tensors:
        """Each pair's loss, for both of its clips. All of it is returned as the video's."""
        assert self.config.dpo
        errors = self._errors(batch.predictions, batch)
        weights = batch.extras["weights"]
        gains = batch.extras["reference"] - errors
        margins = self.config.dpo.beta / 2 * (gains[::2] - gains[1::2])
        metrics = ((margins > 0).float(), margins, errors[::2], errors[1::2])
        for name, values in zip(self.figures, metrics, strict=True):
            self.record(name, (values * weights[::2]).sum(), batch.weight / 2)
        losses = F.softplus(-margins).repeat_interleave(2) * batch.extras["loss_weights"]
        return {name: torch.zeros_like(losses) for name in batch.targets} | {VIDEO: losses}

    def _errors(self, predictions: Tensors, batch: NoisedBatch) -> Tensor:
        return total_loss(stream_losses(predictions, batch.targets), self.spec.diffusion)

    def _with_shared_streams(self, pair: Sequence[Features]) -> list[Features]:
        """If one of the clips is silent, the two are compared on their video alone."""
        names = stream_names(self.spec)
        unshared = {name for name in names for clip in pair if name not in clip.video}
        return [
            replace(clip, video=Latents({k: v for k, v in clip.video.items() if k not in unshared}))
            for clip in pair
        ]
