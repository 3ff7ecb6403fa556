"""Frames that the predictor takes beside the noised latents: Wan's image-to-video models."""

import torch
from torch import Generator, Tensor

from mm.common.errors import UserError
from mm.conditioning.base import Conditioner, Names
from mm.conditioning.given import Given
from mm.config.conditions import FRAME_KINDS
from mm.encoders.frozen import Encoders
from mm.nn.features import Latents, Tensors

MASK_CHANNELS = 4  # one for each frame that a latent frame stands for
GIVEN_FRAMES = "given_frames"  # [MASK_CHANNELS, T, 1, 1]: 1 where the frame is given
_FIRST = ("first_frame",)


def first_frame_mask(latents: Tensor) -> Tensor:
    mask = latents.new_zeros(MASK_CHANNELS, latents.shape[-3], 1, 1)
    mask[:, 0] = 1
    return mask


class FirstFrame(Conditioner):
    """`condition` holds the latents of the given frames with blank ones between, and `image` an
    image encoder's states for those that are required. The first frame alone stores no mask."""

    model_id: str = "first_frame"
    kinds: Names = FRAME_KINDS
    published: Names = _FIRST
    required: Names = _FIRST
    image_width: int | None = None
    image_tokens: int | None = None  # if the predictor takes no other number

    @property
    def store_key(self) -> object:
        """Stores name the entries of a model that needs only its first frame with `true`."""
        return True if self.required == _FIRST else super().store_key

    def encode_given(self, given: Given, encoders: Encoders) -> Tensors:
        pixels, generated = given.as_video()
        tensors = {"condition": (latents := encoders.encode_clip(pixels)["mean"])}
        if given.kinds != set(_FIRST):
            tensors[GIVEN_FRAMES] = _by_latent_frame(1 - generated[0, :, :1, :1], latents.shape[1])
        if self.image_width:
            tensors["image"] = self._image(given, encoders)
        return tensors

    def _image(self, given: Given, encoders: Encoders) -> Tensor:
        states = torch.cat([encoders.encode_image(given.picture(kind)) for kind in self.required])
        if self.image_tokens in (None, len(states)):
            return states
        if states.is_meta:  # their number was a guess
            return states.new_empty(self.image_tokens or 0, states.shape[1])
        raise UserError(
            f"image_encoder gives {len(states)} states for {len(self.required)} pictures, but "
            f"predictor.pos_embed_seq_len={self.image_tokens}."
        )

    def for_training(self, stored: Latents, clean: Tensor, generator: Generator) -> Tensors:
        """So that it stacks with samples that are given more."""
        return {} if GIVEN_FRAMES in stored else {GIVEN_FRAMES: first_frame_mask(clean)}


def _by_latent_frame(mask: Tensor, latent_frames: int) -> Tensor:
    """From [frames, 1, 1]. The first latent frame stands for one frame, which fills it."""
    stride = max(1, (len(mask) - 1) // max(1, latent_frames - 1))
    groups = torch.cat([*[mask[:1]] * (stride - 1), mask]).unflatten(0, (latent_frames, stride))
    places = (((channel + 1) * stride - 1) // MASK_CHANNELS for channel in range(MASK_CHANNELS))
    return torch.stack([groups[:, place] for place in places])
