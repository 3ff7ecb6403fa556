"""An autoencoder without weights: the latents are the clip at a lower resolution."""

from typing import Annotated

import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from mm.config.keys import fixed
from mm.config.values import Size
from mm.encoders.autoencoders.base import Autoencoder, AutoencoderConfig, DecodeNoise
from mm.nn.features import Latents


class PixelsConfig(AutoencoderConfig):
    latent_channels: Annotated[int, Field(ge=3, le=3)] = 3
    temporal_factor: Annotated[int, Field(ge=1, le=1)] = 1
    spatial_factor: Size = fixed(4, "How many times smaller the picture is made.")

    def build(self) -> Autoencoder:
        return Pixels(self.spatial_factor).eval()


class Pixels(Autoencoder):
    def __init__(self, factor: int) -> None:
        super().__init__()
        self.factor = factor

    def encode(self, clip: Tensor) -> Latents:
        return Latents(mean=F.avg_pool2d(clip.float(), self.factor))

    def decode(
        self, latents: Tensor, tiled: bool = False, noise: DecodeNoise | None = None
    ) -> Tensor:
        return F.interpolate(latents.float(), scale_factor=self.factor, mode="bicubic")
