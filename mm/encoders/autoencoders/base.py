"""What every autoencoder offers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np
from torch import Generator, Tensor, nn

from mm.config.values import Shape, Size
from mm.nn.features import Latents
from mm.weights.part import WeightedConfig


class DecodeNoise(NamedTuple):
    """For a decoder that also denoises: what is mixed into sampled latents, and what it is told."""

    timestep: float
    scale: float
    generator: Generator


class Group(NamedTuple):
    """Consecutive frames, and the latent frames that stand for them."""

    frames: int
    latents: int


class Autoencoder(nn.Module, ABC):
    """Works on one clip at a time, so that a clip's latents never depend on its batch."""

    @abstractmethod
    def encode(self, clip: Tensor) -> Latents:
        """[3, T, H, W] in -1..1 to normalised fp32 latents."""

    @abstractmethod
    def decode(
        self, latents: Tensor, tiled: bool = False, noise: DecodeNoise | None = None
    ) -> Tensor:
        """Normalised latents [C, t, h, w] to fp32 [3, T, H, W], nominally in -1..1."""

    @property
    def tile(self) -> tuple[int, int] | None:
        """The pixel rows and columns of a tile, if it can work in tiles."""
        return None


class AutoencoderConfig(WeightedConfig, ABC):
    """A clip is a first group of frames and any number of later groups. A still is one latent."""

    decodes_in_tiles: ClassVar[bool] = False  # by default, because its authors do
    runs_in_bf16: ClassVar[bool] = False  # by default on an accelerator, for the same reason
    # From this many later groups on, each further one adds the same memory.
    steady_after: ClassVar[int] = 17

    latent_channels: Size
    temporal_factor: Size
    spatial_factor: Size

    @property
    def groups(self) -> tuple[Group, Group]:
        """The first, and each later one."""
        return Group(1, 1), Group(self.temporal_factor, 1)

    def latent_shape(self, shape: Shape) -> Shape:
        frames, height, width = shape
        first, later = self.groups
        count = first.latents + (frames - first.frames) // later.frames * later.latents
        return max(1, count), height // self.spatial_factor, width // self.spatial_factor

    def frames_of_latents(self, frames: int) -> list[int]:
        """How many of a clip's frames each of its latent frames stands for, in order."""
        first, later = self.groups
        if frames == 1:
            return [1]
        groups = [first, *[later] * ((frames - first.frames) // later.frames)]
        return [
            len(part)
            for group in groups
            for part in np.array_split(range(group.frames), group.latents)
        ]

    def fitting_frames(self, most: int) -> int:
        """The longest clip that it takes, of no more frames than that."""
        first, later = self.groups
        return max(1, most - (most - first.frames) % later.frames)

    def clip_shape(self, latent_shape: Sequence[int]) -> Shape:
        count, height, width = latent_shape
        first, later = self.groups
        frames = first.frames + (count - first.latents) // later.latents * later.frames
        return max(1, frames), height * self.spatial_factor, width * self.spatial_factor

    @abstractmethod
    def build(self) -> Autoencoder:
        """Loaded, frozen and on the current device."""

    def outline(self) -> Autoencoder:
        """The same layers on the meta device, without reading or downloading any weights."""
        return self.build()

    @property
    def always_tiles(self) -> bool:
        return False
