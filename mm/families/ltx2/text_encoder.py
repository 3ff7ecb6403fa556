"""LTX-2's text encoder: the states of all of Gemma's layers, through the pipeline's connectors."""

from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from mm.common.errors import UserError
from mm.common.memo import digest_of
from mm.config.keys import fixed, free
from mm.config.values import Size
from mm.device import current
from mm.device.doubles import doubles_on_host
from mm.encoders.library import held_bytes
from mm.encoders.text.base import TextEncoder, TextEncoderConfig
from mm.encoders.text.tokenizers import GEMMA
from mm.families.ltx2.attention import connector_attention
from mm.families.ltx2.components import Places
from mm.families.ltx2.connectors import Connectors
from mm.families.ltx2.gemma_files import Gemma3File, Gemma4File
from mm.nn.quantized import quantize
from mm.nn.wrapping import Forward, wrap_forward
from mm.weights.location import Location
from mm.weights.naming import FileSpec, Settings
from mm.weights.part import Surroundings, WeightedConfig


class _TransformersFolder(Location):
    """LTX-2's folder also holds another set of shards, under diffusers' file name."""

    weight_names: ClassVar = ("model.safetensors",)


class GemmaConfig(TextEncoderConfig):
    """A state is the video's and the sound's side by side, so `width` is not Gemma's."""

    published_as: ClassVar[tuple[str, ...]] = ("gemma3",)
    architecture: ClassVar[str] = "Gemma3ForConditionalGeneration"
    file_spec: ClassVar[FileSpec] = Gemma3File()
    tokenizer_spec: ClassVar = GEMMA
    saved_prefix: ClassVar = "model.language_model."

    max_length: Size = 1024
    connectors: Places | None = free(
        None,
        "Files or a pipeline with the connectors and the text projection. By default, each comes "
        "from the first part that has it.",
    )
    connectors_config: dict[str, Any] | None = fixed(
        None, "The connectors' `config.json`, for a file that lacks its authors' metadata."
    )
    connector_weights: PositiveInt = free(
        1_431_000_000, "How many weights the connectors have, for estimates before their download."
    )

    @classmethod
    def read_published(cls, published: dict[str, Any]) -> dict[str, Any]:
        return {}

    @property
    def location(self) -> Location | None:
        root = self.from_pretrained
        return _TransformersFolder(root, self.subfolder) if root else None

    @classmethod
    def companions(cls, settings: Settings, around: Surroundings) -> dict[str, Any]:
        return Connectors.located(settings, around)

    @property
    def _connectors(self) -> Connectors:
        return Connectors.beside(self, typical_weights=self.connector_weights)

    def components(self) -> dict[str, WeightedConfig]:
        return {Connectors.folder: self._connectors}

    def connectors_outline(self) -> nn.Module:
        """On the meta device, without a download of their weights."""
        return self._connectors.outline()

    def fetch(self, key: str) -> list[Path]:
        self._connectors.fetch()
        return super().fetch(key)

    def weights_digest(self) -> str:
        return digest_of(super().weights_digest(), self._connectors.weights_digest())

    def typical_weight_count(self) -> int:
        return 11_766_000_000

    def weight_bytes(self, precision: torch.dtype) -> float:
        connectors, dtype = self._connectors, self.dtype_at(precision)
        if connectors.is_cached() and connectors.is_single_file:
            outline = connectors.outline()
            size = held_bytes(outline, connectors.layer_formats(outline), dtype)
        else:
            size = connectors.weight_count() * dtype.itemsize
        return super().weight_bytes(precision) + size

    def outline_as_held(self, precision: torch.dtype) -> nn.Module:
        """With the connectors, once they are on this machine."""
        model = super().outline_as_held(precision)
        connectors, dtype = self._connectors, self.dtype_at(precision)
        if connectors.is_cached():
            model.connectors = nn.Module.to(connectors.outline(), dtype)  # diffusers' own warns
            quantize(model.connectors, connectors.layer_formats(model.connectors), dtype)
        return model

    def create(self, settings: Settings) -> Any:
        """Only the language model is built, without the vision tower."""
        from transformers import AutoConfig, AutoModel

        return AutoModel.from_config(AutoConfig.for_model(**settings).get_text_config())

    def prepare(self, caption: str) -> str:
        return super().prepare(caption).strip()

    def states(self, model: Any, ids: Tensor, length: int) -> Tensor:
        """[S, width, layers]. The padding on the left is masked, so it only moves the positions."""
        places = torch.arange(self.max_length - length, self.max_length, device=ids.device)
        output = model(ids, position_ids=places[None], output_hidden_states=True, use_cache=False)
        return torch.stack(output.hidden_states, -1)[0]

    def build(self, precision: torch.dtype, device: torch.device | None = None) -> TextEncoder:
        self.fetch("text_encoder")
        dtype = self.dtype_at(precision)
        device = device or current().torch_device
        tokenizer = self.load_tokenizer()
        model = self.load(dtype, self._formats(self.outline()), device)
        connectors = self._connectors.build(dtype, device)
        return ConnectedGemma(self, tokenizer, model, connectors, dtype).eval()


