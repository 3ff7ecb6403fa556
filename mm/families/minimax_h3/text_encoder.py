"""Qwen3-VL as MiniMax H3 reads it: numbered pictures and then the caption, with no template."""

from functools import cached_property
from typing import Any, ClassVar

import torch
from PIL import Image
from torch import Tensor, nn

from mm.common.errors import UserError, first_line
from mm.config.keys import fixed
from mm.config.values import Depth, Size
from mm.device import current
from mm.encoders.text.base import TextEncoder, TextEncoderConfig
from mm.weights.location import Location
from mm.weights.naming import FileSpec, Settings

_32B = {
    "model_type": "qwen3_vl",
    "text_config": {
        "hidden_size": 5120,
        "intermediate_size": 25600,
        "num_hidden_layers": 64,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 151936,
        "max_position_embeddings": 262144,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 5_000_000,
            "mrope_section": [24, 20, 20],
            "mrope_interleaved": True,
        },
    },
    "vision_config": {"out_hidden_size": 5120},
}


class Qwen3VlFile(FileSpec):
    identifying_keys: ClassVar = ("language_model.embed_tokens.weight", "visual.pos_embed.weight")
    unused: ClassVar = ("lm_head.", "language_model.norm.", "language_model.layers.")
    sizes: ClassVar = [_32B]


class Qwen3VlConfig(TextEncoderConfig):
    published_as: ClassVar = ("qwen3_vl",)
    architecture: ClassVar = "Qwen3VLForConditionalGeneration"
    file_spec: ClassVar = Qwen3VlFile()

    max_length: Size = 2048  # of the caption alone
    layer: Depth = fixed(50, "The layer whose output is read. Later ones are never loaded.")

    @classmethod
    def read_published(cls, published: dict[str, Any]) -> dict[str, Any]:
        return {"width": published.get("text_config", {}).get("hidden_size", 4096)}

    def weight_count(self) -> int:
        return sum(weight.numel() for weight in self._typical_outline().parameters())

    def create(self, settings: Settings) -> Any:
        from transformers import Qwen3VLConfig, Qwen3VLModel

        config = Qwen3VLConfig.from_dict(dict(settings))
        if (depth := config.text_config.num_hidden_layers) < self.layer:
            raise UserError(f"text_encoder.layer={self.layer}, but it has {depth} layers.")
        config.text_config.num_hidden_layers = self.layer
        model = Qwen3VLModel(config)
        model.language_model.norm = nn.Identity()
        return model

    def build(self, precision: torch.dtype) -> TextEncoder:
        self.fetch("text_encoder")
        model = self.load(self.dtype_at(precision), self._formats(self.outline()))
        return _Encoder(self, self.load_tokenizer(), model).eval()

    def states(self, model: Any, ids: Tensor, length: int, **pictures: Tensor) -> Tensor:
        kinds = (ids == model.config.image_token_id).long()
        output = model(input_ids=ids, mm_token_type_ids=kinds, use_cache=False, **pictures)
        return output.last_hidden_state[0]


class _Encoder(TextEncoder):
    config: Qwen3VlConfig

    def encode(self, caption: str, pictures: Tensor | None = None) -> Tensor:
        """[S, width + 1]. The last column is 1 in the rows of a picture, and else 0.

        `pictures` are bytes, [3, count, H, W].
        """
        upload = current().upload
        tokenizer = self.tokenizer
        ids: list[int] = []
        shown: list[bool] = []
        seen: dict[str, Tensor] = {}
        if pictures is not None:
            frames = pictures.permute(1, 2, 3, 0).numpy(force=True)
            seen = self._processor(images=list(map(Image.fromarray, frames)), return_tensors="pt")
            start, patch, end = tokenizer.convert_tokens_to_ids(
                ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
            )
            for number, grid in enumerate(seen["image_grid_thw"].tolist(), 1):
                label = self._ids(f"<Picture {number}>: ")
                count = grid[0] * grid[1] * grid[2] // self._processor.merge_size**2
                ids += [*label, start, *[patch] * count, end]
                shown += [False] * len(label) + [True] * (count + 2)
        ids += self._ids(self.config.prepare(caption))[: self.config.max_length]
        # It has no start token, and the model needs at least one.
        ids = ids or self._ids(" ") or [tokenizer.eos_token_id or 0]
        shown += [False] * (len(ids) - len(shown))
        seen = {name: upload(tensor) for name, tensor in seen.items()}
        states = self.config.states(self.model, upload(torch.tensor([ids])), len(ids), **seen)
        return torch.cat([states, upload(torch.tensor(shown, dtype=states.dtype))[:, None]], dim=1)

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False).input_ids

    @cached_property
    def _processor(self) -> Any:
        """The part of the pipeline's processor that needs no torchvision."""
        from transformers import Qwen2VLImageProcessorPil

        place = Location(self.config.from_pretrained or "", self.config.subfolder and "processor")
        try:
            folder = place.folder(["*processor_config.json"])
            return Qwen2VLImageProcessorPil.from_pretrained(folder, local_files_only=True)
        except (OSError, ValueError) as error:
            raise UserError(f"Pictures need the processor {place}: {first_line(error)}") from None
