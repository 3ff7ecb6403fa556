"""What each dataset in `data.path` adds to an epoch, for `mm check`."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mm.config.values import Shape
from mm.data import arrow
from mm.data.dataset import Dataset

# kohya's trainers read a folder such as `10_name` as 10 repeats. Longer numbers are mostly dates.
_NUMBERED = re.compile(r"[1-9][0-9]{0,2}_.+")


class SourceShare(NamedTuple):
    path: str
    clips: int
    repeats: int
    share: float  # of the samples
    loss_weight: float
    buckets: list[Shape]


def shares_of(dataset: Dataset, failed: Collection[int] = ()) -> list[SourceShare]:
    """A clip that `failed` to decode is not counted, but keeps its place in the order."""
    sources = dataset.sources
    listed = np.bincount(dataset.source, minlength=len(sources))
    usable = listed - np.bincount(dataset.source[list(failed)], minlength=len(sources))
    sizes = [
        source.weight if source.weight and count else count * (source.repeats or 1)
        for source, count in zip(sources, listed.tolist(), strict=True)
    ]
    total = sum(sizes) or 1
    return [
        SourceShare(
            path=source.path,
            clips=int(usable[index]),
            repeats=source.repeats or 1,
            share=sizes[index] / total,
            loss_weight=1.0 if source.loss_weight is None else source.loss_weight,
            buckets=list(dataset.counts(index)),
        )
        for index, source in enumerate(sources)
    ]


def stills_of(dataset: Dataset) -> np.ndarray:
    """A mask of the clips that train as one frame."""
    mask: np.ndarray = np.array([shape[0] == 1 for shape in dataset.shapes])[dataset.bucket]
    return mask


def is_mostly_stills(dataset: Dataset) -> bool:
    """Whether more than half of the samples that train are stills."""
    stills = stills_of(dataset)
    share = 0.0
    for index, source in enumerate(shares_of(dataset)):
        if source.clips:
            share += source.share * float(stills[dataset.source == index].mean())
    return round(share, 9) > 0.5


def numbered_folders(dataset: Dataset) -> list[Path]:
    """Those named like `10_name` that hold clips, in datasets with no repeats or weight."""
    listing = dataset.listing
    found = set()
    for index, source in enumerate(dataset.sources):
        root = Path(source.path)
        if source.repeats or source.weight:
            continue
        if not root.is_dir():
            root = root.parent
        names = listing.names.filter(listing.source == index).to_pylist()
        for folder in {Path(arrow.decoded(name)).parent for name in names}:
            for inside in (folder, *folder.parents):
                if _NUMBERED.fullmatch((root / inside).name) and (root / inside).is_dir():
                    found.add(root / inside)
    return sorted(found)
