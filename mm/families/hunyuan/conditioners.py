"""A first frame that is encoded alone, and that the text encoder sees too: HunyuanVideo's."""

import numpy as np
import torch
from torch import Tensor

from mm.conditioning.base import Conditioner, Names, NoisedSample
from mm.conditioning.clean_frames import generate_between
from mm.conditioning.given import PICTURES, Given
from mm.config.keys import free
from mm.encoders.frozen import Encoders, as_bytes
from mm.nn.features import Tensors

FRAME = "frame"  # [C, 1, h, w]


class ShownFrame(Conditioner):
    """Gives the frame's latents, and the text encoders its picture as [3, H, W] bytes."""

    model_id: str = "shown_frame"
    kinds: Names = ("first_frame",)
    published: Names = kinds
    required: Names = kinds
    shows_pictures: bool = True
    replaces: bool = free(False, "Whether it replaces the first latent frame.")

    def encode_given(self, given: Given, encoders: Encoders) -> Tensors:
        picture = given.picture("first_frame")
        if isinstance(picture, Tensor):
            pixels = as_bytes(picture[:, 0])
        else:
            pixels = torch.from_numpy(np.array(picture.convert("RGB"))).permute(2, 0, 1)
        return {FRAME: encoders.encode_clip(given.media["first_frame"])["mean"], PICTURES: pixels}

    def apply(self, sample: NoisedSample) -> NoisedSample:
        if not self.replaces:
            return sample
        latents = self.finish(sample.latents, sample.conditions)
        return generate_between(sample._replace(latents=latents), 1, latents.shape[1])

    def finish(self, latents: Tensor, conditions: Tensors) -> Tensor:
        return torch.cat([conditions[FRAME], latents[:, 1:]], 1) if self.replaces else latents
