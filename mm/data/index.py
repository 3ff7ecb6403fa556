"""What a dataset lists and what its clips hold, kept on disk and refreshed where it has changed.

A dataset's tables are its `entries`, the `sources` that they were read from, the `probes` of its
clips, the `checks` of some whose sizes a large manifest states, the `sizes` of the files named
beside them, and for a feature store the `contents` of both and the revisions of their `sounds`.
All but the first hold each file's stamp, so a restart opens none of the data.
"""

import json
import logging
import os
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from mm.common.errors import UserError
from mm.common.memo import MISSING, UNSETTLED, Memo, digest_of, settled_stamp, stamp
from mm.common.outputs import remove_files, remove_scratch
from mm.common.progress import Progress
from mm.config.conditions import FILE_SLOTS
from mm.config.datasets import DatasetConfig
from mm.data import arrow, contents
from mm.data.arrow import decoded, encoded
from mm.data.sources import expand, read_entries
from mm.data.sources.entry import Entry, NamedFile
from mm.data.sources.files import PRESENT, Files
from mm.data.sources.namesakes import with_namesakes
from mm.data.workers import Workers, chunks
from mm.media import audio
from mm.media.alignment import Timing
from mm.media.base import ABSENT, ClipError, Facts, Media
from mm.media.excerpts import Excerpt
from mm.media.span import WHOLE, Crop, Span

log = logging.getLogger(__name__)

VERSION = 8  # raise it when the same files start to give other entries or probes
# Up to this many clips, every file is probed. Above it, sizes that a manifest states are used,
# except for spans: only the file can tell which frames a span means.
PROBE_ALL_UP_TO = 10_000
_SPOT_CHECKS = 200  # of those clips are probed, to learn whether the manifest can be trusted
_MOST_BROKEN = 0.1  # of them, for it to be
FACTS = Facts._fields
SIZES: tuple[str, ...] = ("height", "width", "seconds", "rate", "revision", "is_folder")
SIZES += ("mask_revision", *Excerpt._fields, *Timing._fields)
SIZES += tuple(f"written_{name}" for name in Timing._fields)  # see `times_beside`
# An item is a file of a row: row * SLOTS for its clip's, and then one for each slot.
SLOTS = 1 + len(FILE_SLOTS)

_TABLES = re.compile(
    r"(entries|sources|probes|checks|sizes|contents|sounds)-[0-9a-f]{16}-[0-9a-f]{8}\.arrow"
)
_BYTES = pa.large_binary()
_LOOKS = [("mark", pa.uint32()), *((n, pa.float64()) for n in FACTS), ("problem", _BYTES)]
_FILE = [("file_mark", pa.uint32()), ("file_id", pa.uint64())]
_NAMED = [("named", pa.binary()), ("named_bits", pa.uint32()), ("named_mark", pa.uint32())]
_FLAGS = [("held_out", pa.bool_()), ("is_timed", pa.bool_())]
_NONE_NAMED = None, 0, 0
_ENTRIES = pa.schema([("record", _BYTES), ("name", _BYTES), *_FILE, *_FLAGS, *_LOOKS, *_NAMED])
_UNKNOWN = Facts(0, 0, 0)
_SOURCES = pa.schema([("path", _BYTES), ("stamp", pa.int64())])
_PROBES = pa.schema([*_SOURCES, ("row", pa.int64()), *_LOOKS])
_MEASURES = [*((n, pa.float64()) for n in SIZES), ("mark", pa.uint32())]
_SIZES = pa.schema([*_SOURCES, ("item", pa.int64()), *_MEASURES, ("problem", _BYTES)])
_CONTENTS = pa.schema([*_SOURCES, ("digest", pa.binary(32)), ("problem", _BYTES)])
_SOUNDS = pa.schema([*_SOURCES, ("revision", pa.uint8())])
# A clip's path and stamp, and what was found or else why nothing was.
_Found = tuple[tuple[bytes, int], Any, bytes | None]


