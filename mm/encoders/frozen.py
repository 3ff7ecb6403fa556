"""The frozen parts together: clips and captions in, features out."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from cachetools import LRUCache
from PIL import Image
from torch import Tensor

from mm.common.files import MIB
from mm.device import current
from mm.device.cpu import HOST
from mm.encoders.autoencoders.base import Autoencoder
from mm.encoders.image import ClipVision
from mm.encoders.text.base import TextEncoder
from mm.nn.features import Latents

TEXT_CACHE_BYTES = 64 * MIB


class Encoders:
    """Deliberately not a module, so `train()`, optimizers and checkpoints never reach it."""

    def __init__(
        self, ae: Autoencoder | None, text: list[TextEncoder], image: ClipVision | None = None
    ) -> None:
        self.ae, self.text, self.image = ae, text, image
        # Small datasets repeat their captions, and dropout repeats the empty one.
        self._recent = LRUCache[str, tuple[Tensor, ...]](
            TEXT_CACHE_BYTES, lambda states: sum(tensor.nbytes for tensor in states)
        )
        self._offloaded = False

    def offload(self) -> None:
        """From now on, keep the weights on the host except inside `on_device`."""
        self._offloaded = True
        self._move_to(HOST)
        current().release_memory()

    @contextmanager
    def on_device(self, text: bool = True) -> Iterator[None]:
        """Without `text`, offloaded text encoders stay on the host."""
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
    def encode_clip(self, clip: Tensor) -> Latents:
        """[3, T, H, W], as floats in -1..1 or as bytes."""
        assert self.ae is not None, "this model was built without its autoencoder"
        with current().autocast(torch.float32):
            return self.ae.encode(as_floats(current().upload(clip)))

    @torch.no_grad()
    def encode_image(self, picture: Image.Image) -> Tensor:
        assert self.image is not None, "this model has no image encoder"
        with current().autocast(torch.float32):
            return self.image.encode(picture)

    @torch.no_grad()
    def encode_caption(self, caption: str) -> tuple[Tensor, ...]:
        assert self.text, "this model was built without its text encoders"
        if (states := self._recent.get(caption)) is None:
            with current().autocast(torch.float32):
                states = tuple(encoder.encode(caption) for encoder in self.text)
            with suppress(ValueError):  # larger than the whole cache
                self._recent[caption] = states
        return states


def as_floats(clip: Tensor) -> Tensor:
    return clip / 127.5 - 1 if clip.dtype == torch.uint8 else clip
