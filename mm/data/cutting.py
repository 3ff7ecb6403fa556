"""What each row of a listing gives under its dataset's keys: a bucket, and one or more windows."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mm.config.data import DataConfig
from mm.config.values import Shape
from mm.data import buckets, preferences
from mm.data.listing import Listing
from mm.media.base import TIME_SLACK, too_short


class Assigned(NamedTuple):
    """Each array has a value for each of the rows that were assigned."""

    shapes: list[Shape]  # of all datasets, each once
    bucket: np.ndarray  # index into `shapes`, or `buckets.NONE`
    seconds: np.ndarray
    errors: dict[int, str]  # by row of the listing


def _groups(config: DataConfig, listing: Listing) -> Iterator[tuple[DataConfig, np.ndarray]]:
    """Each set of sizes, with a mask of its rows. Datasets without their own share one."""
    datasets = config.datasets
    if plain := [index for index, dataset in enumerate(datasets) if not dataset.has_sizes]:
        yield config, np.isin(listing.source, plain)
    for index, dataset in enumerate(datasets):
        if dataset.has_sizes:
            yield config.sized_for(dataset), listing.source == index


def assign_rows(
    config: DataConfig, listing: Listing, fine: np.ndarray, rows: np.ndarray
) -> Assigned:
    """Automatic buckets come from all rows that are `fine`, so held-out ones have the same."""
    numbers: dict[Shape, int] = {}
    bucket = np.full(len(rows), buckets.NONE, np.int32)
    seconds = listing.facts[rows, 2]
    errors: dict[int, str] = {}
    for sizing, in_group in _groups(config, listing):
        shapes = sizing.shapes
        if isinstance(sizing.buckets, str):
            shapes = buckets.automatic(sizing, *listing.facts[fine & in_group, :3].T)
        shapes = buckets.with_stills(shapes)
        places = np.flatnonzero(in_group[rows])
        members = rows[places]
        height, width, lengths = listing.facts[members, :3].T
        chosen = buckets.assign(shapes, height, width, lengths, config.rate)
        if config.pairs:
            chosen, seconds[places], unlike = preferences.aligned(
                members, chosen, listing.facts, shapes, config.rate
            )
            errors |= unlike
        fits = chosen != buckets.NONE
        shortest = min((frames for frames, _, _ in shapes if frames > 1), default=1)
        for row in members[~fits].tolist():
            errors.setdefault(row, too_short(listing.facts[row, 2], shortest, config.rate))
        renumbered = np.array([numbers.setdefault(shape, len(numbers)) for shape in shapes])
        bucket[places[fits]] = renumbered[chosen[fits]]
    return Assigned(list(numbers), bucket, seconds, errors)


def cut_windows(
    config: DataConfig, source: np.ndarray, seconds: np.ndarray, frames: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each window: which of these clips it is from, its offset in that, and its seconds.

    A clip is one window, unless its dataset takes all of them.
    """
    datasets, rate = config.datasets, config.rate
    is_cut = np.array([window == "all" for window in config.windows])[source]
    if not is_cut.any():
        return np.arange(len(source)), np.zeros(len(source)), seconds
    stride = np.array([dataset.window_stride or 0 for dataset in datasets])[source]
    stride = np.where(stride > 0, stride, frames)
    wanted = np.array([dataset.window_count or 0 for dataset in datasets])[source]
    spare = seconds - 2 * TIME_SLACK - (frames - 1) / rate
    last_start = np.where(is_cut, np.floor(spare * rate).clip(min=0), 0).astype(np.int64)
    counts = np.where(wanted > 0, np.minimum(wanted, 1 + last_start), 1 + last_start // stride)

    clips = np.repeat(np.arange(len(source)), counts)
    number = np.arange(len(clips)) - (np.cumsum(counts) - counts)[clips]
    spread = number * last_start[clips] // np.maximum(counts - 1, 1)[clips]
    offsets = np.where(wanted[clips] > 0, spread / rate, number * (stride[clips] / rate))
    lengths = np.minimum(frames[clips] / rate, seconds[clips] - offsets)
    return clips, offsets, np.where(is_cut[clips], lengths, seconds[clips])


def used_elsewhere(listing: Listing, unused: np.ndarray, used: np.ndarray) -> list[int]:
    """The `unused` rows whose clip trains all the same, as a row of another dataset."""
    if not (len(unused) and listing.source.any()):
        return []
    spans = [listing.file_ids.to_numpy(), listing.column("start"), listing.column("seconds")]
    _, clip = np.unique(np.rec.fromarrays(spans), return_inverse=True)
    return list(unused[np.isin(clip[unused], clip[used])].tolist())
