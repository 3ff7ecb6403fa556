"""Which clips also occur in a dataset, wholly or in part, under their own name or another."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

from mm.data.contents import content_digest
from mm.data.dataset import Dataset
from mm.data.index import PROBE_ALL_UP_TO, file_mark
from mm.media.base import TIME_SLACK, ClipError, Media


def _size(media: Media) -> int:
    return 0 if media.is_folder else media.size or Path(media.path).stat().st_size


def shared_clips(clips: Sequence[Media], dataset: Dataset) -> list[str]:
    """In a large dataset only equal file names are compared: a stat of each file is too slow."""
    by_size, digest, found = defaultdict(list), cache(content_digest), set[str]()
    for media in clips:
        with suppress(OSError):
            by_size[_size(media)].append(media)
    named = np.isin(
        dataset.listing.file_marks.to_numpy()[dataset.rows], list(map(file_mark, clips))
    )
    for clip in np.flatnonzero(named | (len(dataset) <= PROBE_ALL_UP_TO)).tolist():
        with suppress(OSError, ClipError):
            alike = by_size.get(_size(other := dataset[clip].media), ())
            alike = [media for media in alike if media.span.overlap(other.span) > TIME_SLACK]
            found |= {media.name for media in alike if digest(media.whole) == digest(other.whole)}
    return sorted(found)
