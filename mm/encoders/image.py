"""Frozen image encoders, by `model_id`: CLIP's states of the first frame, for Wan 2.1."""

from pathlib import Path
from typing import Any, ClassVar

import torch
from PIL import Image
from torch import Tensor, nn

from mm.common.errors import UserError
from mm.common.memo import digest_of
from mm.common.text import read_json
from mm.config.values import Size
from mm.device import current
from mm.parts.config import WeightedConfig, load_frozen
from mm.parts.location import Location

_PROCESSOR = "preprocessor_config.json"


class ClipVisionConfig(WeightedConfig):
    published_as: ClassVar = ("clip_vision_model",)

    width: Size | None = None

    @classmethod
    def read_published(cls, published: dict[str, Any]) -> dict[str, Any]:
        return {"width": published.get("hidden_size", 768)}

    def typical_weight_count(self) -> int:
        return 632_000_000

    def processor_file(self) -> Path:
        beside = self.subfolder and self.subfolder.replace("image_encoder", "image_processor")
        location = Location(self.from_pretrained or "", beside)
        if not self.from_pretrained or not (path := location.file(_PROCESSOR)):
            raise UserError(f"image_encoder: {location} has no {_PROCESSOR}.")
        return path

    def weights_digest(self) -> str:
        return digest_of(super().weights_digest(), read_json(self.processor_file()))

    def build(self) -> "ClipVision":
        from transformers import CLIPImageProcessorPil, CLIPVisionModel

        folder, dtype = self.fetch("image_encoder")[0].parent, self.torch_dtype
        unused = ("visual_projection.",)
        model = load_frozen(CLIPVisionModel, folder, dtype, current().torch_device, unused)
        processor = CLIPImageProcessorPil.from_dict(read_json(self.processor_file()))
        return ClipVision(processor, model).eval()


class ClipVision(nn.Module):
    def __init__(self, processor: Any, model: Any) -> None:
        super().__init__()
        self.processor, self.model = processor, model

    def encode(self, picture: Image.Image) -> Tensor:
        """[N, width], from the last layer but one."""
        pixels = torch.as_tensor(self.processor(images=picture).pixel_values[0])[None]
        pixels = current().upload(pixels).to(self.model.dtype)
        return self.model(pixels, output_hidden_states=True).hidden_states[-2][0]
