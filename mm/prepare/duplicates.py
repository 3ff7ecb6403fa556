"""Near-duplicates: the same footage at another size or quality, with bars, or trimmed elsewhere.

A clip's track is a few dozen colours for each tenth of a second. Two takes from one tripod look
alike, so a duplicate must also move alike.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache

import cv2
import numpy as np

RATE = 10  # rows of a track a second
_CELLS, _STILL_CELLS = (6, 6), (16, 16)
_LEVELS, _STILL_LEVELS = 25, 6  # between average pictures, that count as a difference of 1
_LEAST_MOTION = 0.3  # levels
_OVERLAP = 0.45  # spans that are cut at other places still share about half
_BENEFIT = 1.5  # times the limit, between files that already share a clip
_CANDIDATES, _BLOCK = 4, 256


def track_of(pictures: Sequence[np.ndarray], times: Sequence[float]) -> np.ndarray:
    """[T, cells] bytes, at even times whatever the frame rate."""
    rows = np.stack([_cells(picture, _CELLS) for picture in pictures]).astype(np.float32)
    places = np.interp(
        np.arange(times[0], times[-1] + 1e-6, 1 / RATE), times, np.arange(len(times))
    )
    before, weights = places.astype(int), (places % 1)[:, None]
    after = np.minimum(before + 1, len(rows) - 1)
    return (rows[before] * (1 - weights) + rows[after] * weights).round().astype(np.uint8)


def still_track(picture: np.ndarray) -> np.ndarray:
    return _cells(picture, _STILL_CELLS)[None]


def _cells(picture: np.ndarray, cells: tuple[int, int]) -> np.ndarray:
    return cv2.resize(picture, cells, interpolation=cv2.INTER_AREA).ravel()


def difference(track: np.ndarray, other: np.ndarray) -> float:
    """0 for a copy, and 1 or more for other footage. `other` may be shifted in time."""
    a, b = track.astype(np.float32), other.astype(np.float32)
    if len(a) == len(b) == 1:
        return _rms(a - b) / _STILL_LEVELS
    # The shift at which the rows are closest.
    shifts = (np.arange(len(b)) - np.arange(len(a))[:, None] + len(a) - 1).ravel()
    counts = np.bincount(shifts)
    squares = (a * a).sum(1)[:, None] + (b * b).sum(1) - 2 * a @ b.T
    means = np.bincount(shifts, squares.ravel()) / counts
    if not (enough := counts >= _OVERLAP * len(a)).any():
        return np.inf
    shift = int(np.where(enough, means, np.inf).argmin()) - len(a) + 1
    a, b = a[max(0, -shift) :], b[max(0, shift) :]
    a, b = a[: len(b)], b[: len(a)]
    looks, a, b = _rms(a.mean(0) - b.mean(0)) / _LEVELS, a - a.mean(0), b - b.mean(0)
    # Where something moves counts most. Elsewhere two copies differ only by their noise.
    moving = np.maximum(np.square(a).mean(0), np.square(b).mean(0))
    a, b = (track * np.sqrt(moving / (moving.mean() + 1e-9)) for track in (a, b))
    return max(looks, _rms(a - b) / max(_rms(a), _rms(b), _LEAST_MOTION))


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.square(values).mean()))


def find(
    track: Callable[[int], np.ndarray],
    clips: Sequence[int],
    shots: Mapping[int, tuple[str, int]],
    limit: float,
) -> dict[int, int]:
    """Each duplicate, and the clip that stays for it. `clips` are the best first, and of one kind.

    `shots` has each one's file and shot. Only a clip's nearest few are compared in full, and never
    two from one shot.
    """
    if len(clips) < 2 or not limit:
        return {}
    read, originals, doubts = lru_cache(maxsize=64)(track), dict[int, int](), []
    outlines = np.stack([_outline(track(clip)) for clip in clips])
    alike, in_step = _nearest(outlines.mean(1)), _nearest(outlines.reshape(len(clips), -1))
    for clip in clips:
        near = (clips[place] for place in (*next(in_step), *next(alike)))
        for other in dict.fromkeys(originals.get(match, match) for match in near):
            if shots[other] == shots[clip]:
                continue
            if (apart := difference(read(clip), read(other))) < limit:
                originals[clip] = other
                break
            if apart < _BENEFIT * limit and shots[other][0] != shots[clip][0]:
                doubts.append((clip, other))
    # Where little moves, two copies differ mostly by noise. The rest of their files decides.
    copies = {(shots[clip][0], shots[other][0]) for clip, other in originals.items()}
    for clip, other in doubts:
        if (shots[clip][0], shots[other][0]) in copies and other not in originals:
            originals.setdefault(clip, other)
    return originals


def _outline(track: np.ndarray) -> np.ndarray:
    """The average of each third of a clip."""
    thirds = np.array_split(track, 3) if len(track) >= 3 else [track] * 3
    return np.stack([third.mean(0, dtype=np.float32) - 128 for third in thirds])


def _nearest(points: np.ndarray) -> Iterator[list[int]]:
    """For each point, the nearest of those before it."""
    norms = np.square(points).sum(1)
    for first in range(0, len(points), _BLOCK):
        stop = first + _BLOCK
        for place, row in enumerate(norms[:stop] - 2 * points[first:stop] @ points[:stop].T, first):
            few = (
                np.argpartition(row[:place], _CANDIDATES)[:_CANDIDATES]
                if place > _CANDIDATES
                else np.arange(place)
            )
            yield few[np.argsort(row[few])].tolist()
