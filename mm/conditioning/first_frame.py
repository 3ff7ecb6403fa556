"""A first frame that the predictor takes beside the noised latents: Wan's image-to-video models."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Generator, Tensor

from mm.conditioning.base import Conditioner, GivenImage, StoredShapes
from mm.encoders.frozen import Encoders
from mm.nn.features import Tensors


class FirstFrame(Conditioner):
    """`condition` holds the latents of that frame followed by blank ones, and `image` an image
    encoder's states for it."""

    model_id: str = "first_frame"
    image_width: int | None = None

    @property
    def needs_image(self) -> bool:
        return True

    @property
    def store_key(self) -> object:
        return True  # as format 1 has it

    def shapes(self, latent_shape: Sequence[int]) -> StoredShapes:
        image: StoredShapes = {"image": (None, self.image_width)} if self.image_width else {}
        return {"condition": tuple(latent_shape), **image}

    def encode(self, clip: Tensor, encoders: Encoders) -> Tensors:
        return self._encode(clip[:, :1], None, clip.shape[1], encoders)

    def for_sampling(self, image: GivenImage, encoders: Encoders, generator: Generator) -> Tensors:
        return self._encode(*image, encoders)

    def _encode(
        self, frame: Tensor, picture: Image.Image | None, frames: int, encoders: Encoders
    ) -> Tensors:
        condition = encoders.encode_clip(F.pad(frame, (0, 0, 0, 0, 0, frames - 1)))["mean"]
        if not self.image_width:
            return {"condition": condition}
        if picture is None:
            levels = ((frame[:, 0].permute(1, 2, 0) + 1) * 127.5).round().to(torch.uint8)
            picture = Image.fromarray(levels.numpy(force=True))
        return {"condition": condition, "image": encoders.encode_image(picture)}
