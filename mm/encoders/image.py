"""Frozen image encoders, by `model_id`: CLIP's or SigLIP's states of a first frame."""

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
from mm.weights.location import Location
from mm.weights.part import WeightedConfig, load_frozen

_PROCESSOR = "preprocessor_config.json"


class ClipVisionConfig(WeightedConfig):
    published_as: ClassVar[tuple[str, ...]] = ("clip_vision_model",)
    architecture: ClassVar[str] = "CLIPVisionModel"  # its class in transformers
    processor: ClassVar[str] = "CLIPImageProcessor"
    processor_folder: ClassVar[str] = "image_processor"  # in a pipeline
    tokens: ClassVar[int] = 257  # of the published model, for estimates

    width: Size | None = None

    @classmethod
    def read_published(cls, published: dict[str, Any]) -> dict[str, Any]:
        return {"width": published.get("hidden_size", 768)}

    def typical_weight_count(self) -> int:
        return 632_000_000

    def processor_file(self) -> Path:
        beside = self.subfolder and self.subfolder.replace("image_encoder", self.processor_folder)
        location = Location(self.from_pretrained or "", beside)
        if not self.from_pretrained or not (path := location.file(_PROCESSOR)):
            raise UserError(f"image_encoder: {location} has no {_PROCESSOR}.")
        return path

    def weights_digest(self) -> str:
        return digest_of(super().weights_digest(), read_json(self.processor_file()))

    def states(self, model: Any, pixels: Tensor) -> Tensor:
        return model(pixels, output_hidden_states=True).hidden_states[-2]

    def build(self) -> "ClipVision":
        import transformers

        folder = self.fetch("image_encoder")[0].parent
        dtype = self.torch_dtype
        kind = getattr(transformers, self.architecture)
        unused = ("visual_projection.",)
        model = load_frozen(kind, folder, dtype, current().torch_device, unused)
        processor = getattr(transformers, f"{self.processor}Pil")  # the other needs torchvision
        return ClipVision(self, processor.from_dict(read_json(self.processor_file())), model).eval()


class ClipVision(nn.Module):
    def __init__(self, config: ClipVisionConfig, processor: Any, model: Any) -> None:
        super().__init__()
        self.config = config
        self.processor = processor
        self.model = model

    def encode(self, picture: Image.Image) -> Tensor:
        """[N, width]."""
        pixels = torch.as_tensor(self.processor(images=picture).pixel_values[0])[None]
        pixels = current().upload(pixels).to(self.model.dtype)
        return self.config.states(self.model, pixels)[0]
