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
        self._contrast, self._count = contrast, 0
        # The latest frames that the detector has not had: as many as it needs to judge one.
        self._unfed = deque[np.ndarray](maxlen=2 * _NEIGHBOURS + 2)
        self._changes = deque([0.0] * (_NEIGHBOURS + 1), maxlen=_NEIGHBOURS + 1)
        self._last: np.ndarray | None = None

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
            for _ in range(0 if groups else _NEIGHBOURS):  # so that the ends are judged too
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
        """Whether the frame `_NEIGHBOURS` back starts a shot.

        Most frames change too little to be a cut, and the detector is spared those.
        """
        colours = cv2.cvtColor(tiny, cv2.COLOR_BGR2HSV)
        last, self._last = colours if self._last is None else self._last, colours
        self._changes.append(cv2.norm(colours, last, cv2.NORM_L1) / colours.size)
        self._unfed.append(tiny)
        cuts = []
        while self._unfed and self._changes[0] >= self._detector.min_content_val:
            self._count += 1
            cuts = self._detector.process_frame(self._count, self._unfed.popleft())
        return bool(cuts)


def _repeats(first: Seen, later: Seen) -> bool:
    soon = later.timed.time - first.timed.time < _HELD_SECONDS
    return soon and cv2.norm(first.tiny, later.tiny, cv2.NORM_L1) < _HELD_LEVELS * later.tiny.size


def _marked(group: list[Seen], cut: bool) -> list[Seen]:
    return [group[0]._replace(starts_shot=True), *group[1:]] if cut else group
