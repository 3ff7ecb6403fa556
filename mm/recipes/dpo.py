"""The `dpo` recipe: Diffusion-DPO on pairs of a chosen and a rejected clip.

The model is rewarded for denoising the chosen clip better, and the rejected one worse, than its
reference does. A micro-batch holds each pair's clips in turn, and both have one seed.
"""

from collections.abc import Sequence
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from mm.common.errors import UserError
from mm.config.recipes import DpoConfig
from mm.device import current
from mm.loading.config import Config
from mm.loading.recipe import MODEL_SECTIONS, Passes, Roles
from mm.nn.features import Features
from mm.recipes.noising import NoisedBatch
from mm.recipes.sora import SoraRecipe


class DpoRecipe(SoraRecipe):
    sections: ClassVar = (*MODEL_SECTIONS, "dpo")
    defaults: ClassVar = {
        "data": {"pairs": True, "caption_dropout": 0.0},
        "train": {"max_loss_growth": 1000.0},  # beta magnifies a sound step's loss too
    }
    fine_tuning_lr: ClassVar = 1e-6
    lora_lr: ClassVar = 1e-5
    takes_pairs: ClassVar = True
    figures: ClassVar = ("accuracy", "margin", "chosen_loss", "rejected_loss")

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
        if config.spec.audio_ae or not predictor.family.batched:
            raise UserError(f"recipe=dpo does not work with sound, as in {predictor.model_id}.")
        quantised = predictor.quantize or any(
            e.config.stored_formats() for e in predictor.experts()
        )
        if quantised and not config.lora:
            raise UserError(
                "recipe=dpo: a quantised reference would differ from the model that trains. "
                "Use weights that are not quantised, or train a LoRA."
            )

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
            clips += pair if unread.weight else [unread, unread]
        batch = super().add_noise(clips)
        reference = batch.target.squared_error(self.networks["reference"](batch.inputs))
        weights = current().upload(torch.tensor([clip.weight for clip in clips]))
        return batch._replace(extras={"reference": reference, "weights": weights})

    def loss(self, prediction: Tensor, batch: NoisedBatch) -> Tensor:
        """Each pair's loss, for both of its clips."""
        assert self.config.dpo
        errors, weights = batch.target.squared_error(prediction), batch.extras["weights"]
        gains = batch.extras["reference"] - errors
        margins = self.config.dpo.beta / 2 * (gains[::2] - gains[1::2])
        shown = ((margins > 0).float(), margins, errors[::2], errors[1::2])
        for name, values in zip(self.figures, shown, strict=True):
            self.record(name, (values * weights[::2]).sum(), batch.weight / 2)
        return F.softplus(-margins).repeat_interleave(2) * weights
