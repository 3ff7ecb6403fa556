"""A rank's piece of a globally named tensor: the unit that is loaded, updated and saved."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Shard:
    local: Tensor
    shape: tuple[int, ...]  # of the whole tensor
    offset: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "Shard":
        """A view of a plain or distributed tensor, sharing its memory."""
        if not is_distributed(tensor):
            return cls(tensor.detach(), tuple(tensor.shape), (0,) * tensor.ndim)
        distributed: Any = tensor
        (chunk,) = distributed.__create_chunk_list__()
        return cls(local(tensor), tuple(tensor.shape), tuple(chunk.offsets))

    @property
    def index(self) -> tuple[slice, ...]:
        """Selects this piece from the whole tensor."""
        sizes = zip(self.offset, self.local.shape, strict=True)
        return tuple(slice(start, start + size) for start, size in sizes)

    def like(self, tensor: Tensor) -> "Shard":
        """Other values at the same place."""
        return replace(self, local=tensor)


def is_distributed(tensor: Tensor) -> bool:
    return hasattr(tensor, "placements")  # importing DTensor to ask would cost a second


def local(tensor: Any) -> Tensor:
    with torch.no_grad():
        return (tensor.to_local() if is_distributed(tensor) else tensor).detach()
