"""Every entry of a job's datasets, usable or not, mapped from their index."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from mm.data import arrow
from mm.data.index import FACTS, Record, Tables


@dataclass
class Listing:
    """Each column has one value for each entry. Safe to read from several threads."""

    records: Any
    names: Any  # within their dataset, as bytes
    file_marks: Any
    text_marks: np.ndarray  # checksums of the name and captions
    marks: np.ndarray  # the same, mixed with the content's checksum where the clip was probed
    facts: np.ndarray  # height, width, seconds
    source: np.ndarray  # which dataset
    errors: dict[int, str]  # why a row is unusable
    files: list[Path]

    def __len__(self) -> int:
        return len(self.marks)

    def __getitem__(self, row: int) -> Record:
        return Record.parse(self.records[row].as_py())

    @property
    def folder(self) -> Path:
        return self.files[0].parent

    @classmethod
    def open(cls, datasets: Sequence[Tables]) -> "Listing":
        parts = [arrow.mapped(tables.entries).read_all() for tables in datasets]
        table, sizes = pa.concat_tables(parts), [part.num_rows for part in parts]
        text_marks, facts, errors = table["mark"].to_numpy(), _facts(table), errors_of(table)
        marks = text_marks.copy()
        for index, tables in enumerate(datasets):
            if tables.probes:
                probes = arrow.mapped(tables.probes).read_all()
                rows = probes["row"].to_numpy() + sum(sizes[:index])
                facts[rows], marks[rows] = _facts(probes), _mixed(marks[rows], probes["mark"])
                errors |= {int(rows[place]): why for place, why in errors_of(probes).items()}
        source = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
        columns = (table["record"], table["name"], table["file_mark"])
        files = [path for tables in datasets for path in tables if path]
        return cls(*columns, text_marks, marks, facts, source, errors, files)


def _facts(table: Any) -> np.ndarray:
    return np.stack([table[name].to_numpy() for name in FACTS], axis=1)


def errors_of(table: Any) -> dict[int, str]:
    rows = np.flatnonzero(table["problem"].is_valid().to_numpy()).tolist()
    texts = map(arrow.decoded, table["problem"].drop_null().to_pylist())
    return dict(zip(rows, texts, strict=True))


def _mixed(text_marks: np.ndarray, content_marks: Any) -> list[int]:
    """Checkpoints record a digest of these, so the rule cannot change."""
    return list(map(zlib.crc32, text_marks.view("V4").tolist(), content_marks.to_numpy().tolist()))
