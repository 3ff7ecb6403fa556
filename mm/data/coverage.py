"""How much of the footage is trained on."""

from typing import NamedTuple

import numpy as np

LONG_SECONDS = 60  # a file that is longer is footage, and no longer one clip


class Coverage(NamedTuple):
    used: float  # seconds
    total: float

    def __str__(self) -> str:
        share = self.used / self.total
        percent = f"{share:.0%}" if share >= 0.01 else f"{share:.2%}"
        return f"{percent} of the footage is used ({clock(self.used)} of {clock(self.total)})"


def clock(seconds: float) -> str:
    if seconds < 600:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 36_000 else f"{seconds / 3600:.0f} h"


def coverage(
    files: np.ndarray, lengths: np.ndarray, rows: np.ndarray, starts: np.ndarray, ends: np.ndarray
) -> Coverage:
    """`files` and `lengths` have a value for each row, and the others one for each clip.

    A file counts once, and so does a moment that is in two clips.
    """
    unique, file_of = np.unique(files, return_inverse=True)
    np.maximum.at(longest := np.zeros(len(unique)), file_of, lengths)
    offsets = (np.cumsum(longest) - longest)[file_of[rows]]  # the files, end to end
    order = np.argsort(starts + offsets)
    starts, ends = (starts + offsets)[order], np.maximum.accumulate((ends + offsets)[order])
    starts[1:] = np.maximum(starts[1:], ends[:-1])
    return Coverage(float((ends - starts).sum()), float(longest.sum()))
