"""From a config to its dataset: listing, probing and bucketing."""

import os
import tempfile
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from mm.common.errors import UserError
from mm.common.progress import Progress, silent
from mm.config.conditions import (
    FILE_SLOTS,
    LOSS_MASK,
)
from mm.config.data import DataConfig
from mm.data import buckets, cutting, preferences
from mm.data.dataset import Dataset
from mm.data.index import Indexer, unshared
from mm.data.listing import Listing
from mm.data.workers import Workers
from mm.distributed.world import World

_MOST_REPEATED = 10**8  # samples that repeats add to an epoch, whose order is held in memory
_A_STILL = "a still: this model is given the first frame, so it has nothing to learn from one"


def scan(
    config: DataConfig,
    world: World | None = None,
    progress: Progress = silent,
    *,
    needs_captions: bool = True,
    index: Path | None = None,
    validating: bool = False,
    condition_kinds: Collection[str] = (),
) -> Dataset:
    """List, probe and bucket the data. Every rank of the world gets the same result.

    The index is kept in `data.index_dir`, or else in `index`. A single process needs neither.
    Rows that are marked as held out are left out, unless all of it is for `validating`.
    Only the conditions of `condition_kinds` are opened, and only they can skip a clip. A kind
    that is not in `FILE_SLOTS` is a column, and is spelled `KIND_path` here if it names files.
    A row may have several references only if their slots are among the kinds.
    Loss masks are in use with any model, unless the config says otherwise.
    """
    if config.use_loss_masks:
        condition_kinds = (*condition_kinds, LOSS_MASK)
    kinds = tuple(kind for kind in FILE_SLOTS if kind in condition_kinds)
    kinds += tuple(sorted(set(condition_kinds) - set(FILE_SLOTS)))
    config.require_path()
    world, listings = world or World(), list[Listing]()
    with ExitStack() as stack:
        kept = config.index_dir or index
        folder = Path(kept or stack.enter_context(tempfile.TemporaryDirectory()))
        indexer = Indexer(folder, Workers(world), progress, needs_captions, config.rate, kinds)
        tables = indexer.workers.lead(lambda: indexer.refresh(config.datasets))

        def open_here() -> bool:
            if not all(path.exists() for paths in tables for path in paths if path):
                raise unshared(folder)
            listings.append(Listing.open(tables, kinds))
            return os.path.exists(listings[0][0].media.path)  # noqa: PTH110

        if len(set(world.everywhere(open_here))) > 1:
            raise UserError(
                "data.path: the ranks see different files. They need one shared folder."
            )
    dataset = bucketed(config, listings[0], ~listings[0].held_out | validating)
    if dataset.epoch_samples - dataset.samples > _MOST_REPEATED:
        raise UserError(
            f"data.path: repeats add over {_MOST_REPEATED:,} samples to an epoch, which is the "
            "limit. Lower them all in proportion, or use weights."
        )
    return dataset


def bucketed(config: DataConfig, listing: Listing, included: np.ndarray) -> Dataset:
    """The clips of the rows that `included` marks."""
    errors = {row: why for row, why in listing.errors.items() if included[row]}
    fine = np.ones(len(listing), bool)
    fine[list(listing.errors)] = False
    rows = np.flatnonzero(fine & included)
    shapes, bucket, seconds, unassigned = cutting.assign_rows(config, listing, fine, rows)
    errors |= unassigned
    usable = bucket != buckets.NONE
    too_short = rows[~usable]
    rows, bucket, seconds = rows[usable], bucket[usable], seconds[usable]
    frames = np.array([shape[0] for shape in shapes])[bucket]
    if config.skip_stills:
        errors = dict.fromkeys(rows[frames == 1].tolist(), _A_STILL) | errors
    places, offsets, seconds = cutting.cut_windows(config, listing.source[rows], seconds, frames)
    rows, bucket = rows[places], bucket[places]
    starts = listing.column("start")[rows] + offsets
    if len(listing.pairing.items):
        lengths = frames[places] / config.rate
        is_random = np.array([window == "random" for window in config.windows])
        lengths = np.where(is_random[listing.source[rows]], np.maximum(lengths, seconds), lengths)
        last_shown = np.zeros(len(listing))
        np.maximum.at(last_shown, rows, starts + lengths - 1 / config.rate)
        errors |= listing.pairing.too_short(last_shown)
    if config.pairs:
        errors |= preferences.without_partners(errors, listing)
    if errors:
        kept = ~np.isin(rows, list(errors))
        rows, bucket, starts, seconds = rows[kept], bucket[kept], starts[kept], seconds[kept]
    for row in cutting.used_elsewhere(listing, too_short, rows):
        del errors[row]  # A folder may be listed once for each of several lengths.
    return Dataset(
        config,
        shapes,
        bucket,
        starts,
        seconds,
        listing.source[rows],
        [(listing[row].media.name, why) for row, why in sorted(errors.items())],
        rows,
        included,
        listing,
        errors,
    )
