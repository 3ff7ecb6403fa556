"""Every entry of a job's datasets, usable or not, mapped from their index."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from mm.config.conditions import FILE_SLOTS
from mm.data import arrow
from mm.data.index import FACTS, SIZES, SLOTS, Record, Tables, clips_in
from mm.data.pairing import Pairing
from mm.media.base import Facts, Media
from mm.media.span import Span


@dataclass
class Listing:
    """Each column has one value for each entry. Safe to read from several threads."""

    records: Any
    names: Any  # within their dataset, as bytes
    file_marks: Any
    file_ids: Any  # the same for the spans of one file
    held_out: np.ndarray
    text_marks: np.ndarray  # checksums of the name and captions
    marks: np.ndarray  # the same, mixed with the content's checksum where the clip was probed,
    # and with the names of its condition files that are in use
    # Two more checksums of content, each 0 where it is not known: of the clip's file, where it was
    # only checked and so is not in `marks`, and of its condition files that are in use.
    contents: np.ndarray
    file_checksums: np.ndarray  # of the clip's file wherever it was opened, or else 0
    facts: np.ndarray  # the fields of `Facts`
    source: np.ndarray  # which dataset
    errors: dict[int, str]  # why a row is unusable
    files: list[Path]
    pairing: Pairing
    # The same entries with their spans as the manifest states them, if probes overruled any.
    as_stated: "Listing | None" = None
    spans_as_stated: bool = False  # whether this is such a listing

    def __len__(self) -> int:
        return len(self.marks)

    def __getitem__(self, row: int) -> Record:
        """With its span in seconds, where its file's length is known."""
        media, captions = Record.parse(self.records[row].as_py())
        if media.span.is_timed and (facts := Facts(*self.facts[row].tolist())).height:
            end = facts.start + facts.seconds if facts.seconds else math.inf
            media = media._replace(span=Span(facts.start, end, media.span.crop))
        return Record(media, captions)

    def file_of(self, item: int) -> Media:
        """A row's clip or a file that it names, by its number in `Pairing.items`."""
        row, slot = divmod(item, SLOTS)
        return self.pairing.files(row)[FILE_SLOTS[slot - 1]].media if slot else self[row].media

    def column(self, fact: str) -> np.ndarray:
        return self.facts[:, FACTS.index(fact)]

    @property
    def folder(self) -> Path:
        return self.files[0].parent

    @classmethod
    def open(cls, datasets: Sequence[Tables], condition_kinds: tuple[str, ...] = ()) -> "Listing":
        parts = [arrow.mapped(tables.entries).read_all() for tables in datasets]
        table, sizes = pa.concat_tables(parts), [part.num_rows for part in parts]
        text_marks, facts, errors = table["mark"].to_numpy(), _facts(table), errors_of(table)
        marks = text_marks.copy()
        checksums = np.zeros(len(marks), np.uint32)
        contents = np.zeros((len(marks), 2), np.uint32)
        is_timed = table["is_timed"].to_numpy()
        spans = []
        for index, tables in enumerate(datasets):
            first = sum(sizes[:index])
            if tables.probes:
                probes = arrow.mapped(tables.probes).read_all()
                rows = probes["row"].to_numpy() + first
                opened = probes["height"].to_numpy() > 0  # the others were only looked for
                facts[rows[opened]] = _facts(probes)[opened]
                checksums[rows] = probes["mark"].to_numpy()
                marks[rows[opened]] = _mixed(marks[rows[opened]], checksums[rows[opened]])
                errors |= {int(rows[place]): why for place, why in errors_of(probes).items()}
            if tables.checks:
                checks = arrow.mapped(tables.checks).read_all()
                rows = checks["row"].to_numpy() + first
                checksums[rows] = checks["mark"].to_numpy()
                contents[rows, 0] = checksums[rows]
                timed = is_timed[rows]  # the others stay like the rows that were not sampled
                if timed.any():
                    spans.append((rows[timed], checks.filter(timed)))
            if tables.sizes:
                named = arrow.mapped(tables.sizes).read_all()
                rows, slots = np.divmod(named["item"].to_numpy(), SLOTS)
                # An odd factor for each kind, so that swapping two files is a change too.
                weighted = named["mark"].to_numpy() * (2 * slots + 1).astype(np.uint32)
                np.add.at(contents[:, 1], rows[slots > 0] + first, weighted[slots > 0])
        pairing, unreadable = _pairing(table, datasets, sizes, condition_kinds)
        clip_of = clips_in(table["record"])
        errors = pairing.problems(unreadable, facts[:, FACTS.index("start")], clip_of) | errors
        paired = np.flatnonzero(pairing.marks)
        marks[paired] = _mixed(marks[paired], pairing.marks[paired])
        source = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
        columns = (
            table["record"],
            table["name"],
            table["file_mark"],
            table["file_id"],
            table["held_out"].to_numpy(),
        )
        all_marks = text_marks, marks, contents, checksums
        files = [path for tables in datasets for path in tables if path]
        listing = cls(*columns, *all_marks, facts, source, errors, files, pairing)
        return _with_spans(listing, spans) if spans else listing


def _with_spans(stated: Listing, spans: Sequence[tuple[np.ndarray, Any]]) -> Listing:
    """`spans` holds rows and their probes, which overrule what the manifest states."""
    facts, errors = stated.facts.copy(), dict(stated.errors)
    for rows, probes in spans:
        opened = probes["height"].to_numpy() > 0
        facts[rows[opened]] = _facts(probes)[opened]
        errors |= {int(rows[place]): why for place, why in errors_of(probes).items()}
    unprobed = replace(stated, spans_as_stated=True)
    return replace(stated, facts=facts, errors=errors, as_stated=unprobed)


def _pairing(
    entries: Any, datasets: Sequence[Tables], counts: Sequence[int], kinds: tuple[str, ...]
) -> tuple[Pairing, dict[int, str]]:
    """And why some of its items could not be opened, by their places."""
    items, sizes, unreadable = np.zeros(0, np.int64), np.zeros((0, len(SIZES))), dict[int, str]()
    for index, tables in enumerate(datasets):
        if tables.sizes:
            table = arrow.mapped(tables.sizes).read_all()
            unreadable |= {len(items) + place: why for place, why in errors_of(table).items()}
            items = np.append(items, table["item"].to_numpy() + SLOTS * sum(counts[:index]))
            sizes = np.vstack([sizes, np.stack([table[n].to_numpy() for n in SIZES], axis=1)])
    bits, marks = entries["named_bits"].to_numpy(), entries["named_mark"].to_numpy()
    return Pairing(kinds, entries["named"], bits, marks, items, sizes), unreadable


def _facts(table: Any) -> np.ndarray:
    return np.stack([table[name].to_numpy() for name in FACTS], axis=1)


def errors_of(table: Any) -> dict[int, str]:
    rows = np.flatnonzero(table["problem"].is_valid().to_numpy()).tolist()
    texts = map(arrow.decoded, table["problem"].drop_null().to_pylist())
    return dict(zip(rows, texts, strict=True))


def _mixed(text_marks: np.ndarray, content_marks: np.ndarray) -> list[int]:
    """Checkpoints record a digest of these, so the rule cannot change."""
    return list(map(zlib.crc32, text_marks.view("V4").tolist(), content_marks.tolist()))
