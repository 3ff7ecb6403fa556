"""Figures for a clip, from a few of its pictures. Pictures are [H, W, 3] bytes, and upright."""

from collections.abc import Sequence

import cv2
import numpy as np

from mm.media.span import Crop

_COARSE = (64, 36)  # averaging down to this removes grain
_EDGE_REACH = 8  # pixels
_FLAT_LEVELS = 8  # a picture with no larger step has no edges to judge
_THINNEST_BAR, _LOPSIDED, _LEAST_PICTURE = 0.01, 0.03, 0.25  # shares of a side


def _coarse(pictures: Sequence[np.ndarray]) -> np.ndarray:
    small = [cv2.resize(picture, _COARSE, interpolation=cv2.INTER_AREA) for picture in pictures]
    return np.stack(small).reshape(len(pictures), -1).astype(np.int16)


def light_and_motion(pictures: Sequence[np.ndarray]) -> tuple[float, float | None]:
    """The brightest place, in the darkest quarter of the pictures; and the usual largest change."""
    coarse = _coarse(pictures)
    brightness = float(np.sort(coarse.max(axis=1))[len(coarse) // 4])
    changes = np.abs(np.diff(coarse, axis=0)).max(axis=1)
    return brightness, float(np.median(changes)) if len(changes) else None


def blur(grey: np.ndarray) -> float:
    """The width of the sharpest edges, from 1 to 8 pixels, whatever the contrast.

    A ramp rises `width` times as much over 8 pixels as over one. Only the strongest steps count,
    so a sharp subject before a soft background is sharp.
    """
    if min(grey.shape) <= 2 * _EDGE_REACH:
        return 1.0

    def strongest(reach: int) -> float:
        counts = sum(
            cv2.calcHist([cv2.absdiff(later, earlier)], [0], None, [256], [0, 256]).ravel()
            for later, earlier in (
                (grey[reach::2], grey[:-reach:2]),
                (grey[::2, reach:], grey[::2, :-reach]),
            )
        )
        above = np.cumsum(np.asarray(counts)[::-1])
        taken = np.diff(np.minimum(above, above[-1] / 1000), prepend=0)
        return float(taken @ np.arange(255, -1, -1) / taken.sum())

    wide = strongest(_EDGE_REACH)
    return wide / max(strongest(1), 1e-9) if wide > _FLAT_LEVELS else 1.0


def dark_margins(
    greys: Sequence[np.ndarray], level: float, size: tuple[int, int]
) -> tuple[Crop, Crop]:
    """What is left of a file of this size without all dark margins, and without black bars.

    Bars, unlike a dark scene, are equal on two sides and end at a straight edge.
    """
    lit = np.stack(greys) >= level
    (left, right), across = _lit_range(lit.mean(axis=(0, 1)), size[1])
    (top, bottom), down = _lit_range(lit.mean(axis=(0, 2)), size[0])
    sides = (left, right) if across else (0, size[1])
    ends = (top, bottom) if down else (0, size[0])
    return Crop(left, right, top, bottom), Crop(*sides, *ends)


def _lit_range(shares: np.ndarray, side: int) -> tuple[tuple[int, int], bool]:
    """From each line's share of lit pixels: the lit range in the file's pixels, and whether bars
    bound it."""
    count, lines = len(shares), np.flatnonzero(shares > 0.005)
    if not len(lines):
        return (side // 2, side // 2), False
    first, stop = int(lines[0]), int(lines[-1]) + 1
    inside = shares[first:stop]
    barred = (
        min(first, count - stop) >= max(2, _THINNEST_BAR * count)
        and abs(first - (count - stop)) <= _LOPSIDED * count
        and stop - first >= _LEAST_PICTURE * count
        and min(inside[:3].max(), inside[-3:].max()) >= max(0.15, np.median(inside) / 2)
    )
    if barred:  # scaling and compression make the line at an edge part bar
        first, stop = first + 1, stop - 1
    return (-(-first * side // count), stop * side // count), bool(barred)
