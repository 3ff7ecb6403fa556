"""All that decides the states which the text encoders give."""

import hashlib
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from mm.device import current
from mm.encoders.frozen import Encoders
from mm.encoders.text.base import TextEncoder

States = tuple[Tensor, ...]  # of one prompt, by encoder


class TextAdapters(Protocol):
    """Changes that lie on the text encoders for one prompt."""

    @property
    def key(self) -> Hashable:
        """It is equal for adapters that make the same changes."""

    def on(self, encoders: Sequence[TextEncoder]) -> AbstractContextManager[None]: ...


@dataclass(frozen=True, eq=False)
class Prompt:
    text: str
    pictures: Tensor | None = None  # from a conditioner, for an encoder that reads them too
    adapters: TextAdapters | None = None

    @property
    def is_plain(self) -> bool:
        return self.pictures is None and self.adapters is None

    @cached_property
    def key(self) -> Hashable:
        """It is equal for prompts that get the same states."""
        pictures = None if self.pictures is None else tensor_digest(self.pictures)
        return self.text, pictures, self.adapters.key if self.adapters else None

    @torch.no_grad()
    def encode(self, encoders: Encoders) -> States:
        """The encoders must be on the device."""
        if not self.adapters:
            return encoders.encode_caption(self.text, self.pictures)
        with current().autocast(torch.float32), self.adapters.on(encoders.text):
            # `Encoders` remembers captions for training, so it must not see these states.
            return tuple(encoder.encode(self.text, self.pictures) for encoder in encoders.text)


def tensor_digest(tensor: Tensor) -> str:
    """Of its shape, dtype and values. A clip passes through the host one frame at a time."""
    digest = hashlib.sha256(repr((tensor.shape, tensor.dtype)).encode())
    for piece in tensor.unbind(1) if tensor.ndim == 4 else [tensor]:
        digest.update(piece.contiguous().flatten().view(torch.uint8).numpy(force=True).data)
    return digest.hexdigest()
