"""Which clips also occur in a dataset, wholly or in part, under their own name or another."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache

import numpy as np

from mm.data.contents import checksum, content_digest
from mm.data.dataset import Dataset, Place
from mm.data.index import file_mark
from mm.media.base import TIME_SLACK, ClipError, Media


def shared_clips(clips: Sequence[Media], dataset: Dataset) -> list[str]:
    """The names of those `clips` that the dataset has too."""
    return sorted({media.name for media, _ in _matches(clips, dataset)})


def shared_places(clips: Sequence[Media], dataset: Dataset) -> frozenset[Place]:
    """Where the dataset has any of `clips`. A pair counts as a whole."""
    size = dataset.config.clips_per_sample
    samples = {clip // size for _, clip in _matches(clips, dataset)}
    return frozenset(dataset.place(sample * size + n) for sample in samples for n in range(size))


def _matches(clips: Sequence[Media], dataset: Dataset) -> Iterator[tuple[Media, int]]:
    """A file that the index did not open is compared only if it has the name of one of `clips`."""
    checksum_of, digest_of = cache(checksum), cache(content_digest)
    by_checksum = defaultdict(list)
    for media in clips:
        with suppress(OSError, ClipError):
            by_checksum[checksum_of(media.whole)].append(media)
    listing = dataset.listing
    known = listing.file_checksums[dataset.rows]
    named = np.isin(listing.file_marks.to_numpy()[dataset.rows], list(map(file_mark, clips)))
    candidates = np.where(known == 0, named, np.isin(known, list(by_checksum)))
    for clip in np.flatnonzero(candidates).tolist():
        other = dataset[clip].media
        with suppress(OSError, ClipError):
            for media in by_checksum.get(int(known[clip]) or checksum_of(other.whole), ()):
                if media.span.overlap(other.span) > TIME_SLACK and (
                    media.whole == other.whole or digest_of(media.whole) == digest_of(other.whole)
                ):
                    yield media, clip
