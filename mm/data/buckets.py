"""Which shape each clip trains at."""

import math
from collections.abc import Sequence

import numpy as np

from mm.config.data import DataConfig
from mm.config.values import MAX_SIDE, Shape
from mm.media.base import TIME_SLACK

NONE = -1
_SAME_ASPECT = 0.1  # in log ratio: buckets this close in proportions compete on length instead
_SIZES, _LENGTHS = 8, 4  # at most, of automatic buckets. Each shape is compiled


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


def automatic(
    config: DataConfig, height: np.ndarray, width: np.ndarray, seconds: np.ndarray
) -> list[Shape]:
    """A few sizes and lengths that suit these clips, within the config's area and frames.

    `auto_size` keeps the config's length, and `auto_length` its size.
    """
    if not len(seconds):
        return config.shapes
    most, rows, columns = config.shapes[0]
    step, *sides = config.multiples
    lengths = [most]
    if config.buckets != "auto_size":
        available = np.ceil((seconds - TIME_SLACK) * config.rate).clip(1, most).astype(np.int64)
        available -= (available - config.first_frames) % step
        if config.datasets and all(dataset.every_length for dataset in config.datasets):
            lengths = np.unique(available[available > 1])[::-1].tolist() or [most]
        else:
            lengths = _lengths(available) or [most]
    sizes = [(rows, columns)]
    if config.buckets != "auto_length":
        sizes = _sizes(np.log(width / height), height * width, rows * columns, sides)
    return [(frames, *size) for size in sizes for frames in lengths]


def _lengths(frames: np.ndarray) -> list[int]:
    """The shortest, so that no clip is lost, and then those that add the most frames."""
    values, counts = np.unique(frames[frames > 1], return_counts=True)
    chosen = values[:1].tolist()

    def used(more: int) -> int:
        ladder = np.sort([*chosen, more])
        return int(counts @ ladder[np.searchsorted(ladder, values, "right") - 1])

    while len(chosen) < min(_LENGTHS, len(values)):
        chosen.append(max((value for value in values.tolist() if value not in chosen), key=used))
    return sorted(chosen, reverse=True)


def _sizes(
    aspect: np.ndarray, area: np.ndarray, limit: int, sides: Sequence[int]
) -> list[tuple[int, int]]:
    """The commonest proportions first. Each also stands for those near it."""
    sizes: list[tuple[int, int]] = []
    while len(aspect) and len(sizes) < _SIZES:
        values, counts = np.unique(aspect.round(2), return_counts=True)
        near = np.abs(aspect - (usual := values[counts.argmax()])) <= _SAME_ASPECT
        sizes.append(_size(usual, min(limit, float(np.median(area[near]))), sides))
        aspect, area = aspect[~near], area[~near]
    return list(dict.fromkeys(sizes))


def _size(aspect: float, area: float, sides: Sequence[int]) -> tuple[int, int]:
    """Within the area, with a percent of the proportions worth three of the area."""
    heights, widths = np.meshgrid(*(np.arange(side, MAX_SIDE + 1, side) for side in sides))
    fits = heights * widths <= max(area, math.prod(sides))
    heights, widths = heights[fits], widths[fits]
    best = np.argmax(np.log(heights * widths) - 3 * np.abs(np.log(widths / heights) - aspect))
    return int(heights[best]), int(widths[best])
