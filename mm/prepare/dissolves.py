"""Finding dissolves and fades, whose frames are blends of two unrelated pictures.

Motion also leads from one picture to another. But the frames on its way are no weighted mean of the
two, and they keep their contrast, where an even blend has half the variance.
"""

from bisect import bisect_left
from typing import NamedTuple

import cv2
import numpy as np

from mm.prepare.shapes import correlation, shapes_of
from mm.prepare.wipes import first_wipe

_LONGEST, _SEARCH_EVERY, _OVER_AFTER, _LEAST_GAP = 3.0, 3.0, 0.5, 0.025  # seconds
_UNRELATED = 0.35  # the ends' correlation is below this
_MOVED = 0.55  # and below this at any small shift
_BLANK = 0.04  # or one has less than this share of the other's variance
_ABRUPT = 0.5  # of the change. A single step of more is a cut
# A step between two frames that share nothing counts for more, or a cut in a flat scene would pass.
_NOTHING_SHARED, _CUT_WEIGHT = 0.8, 4
_POINTS = np.arange(1, 8) / 8  # where the frames between the ends are tested
_CONTRAST_WEIGHT = 0.8
_MISFIT_TIMES_RATIO = 1.3
_BLACK, _SAME_LEVEL, _LEAST_CHANGED = 16, 3, 0.4
_REGIONS = (4, 3)  # across and down
_REGION_CHANGE, _REGION_MISFIT = 0.6, 1.05


class Dissolve(NamedTuple):
    start: float  # of its first frame
    end: float  # when the next shot's first frame is shown


class DissolveFinder:
    def __init__(self, ratio: float, contrast: float) -> None:
        self._ratio, self._contrast = ratio, contrast
        self._most_misfit = _MISFIT_TIMES_RATIO / max(ratio, 1)
        self._least_change = (contrast / 10) ** 2
        self._times: list[float] = []
        self._greys: list[np.ndarray] = []
        self._due = 0.0

    @property
    def settled(self) -> float:
        """No dissolve that is still to be found starts before this time."""
        return self._times[0] if self._times else 0.0

    def add(self, time: float, grey: np.ndarray) -> Dissolve | None:
        """The first dissolve, some seconds after it has ended."""
        if not self._times:
            self._due = time + _SEARCH_EVERY
        elif time - self._times[-1] < _LEAST_GAP:
            return None
        self._times.append(time)
        self._greys.append(grey)
        if time < self._due:
            return None
        found = self.search()
        if found and time - found.end > _OVER_AFTER:
            return found
        self._due = time + (_OVER_AFTER if found else _SEARCH_EVERY)
        old = bisect_left(self._times, (found.start if found else time) - _LONGEST)
        del self._times[:old], self._greys[:old]
        return None

    def search(self) -> Dissolve | None:
        """The first one in the frames that are held. A wipe counts as one."""
        found = self._first_blend(), first_wipe(self._greys, self._ratio, self._contrast)
        if not any(found):
            return None
        before, after = min(filter(None, found))
        return Dissolve(self._times[before + 1], self._times[after])

    def _first_blend(self) -> tuple[int, int] | None:
        """The last frame before it and the first frame after it."""
        if len(self._times) < 4:
            return None
        times, shapes = np.array(self._times), shapes_of(self._greys)
        first, last, cost = self._blends(times, shapes)
        while len(cost):
            earliest = first < last.min() - 1
            best = np.where(earliest, cost, np.inf).argmin()
            frames = slice(first[best], last[best] + 1)
            changes = _changes_widely(self._greys[first[best]], self._greys[last[best]])
            if changes and _blends_everywhere(times[frames], shapes[frames]):
                return int(first[best]), int(last[best])
            first, last, cost = first[~earliest], last[~earliest], cost[~earliest]
        return None

    def _blends(self, times: np.ndarray, shapes: np.ndarray) -> tuple[np.ndarray, ...]:
        """The first and last frames of the stretches that fit a blend, and a cost for each."""
        products = np.einsum("ahw,bhw->ab", shapes, shapes) / shapes[0].size
        variance = products.diagonal()
        first, last = np.triu_indices(len(times), 3)
        weaker, stronger = np.sort([variance[first], variance[last]], axis=0)
        change = weaker + stronger - 2 * products[first, last]
        fades = weaker < _BLANK * stronger
        apart = fades | (products[first, last] < _UNRELATED * np.sqrt(weaker * stronger))
        apart &= (change > self._least_change) & (times[last] - times[first] <= _LONGEST)
        steps = variance[:-1] + variance[1:] - 2 * products.diagonal(1)
        steps[steps > _NOTHING_SHARED * (variance[:-1] + variance[1:])] *= _CUT_WEIGHT
        largest_step = np.maximum.accumulate(np.triu(np.tile(steps, (len(steps), 1))), axis=1)
        apart &= largest_step[first, last - 1] < _ABRUPT * change
        first, last, change, fades = first[apart], last[apart], change[apart], fades[apart]

        middle = first + np.outer(_POINTS, last - first).round().astype(int)
        middle = middle.clip(first + 1, last - 1)
        later = (times[middle] - times[first]) / (times[last] - times[first])
        earlier = 1 - later
        dip = earlier * later * change
        blended = earlier * variance[first] + later * variance[last] - dip
        shared = earlier * products[first, middle] + later * products[last, middle]
        distance = np.sqrt(np.abs(variance[middle] - 2 * shared + blended).mean(axis=0) / change)
        # This is 0 where a frame has a blend's contrast, and 1 where it has kept all of its own.
        contrast_kept = (variance[middle] - blended) / dip
        fits = distance + _CONTRAST_WEIGHT * np.abs(contrast_kept.mean(axis=0)) < self._most_misfit
        # A fine pattern that moves by a pixel is a blend of itself and its neighbour.
        for index in np.flatnonzero(fits & ~fades):
            fits[index] = correlation(shapes[first[index]], shapes[last[index]]) < _MOVED
        # A part of a dissolve fits as well as the whole does, but changes the picture less.
        cost = distance + _CONTRAST_WEIGHT * np.abs(contrast_kept).mean(axis=0) - np.log(change)
        return first[fits], last[fits], cost[fits]


