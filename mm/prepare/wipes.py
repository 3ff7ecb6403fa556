"""Finding wipes, in which a straight edge crosses the picture and uncovers another shot.

Each line of the picture has a cut of its own, a moment after its neighbour's. Where a thing passes
or the camera pans, a line goes on changing or changes back.
"""

import cv2
import numpy as np

from mm.prepare.shapes import USUAL_DEVIATION, correlation, inside_bars, shapes_of

_STEP = 2  # frames, within which the edge crosses a line
_GAPS = np.ones((1, 5), np.uint8)  # Lines that look alike in both shots show no cut.
_LEAST_CROSSED, _LEAST_CLEAN, _MOST_AT_ONCE = 0.85, 0.7, 0.7  # of the lines
_IN_ORDER = 0.85  # the correlation of the lines' places with the times of their cuts
_UNRELATED = 0.45  # the two shots' correlation is below this
_BLANK = 2.0  # A picture with a smaller deviation shows nothing.


def first_wipe(greys: list[np.ndarray], ratio: float, contrast: float) -> tuple[int, int] | None:
    """The last frame before it and the first frame after it."""
    if len(greys) <= 3 * _STEP:
        return None
    pictures = inside_bars(greys)
    change = np.abs(pictures[_STEP:] - pictures[:-_STEP])
    least = contrast * pictures.std() / USUAL_DEVIATION
    found = []
    for axis in (1, 2):
        lines = change.mean(axis)
        around = np.pad(lines, ((_STEP, _STEP), (0, 0)), "reflect")
        around = (around[: -2 * _STEP] + around[2 * _STEP :]) / 2
        for first, last in _crossings(lines > np.maximum(ratio * around, least)):
            stays_changed = np.abs(pictures[last] - pictures[first]).mean(axis - 1) > least
            crossing = lines[first : last - _STEP + 1]
            is_crossed = stays_changed & _changes_once(crossing)
            if is_crossed.mean() < _LEAST_CLEAN or not _is_in_order(crossing[:, is_crossed]):
                continue
            if _are_two_shots(greys[first], greys[last]):
                found.append((first, last))
    return min(found, default=None)


def _crossings(has_cut: np.ndarray) -> list[tuple[int, int]]:
    """Of [steps, lines], the frames around each chain of cuts that runs through most lines."""
    count, chains = cv2.connectedComponents(cv2.dilate(has_cut.astype(np.uint8), _GAPS))
    found = []
    for number in range(1, count):
        chain = has_cut & (chains == number)
        is_gradual = chain.mean(axis=1).max() < _MOST_AT_ONCE
        if is_gradual and chain.any(axis=0).mean() >= _LEAST_CROSSED:
            steps = np.flatnonzero(chain.any(axis=1))
            found.append((int(steps[0]), int(steps[-1]) + _STEP))
    return found


def _changes_once(lines: np.ndarray) -> np.ndarray:
    """For each line, whether its large changes come together. In a pan, edge follows edge."""
    is_large = lines > lines.max(axis=0) / 2
    return len(lines) - is_large[::-1].argmax(axis=0) - is_large.argmax(axis=0) <= 2 * _STEP


def _is_in_order(lines: np.ndarray) -> bool:
    """Whether the lines change one after another, from either side."""
    steps = lines.argmax(axis=0)
    return bool(np.ptp(steps) and abs(np.corrcoef(steps, np.arange(len(steps)))[0, 1]) > _IN_ORDER)


def _are_two_shots(*greys: np.ndarray) -> bool:
    shapes = shapes_of(greys)
    return bool(shapes.std(axis=(1, 2)).min() > _BLANK and correlation(*shapes) < _UNRELATED)
