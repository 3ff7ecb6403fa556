"""Canny edges, with one set of thresholds for a clip and hysteresis from frame to frame."""

from collections.abc import Iterator

import cv2
import numpy as np

from mm.prepare import previews
from mm.prepare.pictures import Picture, Pictures

_LEAST_CONTRAST = 32  # levels. Below it, more gain would bring out only noise
_GAIN = 4  # so that gradients keep two more bits as integers
# Gradients, with the clip's contrast at 255. An edge begins at the highest, goes on in the next
# frame at the middle one, and extends along its line at the lowest.
_THRESHOLDS = (45, 70, 110)


def edges(pictures: Pictures) -> Iterator[tuple[Picture, np.ndarray]]:
    """White lines on black. One gain serves the whole clip, so dim footage has them too."""
    small = Pictures(pictures.media, previews.AREA)
    contrast = max(np.ptp(np.percentile(picture.pixels, [0.1, 99.9])) for picture in small)
    gain = _GAIN * 255 / max(contrast, _LEAST_CONTRAST)
    before = np.False_
    for picture in pictures:
        smooth = cv2.GaussianBlur(picture.pixels.astype(np.float32), (0, 0), 1.2)
        dx, dy = (
            cv2.Sobel(smooth, cv2.CV_32F, *order, scale=gain).clip(-20000, 20000).astype(np.int16)
            for order in ((1, 0), (0, 1))
        )
        weak, middling, strong = (
            cv2.Canny(dx, dy, _GAIN * least, _GAIN * least, L2gradient=True)
            for least in _THRESHOLDS
        )
        count, lines = cv2.connectedComponents(weak)
        levels = np.zeros(count, np.uint8)
        levels[lines[(strong > 0) | ((middling > 0) & before)]] = 255
        drawn = levels[lines]
        before = cv2.dilate(drawn, np.ones((3, 3), np.uint8)) > 0
        yield picture, drawn
