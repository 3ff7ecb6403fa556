"""Every frame of one clip, and a grey file that lines up with them in training."""

from collections.abc import Iterable, Iterator
from fractions import Fraction
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mm.media.base import TIME_SLACK, Framing, Media
from mm.media.clips import open_footage, read_frames
from mm.media.excerpts import Excerpt, write_still, write_video
from mm.media.frames import Timed, before_end
from mm.media.probing import probe, probe_whole
from mm.media.span import Crop, Span
from mm.media.video import Video
from mm.prepare import previews

MODEL_AREA = 960 * 540  # the most pixels of a frame that a model is given
_BLEED = 2  # pixels beyond the crop that are filled, since training rounds the crop its own way


class Picture(NamedTuple):
    time: float  # in its file
    duration: float
    pixels: np.ndarray  # [H, W, 3] bytes, upright and cropped


class Pictures:
    """Each pass decodes the clip again, so memory does not grow with its length."""

    def __init__(self, media: Media, area: int) -> None:
        self.media = media
        facts, whole = probe(media), probe_whole(media)[:2]
        self.is_still = not facts.seconds
        self.span = Span(facts.start, facts.start + facts.seconds)
        crop = media.span.crop or Crop(0, whole[1], 0, whole[0])
        height, width = previews.shrunk(whole, area * prod(whole) // prod(crop.size))
        # Video needs even sides.
        self.size = (height, width) if self.is_still else (height + height % 2, width + width % 2)
        self._part = crop.within(whole, self.size)
        self._excerpt = Excerpt(
            left=crop.left / whole[1],
            right=crop.right / whole[1],
            top=crop.top / whole[0],
            bottom=crop.bottom / whole[0],
        )

    def __iter__(self) -> Iterator[Picture]:
        if self.is_still:
            whole = read_frames(self.media.whole, Framing(1, *self.size, 1))[0]
            yield Picture(0, 0, np.ascontiguousarray(whole[self._part]))
            return
        with open_footage(self.media.whole) as footage:
            assert footage, "it has a length"

            def converted(timed: Timed, end: float = 0) -> Picture:
                pixels = footage.converter.scaled(timed.frame, self.size, self._part)
                duration = max(timed.duration, end - timed.time)
                return Picture(timed.time, duration, np.ascontiguousarray(pixels))

            frames = footage.frames_from(self.span.start)
            shown = next(frames)
            for upcoming in before_end(frames, self.span):
                if upcoming.time > self.span.start + TIME_SLACK:
                    yield converted(shown)
                shown = upcoming
            yield converted(shown, self.span.end)

    def write(self, path: Path, results: Iterable[tuple[Picture, np.ndarray]]) -> None:
        """As the whole picture, with black outside the crop, because training crops it."""
        frames = (
            (picture.time, picture.duration, self._uncropped(grey)) for picture, grey in results
        )
        if self.is_still:
            [(_, _, grey)] = frames
            write_still(path, grey, self._excerpt)
        else:
            write_video(path, frames, self._tick(), self._excerpt)

    def _uncropped(self, grey: np.ndarray) -> np.ndarray:
        margins = np.array(
            [(at.start, side - at.stop) for at, side in zip(self._part, self.size, strict=True)]
        )
        bleed = margins.clip(max=_BLEED)
        return np.pad(np.pad(grey, bleed, mode="edge"), margins - bleed)

    def _tick(self) -> Fraction:
        """The unit of the source's times."""
        if self.media.is_folder:
            return 1 / Fraction(self.media.rate).limit_denominator(1001)
        with open_footage(self.media.whole, threads=1) as footage:
            tick = footage.stream.time_base if isinstance(footage, Video) else None
        return tick or Fraction(1, 1000)