class Record(NamedTuple):
    media: Media
    captions: list[str]

    @classmethod
    def parse(cls, data: bytes) -> "Record":
        path, member, offset, size, rest, *captions = decoded(data).split("\0")
        media = Media(path, member, int(offset), int(size))
        if rest:
            (start, end, crop, *frames), rate = json.loads(rest)
            media = media._replace(span=Span(start, end, crop and Crop(*crop), *frames), rate=rate)
        return cls(media, captions)

    def packed(self) -> bytes:
        path, member, offset, size, span, rate, *_ = self.media
        rest = json.dumps([span, rate]) if rate or span != WHOLE else ""
        return encoded("\0".join((path, member, str(offset), str(size), rest, *self.captions)))


def parse_named(data: bytes) -> dict[str, NamedFile]:
    return {
        kind: NamedFile(kind, column, name, None, Media(*place)._replace(rate=rate), *rest)
        for kind, column, name, place, rate, *rest in json.loads(data)
    }


def _named_columns(named: Sequence[NamedFile], kinds: Sequence[str]) -> tuple[bytes, int, int]:
    packed = [
        (f.kind, f.column, f.name, f.media[:4], f.media.rate, f.value, f.digest, f.begins)
        for f in named
    ]
    bits = sum({bit_of(file.kind) for file in named})
    used = sorted(f"{f.kind}\0{f.name}{f.digest}{f.begins or ''}" for f in named if f.kind in kinds)
    return json.dumps(packed).encode(), bits, zlib.crc32(encoded("\0".join(used)))


def bit_of(kind: str) -> int:
    """Its flag in `named_bits`. The conditioners' own kinds share one."""
    return 1 << (FILE_SLOTS.index(kind) if kind in FILE_SLOTS else len(FILE_SLOTS))


def _with_digests(entries: Iterator[Entry], files: Files) -> Iterator[Entry]:
    """Hash the files of the conditioners' own kinds, so that the index follows their content."""

    def is_hashed(file: NamedFile) -> bool:
        return f"{file.kind}_path" in files.columns and not file.problem

    def hashed(file: NamedFile) -> NamedFile:
        if isinstance(digest := digests[file.media.file], UserError):
            return file._replace(problem=_reason(digest))
        return file._replace(digest=digest)

    while batch := list(islice(entries, files.workers.chunk)):
        paths = sorted({f.media.file for entry in batch for f in entry.named if is_hashed(f)})
        digests = dict(zip(paths, files.each("hash-named", _digest, paths), strict=True))
        for entry in batch:
            yield entry._replace(named=tuple(hashed(f) if is_hashed(f) else f for f in entry.named))


def _digest(path: str) -> str:
    return contents.content_digest(Media(path))


def _reason(error: UserError) -> str:
    return error.reason if isinstance(error, ClipError) else str(error).rstrip(".")


def clips_in(records: Any) -> Callable[[int], Media]:
    return lambda row: Record.parse(records[row].as_py()).media


def file_mark(media: Media) -> int:
    """A checksum of the file's name, without its folder."""
    return zlib.crc32(encoded(media.file.rpartition("/")[2]))


class Tables(NamedTuple):
    sources: Path
    entries: Path
    probes: Path | None = None
    sizes: Path | None = None
    checks: Path | None = None


def _notes_of(tables: Tables) -> list[str]:
    return json.loads(arrow.mapped(tables.sources).schema.metadata[b"notes"])


