"""How a control or a mask lines up with the clip that it was made from, in time and in size.

Tools write one frame for each that they read, often at a rate of their own, and round sizes.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from mm.media.base import TIME_SLACK
from mm.media.frames import Footage, Timed

_MULTIPLES = (8, 16, 32, 64)  # to which tools round a picture's sides
_MOST_STRETCH = 1.15  # 640x360 rounded down to 640x320 is within it
_EVEN_ROUNDING = 2  # pixels that a side can lose when it is scaled and made even
_LATENT_FRAMES = (4, 8)  # Tools cut a clip to one frame more than a multiple of these.
_SAME_TIME = 1e-5
_SHORTEST_FRAME = 0.01  # seconds
_DELAY_ROUNDING = 0.25  # of a frame


class Timing(NamedTuple):
    """When a file's frames are shown. Each field is a number, or an array for several files."""

    frames: Any = 0  # zero for a still
    period: Any = 0.0  # the mean time from one frame to the next
    unevenness: Any = 0.0  # the most by which a frame's time differs from that rhythm

    @classmethod
    def of(cls, times: np.ndarray) -> "Timing":
        if len(times) < 2:
            return cls()
        period = float(times[-1]) / (len(times) - 1)
        return cls(len(times), period, float(np.abs(times - period * np.arange(len(times))).max()))

    def drift_from(self, clip: "Timing") -> Any:
        """A bound on the seconds between its frame i and the clip's."""
        return abs(self.period - clip.period) * self.frames + self.unevenness + clip.unevenness

    def is_frame_for_frame(self, clip: "Timing") -> Any:
        """Whether it has a frame for each of the clip's, and was not resampled to its own rate."""
        with np.errstate(divide="ignore", invalid="ignore"):
            resampled = np.divide(clip.frames * clip.period, self.period)
            fits_time = _is_left_of(self.frames, np.floor(resampled))
            fits_time |= _is_left_of(self.frames, np.ceil(resampled))
        # Too long to be resampled, it has as many frames as a model takes: the first, or all.
        is_for_model = self.frames % min(_LATENT_FRAMES) == 1
        is_for_model &= self.frames > resampled + max(_LATENT_FRAMES)
        is_for_model &= self.frames < clip.frames + max(_LATENT_FRAMES)
        fits_count = is_for_model | _is_left_of(self.frames, clip.frames)
        fits_count &= np.logical_not(fits_time)
        return ((self.frames == clip.frames) | fits_count) & (self.frames > 0) & (clip.frames > 0)

    def needs_clock_of(self, clip: "Timing", is_folder: Any = False) -> Any:
        """Whether its frames belong at the times of the clip's, and not at their own."""
        follows = self.is_frame_for_frame(clip) | (is_folder & (self.frames * clip.frames > 0))
        return follows & (self.drift_from(clip) > _SAME_TIME)


def with_repeats(times: np.ndarray, seconds: float) -> np.ndarray:
    """The times with each long frame split up, if all last a multiple of the shortest."""
    durations = np.diff(times, append=seconds)
    multiples = durations / max(durations.min(), _SHORTEST_FRAME)
    counts = multiples.round().clip(1).astype(int)
    if counts.max() == 1 or np.abs(multiples - counts).max() > _DELAY_ROUNDING:
        return times
    periods = np.repeat(durations / counts, counts)
    return np.cumsum(periods) - periods


def _is_left_of(count: Any, whole: Any) -> Any:
    """Whether a tool that read `whole` frames may have written `count`."""
    fits = np.abs(count - whole) <= 1
    for multiple in _LATENT_FRAMES:
        fits |= count == (whole - 1) // multiple * multiple + 1
    return fits


class Retimed(Footage):
    """Footage whose frame i is shown when a clip's frame i is."""

    def __init__(
        self, footage: Footage, stored_times: np.ndarray, own_times: np.ndarray, times: np.ndarray
    ) -> None:
        """`own_times` count the repeats of its stored frames too, and `times` are the clip's."""
        self.first, self.converter = footage.first, footage.converter
        self._footage, self._own_times = footage, own_times
        self._stored_times = stored_times
        self._firsts = [*np.searchsorted(own_times, stored_times - _SAME_TIME), len(own_times)]
        self._times = times[: len(own_times)]
        # If it has a frame for the clip's last one, the clip alone decides when that ends.
        self._ends = np.append(times[1:], np.inf)[: len(own_times)]

    def frames_from(self, start: float) -> Iterator[Timed]:
        first = max(0, int(np.searchsorted(self._times, start, "right")) - 1)
        for timed in self._footage.frames_from(float(self._own_times[first])):
            after = np.searchsorted(self._stored_times, timed.time + TIME_SLACK / 2, "right")
            stored = max(0, int(after) - 1)
            for index in range(self._firsts[stored], self._firsts[stored + 1]):
                if index >= len(self._times):
                    return
                time = float(self._times[index])
                yield Timed(time, float(self._ends[index]) - time, timed.frame)

    def seconds(self) -> float:
        return float(self._times[-1]) + Timing.of(self._times).period

    def times(self) -> np.ndarray:
        return self._times


def is_askew(size: Any, clip: Any) -> Any:
    """Whether their proportions differ. Each is a height and a width, or an array of each."""
    with np.errstate(divide="ignore", invalid="ignore"):
        stretch = np.divide(size[0] * clip[1], size[1] * clip[0])
        return np.abs(stretch - 1) > _EVEN_ROUNDING / np.min([*size[:2], *clip[:2]], axis=0)


def stretch_to(size: Sequence[float], clip: Sequence[float]) -> float | None:
    """By how much to widen a picture to the clip's proportions. None if rounding is not why."""
    if not (size[0] and clip[0] and is_askew(size, clip)):
        return 1.0
    stretch = size[0] * clip[1] / (size[1] * clip[0])
    # The clip too may have come through imageio, which rounds to 16.
    rounded = _is_rounded(size, clip, _MULTIPLES) or _is_rounded(clip, size, (16,))
    return stretch if rounded and 1 / _MOST_STRETCH < stretch < _MOST_STRETCH else None


def _is_rounded(size: Sequence[float], source: Sequence[float], multiples: Sequence[int]) -> bool:
    """Whether some scaling of the source, with each side rounded up or down, gives this size."""
    sides = list(zip(size[:2], source[:2], strict=True))
    return any(
        max((side - multiple) / whole for side, whole in sides)
        < min((side + multiple) / whole for side, whole in sides)
        for multiple in multiples
        if not (size[0] % multiple or size[1] % multiple)
    )
