"""Plug-ins of every kind, written against public names only."""

import torch
import torch.nn.functional as F

from mm.plugins import Conditioner, FlowMatching, Section, SoraRecipe


class Anchored(SoraRecipe):
    """Its target leans towards a frozen copy's prediction, which works under a pipeline too."""

    defaults = {"train": {"weight_decay": 0.25}}  # noqa: RUF012

    class Options(Section):
        share: float = 0.5

    def setup(self):
        self.reference = self.add_network("reference", frozen=True)

    def add_noise(self, samples):
        batch = super().add_noise(samples)
        values = batch.target.values.lerp(self.reference(batch.inputs), self.options.share)
        return batch._replace(target=batch.target._replace(values=values))


class Pair(SoraRecipe):
    """One loss over two networks that both train."""

    def setup(self):
        self.partner = self.add_network("partner")

    def loss(self, prediction, batch):
        return super().loss(0.75 * prediction + 0.25 * self.partner(batch.inputs), batch)


class CallsInLoss(Anchored):
    def loss(self, prediction, batch):
        return super().loss(prediction + 0 * self.reference(batch.inputs), batch)


class Averaging(SoraRecipe):
    def loss(self, prediction, batch):
        return F.mse_loss(prediction, batch.target.values)


class OneLevel(FlowMatching):
    level: float = 0.5

    def noise(self, clean, generator, span=(0, 1), patch=1):
        return super().noise(clean, generator, (self.level, self.level), patch)


class Hint(Conditioner):
    """Adds the first frame's latents to every frame, half of the time, and ignores the top row."""

    strength: float = 1.0

    @property
    def takes_image(self):
        return True

    def shapes(self, latent_shape):
        return {"hint": (latent_shape[0], 1, *latent_shape[2:])}

    def encode(self, clip, encoders):
        return {"hint": encoders.encode_clip(clip[:, :1])["mean"]}

    def for_training(self, stored, clean, generator):
        return {"hint": stored["hint"] * int(torch.rand((), generator=generator) < 0.5)}

    def apply(self, sample):
        if "hint" not in sample.conditions:
            return sample
        mask = torch.ones_like(sample.latents) if sample.mask is None else sample.mask.clone()
        mask[:, :, 0] = 0
        latents = sample.latents + self.strength * sample.conditions["hint"]
        return sample._replace(latents=latents, mask=mask)


class Plain(Conditioner):
    """Changes nothing."""


class Undeclared(Conditioner):
    def encode(self, clip, encoders):
        return {"brightness": clip.mean()[None]}


SMALL_DIT = [
    "predictor.model_id=small_dit:SmallDitConfig",
    *(
        "predictor.num_layers=4",
        "predictor.num_attention_heads=2",
        "predictor.attention_head_dim=8",
    ),
    *("predictor.in_channels=4", "predictor.out_channels=4", "predictor.text_dim=16"),
]
