"""Metrics that are averaged over the samples of one step or validation."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mm.common.errors import UserError
from mm.device import current
from mm.device.transfer import Transfer


class Means:
    """The names are fixed beforehand, since not every process sees every metric."""

    def __init__(self, metric_names: Sequence[str]) -> None:
        self._names = list(metric_names)
        self._sums = torch.zeros(len(metric_names), 2, device=current().torch_device)
        self._on_host: Tensor | None = None

    def add(self, name: str, total: Tensor | float, weight: float) -> None:
        if name not in self._names:
            raise UserError(f"The recipe records {name}, which its figures do not list.")
        sums = self._sums[self._names.index(name)]
        sums[0] += total.detach() if isinstance(total, Tensor) else total
        sums[1] += weight

    def close(self, sum_over_ranks: Callable[[Tensor], Tensor]) -> None:
        """Nothing more is added. The sums start for the host, so that `result` need not wait.

        The caller must wait for the device before it asks for that result.
        """
        if self._names:
            self._on_host = current().pinned_like(self._sums)
            # This holds up only the device's later work, and not the host.
            Transfer([self._on_host], [sum_over_ranks(self._sums)]).wait()

    def result(self, sum_over_ranks: Callable[[Tensor], Tensor]) -> dict[str, float]:
        """Each metric's mean over the samples that have it."""
        if not self._names:
            return {}
        sums = sum_over_ranks(self._sums) if self._on_host is None else self._on_host
        named = zip(self._names, sums.tolist(), strict=True)
        return {name: total / weight for name, (total, weight) in named if weight}
