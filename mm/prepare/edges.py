"""Canny edges, with one set of thresholds for a clip."""

from collections.abc import Iterator

import cv2
import numpy as np

from mm.prepare import previews
from mm.prepare.pictures import Picture, Pictures

_LEAST_CONTRAST = 32  # levels. Below it, more gain would bring out only noise
_GAIN = 4  # so that gradients keep two more bits as integers
# Gradients, with the clip's contrast at 255. An edge needs the higher somewhere along it.
_LOW, _HIGH = 45, 110


def edges(pictures: Pictures) -> Iterator[tuple[Picture, np.ndarray]]:
    """White lines on black. One gain serves the whole clip, so dim footage has them too."""
    small = Pictures(pictures.media, previews.AREA)
    contrast = max(np.ptp(np.percentile(picture.pixels, [0.1, 99.9])) for picture in small)
    gain = _GAIN * 255 / max(contrast, _LEAST_CONTRAST)
    for picture in pictures:
        smooth = cv2.GaussianBlur(picture.pixels.astype(np.float32), (0, 0), 1.2)
        dx, dy = (
            cv2.Sobel(smooth, cv2.CV_32F, *order, scale=gain).clip(-20000, 20000).astype(np.int16)
            for order in ((1, 0), (0, 1))
        )
        yield picture, cv2.Canny(dx, dy, _GAIN * _LOW, _GAIN * _HIGH, L2gradient=True)
