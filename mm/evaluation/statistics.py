"""Figures with 95% intervals, and paired differences between them.

The unit of chance is a group: one prompt with all of its samples and its real clip. Errors come
from the jackknife, which leaves out each group in turn. Leaving the same group out of two models
pairs them.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

LEVEL = 0.95


class Estimate(NamedTuple):
    value: float
    left_out: np.ndarray  # the value without each group
    freedom: int  # degrees of it
    basis: str = ""  # estimates compare only where this is the same

    @property
    def margin(self) -> float | None:
        """Half of the interval. None if there are too few groups for one."""
        margin = self.margin_at(LEVEL)
        return None if math.isinf(margin) else margin

    def margin_at(self, level: float) -> float:
        """Half of the interval of that level, which is infinite if there are too few groups."""
        if self.freedom < 1 or not np.isfinite(self.left_out).all():
            return math.inf
        error = math.sqrt((len(self.left_out) - 1) * self.left_out.var())
        return t_quantile(self.freedom, level) * error

    @property
    def interval(self) -> list[float] | None:
        margin = self.margin
        return None if margin is None else [self.value - margin, self.value + margin]

    @property
    def within_noise(self) -> bool:
        """Whether zero is among its plausible values."""
        margin = self.margin
        return margin is None or abs(self.value) <= margin

    def minus(self, other: "Estimate") -> "Estimate | None":
        if self.basis != other.basis or len(self.left_out) != len(other.left_out):
            return None
        return self._replace(
            value=self.value - other.value, left_out=self.left_out - other.left_out
        )


def combined(function: Callable[..., np.ndarray], *estimates: Estimate) -> Estimate:
    """An elementwise function of estimates over the same groups."""
    values = function(*(np.append(estimate.left_out, estimate.value) for estimate in estimates))
    return Estimate(float(values[-1]), values[:-1], min(e.freedom for e in estimates))


@cache
def t_quantile(freedom: int, level: float = LEVEL) -> float:
    """Student's. With t = sqrt(freedom) tan(a), the density of a is cos(a) ^ (freedom - 1)."""
    edges = np.linspace(0, math.pi / 2, 20_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(level * mass[-1], mass, edges[1:]))


def mean(values: np.ndarray, groups: np.ndarray, basis: str = "") -> Estimate | None:
    """None unless there are values, and all are finite."""
    if not len(values) or not np.isfinite(values).all():
        return None
    places = np.unique(groups, return_inverse=True)[1]
    sums, counts = np.bincount(places, values), np.bincount(places)
    left_out = _ratio(sums.sum() - sums, counts.sum() - counts)
    return Estimate(float(sums.sum() / counts.sum()), left_out, len(sums) - 1, basis)


def energy_distance(
    across: np.ndarray,
    within: tuple[np.ndarray, np.ndarray],
    groups: tuple[np.ndarray, np.ndarray],
) -> Estimate | None:
    """2 E|X - Y| - E|X - X'| - E|Y - Y'|, from the distances across two sets and within each.

    Pairs from one group are left out, since they share a prompt. That makes it unbiased at any
    size: it is zero on average for two sets from one source, and so can be slightly negative.
    """
    (x, y), names = groups, np.unique(np.concatenate(groups))
    if (fewest := min(len(np.unique(group)) for group in groups)) < 2:
        return None

    values = 2 * _between_groups(across, x, y, names)
    values -= _between_groups(within[0], x, x, names) + _between_groups(within[1], y, y, names)
    return Estimate(float(values[-1]), values[:-1], fewest - 1)


def mean_over_pairs(
    values: np.ndarray, groups: np.ndarray, counted: np.ndarray | bool = True
) -> Estimate | None:
    """Of a square matrix, over the pairs from different groups that are `counted`."""
    names = np.unique(groups)
    means = _between_groups(values, groups, groups, names, counted)
    return (
        Estimate(float(means[-1]), means[:-1], len(names) - 1) if np.isfinite(means).all() else None
    )


def _between_groups(
    values: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
    names: np.ndarray,
    counted: np.ndarray | bool = True,
) -> np.ndarray:
    """The mean over pairs from different groups: without each group, and last with all of them."""

    def without_each(terms: np.ndarray) -> np.ndarray:
        lost = (names[:, None] == rows) @ terms.sum(1)
        lost += (names[:, None] == columns) @ terms.sum(0)
        return terms.sum() - np.append(lost, 0)

    apart = ((rows[:, None] != columns) & counted).astype(float)
    return _ratio(without_each(values * apart), without_each(apart))


def _ratio(sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return np.divide(sums, counts, out=np.full(len(sums), np.nan), where=counts > 0)
