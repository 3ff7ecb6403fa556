"""The frozen parts together: clips and captions in, features out."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from mm.common.files import MIB
from mm.config.schema import Config
from mm.device import current
from mm.device.cpu import HOST
from mm.encoders.autoencoders.base import Autoencoder
from mm.encoders.image import ClipVision
from mm.encoders.text.base import TextEncoder
from mm.families.spec import ModelSpec
from mm.nn.features import Visuals

TEXT_CACHE_BYTES = 64 * MIB


class Encoders:
    """Deliberately not a module, so `train()`, optimizers and checkpoints never reach it."""

    def __init__(
        self,
        ae: Autoencoder | None,
        text: list[TextEncoder],
        image: ClipVision | None = None,
        conditions: bool = False,
    ) -> None:
        """With `conditions`, a clip's first frame is also encoded on its own."""
        self.ae, self.text, self.image, self.conditions = ae, text, image, conditions
        # Small datasets repeat their captions, and dropout repeats the empty one.
        self._recent: OrderedDict[str, tuple[Tensor, ...]] = OrderedDict()
        self._recent_bytes = 0
        self._offloaded = False

    @classmethod
    def build(
        cls, spec: ModelSpec, precision: torch.dtype, *, video: bool = True, text: bool = True
    ) -> "Encoders":
        return cls(
            spec.ae.build() if video else None,
            [encoder.build(precision) for encoder in spec.text_encoders] if text else [],
            spec.image_encoder.build() if video and spec.image_encoder else None,
            spec.predictor.conditioning == "channels",
        )

    @classmethod
    def needed(cls, config: Config, precision: torch.dtype) -> "Encoders":
        """Those whose features are not loaded from the store."""
        video, text = not config.load_video_features, not config.load_text_features
        return cls.build(ModelSpec.of(config), precision, video=video, text=text)

    def offload(self) -> None:
        """From now on, keep the weights on the host except inside `on_device`."""
        self._offloaded = True
        self._move_to(HOST)
        current().release_memory()

    @contextmanager
    def on_device(self, text: bool = True) -> Iterator[None]:
        """Without `text`, parked text encoders stay on the host."""
        if not self._offloaded:
            yield
            return
        self._move_to(current().torch_device, text)
        try:
            yield
        finally:
            self.offload()

    def _move_to(self, device: torch.device, text: bool = True) -> None:
        for module in (self.ae, self.image, *(self.text if text else ())):
            if module is not None:
                module.to(device)

    @torch.no_grad()
    def encode_clip(self, clip: Tensor) -> Visuals:
        """[3, T, H, W], as floats in -1..1 or as bytes."""
        visuals = self._latents(clip)
        if not self.conditions:
            return visuals
        condition, image = self.encode_first_frame(clip[:, :1], clip.shape[1])
        return visuals._replace(condition=condition, image=image)

    @torch.no_grad()
    def encode_first_frame(
        self, frame: Tensor, frames: int, whole: Image.Image | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Condition latents and image states, from [3, 1, H, W] or the picture it was cut from."""
        frame = as_floats(frame)
        condition = self._latents(F.pad(frame, (0, 0, 0, 0, 0, frames - 1))).mean
        if self.image is None:
            return condition, None
        if whole is None:
            levels = ((frame[:, 0].permute(1, 2, 0) + 1) * 127.5).round().to(torch.uint8)
            whole = Image.fromarray(levels.numpy(force=True))
        with current().autocast(torch.float32):
            return condition, self.image.encode(whole)

    def _latents(self, clip: Tensor) -> Visuals:
        assert self.ae is not None, "this model was built without its autoencoder"
        with current().autocast(torch.float32):
            return self.ae.encode(as_floats(current().upload(clip)))

    @torch.no_grad()
    def encode_caption(self, caption: str) -> tuple[Tensor, ...]:
        assert self.text, "this model was built without its text encoders"
        if caption in self._recent:
            self._recent.move_to_end(caption)
            return self._recent[caption]
        with current().autocast(torch.float32):
            states = tuple(encoder.encode(caption) for encoder in self.text)
        self._recent[caption] = states
        self._recent_bytes += sum(tensor.nbytes for tensor in states)
        while self._recent_bytes > TEXT_CACHE_BYTES:
            self._recent_bytes -= sum(t.nbytes for t in self._recent.popitem(last=False)[1])
        return states


def as_floats(clip: Tensor) -> Tensor:
    return clip / 127.5 - 1 if clip.dtype == torch.uint8 else clip
