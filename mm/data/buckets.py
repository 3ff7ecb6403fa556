"""Which shape each clip trains at."""

import math
from collections.abc import Sequence

import numpy as np

from mm.config.values import Shape
from mm.media.base import TIME_SLACK

NONE = -1
_SAME_ASPECT = 0.1  # in log ratio: buckets this close in proportions compete on length instead


def with_stills(shapes: Sequence[Shape]) -> list[Shape]:
    """Images use the one-frame buckets or, if there are none, one frame of each size."""
    if any(frames == 1 for frames, _, _ in shapes):
        return list(shapes)
    return list(dict.fromkeys([*shapes, *((1, height, width) for _, height, width in shapes)]))


def assign(
    shapes: Sequence[Shape], height: np.ndarray, width: np.ndarray, seconds: np.ndarray, fps: float
) -> np.ndarray:
    """Each clip's index into `shapes`, or `NONE` if it is too short for all of them.

    Of the buckets that a clip is long enough for, the nearest proportions win; then the most
    frames; then the largest size that needs no upscaling, or else the smallest.
    """
    only_stills = all(frames == 1 for frames, _, _ in shapes)
    aspect = np.log(width / height)

    def distance(shape: Shape) -> np.ndarray:
        if shape[0] == 1:  # a video that is too short must not quietly train as an image
            fits = (seconds == 0) | only_stills
        else:
            fits = (shape[0] - 1) / fps < seconds - TIME_SLACK
        return np.where(fits, np.abs(aspect - math.log(shape[2] / shape[1])), np.inf)

    nearest = np.full(len(aspect), np.inf)
    for shape in shapes:
        np.minimum(nearest, distance(shape), out=nearest)
    choice, best = np.full(len(aspect), NONE, np.int16), np.zeros(len(aspect))
    for index, shape in enumerate(shapes):
        frames, area = shape[0], shape[1] * shape[2]
        away = distance(shape)
        # Areas are below 1e8, so each term only breaks the ties of the one before it.
        score = frames * 1e9 + np.where(area <= height * width, area, -area) - away
        wins = (away < nearest + _SAME_ASPECT) & (score > best)
        choice[wins], best[wins] = index, score[wins]
    return choice
