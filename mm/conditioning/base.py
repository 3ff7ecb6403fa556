"""What every conditioner offers. It has no state, so it is its own config."""

from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image
from torch import Generator, Tensor

from mm.encoders.frozen import Encoders
from mm.nn.features import Latents, Tensors
from mm.weights.part import PartConfig

# By name. None stands for a length that varies, which only the first dimension may.
StoredShapes = dict[str, tuple[int | None, ...]]


class NoisedSample(NamedTuple):
    """One sample on its way into the predictor, in training and at each step of sampling."""

    latents: Tensor  # [C, T, H, W]
    timesteps: Tensor  # [], or [T] if frames differ
    conditions: Tensors  # the predictor gets these by name
    mask: Tensor | None = None  # loss weights that broadcast to the latents


class GivenImage(NamedTuple):
    """`mm sample --image`."""

    frame: Tensor  # [3, 1, H, W] in -1..1, fitted to the video
    picture: Image.Image  # uncropped
    frames: int  # of the video to make


class Conditioner(PartConfig):
    """The `for_` methods choose a sample's conditions, and `apply` puts them in."""

    @property
    def needs_image(self) -> bool:
        """Whether sampling is refused without an image."""
        return False

    @property
    def takes_image(self) -> bool:
        return self.needs_image

    @property
    def store_key(self) -> object:
        """Goes into the names of the feature store's entries, if it stores anything."""
        return self.identity()

    def shapes(self, latent_shape: Sequence[int]) -> StoredShapes:
        """The shapes of what `encode` returns, for a clip whose latents are [C, T, H, W]."""
        return {}

    def encode(self, clip: Tensor, encoders: Encoders) -> Tensors:
        """What to keep beside the latents of a clip, [3, T, H, W] in -1..1."""
        return {}

    def for_preview(self, stored: Latents) -> Tensors:
        return {name: stored[name] for name in self.shapes(stored["mean"].shape)}

    def for_training(self, stored: Latents, clean: Tensor, generator: Generator) -> Tensors:
        """`clean` is the draw that was noised. Chance must come from the sample's `generator`."""
        return self.for_preview(stored)

    def for_sampling(self, image: GivenImage, encoders: Encoders, generator: Generator) -> Tensors:
        """Only if it `takes_image`, and one is given."""
        return self.encode(image.frame, encoders)

    def apply(self, sample: NoisedSample) -> NoisedSample:
        """For a condition that changes the latents, the timesteps or the mask."""
        return sample

    def finish(self, latents: Tensor, conditions: Tensors) -> Tensor:
        """The sampled latents, as they are to be decoded."""
        return latents
