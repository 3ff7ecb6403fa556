"""A subject's mask in every frame, from models that see only a few frames a second.

SAM 2's own tracking attends to its memory for each object in each frame, which is too slow for a
CPU, and finds nothing that enters later. Optical flow fills in between the key frames instead.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise

import cv2
import numpy as np

from mm.media.base import TIME_SLACK
from mm.prepare.pictures import Picture

Boxes = Sequence[Sequence[float]]  # in one key frame
_SAME_OBJECT = 0.3  # the least overlap over union of its boxes in two key frames
_FLOW_AREA = 480 * 270


def up_to_key_frames(pictures: Iterable[Picture], rate: float) -> Iterator[list[Picture]]:
    """The frames in groups that each end with a key frame. The first and last frames are such."""
    group: list[Picture] = []
    due = -np.inf
    for picture in pictures:
        group.append(picture)
        if picture.time >= due - TIME_SLACK:
            yield group
            group = []
            due = picture.time + 1 / rate
    if group:
        yield group


def _overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """[N, M] intersections over unions."""
    a, b = first[:, None], second[None]
    sides = np.minimum(a[..., 2:4], b[..., 2:4]) - np.maximum(a[..., :2], b[..., :2])
    shared = sides.clip(min=0).prod(axis=-1)
    areas = sum((box[..., 2:4] - box[..., :2]).prod(axis=-1) for box in (a, b))
    return shared / np.maximum(areas - shared, 1e-9)


def steady_boxes(found: Sequence[Boxes], threshold: float) -> list[np.ndarray]:
    """For each key frame, the [N, 4] boxes to outline. A detector's doubts must not flicker.

    A box with half the score continues one in the key frame before or after it. An object that
    is missed in one key frame gets the box halfway between its neighbours.
    """
    frames = [np.array(boxes, float).reshape(-1, 5) for boxes in found]
    frames = [boxes[boxes[:, 4] >= threshold / 2] for boxes in frames]
    kept = [boxes[:, 4] >= threshold for boxes in frames]
    places = range(len(frames))
    for known, doubted in (*pairwise(places), *pairwise(reversed(places))):
        for overlaps in _overlaps(frames[known][kept[known]], frames[doubted]):
            if len(overlaps) and overlaps[kept[doubted]].max(initial=0) < _SAME_OBJECT:
                kept[doubted][overlaps.argmax()] |= overlaps.max() >= _SAME_OBJECT
    chosen = [boxes[keep, :4] for boxes, keep in zip(frames, kept, strict=True)]
    bridged = list(chosen)
    for place in places[1:-1]:
        before, now, after = chosen[place - 1 : place + 2]
        first, second = np.nonzero(_overlaps(before, after) >= _SAME_OBJECT)
        halfway = (before[first] + after[second]) / 2
        is_missed = _overlaps(halfway, now).max(axis=1, initial=0) < _SAME_OBJECT
        bridged[place] = np.concatenate([now, halfway[is_missed]])
    return bridged


def masks(
    groups: Iterable[list[Picture]],
    boxes: Iterable[Boxes],
    outline: Callable[[np.ndarray, np.ndarray], np.ndarray],
) -> Iterator[tuple[Picture, np.ndarray]]:
    """White on the subject. `boxes` has those of each group's key frame."""
    previous = None
    for (*between, key), found in zip(groups, boxes, strict=True):
        mask = np.zeros(key.pixels.shape[:2], np.uint8)
        if found:
            mask[outline(key.pixels, np.array(found))] = 255
        if previous and between:
            (start, first_mask), greys = previous, [_for_flow(picture) for picture in between]
            forwards = _carried(first_mask, _for_flow(start), greys)
            backwards = list(_carried(mask, _for_flow(key), greys[::-1]))[::-1]
            for picture, early, late in zip(between, forwards, backwards, strict=True):
                share = (picture.time - start.time) / (key.time - start.time)
                blend = cv2.resize((1 - share) * early + share * late, mask.shape[::-1])
                yield picture, np.where(blend > 127, 255, 0).astype(np.uint8)
        previous = key, mask
        yield previous


def _for_flow(picture: Picture) -> np.ndarray:
    grey = cv2.cvtColor(picture.pixels, cv2.COLOR_RGB2GRAY)
    scale = (_FLOW_AREA / grey.size) ** 0.5
    kind = cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
    return cv2.resize(grey, None, fx=scale, fy=scale, interpolation=kind)


def _carried(mask: np.ndarray, grey: np.ndarray, greys: list[np.ndarray]) -> Iterator[np.ndarray]:
    """The mask of `grey`, as it moves through each of `greys` in turn."""
    flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    moved = cv2.resize(mask.astype(np.float32), grey.shape[::-1], interpolation=cv2.INTER_AREA)
    places = np.dstack([*np.indices(grey.shape, np.float32)[::-1]])
    for before, now in pairwise([grey, *greys]):
        if moved.any():
            origins = places + flow.calc(now, before, None)
            moved = cv2.remap(moved, origins, None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)
        yield moved
