"""Captions from a vision-language model, which sees a few frames of each clip."""

import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from mm.common.errors import UserError, first_line
from mm.common.files import make_folder, replacing
from mm.common.memo import digest_of
from mm.common.migrations import former_identity
from mm.device import current
from mm.media.base import Media
from mm.prepare import previews
from mm.prepare.analysis import identity_of
from mm.prepare.options import INSTRUCTION, STILL_INSTRUCTION, Options
from mm.prepare.pretrained import Pretrained

_AREA = 640 * 360  # pixels of a frame


class Captioner:
    """Each caption is kept as soon as it is made, and the model loads only if one is missing."""

    def __init__(self, options: Options, folder: Path) -> None:
        self.options, self._folder = options, folder
        self.source = Pretrained(options.captioner, "--captioner")

    def _path(self, *clip: object) -> Path:
        o = self.options
        method = (self.source.location.root, o.instruction, o.caption_frames, o.caption_tokens)
        return self._folder / f"{digest_of(method, *clip)[:32]}.txt"

    def check(self) -> None:
        """Before the long work, so that a wrong name shows at once."""
        from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

        if type(self.source.config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            raise self.source.error("is not a vision-language model")
        if not self._processor.chat_template:
            raise self.source.error("has no chat template to instruct it by")

    def __call__(self, name: str, media: Media) -> str:
        path = self._path(identity_of(media), media.span, media.rate)
        with suppress(OSError):
            return path.read_text("utf-8")
        with suppress(OSError):
            self._path(name, former_identity(media.path, media.is_folder), media.span).rename(path)
            return path.read_text("utf-8")
        frames, _ = previews.spread(media, self.options.caption_frames, _AREA)
        try:
            caption = self._describe(list(map(Image.fromarray, frames)))
        except UserError:
            raise
        except ValueError as error:  # such as too many frames, or an image mark in the instruction
            raise UserError(f"--captioner: {self.source.location}: {first_line(error)}") from None
        make_folder(self._folder, "--output")
        with replacing(path) as scratch:
            scratch.write_text(caption, "utf-8")
        return caption

    @cached_property
    def _processor(self) -> Any:
        from transformers import PROCESSOR_MAPPING

        processor = self.source.load(_without_video(PROCESSOR_MAPPING[type(self.source.config)]))
        if hasattr(processor.image_processor, "do_image_splitting"):
            processor.image_processor.do_image_splitting = False  # tiles, for reading documents
        return processor

    @cached_property
    def _model(self) -> Any:
        from transformers import AutoModelForImageTextToText

        here = current()
        dtype = "auto" if here.accelerator else torch.float32
        return self.source.model(AutoModelForImageTextToText, dtype, device_map=here.torch_device)

    def _describe(self, frames: list[Image.Image]) -> str:
        processor, model, most = self._processor, self._model, self.options.caption_tokens
        instruction = self.options.instruction or (
            INSTRUCTION if len(frames) > 1 else STILL_INSTRUCTION
        )
        content = [*({"type": "image"} for _ in frames), {"type": "text", "text": instruction}]
        prompt = processor.tokenizer.apply_chat_template(
            [{"role": "user", "content": content}],
            chat_template=processor.chat_template,
            add_generation_prompt=True,
            tokenize=False,
        )
        begun = bool(start := processor.tokenizer.bos_token) and prompt.startswith(start)
        inputs = processor(
            text=[prompt], images=[frames], add_special_tokens=not begun, return_tensors="pt"
        )
        with torch.inference_mode():
            tokens = model.generate(
                **inputs.to(model.device, model.dtype), max_new_tokens=most, do_sample=False
            )
        answer = tokens[0, inputs["input_ids"].shape[1] :]
        text = " ".join(processor.tokenizer.decode(answer, skip_special_tokens=True).split())
        sentences = re.match(r".*[.!?。](?= |$)", text) if len(answer) == most else None
        return sentences[0] if sentences else text


def _without_video(kind: Any) -> Any:
    """Frames go in as images, which every such model takes. A video processor needs torchvision."""
    if "video_processor" not in kind.get_attributes():
        return kind

    class ImagesOnly(kind):
        @classmethod
        def from_dict(cls, settings: dict[str, Any], **more: Any) -> Any:
            return super().from_dict(settings | {"video_processor": None}, **more)

        @classmethod
        def get_attributes(cls) -> list[str]:
            return [name for name in kind.get_attributes() if name != "video_processor"]

    return ImagesOnly
