"""Moving pictures of any kind, and the choice of a sample's frames by their times."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

import numpy as np
from av import VideoFrame

from mm.media.base import TIME_SLACK, ClipError, Framing, Media, too_short
from mm.media.colour import Converter
from mm.media.span import Span

_TYPED_SLACK = 0.02  # seconds by which an end that someone rounded may overshoot a frame


class Timed(NamedTuple):
    time: float  # seconds after the first frame
    duration: float
    frame: VideoFrame


class Footage(ABC):
    """An open video, animated image or folder of frames."""

    first: VideoFrame
    converter: Converter
    revision = 0  # see `Facts`

    @abstractmethod
    def frames_from(self, start: float) -> Iterator[Timed]:
        """Frames in order, from one that is shown at or before `start`."""

    @abstractmethod
    def seconds(self) -> float:
        """The duration. Zero for a single frame."""

    @abstractmethod
    def times(self) -> np.ndarray:
        """When each frame is shown."""

    def frame_rate(self) -> float:
        return len(self.times()) / seconds if (seconds := self.seconds()) else 0.0


def before_end(frames: Iterator[Timed], span: Span) -> Iterator[Timed]:
    """The frame at a span's end belongs to what follows, which is often another shot."""
    return takewhile(lambda f: f.time + min(f.duration / 2, _TYPED_SLACK) < span.end, frames)


def read_footage(footage: Footage, media: Media, framing: Framing) -> np.ndarray:
    """[T, H, W, 3] bytes. Only two decoded frames are held at a time."""
    planes = np.empty((3, framing.frames, framing.height, framing.width), np.uint8)
    clip = planes.transpose(1, 2, 3, 0)  # as the scaler gives it, and as the models take it
    start = media.span.start + framing.start
    frames = footage.frames_from(start)
    shown, upcoming, converted = next(frames), None, None
    frames = before_end(frames, media.span)
    for index in range(framing.frames):
        time = start + index / framing.fps
        while shown.time < time - TIME_SLACK and (upcoming := upcoming or next(frames, None)):
            # The nearest frame; but a still of variable rate holds until its successor is due.
            if upcoming.time - time > min(time - shown.time, 0.5 / framing.fps) - 1e-9:
                break
            shown, upcoming = upcoming, None
        end = shown.time + shown.duration + (_TYPED_SLACK if media.span.end < np.inf else 0)
        if upcoming is None and time > max(shown.time + TIME_SLACK, end - TIME_SLACK):
            raise ClipError(media.name, too_short(end - start, framing.frames, framing.fps))
        if shown.frame.is_corrupt:
            raise ClipError(media.name, f"its frame at {shown.time:.2f} s is damaged")
        if shown is not converted:
            picture = footage.converter.convert(shown.frame, framing, media.span.crop)
        clip[index], converted = picture, shown
    return clip
