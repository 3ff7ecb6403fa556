"""Figures that are averaged over the samples of one step or validation."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mm.common.errors import UserError
from mm.device import current


class Means:
    """The names are fixed beforehand, since not every process sees every figure."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = list(names)
        self._sums = torch.zeros(len(names), 2, device=current().torch_device)

    def add(self, name: str, total: Tensor | float, weight: float) -> None:
        if name not in self._names:
            raise UserError(f"The recipe records {name}, which its figures do not list.")
        sums = self._sums[self._names.index(name)]
        sums[0] += total.detach() if isinstance(total, Tensor) else total
        sums[1] += weight

    def figures(self, add_up: Callable[[Tensor], Tensor]) -> dict[str, float]:
        """Each is a mean over the samples that have it."""
        named = zip(self._names, add_up(self._sums).tolist() if self._names else (), strict=True)
        return {name: total / weight for name, (total, weight) in named if weight}