class Gemma4Config(GemmaConfig):
    published_as: ClassVar = ("gemma4_unified",)
    architecture: ClassVar = "Gemma4UnifiedForConditionalGeneration"
    file_spec: ClassVar = Gemma4File()

    def check_library(self) -> None:
        import transformers

        if not hasattr(transformers, self.architecture):
            raise UserError(f"transformers {transformers.__version__} lacks Gemma 4. Upgrade it.")


class ConnectedGemma(TextEncoder):
    def __init__(
        self, config: GemmaConfig, tokenizer: Any, model: Any, connectors: Any, dtype: torch.dtype
    ) -> None:
        super().__init__(config, tokenizer, model)
        self.connectors = connectors
        self._dtype = dtype
        settings = connectors.config
        for connector in (connectors.video_connector, connectors.audio_connector):
            wrap_forward(connector, _padded_to, config.max_length)
            wrap_forward(connector.rope, doubles_on_host)
            for block in connector.transformer_blocks:
                block.attn1.set_processor(connector_attention)
        self._taken = (settings.caption_channels, settings.text_proj_in_factor)
        given = (model.config.hidden_size, model.config.num_hidden_layers + 1)
        if given != self._taken:
            raise UserError(
                f"text_encoder: {config.location} gives states of width and number {given}, and "
                f"the connectors beside it take {self._taken}."
            )
        registers = settings.video_connector_num_learnable_registers
        self._replaces_padding = bool(
            registers and settings.audio_connector_num_learnable_registers
        )
        if config.max_length % (registers or 1):
            raise UserError(f"text_encoder.max_length must be a multiple of {registers}.")

    def encode(self, caption: str, pictures: Tensor | None = None) -> Tensor:
        """Always `max_length` rows: the connectors put learned states in place of padding."""
        layers = super().encode(caption).to(self._dtype).reshape(-1, *self._taken)
        mask = layers.new_ones(len(layers), dtype=torch.long)
        if not self._replaces_padding:
            spare = self.config.max_length - len(layers)
            layers = F.pad(layers, (0, 0, 0, 0, spare, 0))
            mask = F.pad(mask, (spare, 0))
        video, audio, _ = self.connectors(layers[None], mask[None], padding_side="left")
        return torch.cat([video[0], audio[0]], dim=1)


def _padded_to(forward: Forward, length: int) -> Forward:
    """A connector pads its own input, so that the projection before it gets no padding."""

    def run(connector: nn.Module, states: Tensor, mask: Tensor) -> Any:
        spare = length - states.shape[1]
        mask = F.pad(mask, (spare, 0), value=torch.finfo(mask.dtype).min)
        return forward(connector, F.pad(states, (0, 0, spare, 0)), mask)

    return run
