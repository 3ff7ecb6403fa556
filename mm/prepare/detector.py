"""The boxes of a label in a picture, from an object detector."""

import re
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image

from mm.common.errors import UserError, did_you_mean, first_line
from mm.prepare.options import DETECTOR, Options
from mm.prepare.pretrained import Pretrained

LEAST_SCORE = 0.05  # of the boxes that are kept for any threshold to choose from
# COCO has 91 numbers, and no example of these. DETR's config names them all the same.
_COCO_GAPS = {
    12: "street sign",
    26: "hat",
    29: "shoe",
    30: "eye glasses",
    45: "plate",
    66: "mirror",
    68: "window",
    69: "desk",
    71: "door",
    83: "blender",
}
_RESNET_DEPTHS = {"resnet50": [3, 4, 6, 3], "resnet101": [3, 4, 23, 3]}


class Detector:
    def __init__(self, options: Options) -> None:
        self.source = Pretrained(options.detector or DETECTOR, "--detector")
        self.labels = options.labels
        self._threshold = options.mask_threshold

    @cached_property
    def _takes_text(self) -> bool:
        from transformers import MODEL_FOR_ZERO_SHOT_OBJECT_DETECTION_MAPPING

        return type(self.source.config) in MODEL_FOR_ZERO_SHOT_OBJECT_DETECTION_MAPPING

    @property
    def threshold(self) -> float:
        """DETR's scores come from a softmax, and lie far above those of later detectors."""
        if self._threshold is not None:
            return self._threshold
        if self._takes_text:
            return 0.3
        return 0.9 if self.source.config.model_type == "detr" else 0.5

    def check(self) -> None:
        from transformers import MODEL_FOR_OBJECT_DETECTION_MAPPING

        if not self._takes_text:
            if type(self.source.config) not in MODEL_FOR_OBJECT_DETECTION_MAPPING:
                raise self.source.error("is not an object detector")
            known = sorted(set(self._names.values()) - {"n/a"})
            if unknown := [label for label in self.labels if label not in known]:
                raise UserError(
                    f"--mask: {self.source.location} does not know {unknown[0]!r}."
                    f"{did_you_mean(unknown[0], known)} It knows: {', '.join(known[:100])}. For "
                    "any other, name a --detector that takes text, such as "
                    "IDEA-Research/grounding-dino-tiny."
                )
        try:  # OWLv2's processor asks for SciPy only when it gets a picture.
            self._processor(images=[Image.new("RGB", (64, 64))])
        except ImportError as error:
            raise self.source.error(f"cannot run: {first_line(error).rstrip('.')}") from None
        _ = self.source.digest

    @cached_property
    def _names(self) -> dict[int, str]:
        listed = self.source.config.id2label.items()
        names = {index: " ".join(name.casefold().split()) for index, name in listed}
        is_coco = _COCO_GAPS.items() <= names.items()
        return {i: name for i, name in names.items() if not (is_coco and i in _COCO_GAPS)}

    @cached_property
    def _processor(self) -> Any:
        from transformers import AutoImageProcessor, AutoProcessor

        return self.source.load(AutoProcessor if self._takes_text else AutoImageProcessor)

    @cached_property
    def _model(self) -> Any:
        from transformers import AutoModelForObjectDetection, AutoModelForZeroShotObjectDetection

        if self._takes_text:
            return self.source.model(AutoModelForZeroShotObjectDetection)
        return self.source.model(AutoModelForObjectDetection, **_without_timm(self.source.config))

    @torch.inference_mode()
    def __call__(self, picture: np.ndarray) -> list[list[float]]:
        """Each box is its left, top, right and bottom as shares of the picture, and its score."""
        processor, model = self._processor, self._model
        text = {"text": [list(self.labels)]} if self._takes_text else {}
        inputs = processor(images=[Image.fromarray(picture)], return_tensors="pt", **text)
        outputs = model(**inputs.to(model.device))
        height, width, _ = picture.shape
        limits = {"threshold": LEAST_SCORE, "target_sizes": [(height, width)]}
        if self._takes_text:
            found = processor.post_process_grounded_object_detection(outputs, **limits)[0]
            wanted = [True] * len(found["scores"])
        else:
            found = processor.post_process_object_detection(outputs, **limits)[0]
            wanted = [self._names.get(index) in self.labels for index in found["labels"].tolist()]
        boxes = (found["boxes"].cpu().numpy() / [width, height, width, height]).clip(0, 1)
        scored = np.column_stack([boxes, found["scores"].cpu().numpy()])
        return scored[np.array(wanted, bool)].round(4).tolist()


def _without_timm(config: Any) -> dict[str, Any]:
    """Options that load DETR's ResNet into transformers' own, since timm needs torchvision."""
    from transformers import ResNetConfig

    backbone = getattr(config, "backbone_config", None)
    depths = _RESNET_DEPTHS.get(getattr(backbone, "backbone", ""))
    if not depths or config.model_type != "detr" or config.dilation:
        return {}
    config = type(config).from_dict(
        config.to_dict() | {"backbone_config": ResNetConfig(depths=depths, out_indices=[4])}
    )
    names = {"conv1": "embedder.embedder.convolution", "bn1": "embedder.embedder.normalization"}
    for stage, depth in enumerate(depths):
        for block in range(depth):
            old, new = f"layer{stage + 1}.{block}", f"encoder.stages.{stage}.layers.{block}"
            names[f"{old}.downsample.0"] = f"{new}.shortcut.convolution"
            names[f"{old}.downsample.1"] = f"{new}.shortcut.normalization"
            for layer in range(3):
                names[f"{old}.conv{layer + 1}"] = f"{new}.layer.{layer}.convolution"
                names[f"{old}.bn{layer + 1}"] = f"{new}.layer.{layer}.normalization"
    mapping = {re.escape(f".model.{old}."): f".model.{new}." for old, new in names.items()}
    return {"config": config, "key_mapping": mapping}
