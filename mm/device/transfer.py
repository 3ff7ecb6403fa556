"""Tensors that wait on the host, and their copies in flight."""

import math
from collections.abc import Callable, Sequence

from torch import Tensor

from mm.common.files import MIB
from mm.device import current

# torch rounds pinned memory up to a power of two, which would add half to a block or its input.
_PIECE_BYTES = 32 * MIB


class Transfer:
    """It keeps its tensors alive until the device's later work is ordered after it."""

    def __init__(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        self._wait: Callable[[], None] | None = None
        self._wait = current().copy_aside(targets, sources)
        self._tensors = [*targets, *sources]

    def wait(self) -> None:
        if wait := self._wait:
            wait()
            self._wait = None
            self._tensors = []

    __del__ = wait


class HostCopy:
    """Room on the host for a tensor of one dimension."""

    def __init__(self, like: Tensor) -> None:
        self._count = len(like)
        self._size = _PIECE_BYTES // like.element_size()
        self.pieces = [current().pinned_like(piece) for piece in self.split(like)]

    def split(self, tensor: Tensor) -> Sequence[Tensor]:
        return tensor[: self._count].split(self._size)

    def take(self, source: Tensor) -> Transfer:
        return Transfer(self.pieces, self.split(source))

    def give(self, target: Tensor) -> Transfer:
        return Transfer(self.split(target), self.pieces)


def host_bytes(size: float) -> int:
    """What a `HostCopy` of this many bytes takes."""
    whole, rest = divmod(math.ceil(size), _PIECE_BYTES)
    last_piece = 2 ** (rest - 1).bit_length() if rest else 0
    return whole * _PIECE_BYTES + last_piece
