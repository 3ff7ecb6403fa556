"""MiniMax H3's keyframes and reference picture: more tokens, which the text encoder sees too."""

import numpy as np
import torch
from PIL import Image
from torch import Generator, Tensor

from mm.common.errors import UserError
from mm.conditioning.base import Conditioner, Names
from mm.conditioning.given import PICTURES, Given
from mm.config.keys import free
from mm.device import current
from mm.encoders.frozen import Encoders, as_bytes, as_floats, as_picture
from mm.families.minimax_h3.vae import ChunkedVae
from mm.nn.features import Latents, Tensors, normal_like

NOISE = 0.001  # the level that a given picture is at
KEYFRAMES = ("first_frame", "last_frame")
_POSTERIOR_SEED = 42  # the authors' draw is the same for every picture
_WIDEST = 4


class Keyframes(Conditioner):
    """Each kind's latents, [C, 1, h, w], go under its own name."""

    model_id: str = "minimax_h3_keyframes"
    kinds: Names = KEYFRAMES
    published: Names = free(kinds)
    as_tokens: Names = kinds
    shows_pictures: bool = True

    def encode_given(self, given: Given, encoders: Encoders) -> Tensors:
        frames = {k: self._fit(as_bytes(given.media[k])) for k in self.kinds if k in given.media}
        latents = {kind: _encode(frame, encoders) for kind, frame in frames.items()}
        noised = self._noised(latents, given.generator) if given.generator else latents
        return {**noised, PICTURES: torch.cat(list(frames.values()), dim=1)}

    def for_training(self, stored: Latents, clean: Tensor, generator: Generator) -> Tensors:
        return self._noised(stored, generator)

    def _noised(self, latents: Tensors, generator: Generator) -> Tensors:
        present = ((kind, latents[kind]) for kind in self.kinds if kind in latents)
        return {kind: clean.lerp(normal_like(clean, generator), NOISE) for kind, clean in present}

    def _fit(self, frame: Tensor) -> Tensor:
        return frame


class Reference(Keyframes):
    """A picture of its own proportions, scaled to one short side."""

    model_id: str = "minimax_h3_reference"
    kinds: Names = ("reference",)
    published: Names = kinds
    as_tokens: Names = kinds
    short_side: int
    multiple: int  # of its sides

    def _fit(self, frame: Tensor) -> Tensor:
        short, long = sorted(sides := frame.shape[2:])
        if long > _WIDEST * short:
            raise UserError(f"A reference of {sides[1]}x{sides[0]} is beyond 1:{_WIDEST}. Crop it.")
        scale = self.short_side / short
        step = self.multiple
        height, width = (max(1, round(side * scale / step)) * step for side in sides)
        if frame.is_meta:
            return frame.new_empty(3, 1, height, width)
        picture = as_picture(frame[:, 0])
        pixels = np.array(picture.resize((width, height), Image.Resampling.LANCZOS))
        return current().upload(torch.from_numpy(pixels).permute(2, 0, 1)[:, None].contiguous())


def _encode(frame: Tensor, encoders: Encoders) -> Tensor:
    posterior = encoders.encode_clip(as_floats(frame))
    latents = posterior.sample(Generator().manual_seed(_POSTERIOR_SEED))
    return encoders.ae.rounded(latents) if isinstance(encoders.ae, ChunkedVae) else latents
