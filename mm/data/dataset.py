"""What can train: every usable clip with its captions and bucket."""

import hashlib
import logging
import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from mm.common.errors import UserError
from mm.common.memo import digest_of
from mm.common.progress import Progress
from mm.config.conditions import (
    AUDIO_FILE,
    CONDITION_SLOTS,
    FILE_KINDS,
    FILE_SLOTS,
    LOSS_MASK,
    Kinds,
    kind_of,
)
from mm.config.data import DataConfig
from mm.config.datasets import DatasetConfig, Window
from mm.config.stages import StageConfig
from mm.config.values import Shape
from mm.data import arrow
from mm.data.coverage import Coverage, coverage
from mm.data.fingerprint import Fingerprint
from mm.data.index import SLOTS, Indexer, Record, clips_in
from mm.data.listing import Listing
from mm.data.pairing import item_of
from mm.data.sources.entry import NamedFile
from mm.data.workers import Workers
from mm.distributed.world import World
from mm.media.base import ABSENT, ClipError, Media
from mm.media.span import Span

log = logging.getLogger(__name__)

Place = tuple[int, int]  # a row of the listing, and which of its windows
_NAMED_SKIPS = 20
_HINTS = {
    "too short": (
        "Lower data.frames, add a shorter bucket, or set data.buckets=auto. For a dataset with its "
        "own sizes, those are keys of data.path.N."
    ),
    "no caption": "Write captions, set data.default_caption, or run mm prepare with --captioner.",
    "a still": "Train stills on a text-to-video model, or set data.skip_stills=false.",
    ABSENT: "If the files are in another folder, set data.media_root.",
}


