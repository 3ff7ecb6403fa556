"""Depth from a model that sees one frame at a time, on one scale for the whole clip."""

import tempfile
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from mm.prepare.options import DEPTH_MODEL, Options
from mm.prepare.pictures import Picture, Pictures
from mm.prepare.pretrained import Pretrained

_MODEL_TYPES = ("depth_anything", "dpt", "glpn")


def _gives_distance(config: Any) -> bool:
    """Whether the model predicts metres. The others predict their inverse, on any scale."""
    if config.model_type == "depth_anything":
        return config.depth_estimation_type == "metric"
    if config.model_type == "dpt":  # Meta's, on DINOv2, are metric. Intel's are not.
        return getattr(config.backbone_config, "model_type", "") == "dinov2"
    return True


class Depth:
    def __init__(self, options: Options, work: Path) -> None:
        self.source = Pretrained(options.depth_model or DEPTH_MODEL, "--depth-model")
        self._work = work

    def check(self) -> None:
        if self.source.config.model_type not in _MODEL_TYPES:
            raise self.source.error("is not a Depth Anything, DPT or GLPN model")
        _ = self._processor, self.source.digest

    @cached_property
    def _processor(self) -> Any:
        from transformers import AutoImageProcessor

        return self.source.load(AutoImageProcessor)

    @cached_property
    def _model(self) -> Any:
        from transformers import AutoModelForDepthEstimation

        return self.source.model(AutoModelForDepthEstimation)

    @torch.inference_mode()
    def _predict(self, pixels: np.ndarray) -> np.ndarray:
        inputs = self._processor(images=[Image.fromarray(pixels)], return_tensors="pt")
        outputs = self._model(**inputs.to(self._model.device))
        [scaled] = self._processor.post_process_depth_estimation(outputs, [pixels.shape[:2]])
        return scaled["predicted_depth"].cpu().numpy()

    def _nearness(self, pixels: np.ndarray) -> np.ndarray:
        values = self._predict(pixels)
        return 1 / np.maximum(values, 1e-3) if _gives_distance(self.source.config) else values

    def __call__(self, pictures: Pictures) -> Iterator[tuple[Picture, np.ndarray]]:
        """Near is white. The frames wait on disk until the clip's range is known."""
        farthest, nearest = np.inf, -np.inf
        with tempfile.TemporaryFile(dir=self._work) as waiting:
            for picture in pictures:
                values = self._nearness(picture.pixels)
                low, high = np.percentile(values, [0.5, 99.5])
                farthest = min(farthest, low)
                nearest = max(nearest, high)
                waiting.write(values.tobytes())
            waiting.seek(0)
            for picture in pictures:
                values = np.frombuffer(waiting.read(values.nbytes), np.float32).reshape(
                    values.shape
                )
                shares = ((values - farthest) / (nearest - farthest or 1)).clip(0, 1)
                yield picture, (255 * shares).round().astype(np.uint8)
