"""What the layers of LoKr and DoRA are both built from."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


class _Weight(nn.Module):
    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape, device="meta"))


def for_each(adapters: Sequence[str], shape: Sequence[int]) -> Any:
    """An unfilled `weight` for each adapter, laid out as peft lays out a LoRA's factor."""
    return nn.ModuleDict({name: _Weight(shape) for name in adapters})


class Split:
    """How a linear layer is split over the ranks. This base is for one that is whole."""

    def my_rows(self, stored: Tensor) -> Tensor:
        """Of a parameter that is stored cut like the layer's outputs."""
        return stored

    def my_columns(self, stored: Tensor) -> Tensor:
        """Of a parameter that is stored cut like the layer's inputs."""
        return stored

    def over_inputs(self, partial: Tensor) -> Tensor:
        """A sum over all inputs, from the sum over this rank's. It has no gradient."""
        return partial

    def all_inputs(self, x: Tensor) -> Tensor:
        return x

    def for_my_outputs(self, whole: Tensor) -> Tensor:
        """Marks a value that all ranks hold, and from which each computes its own outputs."""
        return whole

    def my_outputs(self, whole: Tensor) -> Tensor:
        """This rank's share of the last axis."""
        return whole


_WHOLE = Split()


def split_of(layer: nn.Module) -> Split:
    return layer if isinstance(layer, Split) else _WHOLE
