"""The shapes in small grey pictures, apart from their light. They tell one shot from another."""

from collections.abc import Sequence

import cv2
import numpy as np

COARSE = (32, 18)  # width and height, whatever the proportions
USUAL_DEVIATION = 45  # of a picture's levels
_SURROUNDINGS = (9, 9)
BAR_LEVEL = 24
_SHIFT = 2  # pixels


def shapes_of(greys: Sequence[np.ndarray]) -> np.ndarray:
    """[N, H, W]: each picture less its local mean, without the bars that all of them have."""
    pictures = inside_bars(greys)
    return np.stack([picture - cv2.blur(picture, _SURROUNDINGS) for picture in pictures])


def inside_bars(greys: Sequence[np.ndarray]) -> np.ndarray:
    stack = np.stack(greys)
    lit = stack.max(axis=0) >= BAR_LEVEL
    inside = stack[:, _between_bars(lit.any(axis=1)), _between_bars(lit.any(axis=0))]
    return inside.astype(np.float32)


def _between_bars(lit: np.ndarray) -> slice:
    """The line at a bar's edge is part bar, and so goes with it."""
    bar = min(int(lit.argmax()), int(lit[::-1].argmax()))
    if 0 < bar < 0.4 * len(lit):
        return slice(bar + 1, -bar - 1)
    return slice(None)


def likeness(first: np.ndarray, second: np.ndarray) -> float:
    """Near 1 for one picture in two lights, and near 0 for unrelated ones."""
    darker, brighter = sorted((first, second), key=np.mean)
    # With the brighter one's tones, the darker one is burnt out in the same places.
    matched = np.empty(darker.size, np.uint8)
    matched[np.argsort(darker, axis=None, kind="stable")] = np.sort(brighter, axis=None)
    return correlation(*shapes_of([matched.reshape(darker.shape), brighter]))


def correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Of two pictures' shapes, at the best small shift between them."""
    padded = np.pad(first, _SHIFT)
    best = cv2.matchTemplate(padded, second, cv2.TM_CCORR).max()
    return float(best / (cv2.norm(first) * cv2.norm(second) + 1e-6))