def _changes_widely(first: np.ndarray, last: np.ndarray) -> bool:
    """One area that slowly lights up also changes the shapes of all that borders on it."""
    is_lit = np.maximum(first, last) > _BLACK
    changed = np.count_nonzero(cv2.absdiff(first, last)[is_lit] > _SAME_LEVEL)
    return bool(changed >= _LEAST_CHANGED * np.count_nonzero(is_lit))


def _blends_everywhere(times: np.ndarray, shapes: np.ndarray) -> bool:
    """Whether most regions blend. One bright thing can make a whole moving picture seem to."""

    def variances(pictures: np.ndarray) -> np.ndarray:
        squares = pictures.astype(np.float32) ** 2
        return np.stack([cv2.resize(s, _REGIONS, interpolation=cv2.INTER_AREA) for s in squares])

    later = ((times - times[0]) / (times[-1] - times[0]))[1:-1, None, None]
    earlier, ends = 1 - later, variances(shapes[[0, -1]])
    change = variances(shapes[:1] - shapes[-1:])[0] + 1
    blends = earlier * shapes[0] + later * shapes[-1]
    distance = np.sqrt(variances(shapes[1:-1] - blends).mean(axis=0) / change)
    excess = variances(shapes[1:-1]) - variances(blends)
    contrast_kept = excess.sum(axis=0) / ((earlier * later).sum() * change)
    misfit = np.median(distance + _CONTRAST_WEIGHT * np.abs(contrast_kept))
    return bool(misfit < _REGION_MISFIT and np.median(change / (ends.sum(0) + 1)) > _REGION_CHANGE)
