"""The part of a file that is one clip: a stretch of time, and a rectangle."""

import math
from collections.abc import Sequence
from typing import NamedTuple


class Crop(NamedTuple):
    """In pixels of the picture as it is displayed. The order is Open-Sora-Plan's."""

    left: int
    right: int
    top: int
    bottom: int

    @property
    def size(self) -> tuple[int, int]:
        return self.bottom - self.top, self.right - self.left

    def within(self, size: Sequence[int], scaled: Sequence[int]) -> tuple[slice, slice]:
        """Its rows and columns once a picture of `size` is scaled: inwards, and at least one."""

        def lines(first: int, stop: int, axis: int) -> slice:
            first = min(-(-first * scaled[axis] // size[axis]), scaled[axis] - 1)
            return slice(first, max(first + 1, stop * scaled[axis] // size[axis]))

        return lines(self.top, self.bottom, 0), lines(self.left, self.right, 1)


class Span(NamedTuple):
    """Seconds after the file's first frame, up to but not including `end`.

    A frame count continues from the whole seconds before it, as in a timecode. Only the file can
    tell its time, so probing turns it into seconds.
    """

    start: float = 0.0
    end: float = math.inf
    crop: Crop | None = None
    start_frame: int | None = None
    end_frame: int | None = None

    @property
    def counts_frames(self) -> bool:
        return self.start_frame is not None or self.end_frame is not None

    @property
    def is_timed(self) -> bool:
        return self.start > 0 or self.end < math.inf or self.counts_frames

    def overlap(self, other: "Span") -> float:
        return min(self.end, other.end) - max(self.start, other.start)

    def __str__(self) -> str:
        """To put after the file's name. Empty for a whole file."""

        def place(seconds: float, frame: int | None) -> str:
            time = "the end" if seconds == math.inf else f"{round(seconds, 3):.10g} s"
            if frame is None:
                return time
            return f"{time} + frame {frame}" if seconds else f"frame {frame}"

        ends = place(self.start, self.start_frame), place(self.end, self.end_frame)
        parts = [" to ".join(ends)] if self.is_timed else []
        parts += [f"crop {list(self.crop)}"] if self.crop else []
        return f" ({', '.join(parts)})" if parts else ""


WHOLE = Span()
