"""When a track's frames of sound really play, given timestamps that may wobble or drift.

A frame's offset is its timestamp less the length of all frames before it. Exact timestamps have one
offset. A gap raises it for good, drift changes it slowly, and wobble always comes back.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

LEAST_GAP = 0.01  # A smaller step in the timestamps is never a gap.
RESTART = 0.5  # A larger step back is a clock that starts again, as in joined files.
_ROUNDING = 0.003  # Exact timestamps have offsets within this, even in Matroska's milliseconds.
_HORIZON = 2.0  # Wobble comes back within this many seconds.
_FEW_FRAMES = 8
_DRIFT_BLOCK = 10.0  # Drift is measured over this many seconds at a time.


class Timeline(NamedTuple):
    """For each frame, in seconds of the file's clock. Within a run, it ends as the next starts."""

    stamps: np.ndarray
    starts: np.ndarray
    ends: np.ndarray


def are_exact(stamps: np.ndarray, lengths: np.ndarray) -> bool:
    """Whether each frame is stamped where the one before it ends. A missing stamp is NaN."""
    return len(stamps) < 2 or np.ptp(_offsets(stamps, lengths)) <= _ROUNDING


def corrected(stamps: np.ndarray, lengths: np.ndarray) -> Timeline | None:
    """The timeline of a whole track. None if its timestamps are exact, apart from any gaps."""
    if are_exact(stamps, lengths):
        return None
    offsets = _offsets(stamps, lengths)
    played = np.concatenate([[0], np.cumsum(lengths)])
    horizon = max(_FEW_FRAMES, round(_HORIZON / lengths.mean()))
    runs = list(pairwise(_breaks(offsets, horizon)))
    if all(np.ptp(offsets[first:stop]) <= _ROUNDING for first, stop in runs):
        return None
    starts = np.zeros(len(stamps))
    ends = np.zeros(len(stamps))
    bias = restarted = 0.0
    for first, stop in runs:
        counted = played[first : stop + 1]
        level = _level(counted, offsets[first:stop])
        wobble = offsets[first:stop] - level[:-1]
        if first == 0:
            # A track starts at its first timestamp, as in a player. That also tells whether the
            # timer is early or late on average, which holds after a gap too.
            bias = wobble[0]
        edges = counted + level + np.clip(bias, wobble.min(), wobble.max())
        if first and edges[0] + restarted < ends[first - 1] - RESTART:
            restarted = ends[first - 1] - edges[0]
        starts[first:stop] = edges[:-1] + restarted
        ends[first:stop] = edges[1:] + restarted
    return Timeline(stamps, starts, ends)


def _offsets(stamps: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """A frame without a timestamp has the offset of the last frame with one."""
    offsets = stamps - (np.cumsum(lengths) - lengths)
    known = np.flatnonzero(~np.isnan(offsets))
    if not len(known):
        return np.zeros(len(offsets))
    last_known = np.searchsorted(known, np.arange(len(offsets)), "right") - 1
    return offsets[known[last_known.clip(0)]]


def _breaks(offsets: np.ndarray, horizon: int) -> list[int]:
    """Where the runs of unbroken sound start, and where the last one ends."""
    breaks = [0, len(offsets)]
    unsearched = [(0, len(offsets))]
    while unsearched:
        first, stop = unsearched.pop()
        run = offsets[first:stop]
        found = [first + place for place in _clear_steps(run, horizon) or _faint_gaps(run, horizon)]
        if found:
            breaks += found
            unsearched += pairwise([first, *found, stop])
    return sorted(breaks)


def _clear_steps(offsets: np.ndarray, horizon: int) -> list[int]:
    """The places at which all offsets nearby on one side are above all those on the other."""
    windows = sliding_window_view(np.pad(offsets, horizon - 1, "edge"), horizon)
    lowest = windows.min(axis=1)
    highest = windows.max(axis=1)
    before = slice(0, len(offsets) - 1)
    after = slice(horizon, None)
    apart = np.maximum(lowest[after] - highest[before], lowest[before] - highest[after])
    wobbles = np.count_nonzero(np.diff(offsets) < -_ROUNDING) > 1

    def is_chance(place: int) -> bool:
        """A few frames at either end can all be early or late by wobble alone."""
        sides = offsets[max(0, place - horizon) : place], offsets[place : place + horizon]
        shorter, longer = sorted(sides, key=len)
        is_small = apart[place - 1] < 2 * np.ptp(longer)
        return bool(wobbles and len(shorter) < _FEW_FRAMES and is_small)

    places = 1 + np.flatnonzero(apart >= LEAST_GAP - 1e-9)
    return [place for place in places.tolist() if not is_chance(place)]


def _faint_gaps(offsets: np.ndarray, horizon: int) -> list[int]:
    """Gaps that are no longer than the wobble. They show as a lasting rise of the mean offset."""
    places = np.arange(1, len(offsets))
    firsts = np.maximum(places - horizon, 0)
    stops = np.minimum(places + horizon, len(offsets))
    sums = np.concatenate([[0], np.cumsum(offsets - offsets[0])])
    rises = (sums[stops] - sums[places]) / (stops - places)
    rises -= (sums[places] - sums[firsts]) / (places - firsts)
    errors = np.sqrt(1 / (stops - places) + 1 / (places - firsts))
    scores = np.where((rises >= LEAST_GAP) & (np.diff(offsets) > 0), rises / errors, 0)
    gaps = []
    for best in np.argsort(-scores)[: np.count_nonzero(scores)].tolist():
        if not scores[best]:
            continue
        scores[max(0, best - horizon) : best + horizon] = 0
        before = offsets[firsts[best] : places[best]]
        after = offsets[places[best] : stops[best]]
        wobble = np.concatenate([before - before.mean(), after - after.mean()]).std()
        both = np.concatenate([before, after])
        frames = np.arange(len(both))
        around_a_line = (both - np.polyval(np.polyfit(frames, both, 1), frames)).std()
        stands_out = rises[best] > wobble * max(1.5, 8 * errors[best])
        lasts = after.min() - before.min() > rises[best] / 2
        is_sudden = wobble < around_a_line and after[0] - before[-1] > _ROUNDING
        if stands_out and lasts and is_sudden:
            gaps.append(int(places[best]))
    return sorted(gaps)


def _level(counted: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """The offset without wobble at each edge of a run's frames. Only drift changes it."""
    if np.ptp(offsets) <= _ROUNDING:
        return np.full(len(counted), offsets[0])
    seconds = counted[-1] - counted[0]
    constant = np.full(len(counted), offsets.mean())
    if seconds < 1 or len(offsets) < _FEW_FRAMES:
        return constant
    blocks = np.array_split(np.arange(len(offsets)), max(2, round(seconds / _DRIFT_BLOCK)))
    times = np.array([counted[block].mean() for block in blocks if len(block)])
    means = np.array([offsets[block].mean() for block in blocks if len(block)])
    slopes = np.diff(means) / np.diff(times)
    block = (np.searchsorted(times, counted) - 1).clip(0, len(slopes) - 1)
    drifting = means[block] + slopes[block] * (counted - times[block])
    # In a short run, slow wobble looks like drift, so it takes more to be believed.
    doubt = (offsets - drifting[:-1]).std() * np.clip(2 * _DRIFT_BLOCK / seconds, 1, 6)
    is_a_clock = np.abs(slopes).max() < 0.5
    return drifting if is_a_clock and np.ptp(drifting) > max(LEAST_GAP, doubt) else constant