@dataclass
class Indexer:
    """Builds and refreshes the tables. It runs on the main rank, with the others as workers."""

    folder: Path
    workers: Workers
    progress: Progress
    needs_captions: bool = True
    rate: float = 1  # of folders of frames
    condition_kinds: tuple[str, ...] = ()  # those in use, as `scan` names them

    def refresh(self, datasets: Sequence[DatasetConfig]) -> list[Tables]:
        listed = [self._list(dataset) for dataset in datasets]
        counts = [arrow.mapped(tables.entries).read_all().num_rows for tables in listed]
        for dataset, count in zip(datasets, counts, strict=True):
            if not count:
                raise UserError(f"data.path: {dataset.path} holds no videos or images.")
        for note in dict.fromkeys(note for tables in listed for note in _notes_of(tables)):
            log.warning("%s", note)
        every = sum(counts) <= PROBE_ALL_UP_TO
        probed = [self._probe(tables, every) for tables in listed]
        return [tables._replace(sizes=self._measure(tables.entries)) for tables in probed]

    def _list(self, dataset: DatasetConfig) -> Tables:
        settings = dataset.reading_options
        matches = list(map(str, expand(Path(dataset.path))))
        kinds = self.condition_kinds
        key = digest_of(VERSION, settings, matches, self.needs_captions, self.rate, kinds)[:16]
        if sources := arrow.find_table(self.folder, f"sources-{key}"):
            entries = self.folder / Path(arrow.mapped(sources).schema.metadata[b"of"].decode()).name
            if not len(self._changed(sources)) and arrow.is_intact(entries):
                return Tables(sources, entries)
        files = Files(self.workers, self.folder, self.progress, self.rate, kinds)
        batches = arrow.batches_of(self._rows(dataset, files), _ENTRIES)
        entries = arrow.write_table(self.folder, f"entries-{key}", _ENTRIES, batches)
        schema = _SOURCES.with_metadata({"of": entries.name, "notes": json.dumps(files.notes)})
        batches = arrow.batches_of(files.stamps.items(), schema)
        return Tables(arrow.write_table(self.folder, f"sources-{key}", schema, batches), entries)

    def _rows(self, dataset: DatasetConfig, files: Files) -> Iterator[tuple[Any, ...]]:
        entries = with_namesakes(read_entries(dataset, files), dataset, files)
        if any(column.endswith("_path") for column in files.columns):
            entries = _with_digests(entries, files)
        for entry in entries:
            media, name, _, stated, _, held_out, named, *_ = entry
            captions, problem = entry.for_training(dataset)
            if not self.needs_captions:
                captions, problem = [""], None if entry.lacks_only_a_caption else problem
            for other in named:
                if other.problem and other.kind in files.condition_kinds:
                    problem = problem or f"bad {other.column}: {other.name}: {other.problem}"
            mark = zlib.crc32(encoded("\0".join((name, *captions))))
            looks = (mark, *(stated or _UNKNOWN), problem and encoded(problem))
            path = encoded(media.file)
            file = file_mark(media), zlib.crc32(path) << 32 | zlib.adler32(path)
            others = _named_columns(named, files.condition_kinds) if named else _NONE_NAMED
            flags = held_out, media.span.is_timed
            yield Record(media, captions).packed(), encoded(name), *file, *flags, *looks, *others

    def _changed(self, table: Path) -> np.ndarray:
        """The rows whose files are not as they were."""
        numbers = range(arrow.mapped(table).num_record_batches)
        found = self.workers.map(partial(_changed_in_batch, table), numbers)
        if any(isinstance(rows, UserError) for rows in found):
            raise unshared(self.folder)
        return np.array([row for rows in found for row in rows], np.int64)

    def _probe(self, tables: Tables, every: bool) -> Tables:
        listed = arrow.mapped(tables.entries).read_all()
        records, fine = listed["record"], listed["problem"].is_null().to_numpy()
        unknown = (listed["height"].to_numpy() == 0) | every
        sample = _sample(np.flatnonzero(fine & ~unknown))
        absent, broken = self._spot_check(records, sample)
        unknown |= broken
        checked = listed["is_timed"].to_numpy().copy()
        checked[sample] = True

        def table(kind: str, wanted: np.ndarray, to_open: np.ndarray) -> Path | None:
            def probed(rows: np.ndarray) -> Iterator[tuple[Any, ...]]:
                opened = self._describe(records, rows[to_open[rows]])
                looked_for = self._look_for(records, rows[~to_open[rows]])
                for row in rows.tolist():
                    source, value, problem = next(opened if to_open[row] else looked_for)
                    *facts, mark = value or (*_UNKNOWN, 0)
                    yield *source, row, mark, *facts, problem

            stem = f"{kind}-{digest_of(tables.entries.name, every, absent, broken)[:16]}"
            rows = np.flatnonzero(fine & wanted)
            return self._kept(stem, _PROBES, rows, probed) if len(rows) else None

        return tables._replace(
            probes=table("probes", unknown | absent, unknown),
            checks=table("checks", checked & ~unknown, checked),
        )

    def _measure(self, entries: Path) -> Path | None:
        """Opens the named files that are in use, and the files of their clips."""
        listed = arrow.mapped(entries).read_all()
        bits = listed["named_bits"].to_numpy() * listed["problem"].is_null().to_numpy()
        if not bits.any():
            return None
        used = [bits & (bit_of(k) if k in self.condition_kinds else 0) for k in FILE_SLOTS]
        items = np.flatnonzero(np.stack([np.any(used, axis=0), *used], axis=1))
        clip_of, named = clips_in(listed["record"]), listed["named"]

        def file_of(item: int) -> Media:
            row, slot = divmod(item, SLOTS)
            files = parse_named(named[row].as_py())
            return (files[FILE_SLOTS[slot - 1]].media if slot else clip_of(row)).whole

        def measured(items: np.ndarray) -> Iterator[tuple[Any, ...]]:
            found = self._survey("probe", f"sizes-{VERSION}", contents.measure, file_of, items)
            for item, (source, value, problem) in zip(items.tolist(), found, strict=True):
                yield *source, item, *(value or [0] * len(_MEASURES)), problem

        stem = f"sizes-{digest_of(entries.name)[:16]}"
        return self._kept(stem, _SIZES, items, measured) if len(items) else None

    def _spot_check(self, records: Any, some: np.ndarray) -> tuple[bool, bool]:
        """Of rows that state their sizes: whether any file is missing, and whether many are bad."""
        problems = [problem for *_, problem in self._describe(records, some) if problem]
        absent = problems.count(encoded(ABSENT))
        return absent > 0, len(problems) - absent > _MOST_BROKEN * (len(some) - absent)

    def _describe(self, records: Any, rows: np.ndarray) -> Iterator[_Found]:
        return self._survey(
            "probe", f"probes-{VERSION}", contents.describe, clips_in(records), rows
        )

    def _look_for(self, records: Any, rows: np.ndarray) -> Iterator[_Found]:
        """Only whether each file is there."""
        for chunk in chunks(len(rows), 16 * self.workers.chunk):
            paths = [Record.parse(records[row].as_py()).media.path for row in rows[chunk].tolist()]
            stamps = self.workers.map(settled_stamp, paths)
            self.progress("find", chunk.stop, len(rows))
            for path, mark in zip(paths, stamps, strict=True):
                gone = mark == MISSING
                yield (
                    (os.fsencode(path), MISSING if gone else PRESENT),
                    None,
                    encoded(ABSENT) if gone else None,
                )

    def hash_contents(self, name: str, file_of: Callable[[int], Media], rows: np.ndarray) -> Path:
        """The table of these rows' content digests. `name` must identify their files."""

        def hashed(rows: np.ndarray) -> Iterator[tuple[Any, ...]]:
            found = self._survey(
                "hash", "contents", contents.content_digest, file_of, rows, whole=True
            )
            for source, value, problem in found:
                yield *source, bytes.fromhex(value) if value else bytes(32), problem

        return self._kept(f"contents-{name[:16]}", _CONTENTS, rows, hashed)

    def revise_sounds(self, name: str, file_of: Callable[[int], Media], items: np.ndarray) -> Path:
        """The table of `sound_revision` for these items. `name` must identify their files."""

        def revised(items: np.ndarray) -> Iterator[tuple[Any, ...]]:
            kind = f"sound-revisions-{audio.REVISION}"
            found = self._survey("listen", kind, audio.sound_revision, file_of, items, whole=True)
            for source, revision, _ in found:
                yield *source, revision or 0

        stem = f"sounds-{digest_of(name, audio.REVISION)[:16]}"
        return self._kept(stem, _SOUNDS, items, revised)

    def _kept(
        self, stem: str, schema: Any, rows: np.ndarray, make: Callable[[np.ndarray], Iterator[Any]]
    ) -> Path:
        """A table with one line for each of `rows`. Only lines whose file changed are remade."""
        if not (known := arrow.find_table(self.folder, stem)):
            batches = arrow.batches_of(make(rows), schema)
            return arrow.write_table(self.folder, stem, schema, batches)
        before, places = arrow.mapped(known).read_all(), self._changed(known)
        fresh = pa.Table.from_batches(arrow.batches_of(make(rows[places]), schema), schema)
        if not len(places) or fresh.equals(before.take(places)):
            return known
        order = np.arange(len(rows))
        order[places] = len(rows) + np.arange(len(places))
        merged = pa.concat_tables([before, fresh]).take(order).combine_chunks()
        return arrow.write_table(self.folder, stem, schema, merged.to_batches(arrow.BATCH_ROWS))

    def _survey(
        self,
        task: str,
        kind: str,
        look: Callable[[Media], Any],
        file_of: Callable[[int], Media],
        rows: np.ndarray,
        whole: bool = False,
    ) -> Iterator[_Found]:
        """With `whole`, the spans of a file share one look at it."""
        memo = Memo(kind, self.folder)
        for chunk in chunks(len(rows), self.workers.chunk):
            files = list(map(file_of, rows[chunk].tolist()))
            self.progress(task, chunk.start, len(rows))
            files = [media.whole if whole else media for media in files]
            keyed = [(media.path, _memo_key(media), media) for media in files]
            found = memo.recall(look, keyed, self.workers.map)
            self.progress(task, chunk.stop, len(rows))
            for media, (mark, value) in zip(files, found, strict=True):
                if isinstance(value, UserError):
                    # The disk may be to blame, so this stamp makes the next job try again.
                    mark = MISSING if mark == MISSING else UNSETTLED
                    yield (os.fsencode(media.path), mark), None, encoded(_reason(value))
                else:
                    yield (os.fsencode(media.path), mark), value, None


