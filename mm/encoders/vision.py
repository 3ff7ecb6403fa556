"""Any transformers vision model, frozen, as a judge of pictures."""

from typing import Any

import torch
from torch import Tensor, nn

from mm.common.errors import UserError
from mm.common.text import read_json
from mm.device.cpu import HOST
from mm.weights.location import Location
from mm.weights.part import load_frozen

# What a file may hold for classifying or pretraining, beyond the encoder.
_HEADS = ("classifier.", "fc_norm.", "decoder.", "encoder_to_decoder.", "mask_token")


class VisionModel(nn.Module):
    """It loads on the host. Its image processor is not used, since most need torchvision."""

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, key: str) -> None:
        import transformers

        super().__init__()
        self.location = place = Location.parse(name, key)
        folder = place.weight_files()[0].parent
        kind = str(place.json("config.json").get("model_type"))
        file = place.file("preprocessor_config.json") or place.file(
            "video_preprocessor_config.json"
        )
        if kind not in transformers.CONFIG_MAPPING or not file:
            raise UserError(f"{key}: {place} is not a transformers vision model.")
        self._settings = read_json(file)
        for statistic in ("mean", "std"):
            values = torch.tensor(self._settings.get(f"image_{statistic}", 0.5))
            self.register_buffer(statistic, values.reshape(-1, 1, 1))
        architecture = transformers.MODEL_MAPPING[transformers.CONFIG_MAPPING[kind]]
        self.model: Any = load_frozen(
            architecture, folder, torch.float32, HOST, _HEADS, ("pooler.",)
        )

    @property
    def side(self) -> int:
        """Of the square pictures that its processor makes."""
        size = self._settings.get("crop_size") or self._settings.get("size") or 224
        return size.get("height") or size["shortest_edge"] if isinstance(size, dict) else size

    def normalise(self, pictures: Tensor) -> Tensor:
        """[N, 3, H, W], from 0..1."""
        return (pictures - self.mean) / self.std
