"""The outlines of what boxes hold, from SAM 2."""

from functools import cached_property
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image

from mm.prepare.options import SEGMENTER, Options
from mm.prepare.pretrained import Pretrained

# SAM 2's own processor needs torchvision, and does no more than scale and apply these.
_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)


class Segmenter:
    def __init__(self, options: Options) -> None:
        self.source = Pretrained(options.segmenter or SEGMENTER, "--segmenter")

    def check(self) -> None:
        if self.source.config.model_type not in ("sam2", "sam2_video"):
            raise self.source.error("is not a SAM 2 model")
        _ = self.source.digest

    @cached_property
    def _model(self) -> Any:
        from transformers import Sam2Model

        return self.source.model(Sam2Model)

    @torch.inference_mode()
    def __call__(self, picture: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        """[H, W], true on any of the objects. The boxes' sides are shares of the picture."""
        model = self._model
        side = model.config.prompt_encoder_config.image_size
        square = Image.fromarray(picture).resize((side, side), Image.Resampling.BILINEAR)
        pixels = (np.asarray(square, np.float32) / 255 - _MEAN) / _DEVIATION
        logits = model(
            pixel_values=torch.from_numpy(pixels).permute(2, 0, 1)[None].to(model.device),
            input_boxes=torch.tensor(boxes[None] * side, dtype=torch.float32, device=model.device),
            multimask_output=False,
        ).pred_masks
        best = logits[0, :, 0].amax(dim=0).cpu().numpy()
        return cv2.resize(best, picture.shape[1::-1], interpolation=cv2.INTER_LINEAR) > 0
