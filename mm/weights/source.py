"""What any source of weights offers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from mm.device.cpu import HOST
from mm.weights.quantization import Format
from mm.weights.shards import Shard


class WeightSource(ABC):
    """Named tensors, read one at a time. Opening a source checks it."""

    @abstractmethod
    def read(self, shards: Mapping[str, Shard]) -> None:
        """Set each shard to its slice of the tensor of that name."""

    def rows(self, name: str, shape: Sequence[int], which: slice = slice(None)) -> Tensor:
        """Consecutive rows of a matrix of this shape, in fp32 on the host."""
        start, stop, _ = which.indices(shape[0])
        rows = torch.empty(stop - start, shape[1], device=HOST)
        self.read({name: Shard(rows, tuple(shape), (start, 0))})
        return rows

    def packed(self, name: str, format: Format) -> Tensor | None:
        """The whole matrix as it is stored, if that is in this very format."""
        return None

    def column_scales(self, name: str) -> Tensor:
        """Those of a matrix that it gives packed, in a format that has them."""
        raise NotImplementedError
