"""Finding cuts with PySceneDetect, in the same pass that decodes the frames for everything else."""

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import cv2
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter
from scenedetect import AdaptiveDetector

from mm.media.frames import Timed

TINY = (64, 36)  # width and height, whatever the proportions
_NEIGHBOURS = 2  # on each side, that the detector compares a frame with
# Animation holds each drawing for a few frames, and every new one would look like a cut.
_HELD_SECONDS, _HELD_LEVELS = 0.13, 0.5


class Seen(NamedTuple):
    timed: Timed
    tiny: np.ndarray  # BGR, as it is stored: not yet upright
    starts_shot: bool


class CutFinder:
    def __init__(self, ratio: float, contrast: float) -> None:
        self._detector: Any = AdaptiveDetector(ratio, 0, _NEIGHBOURS, contrast)
        self._contrast, self._fed = contrast, 0

    def allow_for_bars(self, picture_share: float) -> None:
        """Bars do not change at a cut, and so dilute it."""
        self._detector.min_content_val = self._contrast * picture_share

    def __call__(self, frames: Iterator[Timed]) -> Iterator[Seen]:
        """Each frame, as soon as those after it have told whether it starts a shot."""
        scaler, groups = VideoReformatter(), deque[list[Seen]]()  # of a drawing and its repeats
        for timed in frames:
            tiny = scaler.reformat(
                timed.frame, *TINY, "bgr24", interpolation=Interpolation.FAST_BILINEAR, threads=1
            ).to_ndarray()
            seen = Seen(timed, tiny, False)
            if groups and _repeats(groups[-1][0], seen):
                groups[-1].append(seen)
                continue
            for _ in range(0 if self._fed else _NEIGHBOURS):  # so that the ends are judged too
                self._feed(tiny)
            groups.append([seen])
            cut = self._feed(tiny)
            if len(groups) > _NEIGHBOURS:
                yield from _marked(groups.popleft(), cut)
        for waiting in range(_NEIGHBOURS, 0, -1) if groups else ():
            cut = self._feed(tiny)
            if len(groups) == waiting:
                yield from _marked(groups.popleft(), cut)

    def _feed(self, tiny: np.ndarray) -> bool:
        self._fed += 1
        return bool(self._detector.process_frame(self._fed, tiny))


def _repeats(first: Seen, later: Seen) -> bool:
    soon = later.timed.time - first.timed.time < _HELD_SECONDS
    return soon and cv2.norm(first.tiny, later.tiny, cv2.NORM_L1) < _HELD_LEVELS * later.tiny.size


def _marked(group: list[Seen], cut: bool) -> list[Seen]:
    return [group[0]._replace(starts_shot=True), *group[1:]] if cut else group
