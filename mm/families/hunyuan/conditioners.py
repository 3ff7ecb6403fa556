"""A first frame that is encoded alone, and that the text encoder sees too: HunyuanVideo's."""

from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from mm.conditioning.base import NoisedSample
from mm.conditioning.clean_frames import generate_between
from mm.conditioning.given import PICTURES, Given, MediaConditioner
from mm.encoders.frozen import Encoders, as_bytes
from mm.nn.features import Tensors

FRAME = "frame"  # [C, 1, h, w]


class ShownFrame(MediaConditioner):
    """Its picture is [3, H, W] bytes."""

    ignored_on_resume: ClassVar = frozenset({"replaces"})

    model_id: str = "shown_frame"
    kinds: tuple[str, ...] = ("first_frame",)
    published: tuple[str, ...] = kinds
    required: tuple[str, ...] = kinds
    shows_pictures: bool = True
    replaces: bool = False  # it stands in for the first latent frame, which is then not generated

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