def _sample(rows: np.ndarray) -> np.ndarray:
    """The same few of these rows every time."""
    places = np.random.PCG64(0).random_raw(_SPOT_CHECKS) % max(1, len(rows))
    return rows if len(rows) <= _SPOT_CHECKS else rows[np.unique(places).astype(np.int64)]


def _memo_key(media: Media) -> str:
    plain = media.span == WHOLE and not media.rate
    return f"{media.path}@{media.offset}" + ("" if plain else json.dumps([media.span, media.rate]))


def _changed_in_batch(table: Path, number: int) -> list[int]:
    batch = arrow.mapped(table).get_batch(number)
    paths, before = batch["path"].to_pylist(), batch["stamp"].to_numpy()
    stamps = {path: stamp(path) for path in set(paths)}  # a shard holds many clips
    now = np.array([stamps[path] for path in paths], np.int64)
    same = np.where(before == PRESENT, now != MISSING, (now == before) & (now != UNSETTLED))
    return (number * arrow.BATCH_ROWS + np.flatnonzero(~same)).tolist()


def unshared(folder: Path) -> UserError:
    return UserError(f"data.index_dir: not every rank can read {folder}. They need to share it.")


def drop_unused(folder: Path, used: Sequence[Path]) -> None:
    """Delete the tables that are not in `used`. No other job may be reading the folder."""
    remove_scratch(folder)
    tables = (p for p in folder.glob("*.arrow") if _TABLES.fullmatch(p.name) and p not in used)
    remove_files(filter(arrow.is_intact, tables))
