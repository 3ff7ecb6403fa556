"""What VACE is given: frames, a mask and a control video together, and a reference picture."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from mm.conditioning.base import Conditioner, Names
from mm.conditioning.given import Given
from mm.config.conditions import FRAME_KINDS
from mm.encoders.frozen import Encoders
from mm.nn.features import Tensors


class VideoAndMask(Conditioner):
    """`context` joins the latents of what is kept, those of what guides the rest, and the mask."""

    model_id: str = "vace"
    kinds: Names = (*FRAME_KINDS, "mask", "control")
    published: Names = kinds
    always: bool = True

    def encode_given(self, given: Given, encoders: Encoders) -> Tensors:
        pixels, mask = given.as_video()
        if given.kinds - {"control"}:
            kept = encoders.encode_clip(pixels)["mean"]
        else:
            kept = encoders.encode_blank(given.shape)
        if "control" in given.media:
            guide = encoders.encode_clip(given.media["control"] * (mask > 0.5))["mean"]
        else:
            guide = encoders.encode_blank(given.shape)
        _, frames, height, width = kept.shape
        # A latent's own pixels of the mask become channels.
        mask = rearrange(mask, "1 t (h y) (w x) -> 1 (y x) t h w", h=height, w=width)
        mask = F.interpolate(mask, (frames, height, width), mode="nearest-exact")[0]
        return {"context": torch.cat([kept, guide, mask])}


class ReferencePicture(Conditioner):
    """The whole picture on a white ground, as one more latent frame in front of the video."""

    model_id: str = "vace_reference"
    kinds: Names = ("reference",)
    published: Names = kinds
    as_tokens: Names = kinds

    def encode_given(self, given: Given, encoders: Encoders) -> Tensors:
        picture = given.media["reference"]
        _, height, width = given.shape
        scale = min(height / picture.shape[2], width / picture.shape[3])
        rows, columns = (max(1, int(side * scale)) for side in picture.shape[2:])
        top, left = (height - rows) // 2, (width - columns) // 2
        margins = (left, width - columns - left, top, height - rows - top)
        picture = F.pad(F.interpolate(picture, (rows, columns), mode="bilinear"), margins, value=1)
        return {"reference": encoders.encode_clip(picture)["mean"]}

    def leading(self, conditions: Tensors) -> Tensor | None:
        return conditions.get("reference")
