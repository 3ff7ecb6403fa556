"""Footage that Pillow reads: animated WebP, PNG and AVIF, and folders of frames."""

import re
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path

import numpy as np
from av import VideoFrame
from PIL import Image, ImageSequence

from mm.common.errors import first_line
from mm.media.base import IMAGE_SUFFIXES, TIME_SLACK, ClipError, Media, suffix_of
from mm.media.colour import Converter
from mm.media.frames import Footage, Timed
from mm.media.images import open_image, upright
from mm.media.masks import MaskStyle

_UNSTATED_MS = 100  # how long browsers show a frame whose delay is zero


def is_animated(image: Image.Image) -> bool:
    """The pages of a TIFF, and the extra pictures in a phone's JPEG, are not frames."""
    return image.format in ("WEBP", "PNG", "AVIF", "GIF") and getattr(image, "is_animated", False)


def _as_frame(image: Image.Image) -> VideoFrame:
    return VideoFrame.from_ndarray(np.asarray(image), "rgb24")


class Animation(Footage):
    def __init__(self, image: Image.Image, mask: MaskStyle | None = None) -> None:
        self._image, self._mask = image, mask
        self.first = next(self.frames_from(0)).frame
        self.converter = Converter(self.first, 1)

    def _durations(self) -> Iterator[float]:
        """Moves the image to each frame in turn."""
        for index, image in enumerate(ImageSequence.Iterator(self._image)):
            image.load()  # WebP tells a frame's delay only then
            if index or not image.info.get("default_image"):  # a PNG's picture for old viewers
                yield (image.info.get("duration") or _UNSTATED_MS) / 1000

    def frames_from(self, start: float) -> Iterator[Timed]:
        time, shown = 0.0, False
        for duration in self._durations():
            if shown := time + duration > start + TIME_SLACK:
                yield Timed(time, duration, _as_frame(upright(self._image, self._mask)))
            time += duration
        if not shown:
            yield Timed(time - duration, duration, _as_frame(upright(self._image, self._mask)))

    def seconds(self) -> float:
        return sum(self._durations())

    def times(self) -> np.ndarray:
        return np.array([0, *accumulate(self._durations())][:-1])


def frame_files(media: Media) -> list[Path]:
    """The folder's images, with 2.png before 10.png."""

    def numbered(path: Path) -> list[str | int]:
        pieces = re.split(r"([0-9]+)", path.name.lower())
        return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)]

    try:
        paths = sorted(path for path in Path(media.path).iterdir() if path.name[0] != ".")
    except OSError as error:
        raise ClipError(media.name, f"it cannot be listed ({first_line(error)})") from None
    if not (images := [path for path in paths if suffix_of(path.name) in IMAGE_SUFFIXES]):
        raise ClipError(media.name, "it is a folder with no images in it")
    return sorted(images, key=numbered)


class FrameFolder(Footage):
    def __init__(self, media: Media, mask: MaskStyle | None = None) -> None:
        self._media, self._files, self._mask = media, frame_files(media), mask
        self.first = self._read(self._files[0])
        self.converter = Converter(self.first, 1)

    def _read(self, path: Path) -> VideoFrame:
        try:
            return _as_frame(open_image(Media(str(path)), self._mask))
        except ClipError as error:
            raise ClipError(self._media.name, f"bad frame: {path.name}: {error.reason}") from None

    def frames_from(self, start: float) -> Iterator[Timed]:
        rate, count = self._media.rate, len(self._files)
        for index in range(min(int(start * rate), count - 1), count):
            frame = self._read(self._files[index])
            if (frame.height, frame.width) != (self.first.height, self.first.width):
                reason = f"bad frame: {self._files[index].name} has another size than the first"
                raise ClipError(self._media.name, reason)
            yield Timed(index / rate, 1 / rate, frame)

    def seconds(self) -> float:
        return len(self._files) / self._media.rate if len(self._files) > 1 else 0.0

    def times(self) -> np.ndarray:
        return np.arange(len(self._files)) / self._media.rate
