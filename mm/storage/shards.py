"""A rank's piece of a globally named tensor: the unit that is loaded, updated and saved."""

from collections.abc import Callable, Mapping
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


Fill = Callable[[Mapping[str, Shard]], None]  # sets the values of shards, by their names


def is_distributed(tensor: Tensor) -> bool:
    return hasattr(tensor, "placements")  # importing DTensor to ask would cost a second


def local(tensor: Any) -> Tensor:
    with torch.no_grad():
        return (tensor.to_local() if is_distributed(tensor) else tensor).detach()


def named_weights(module: torch.nn.Module, prefix: str = "") -> dict[str, torch.nn.Parameter]:
    """By global name, which leaves out what peft's wrappers add."""
    return {
        prefix + name.replace(".base_layer.", ".").replace(".default.", "."): weight
        for name, weight in module.named_parameters()
    }


def shards_of(module: torch.nn.Module, prefix: str = "") -> dict[str, Shard]:
    return {name: Shard.of(weight) for name, weight in named_weights(module, prefix).items()}
