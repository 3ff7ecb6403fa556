"""What can train: every usable clip with its captions and bucket."""

import hashlib
import logging
import os
import tempfile
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mm.common.errors import UserError
from mm.common.memo import digest_of
from mm.common.progress import Progress, silent
from mm.config.schema import DataConfig
from mm.config.values import Shape
from mm.data import buckets
from mm.data.index import Indexer, Record, unshared
from mm.data.listing import Listing
from mm.data.workers import Workers
from mm.distributed.world import World
from mm.media.base import ClipError, too_short

log = logging.getLogger(__name__)

_NAMED_SKIPS = 20


@dataclass
class Dataset:
    """The usable clips of a listing. Each array has one value for each clip."""

    config: DataConfig
    shapes: list[Shape]
    bucket: np.ndarray  # index into `shapes`
    seconds: np.ndarray
    source: np.ndarray  # index into `config.datasets`
    skipped: list[tuple[str, str]]  # name and cause
    fingerprint: str  # of the usable clips and their captions, wherever they are kept
    rows: np.ndarray  # in `listing`
    listing: Listing
    errors: dict[int, str]  # why each unusable row of `listing` is skipped
    # Clips that broke in the middle of a run. They keep their places, so the order does not change.
    unreadable: dict[int, ClipError] = field(default_factory=dict)
    contents: Path | None = None  # the table of their digests, once a feature store has asked

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, clip: int) -> Record:
        return self.listing[int(self.rows[clip])]

    def shape(self, clip: int) -> Shape:
        return self.shapes[self.bucket[clip]]

    def counts(self) -> dict[Shape, int]:
        counts = np.bincount(self.bucket, minlength=len(self.shapes)).tolist()
        return {shape: count for shape, count in zip(self.shapes, counts, strict=True) if count}

    def usual_shape(self) -> Shape:
        """The fullest bucket, of the videos if there are any."""
        return max(self.counts().items(), key=lambda item: (item[0][0] > 1, item[1]))[0]

    def hash_contents(self, world: World, progress: Progress) -> Path:
        """Collective. Reads every clip's bytes, once for each version of its file."""
        if not self.contents:
            listing, indexer = self.listing, Indexer(self.listing.folder, Workers(world), progress)
            rows = hashlib.sha256(self.rows.tobytes()).hexdigest()
            name = digest_of([path.name for path in listing.files], rows)
            self.contents = indexer.workers.lead(
                lambda: indexer.hash_contents(name, listing.records, self.rows)
            )
        return self.contents

    def summary(self) -> str:
        sizes = ", ".join(f"{n} at {t}x{h}x{w}" for (t, h, w), n in self.counts().items())
        return f"{len(self)} usable clips ({sizes or 'none'}), {len(self.skipped)} skipped"

    def require_usable(self, later: Mapping[str, str]) -> None:
        """Raise if too little is usable. `later` has the clips that failed only when decoded."""
        skipped, total = [*self.skipped, *later.items()], len(self) + len(self.skipped)
        if skipped and self.config.on_error == "fail":
            name, reason = skipped[0]
            raise UserError(f"{name}: {reason}. Mend it, or set data.on_error=skip.")
        if 2 * len(skipped) > total:
            raise _mostly_unusable(skipped, total)
        for index, dataset in enumerate(self.config.datasets):
            if not (self.source == index).any():
                raise UserError(f"data.path: none of the clips in {dataset.path} is usable.")

    def announce(self, title: str = "Data") -> None:
        """Say what will be used and what will not, and stop if that is too little."""
        for name, reason in self.skipped[:_NAMED_SKIPS]:
            log.warning("Skipping %s: %s.", name, reason)
        if len(self.skipped) > _NAMED_SKIPS:
            log.warning("Skipping %d more: see mm check.", len(self.skipped) - _NAMED_SKIPS)
        self.require_usable({})
        log.info("%s: %s.", title, self.summary())


def _mostly_unusable(skipped: list[tuple[str, str]], total: int) -> UserError:
    kinds = Counter(reason.partition(":")[0] for _, reason in skipped)
    examples = {reason.partition(":")[0]: f"{name}: {reason}" for name, reason in skipped[::-1]}
    lines = [f"  {count} like {examples[kind]}" for kind, count in kinds.most_common(5)]
    hint = ["Lower data.frames, or add a shorter bucket."] if "too short" in kinds else []
    head = f"Most of the data is unusable: {len(skipped)} of {total} clips."
    return UserError("\n".join([head, *lines, *hint]))


def scan(
    config: DataConfig,
    world: World | None = None,
    progress: Progress = silent,
    *,
    needs_captions: bool = True,
    index: Path | None = None,
) -> Dataset:
    """List, probe and bucket the data. Every rank of the world gets the same result.

    The index is kept in `data.index_dir`, or else in `index`. A single process needs neither.
    """
    config.require_path()
    world, listings = world or World(), list[Listing]()
    with ExitStack() as stack:
        kept = config.index_dir or index
        folder = Path(kept or stack.enter_context(tempfile.TemporaryDirectory()))
        indexer = Indexer(folder, Workers(world), progress, needs_captions)
        tables = indexer.workers.lead(lambda: indexer.refresh(config.datasets))

        def open_here() -> bool:
            if not all(path.exists() for own in tables for path in own if path):
                raise unshared(folder)
            listings.append(Listing.open(tables))
            return os.path.exists(listings[0][0].media.path)  # noqa: PTH110

        if len(set(world.everywhere(open_here))) > 1:
            raise UserError(
                "data.path: the ranks see different files. They need one shared folder."
            )
    return bucketed(config, listings[0])


def bucketed(config: DataConfig, listing: Listing) -> Dataset:
    errors, fine = dict(listing.errors), np.ones(len(listing), bool)
    fine[list(errors)] = False
    rows, shapes = np.flatnonzero(fine), buckets.with_stills(config.shapes)
    height, width, seconds = listing.facts[rows].T
    bucket = buckets.assign(shapes, height, width, seconds, config.rate)
    shortest = min((frames for frames, _, _ in shapes if frames > 1), default=1)
    usable = bucket != buckets.NONE
    for row in rows[~usable].tolist():
        errors[row] = too_short(listing.facts[row, 2], shortest, config.rate)
    rows = rows[usable]
    return Dataset(
        config,
        shapes,
        bucket[usable],
        seconds[usable],
        listing.source[rows],
        [(listing[row].media.name, why) for row, why in sorted(errors.items())],
        digest_of(hashlib.sha256(listing.marks[rows].tobytes()).hexdigest()),
        rows,
        listing,
        errors,
    )
