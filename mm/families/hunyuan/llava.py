"""The text encoder of HunyuanVideo's image-to-video models, which reads the first frame too."""

import math
from pathlib import Path
from typing import Any, ClassVar

import torch
from PIL import Image
from torch import Tensor

from mm.common.errors import UserError
from mm.common.memo import digest_of
from mm.common.text import read_json
from mm.config.keys import fixed
from mm.config.values import Size
from mm.device import current
from mm.encoders.frozen import as_picture
from mm.encoders.image import PROCESSOR_CONFIG
from mm.encoders.text.base import TextEncoder
from mm.families.hunyuan.files import LlavaFile
from mm.families.hunyuan.llama import LlamaConfig
from mm.weights.location import Location

_PROCESSOR_FOLDER = "image_processor"
_HEADER_END = "<|end_header_id|>"
_ANSWER_HEADER = 4  # the tokens that end the user's turn and announce the assistant's
_BLANK_INTERLEAVE = 2  # diffusers' for a negative prompt, whatever the prompt's is


class LlavaConfig(LlamaConfig):
    """Some of the picture's states, then the caption's."""

    published_as: ClassVar = ("llava",)
    architecture: ClassVar = "LlavaForConditionalGeneration"
    unused_weights: ClassVar = ()
    weights_per_squared_width: ClassVar = 499
    file_spec: ClassVar = LlavaFile()
    other_components: ClassVar = (_PROCESSOR_FOLDER,)

    picture_tokens: Size = 576
    interleave: Size = fixed(2, "One in so many of the picture's states is kept.")

    @classmethod
    def read_published(cls, published: dict[str, Any]) -> dict[str, Any]:
        text, vision = (published.get(f"{part}_config") or {} for part in ("text", "vision"))
        side = vision.get("image_size", 336) // vision.get("patch_size", 14)
        return {"width": text.get("hidden_size", 4096), "picture_tokens": side**2}

    @staticmethod
    def _template() -> dict[str, Any]:
        from diffusers.pipelines.hunyuan_video import pipeline_hunyuan_video_image2video as module

        return module.DEFAULT_PROMPT_TEMPLATE

    @property
    def max_states(self) -> int:
        densest = min(self.interleave, _BLANK_INTERLEAVE)
        return self.max_length + math.ceil(self.picture_tokens / densest)

    def processor_settings(self) -> dict[str, Any]:
        """A single file takes those beside its tokenizer, or else the published model's."""
        location = Location(self.from_pretrained or "", self.subfolder and _PROCESSOR_FOLDER)
        if self.is_single_file:
            pipeline, _, name = Path(self.tokenizer or "").as_posix().rpartition("/")
            location = Location(pipeline, _PROCESSOR_FOLDER)
            if not (pipeline and name == "tokenizer" and location.file(PROCESSOR_CONFIG)):
                side = self.file_settings().get("vision_config", {}).get("image_size", 336)
                return {"size": {"shortest_edge": side}, "crop_size": side}
        if not (path := location.file(PROCESSOR_CONFIG)):
            raise UserError(f"text_encoder: {location} has no {PROCESSOR_CONFIG}.")
        return read_json(path)

    def weights_digest(self) -> str:
        return digest_of(super().weights_digest(), self.processor_settings())

    def build(self, precision: torch.dtype, device: torch.device | None = None) -> TextEncoder:
        from transformers import CLIPImageProcessorPil

        processor = CLIPImageProcessorPil.from_dict(self.processor_settings())
        plain = super().build(precision, device)
        return Llava(self, plain.tokenizer, plain.model, processor).eval()


class Llava(TextEncoder):
    config: LlavaConfig

    def __init__(self, config: LlavaConfig, tokenizer: Any, model: Any, processor: Any) -> None:
        super().__init__(config, tokenizer, model)
        self.processor = processor

    def encode(self, caption: str, pictures: Tensor | None = None) -> Tensor:
        """Without a picture it sees a black one, as for a negative prompt."""
        config = self.config
        mark = self.model.config.image_token_index
        most = config.lead_in + config.max_length
        ids = self.tokenizer(config.prepare(caption), truncation=True, max_length=most).input_ids
        if mark not in ids[: config.lead_in]:
            raise UserError(f"text_encoder.tokenizer does not give <image> LLaVA's id, {mark}.")
        place = ids.index(mark)
        count = config.picture_tokens
        ids = [token for index, token in enumerate(ids) if token != mark or index == place]
        expanded = torch.tensor([[*ids[:place], *[mark] * count, *ids[place + 1 :]]])
        states = self.model.model(
            input_ids=current().upload(expanded),
            pixel_values=self._pixels(pictures),
            output_hidden_states=True,
            use_cache=False,
        ).hidden_states[-1 - config.skip_layers][0]

        # The headers are the system's, the user's and, unless it was cut off, the assistant's.
        header = self.tokenizer.convert_tokens_to_ids(_HEADER_END)
        ends = [index + 1 for index, token in enumerate(ids) if token == header]
        answer = ends[-1] if len(ends) > 2 else len(ids)
        words = states[count - 1 :]
        every = _BLANK_INTERLEAVE if pictures is None else config.interleave
        seen = states[place : place + count : every]
        return torch.cat([seen, words[config.lead_in : answer - _ANSWER_HEADER], words[answer:]])

    def _pixels(self, picture: Tensor | None) -> Tensor:
        image = Image.new("RGB", (64, 64)) if picture is None else as_picture(picture)
        pixels = torch.as_tensor(self.processor(images=image).pixel_values[0])[None]
        return current().upload(pixels).to(self.model.dtype)
