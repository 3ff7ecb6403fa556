"""Finding cuts, in the same pass that decodes the frames for everything else.

A cut changes the picture several times as much as the frames around it do, either in its colours
or, for grey, flat and dim footage, in its light against the picture's own contrast.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import cv2
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter

from mm.media.frames import Timed
from mm.prepare.shapes import BAR_LEVEL, COARSE, USUAL_DEVIATION, likeness

TINY = (64, 36)  # width and height, whatever the proportions
_NEIGHBOURS = 2  # on each side, that a frame is compared with
# Animation holds each drawing for a few frames, and every new one would look like a cut.
_HELD_SECONDS, _HELD_SHARE, _HELD_LEVELS = 0.13, 0.25, (0.5, 2)
_JUMP = 2  # A change of over this many times the one before may be a cut.
_LEAST_DEVIATION = 6  # of a picture's levels
_FLASH_SECONDS, _FLASH_LEVELS, _FLASH_LEFT = 0.4, 6, 0.2
_WHITE, _MOSTLY, _SAME_SHOT = 225, 0.8, 0.4


@dataclass
class Seen:
    timed: Timed
    tiny: np.ndarray  # BGR, as it is stored: not yet upright
    grey: np.ndarray  # of size `COARSE`
    light: float
    is_new: bool = True  # it neither repeats a drawing nor belongs to a flash
    starts_shot: bool = False


@dataclass
class _Drawing:
    """A new picture with its repeats, and how it differs from the one before."""

    frames: list[Seen]
    colour_change: float = 0
    light_change: float = 0
    before: np.ndarray | None = None  # the grey picture, unless a flash lies between


class CutFinder:
    def __init__(self, ratio: float, contrast: float) -> None:
        self._ratio, self._contrast = ratio, contrast
        self._least_change = contrast

    def allow_for_bars(self, picture_share: float) -> None:
        """Bars do not change at a cut, and so dilute it."""
        self._least_change = self._contrast * picture_share

    def __call__(self, frames: Iterator[Timed]) -> Iterator[Seen]:
        """Each frame, as soon as those after it have told whether it starts a shot."""
        size = 2 * _NEIGHBOURS + 1
        window = deque((_Drawing([]) for _ in range(size)), maxlen=size)
        for drawing in _drawings(_marking_flashes(_shrunk(frames))):
            window.append(drawing)
            yield from self._judged(window)
        for _ in range(_NEIGHBOURS):
            window.append(_Drawing([]))
            yield from self._judged(window)

    def _judged(self, window: deque[_Drawing]) -> list[Seen]:
        middle = window[_NEIGHBOURS]
        frames, middle.frames = middle.frames, []  # so that the decoded frames are freed
        if middle.before is None:
            return frames
        others = [drawing for drawing in window if drawing is not middle and drawing.light_change]
        times = self._ratio / max(len(others), 1)
        colours_around = times * sum(drawing.colour_change for drawing in others)
        light_around = times * sum(drawing.light_change for drawing in others)
        frames[0].starts_shot = middle.colour_change >= max(colours_around, self._least_change) or (
            middle.light_change > light_around
            and _at_usual_contrast(middle.before, frames[0].grey) >= self._least_change
        )
        return frames


def _at_usual_contrast(before: np.ndarray, after: np.ndarray) -> float:
    """The change that these pictures would show with a usual contrast, and at one exposure."""
    change = after.astype(np.float32) - before
    changed = np.abs(change) > 1  # which leaves out bars
    if not changed.any():
        return 0.0
    deviation = max(before[changed].std(), after[changed].std(), _LEAST_DEVIATION)
    levels = np.abs(change[changed] - change[changed].mean()).sum() / change.size
    return float(levels * USUAL_DEVIATION / deviation)


def _shrunk(frames: Iterator[Timed]) -> Iterator[Seen]:
    scaler = VideoReformatter()
    for timed in frames:
        tiny = scaler.reformat(
            timed.frame, *TINY, "bgr24", interpolation=Interpolation.FAST_BILINEAR, threads=1
        ).to_ndarray()
        grey = cv2.cvtColor(tiny, cv2.COLOR_BGR2GRAY)
        grey = cv2.resize(grey, COARSE, interpolation=cv2.INTER_AREA)
        yield Seen(timed, tiny, grey, cv2.mean(grey)[0])


def _marking_flashes(frames: Iterator[Seen]) -> Iterator[Seen]:
    """In a flash the light jumps and soon comes back, while the picture stays the same."""
    ahead = deque[Seen]()
    last: Seen | None = None
    while seen := ahead.popleft() if ahead else next(frames, None):
        if last and seen.is_new and _may_start_flash(last, seen):
            while (ahead[-1] if ahead else seen).timed.time - seen.timed.time < _FLASH_SECONDS:
                if not (later := next(frames, None)):
                    break
                ahead.append(later)
            for lit in _flash(last, [seen, *ahead]):
                lit.is_new = False
        yield (last := seen)


def _may_start_flash(before: Seen, after: Seen) -> bool:
    if abs(after.light - before.light) < _FLASH_LEVELS:
        return False
    return _is_white(after) or likeness(before.grey, after.grey) > _SAME_SHOT


def _is_white(seen: Seen) -> bool:
    """Whether it is too burnt out to show what it is of. Bars stay black."""
    white, lit = (np.count_nonzero(seen.grey > level) for level in (_WHITE, BAR_LEVEL))
    return bool(white > _MOSTLY * lit)


def _flash(before: Seen, later: list[Seen]) -> list[Seen]:
    """The frames up to the first in the old light, or none if that is no flash."""
    peak = 0.0
    for count, seen in enumerate(later, 1):
        away = abs(seen.light - before.light)
        peak = max(peak, away)
        if away < _FLASH_LEFT * peak:
            shown = [lit for lit in later[: count - 1] if not _is_white(lit)]
            steps = pairwise([before, *shown, seen])
            if all(likeness(first.grey, second.grey) > _SAME_SHOT for first, second in steps):
                return later[:count]
            break
    return []


def _drawings(frames: Iterator[Seen]) -> Iterator[_Drawing]:
    drawing: _Drawing | None = None
    last: Seen | None = None
    colours = np.zeros(0)
    motion = (0.0, 0.0)  # the latest change of colour and light that was no sudden jump
    for seen in frames:
        if drawing and last and seen.is_new and _repeats(last, seen, drawing.light_change):
            seen.is_new = False
            drawing.frames.append(seen)
            continue
        if drawing:
            yield drawing
        earlier, colours = colours, cv2.cvtColor(seen.tiny, cv2.COLOR_BGR2HSV)
        if not (drawing and last):
            drawing = _Drawing([seen])
        elif seen.is_new:
            colour_change = cv2.norm(colours, earlier, cv2.NORM_L1) / colours.size
            light_change = cv2.norm(seen.grey, last.grey, cv2.NORM_L1) / seen.grey.size
            if light_change <= _JUMP * drawing.light_change or not drawing.light_change:
                motion = colour_change, light_change
            drawing = _Drawing([seen], colour_change, light_change, last.grey)
        else:  # The motion is taken to go on behind a flash.
            drawing = _Drawing([seen], *motion)
        last = seen
    if drawing:
        yield drawing


def _repeats(first: Seen, later: Seen, last_change: float) -> bool:
    """Compression makes the repeats of a fast scene differ a little."""
    if later.timed.time - first.timed.time >= _HELD_SECONDS:
        return False
    least, most = _HELD_LEVELS
    levels = min(max(_HELD_SHARE * last_change, least), most)
    return cv2.norm(first.tiny, later.tiny, cv2.NORM_L1) < levels * later.tiny.size
