"""Pictures and videos that join the sequence as clean tokens, and are not part of the result."""

import math

import torch.nn.functional as F
from torch import Tensor

from mm.common.errors import UserError
from mm.conditioning.base import Conditioner
from mm.conditioning.given import Given
from mm.encoders.frozen import Encoders
from mm.nn.features import Tensors


class InContext(Conditioner):
    """Gives the latents of its one kind under that name. The predictor gives them positions."""

    model_id: str = "in_context"
    downscale: int = 1  # its rows and columns are this many times fewer than the video's
    spatial_factor: int = 1  # the autoencoder's

    @classmethod
    def of(cls, kind: str, downscale: int = 1, spatial_factor: int = 1) -> "InContext":
        kinds = (kind,)
        return cls(
            kinds=kinds,
            published=kinds,
            as_tokens=kinds,
            needs_adapter=() if kind == "last_frame" else kinds,
            reference_videos=kind == "reference",
            downscale=downscale,
            spatial_factor=spatial_factor,
        )

    def encode_given(self, given: Given, encoders: Encoders) -> Tensors:
        (kind,) = self.kinds
        size = given.shape[1:]
        pixels = _covering(given.media[kind], *size)
        if self.downscale > 1:
            multiple = self.downscale * self.spatial_factor
            if any(side % multiple for side in size):
                raise UserError(
                    f"With predictor.reference_downscale={self.downscale}, the height and width "
                    f"must be multiples of {multiple}, and not {size[0]} and {size[1]}."
                )
            pixels = F.avg_pool2d(pixels, self.downscale)
        return {kind: encoders.encode_clip(pixels)["mean"]}


def _covering(pixels: Tensor, height: int, width: int) -> Tensor:
    """Scaled to cover that size, and cropped about the middle."""
    if pixels.shape[2:] == (height, width):
        return pixels
    scale = max(height / pixels.shape[2], width / pixels.shape[3])
    rows, columns = (math.ceil(side * scale) for side in pixels.shape[2:])
    pixels = F.interpolate(pixels, (rows, columns), mode="bilinear", antialias=True)
    top, left = (rows - height) // 2, (columns - width) // 2
    return pixels[..., top : top + height, left : left + width]
