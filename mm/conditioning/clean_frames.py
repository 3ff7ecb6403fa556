"""A clip's first latent frames, given without noise: Wan's TI2V, LTX, and `task=i2v` on others."""

import torch
from torch import Generator, Tensor

from mm.conditioning.base import Conditioner, GivenImage, NoisedSample
from mm.encoders.frozen import Encoders
from mm.nn.features import Latents, Tensors

_FRAMES = "clean_frames"  # [C, given frames, H, W]


class CleanFrames(Conditioner):
    """They are at timestep zero, and add no loss."""

    model_id: str = "clean_frames"
    chances: list[float] | None = None  # item k: the chance of k clean frames in training
    in_sampling: bool = False
    in_previews: bool = False
    draws_latents: bool = False  # from an image's posterior, in place of its mean

    @property
    def takes_image(self) -> bool:
        return self.in_sampling

    def for_training(self, stored: Latents, clean: Tensor, generator: Generator) -> Tensors:
        if not self.chances:
            return {}
        drawn = int(torch.multinomial(torch.tensor(self.chances), 1, generator=generator))
        return {_FRAMES: clean[:, : min(drawn, clean.shape[1] - 1)]}  # one is always left to learn

    def for_preview(self, stored: Latents) -> Tensors:
        mean = stored["mean"]
        return {_FRAMES: mean[:, :1]} if self.in_previews and mean.shape[1] > 1 else {}

    def for_sampling(self, image: GivenImage, encoders: Encoders, generator: Generator) -> Tensors:
        latents = encoders.encode_clip(image.frame)
        return {_FRAMES: latents.sample(generator) if self.draws_latents else latents["mean"]}

    def apply(self, sample: NoisedSample) -> NoisedSample:
        latents, timesteps, conditions, mask = sample
        if _FRAMES not in conditions:
            return sample
        frames, given = latents.shape[1], conditions[_FRAMES].shape[1]
        if given:
            learned = torch.arange(frames, device=latents.device).view(-1, 1, 1) >= given
            mask = learned.float() if mask is None else mask * learned
        return NoisedSample(
            self.finish(latents, conditions),
            timesteps * (torch.arange(frames, device=timesteps.device) >= given),
            {name: tensor for name, tensor in conditions.items() if name != _FRAMES},
            mask,
        )

    def finish(self, latents: Tensor, conditions: Tensors) -> Tensor:
        if (clean := conditions.get(_FRAMES)) is None:
            return latents
        return torch.cat([clean, latents[:, clean.shape[1] :]], 1)
