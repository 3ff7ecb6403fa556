"""Plug-ins of every kind, written against public names only."""

import torch
import torch.nn.functional as F
from torch import nn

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


class Repa(SoraRecipe):
    """A projection of one block's states learns to point at each token's clean latents."""

    hidden_blocks = (1,)

    def setup(self):
        self.projector = self.add_module("projector", self.create_projector)

    def create_projector(self):
        return nn.Sequential(nn.Linear(48, 8), nn.SiLU(), nn.Linear(8, 16))

    def loss(self, prediction, batch):
        sigma = batch.inputs.timesteps.view(-1, 1, 1, 1, 1) / 1000
        clean = batch.inputs.latents - sigma * batch.target.values
        patches = F.pixel_unshuffle(clean.transpose(1, 2), 2).permute(0, 1, 3, 4, 2).flatten(1, 3)
        similarity = F.cosine_similarity(self.projector(batch.hidden_states[1]), patches, dim=-1)
        return super().loss(prediction, batch) + (1 - similarity.mean(1)) * batch.target.weight


class Judged(SoraRecipe):
    """Its module's gradient comes back through a frozen network."""

    def setup(self):
        self.judge = self.add_network("judge", frozen=True)
        self.mixer = self.add_module("mixer", lambda: nn.Conv3d(4, 4, 1))

    def loss(self, prediction, batch):
        judged = self.judge(batch.inputs._replace(latents=self.mixer(prediction)))
        return super().loss(prediction + judged, batch)


class AbsoluteSound(SoraRecipe):
    """Gives the sound an absolute error, and leaves the video's loss as it is."""

    def loss(self, prediction, batch):
        if not (target := batch.targets.get("audio")):
            return {}
        return {"audio": target.reduce((batch.predictions["audio"] - target.values).abs())}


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
