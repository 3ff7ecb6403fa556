"""Pairs of a chosen and a rejected clip. A listing has them in rows 2i and 2i + 1."""

from collections.abc import Mapping, Sequence

import numpy as np

from mm.config.values import Shape
from mm.data import buckets
from mm.data.listing import Listing


def aligned(
    rows: np.ndarray, alone: np.ndarray, facts: np.ndarray, shapes: Sequence[Shape], rate: float
) -> tuple[np.ndarray, np.ndarray, dict[int, str]]:
    """Each row's bucket and length, which both of a pair share, and the rows that cannot.

    The bucket is for the chosen clip's proportions and the shorter length. Where there is none, a
    row keeps the one that it has `alone`, so that the message is about the right file.
    """
    length, other = facts[rows, 2], facts[rows ^ 1, 2]
    both, seconds = np.isin(rows ^ 1, rows), np.minimum(length, other)
    unlike = both & ((length == 0) != (other == 0))
    height, width = facts[rows & ~1, :2].T
    shared = buckets.NONE * np.ones(len(rows), int)
    shared[both] = buckets.assign(shapes, height[both], width[both], seconds[both], rate)
    errors = dict.fromkeys(rows[unlike].tolist(), "bad pair: it has a still and a video")
    return np.where(shared == buckets.NONE, alone, shared), seconds, errors


def without_partners(errors: Mapping[int, str], listing: Listing) -> dict[int, str]:
    """Why the other clip of each broken pair is skipped too."""
    return {
        row ^ 1: f"bad pair: its other clip, {listing[row].media.name}, is unusable"
        for row in errors
        if row ^ 1 not in errors
    }
