"""Encoders that diffusers or transformers define, filled by us a tensor at a time."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from pydantic import SerializerFunctionWrapHandler, model_serializer
from torch import Tensor, nn

from mm.common.errors import UserError, first_line
from mm.config.keys import fixed
from mm.device import current
from mm.nn.quantized import fill, quantize
from mm.weights.naming import Settings, Shapes
from mm.weights.part import WeightedConfig
from mm.weights.quantization import Format
from mm.weights.shards import Shard


class LibraryConfig(WeightedConfig, ABC):
    config: dict[str, Any] | None = fixed(None, "The `config.json` that a single file lacks.")

    @model_serializer(mode="wrap")
    def _without_empty_config(self, dump: SerializerFunctionWrapHandler) -> Any:
        """Feature stores are named by these settings, and a folder's must stay as they were."""
        return {key: value for key, value in dump(self).items() if key != "config" or value}

    @abstractmethod
    def create(self, settings: Settings) -> Any:
        """The library's model."""

    def file_settings(self) -> Settings:
        assert self.location
        return self.config or self.location.json("config.json")

    def empty(self) -> Any:
        """With parameters on the meta device. Buffers are real, since no file holds them all."""
        from accelerate import init_empty_weights

        settings = self.file_settings()
        try:
            with init_empty_weights(include_buffers=False):
                return self.create(settings)
        except (ValueError, TypeError, LookupError, RuntimeError) as error:
            raise UserError(
                f"The config of {self.location} is invalid: {first_line(error)}"
            ) from None

    def tensor_shapes(self) -> Shapes:
        return {name: tuple(tensor.shape) for name, tensor in _tensors(self.empty()).items()}

    def load(self, dtype: torch.dtype, formats: Mapping[str, Format]) -> Any:
        """Frozen and on the current device, with the layers in `formats` quantised."""
        model = self.empty()
        device = current().torch_device
        quantize(model, formats)
        # As transformers does for the layers that would overflow.
        wide = set(model._keep_in_fp32_modules or ()) if dtype == torch.float16 else set()
        for name, weight in list(model.named_parameters()):
            layer, _, attribute = name.rpartition(".")
            kind = torch.float32 if wide & set(name.split(".")) else dtype
            kind = kind if weight.is_floating_point() else weight.dtype
            fresh = nn.Parameter(torch.empty_like(weight, dtype=kind, device=device), False)
            setattr(model.get_submodule(layer), attribute, fresh)
        shards = {name: Shard.of(tensor) for name, tensor in _tensors(model.to(device)).items()}
        fill(model, shards, self.file_weights())
        return model.eval()


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    """What a file holds. A tied weight is there once."""
    saved = model.state_dict()
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in saved}
    return {**dict(model.named_parameters()), **buffers}