@dataclass
class Dataset:
    """The usable clips of a listing. Each array has one value for each clip."""

    config: DataConfig
    shapes: list[Shape]
    bucket: np.ndarray  # index into `shapes`
    starts: np.ndarray  # in its file
    seconds: np.ndarray
    source: np.ndarray  # index into `config.datasets`
    skipped: list[tuple[str, str]]  # name and cause
    rows: np.ndarray  # in `listing`, in order. The windows of one row follow each other
    included: np.ndarray  # for each row of `listing`, whether it is on this side of the hold-out
    listing: Listing
    errors: dict[int, str]  # why each unusable row of `listing` is skipped
    left_out: frozenset[Place] = frozenset()  # usable clips that validate, and so are not here
    # Clips that broke in the middle of a run. They keep their places, so the order does not change.
    unreadable: dict[int, ClipError] = field(default_factory=dict)
    contents: Path | None = None  # the table of their digests, once a feature store has asked
    condition_contents: Path | None = None  # the same for their condition files
    condition_stamp: str = ""  # of those digests together
    sounds: Path | None = None  # the table of their sounds' revisions, for a feature store
    _condition_digests: tuple[np.ndarray, Any] | None = None  # the items, and their table

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def samples(self) -> int:
        """How many different ones. A pair is one: clip 2i is chosen, and the next one rejected."""
        return len(self) // self.config.clips_per_sample

    @property
    def epoch_samples(self) -> int:
        """How many an epoch has, with their repeats."""
        return int(self.repeats.sum()) // self.config.clips_per_sample

    @cached_property
    def sources(self) -> list[DatasetConfig]:
        return self.config.datasets

    @cached_property
    def windows(self) -> list[Window | None]:
        """Of each source."""
        return self.config.windows

    @property
    def repeats(self) -> np.ndarray:
        return np.array([source.repeats or 1 for source in self.sources])[self.source]

    def window(self, clip: int) -> Window | None:
        return self.windows[self.source[clip]]

    def with_window(self, *windows: Window | None) -> np.ndarray:
        """A mask of the clips that have one of these."""
        return np.array([window in windows for window in self.windows])[self.source]

    def loss_weight(self, clip: int) -> float:
        weight = self.sources[self.source[clip]].loss_weight
        return 1.0 if weight is None else weight

    @cached_property
    def fingerprint(self) -> str:
        """Of the usable clips and their captions, wherever they are kept."""
        is_automatic = any(isinstance(sized.buckets, str) for sized in self.config.sizings.values())
        shapes = np.array(self.shapes)[self.bucket] if is_automatic else None
        return str(Fingerprint.of(self.listing, self.rows, shapes, self.config.epoch_settings))

    def place(self, clip: int) -> Place:
        row = int(self.rows[clip])
        return row, clip - int(np.searchsorted(self.rows, row))

    def without(self, places: Collection[Place]) -> "Dataset":
        """It must have all of its clips still, since those number a row's windows."""
        if not places:
            return self
        assert not (self.left_out or self.unreadable)
        rows, windows = np.array(list(places)).T
        clips = np.searchsorted(self.rows, rows) + windows
        kept = np.ones(len(self), bool)
        kept[clips[clips < np.searchsorted(self.rows, rows, "right")]] = False
        names = ("bucket", "starts", "seconds", "source", "rows")
        arrays = {name: getattr(self, name)[kept] for name in names}
        return replace(self, **arrays, left_out=frozenset(places))

    def in_stage(self, stage: StageConfig) -> "Dataset":
        """The same clips in the same buckets, of which several may now have one shape."""
        return replace(self, shapes=[self.config.shape_in(stage, shape) for shape in self.shapes])

    def __getitem__(self, clip: int) -> Record:
        media, captions = self.listing[int(self.rows[clip])]
        if self.window(clip) == "all" and self.seconds[clip]:
            media = media._replace(span=Span(*self.times(clip), media.span.crop))
        return Record(media, captions)

    def times(self, clip: int) -> tuple[float, float]:
        """Where it starts and ends in its file."""
        return float(self.starts[clip]), float(self.starts[clip] + self.seconds[clip])

    def coverage(self) -> Coverage:
        listing = self.listing
        frames = np.array([shape[0] for shape in self.shapes])[self.bucket]
        shown = np.minimum(self.seconds, frames / self.config.rate)
        seconds = np.where(self.with_window("random"), self.seconds, shown)
        ends = listing.column("start") + listing.column("seconds")
        lengths = np.maximum(listing.column("file_seconds"), ends) * self.included
        ids = listing.file_ids.to_numpy()
        return coverage(ids, lengths, self.rows, self.starts, self.starts + seconds)

    def describe_coverage(self) -> str:
        """A sentence or two, or nothing if there are only stills."""
        if not (found := self.coverage()).total:
            return ""
        only_starts = self.with_window(None, "start").all()
        if only_starts and 2 * found.used < min(self.seconds.sum(), found.total):
            return f"{found}. Only each clip's start trains: see data.window=all and mm prepare."
        return f"{found}."

    def shape(self, clip: int) -> Shape:
        return self.shapes[self.bucket[clip]]

    def counts(self, source: int | None = None) -> dict[Shape, int]:
        """The clips of each shape, in one source or in all."""
        bucket = self.bucket if source is None else self.bucket[self.source == source]
        return self._by_shape(np.bincount(bucket))

    def _by_shape(self, by_bucket: np.ndarray) -> dict[Shape, int]:
        counts = Counter[Shape]()
        for shape, count in zip(self.shapes, by_bucket.tolist(), strict=False):
            counts[shape] += int(count)
        return {shape: count for shape, count in counts.items() if count}

    def buckets_for_others(self) -> list[Shape]:
        """Those that its clips fill, if the keys of `data` alone do not say how it trains."""
        return list(self.counts()) if self.config.has_own_sizes else []

    def usual_shape(self) -> Shape:
        """The fullest bucket, with repeats, and of the videos if there are any.

        Automatic lengths divide a size's clips among them, and the shortest may get the most.
        There it is the commonest size, at the length in which most of its frames train.
        """
        counts = self._by_shape(np.bincount(self.bucket, self.repeats))
        counts = {shape: count for shape, count in counts.items() if shape[0] > 1} or counts
        if self.config.has_own_sizes:
            # Of a folder that is listed at several sizes, the largest wins the tie.
            counts = dict(sorted(counts.items(), key=lambda item: -math.prod(item[0])))
        elif not self.config.auto_length:
            return max(counts, key=counts.__getitem__)
        sizes = Counter[tuple[int, int]]()
        for shape, count in counts.items():
            sizes[shape[1:]] += count
        return max(counts, key=lambda shape: (sizes[shape[1:]], counts[shape] * shape[0]))

    def hash_contents(self, world: World, progress: Progress) -> Path:
        """Collective. Reads every clip's bytes, once for each version of its file."""
        if not self.contents:
            listing, indexer = self.listing, Indexer(self.listing.folder, Workers(world), progress)
            rows = hashlib.sha256(self.rows.tobytes()).hexdigest()
            name = digest_of([path.name for path in listing.files], rows)
            self.contents = indexer.workers.lead(
                lambda: indexer.hash_contents(name, clips_in(listing.records), self.rows)
            )
        return self.contents

    def named_files(self, clip: int) -> dict[str, Media]:
        """The files in use that its row names, by slot and lined up with the clip."""
        pairing, row = self.listing.pairing, int(self.rows[clip])
        return pairing.aligned(row, self[clip].media) if pairing.bits[row] else {}

    def condition_files(self, clip: int) -> dict[str, Media]:
        """Of those, its control, mask and reference files."""
        files = self.named_files(clip)
        return {slot: media for slot, media in files.items() if slot in CONDITION_SLOTS}

    def _columns(self, clip: int) -> list[NamedFile]:
        named = self.listing.pairing.files(int(self.rows[clip]))
        return [named[kind] for kind in sorted(named) if kind not in FILE_SLOTS]

    def row(self, clip: int) -> dict[str, Any]:
        """What its row has for the conditioners' own kinds: values, and the paths of files."""
        return {
            cell.kind: Path(cell.media.file).absolute() if cell.value is None else cell.value
            for cell in self._columns(clip)
        }

    def row_key(self, clip: int) -> list[Any]:
        """All that decides `row` and its files' content, wherever the dataset is kept."""
        return [[cell.kind, cell.name, cell.digest] for cell in self._columns(clip)]

    def named_kinds(self, clip: int) -> Kinds:
        """The kinds of condition in use that its row has."""
        return Kinds([*map(kind_of, self.condition_files(clip)), *self.row(clip)])

    def condition_counts(self) -> dict[str, int]:
        """How many clips have each kind in use, and each built-in kind of file in any case."""
        if not (pairing := self.listing.pairing).bits.any():
            return {}
        names = (*FILE_KINDS, LOSS_MASK, AUDIO_FILE, *pairing.kinds)
        kinds = dict.fromkeys(kind_of(name.removesuffix("_path")) for name in names)
        counts = {kind: int(pairing.names(kind)[self.rows].sum()) for kind in kinds}
        return {kind: count for kind, count in counts.items() if count}

    def hash_condition_files(self, world: World, progress: Progress) -> None:
        """Collective. Like `hash_contents`, for the condition files in use."""
        pairing = self.listing.pairing
        rows, slots = np.divmod(pairing.items, SLOTS)
        is_encoded = (slots > 0) & (slots != item_of(0, LOSS_MASK))
        items = pairing.items[is_encoded & np.isin(rows, self.rows)]
        if self.condition_contents or not len(items):
            return
        indexer = Indexer(self.listing.folder, Workers(world), progress)
        which = hashlib.sha256(items.tobytes()).hexdigest()
        name = digest_of("conditions", [path.name for path in self.listing.files], which)
        path = indexer.workers.lead(
            lambda: indexer.hash_contents(name, self.listing.file_of, items)
        )
        table, stamp = arrow.mapped(path).read_all(), hashlib.sha256(which.encode())
        for digests in table["digest"].chunks:
            stamp.update(b"".join(digests.to_pylist()))
        self.condition_contents, self.condition_stamp = path, stamp.hexdigest()
        self._condition_digests = items, table

    def condition_key(self, clip: int) -> list[Any]:
        """All that decides its row and its files' pixels, bar the framing. Hash them first."""
        row = int(self.rows[clip])
        key = self.row_key(clip)
        for kind, media in self.named_files(clip).items():
            if kind == LOSS_MASK:  # A store does not hold it: it is read anew for each sample.
                continue
            assert self._condition_digests, "hash_condition_files comes first"
            items, table = self._condition_digests
            place = int(np.searchsorted(items, item_of(row, kind)))
            hashed = place < len(items) and items[place] == item_of(row, kind)
            if not hashed or table["problem"][place].is_valid:
                key.append([kind, "unreadable"])
                continue
            start, end, crop = media.span[:3]
            span = [start, end if end < math.inf else None, crop and list(crop)]
            revision = self.listing.pairing.revision(row, kind, media)
            key.append([kind, table["digest"][place].as_py().hex(), *span, media.rate, revision])
            if (begins := self.listing.pairing.files(row)[kind].begins) is not None:
                key.append(["begins", begins])
        return key

    def summary(self) -> str:
        sizes = ", ".join(f"{n} at {t}x{h}x{w}" for (t, h, w), n in self.counts().items())
        pairs = f" in {self.samples} pairs" if self.config.pairs else ""
        usable = f"{len(self)} usable clips{pairs} ({sizes or 'none'})"
        if self.epoch_samples > self.samples:
            usable += f", {self.epoch_samples} samples an epoch"
        return f"{usable}, {len(self.skipped)} skipped"

    def require_usable(self, later: Mapping[str, str]) -> None:
        """Raise if too little is usable. `later` has the clips that failed only when decoded."""
        skipped = [*self.skipped, *later.items()]
        total = len(self) + len(self.skipped) + len(self.left_out)
        if skipped and self.config.on_error == "fail":
            name, reason = skipped[0]
            raise UserError(f"{name}: {reason}. Mend it, or set data.on_error=skip.")
        if len(skipped) > self.config.max_skipped * total or len(skipped) == total > 0:
            raise _mostly_unusable(skipped, total)
        if self.left_out:  # the sources were checked before, and one may validate as a whole
            return
        in_use = np.unique(self.source).tolist()
        paths = {self.sources[index].path for index in in_use}
        for index, dataset in enumerate(self.sources):
            has_rows = self.included[self.listing.source == index].any()
            if not (has_rows or self.listing.held_out[self.included].any()):
                raise UserError(f"data.path: every row of {dataset.path} is held out.")
            # A folder may be listed for lengths that its clips lack, but a share must be met.
            passed_over = self.config.skip_stills and dataset.media == "images"
            may_be_empty = not dataset.weight and (passed_over or dataset.path in paths)
            if has_rows and index not in in_use and not may_be_empty:
                raise self._none_usable(index)

    def _none_usable(self, source: int) -> UserError:
        row = int(np.flatnonzero(self.included & (self.listing.source == source))[0])
        # It has no error if another listing of its folder is short enough for it.
        reason = self.errors.get(row, f"too short: data.path.{source} needs more frames")
        hint = _HINTS.get(reason.partition(":")[0], "")
        return UserError(
            f"data.path: none of the clips in {self.sources[source].path} is usable. "
            f"{self.listing[row].media.name}: {reason}. {hint}".rstrip()
        )

    def announce(self, title: str = "Data") -> None:
        """Say what will be used and what will not, and stop if that is too little."""
        for name, reason in self.skipped[:_NAMED_SKIPS]:
            log.warning("Skipping %s: %s.", name, reason)
        if len(self.skipped) > _NAMED_SKIPS:
            log.warning("Skipping %d more: see mm check.", len(self.skipped) - _NAMED_SKIPS)
        self.require_usable({})
        log.info("%s: %s. %s", title, self.summary(), self.describe_coverage())


def _mostly_unusable(skipped: list[tuple[str, str]], total: int) -> UserError:
    kinds = Counter(reason.partition(":")[0] for _, reason in skipped)
    examples = {reason.partition(":")[0]: f"{name}: {reason}" for name, reason in skipped[::-1]}
    lines = [f"  {count} like {examples[kind]}" for kind, count in kinds.most_common(5)]
    hints = [hint for kind, hint in _HINTS.items() if kind in kinds]
    if len(skipped) < total:
        hints.append("To train on the rest, set data.max_skipped=1.")
    share = "Most" if 2 * len(skipped) > total else "Too much"
    head = f"{share} of the data is unusable: {len(skipped)} of {total} clips."
    return UserError("\n".join([head, *lines, *hints]))
