"""clips.csv, which people edit, and the record that tells their edits from what mm wrote."""

import csv
import io
import math
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from mm.common.errors import UserError
from mm.common.files import GIB, replacing, write_json
from mm.common.outputs import not_ours
from mm.common.runs import PREPARED
from mm.common.text import read_json
from mm.config.data import DatasetConfig
from mm.data.sources import cells
from mm.data.sources.columns import HELD_OUT, Columns, plain
from mm.data.sources.manifests import read_row, tidy_path
from mm.data.sources.tables import read_rows
from mm.media.base import Media
from mm.media.span import Crop, Span

NAME = "clips.csv"
FORMAT_VERSION = 1
COLUMNS = ("path", "start", "end", "caption", HELD_OUT, "crop")
Key = tuple[str, float, float]


@dataclass
class Row:
    path: str
    span: Span
    captions: list[str]
    held_out: bool
    origin: str = "you"  # of its captions: or "model", or "default"
    identity: str = ""  # of its file, when the row was made
    more: dict[str, str] = field(default_factory=dict)  # cells that are written back as they are

    @property
    def key(self) -> Key:
        return tidy_path(self.path), round(self.span.start, 4), round(self.span.end, 4)

    def media(self, folder: Path, rate: float) -> Media:
        path = os.path.normpath(folder.resolve() / self.path)
        frames = Path(path).is_dir()
        return Media(path + "/" * frames, span=self.span, rate=rate * frames)

    def cells(self) -> dict[str, str]:
        # With three decimals, some spreadsheets would take the point for a thousands mark.
        timed = self.span.end < math.inf
        start, end = (f"{time:.4f}" * timed for time in self.span[:2])
        crop = str(list(self.span.crop)) if self.span.crop else ""
        caption = cells.guarded(cells.as_cell(self.captions))
        values = (self.path, start, end, caption, "yes" if self.held_out else "no", crop)
        return dict(zip(COLUMNS, values, strict=True)) | self.more

    def as_json(self) -> list[Any]:
        end = self.span.end if self.span.end < math.inf else None
        return [
            self.path,
            self.span.start,
            end,
            self.span.crop,
            self.captions,
            self.held_out,
            self.origin,
            self.identity,
        ]

    @classmethod
    def from_json(cls, values: Sequence[Any]) -> "Row":
        path, start, end, crop, *rest = values
        return cls(path, Span(start, math.inf if end is None else end, crop and Crop(*crop)), *rest)


class Spans:
    """Rows by file, to ask whether they cover a span."""

    def __init__(self, rows: Iterable[Row]) -> None:
        times = defaultdict(list)
        for row in rows:
            times[row.key[0]].append(row.span[:2])
        self._times = {path: np.array(own).T for path, own in times.items()}

    def cover(self, path: str, span: Span) -> bool:
        """Whether one of them shares half of itself or of the span."""
        starts, ends = self._times.get(tidy_path(path), np.zeros((2, 0)))
        shared = np.minimum(ends, span.end) - np.maximum(starts, span.start)
        return bool((shared >= np.minimum(ends - starts, span.end - span.start) / 2).any())


class Manifest:
    def __init__(self, folder: Path, encoding: str | None) -> None:
        self.folder, self.path = folder, folder / NAME
        self._record, self._encoding = folder / PREPARED / "written.json", encoding
        saved = read_json(self._record, GIB) if self._record.exists() else {}
        if saved.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
            raise UserError(f"{self._record} is from a later mm. Upgrade, or use another --output.")
        self.share: float | None = saved.get("share")
        self.sides: dict[str, bool] = saved.get("sides", {})
        self.written = {row.key: row for row in map(Row.from_json, saved.get("rows", ()))}
        self.removed = list(map(Row.from_json, saved.get("removed", ())))

    @staticmethod
    def check_folder(folder: Path) -> None:
        if os.path.lexists(folder / NAME) and not (folder / PREPARED).is_dir():
            raise not_ours(folder / NAME, "--output")

    def read(self) -> list[Row]:
        """The file as it is now. A row that cannot be read stops the job, so that none is lost."""
        dataset, rows = DatasetConfig(path=str(self.path), encoding=self._encoding), []
        ours = {plain(name): name for name in COLUMNS}
        for number, (names, values, problem) in enumerate(read_rows(self.path, dataset), 1):
            columns = Columns(names, dataset)
            listed = read_row(columns, values, self.path, delimited=True)
            if problem := problem or listed.problem:
                raise UserError(
                    f"{self.path}, row {number}: {problem}. Mend it, and run this again."
                )
            taken = {*columns.paths, *columns.captions, *columns.held_out}
            more = {
                ours.get(plain(name), name): value
                for index, (name, value) in enumerate(zip(names, values, strict=True))
                if index not in taken and (name or value)
            }
            if any(value.strip() for value in values):
                path = listed.name if listed.name[:1] in "./" else f"./{listed.name}"
                captions = [text for caption in listed.captions if (text := caption.strip())]
                rows.append(Row(path, listed.span, captions, listed.held_out, more=more))
        return rows

    def merge(self, fresh: Sequence[Row], sources: Collection[str]) -> tuple[list[Row], list[Row]]:
        """The rows to write, and those that the user removed. Their changes win, cell by cell."""
        if not self.path.exists():
            return list(fresh), []
        now, new, rows, own = self.read(), {row.key: row for row in fresh}, [], []
        keys = {row.key for row in now}
        removed = {
            row.key: row for row in (*self.removed, *self.written.values()) if row.key not in keys
        }
        for row in now:
            before, after = self.written.get(row.key), new.pop(row.key, None)
            if before and after:
                rows.append(_updated(row, before, after))
            elif after:  # the user's own row, or one whose record was lost
                rows.append(_updated(row, Row(row.path, after.span, [], after.held_out), after))
            elif not before or _is_edited(row, before):
                own.append(row)
            elif row.key[0] not in sources and (self.folder / row.key[0]).exists():
                own.append(_updated(row, before, before))  # from another SOURCE
        taken = Spans([*own, *removed.values()])
        rows += (row for row in new.values() if not taken.cover(row.path, row.span))
        return [*rows, *own], list(removed.values())

    def write(self, rows: Sequence[Row], fresh: Sequence[Row], removed: Sequence[Row]) -> None:
        """The manifest goes first. After a kill in between, its new rows count as the user's."""
        table = [row.cells() for row in sorted(rows, key=lambda row: (row.held_out, row.key))]
        names = list(dict.fromkeys([*COLUMNS, *(name for row in table for name in row)]))
        writer = csv.DictWriter(text := io.StringIO(), names)
        writer.writeheader()
        writer.writerows(table)
        data = text.getvalue().encode("utf-8-sig", "replace")  # Excel needs the mark
        if not self.path.exists() or self.path.read_bytes() != data:
            if self.path.exists():
                with replacing(self._record.with_name(f"previous-{NAME}")) as scratch:
                    scratch.write_bytes(self.path.read_bytes())
            with replacing(self.path) as scratch:
                scratch.write_bytes(data)
        made, keys = self.written | {row.key: row for row in fresh}, {row.key for row in rows}
        record = {
            "format_version": FORMAT_VERSION,
            "share": self.share,
            "sides": self.sides,
            "rows": [row.as_json() for key, row in made.items() if key in keys],
            "removed": [row.as_json() for row in removed],
        }
        write_json(self._record, record)


def _is_edited(row: Row, before: Row) -> bool:
    added = any(value.strip() for name, value in row.more.items() if name not in COLUMNS)
    now, then = ((one.captions, one.held_out, one.span.crop) for one in (row, before))
    return added or now != then


def _updated(row: Row, before: Row, after: Row) -> Row:
    captioned = after if row.captions in ([], before.captions) else row
    held_out = after.held_out if row.held_out == before.held_out else row.held_out
    crop = after.span.crop if row.span.crop == before.span.crop else row.span.crop
    more = {name: value for name, value in row.more.items() if name not in COLUMNS}
    span = after.span._replace(crop=crop)
    return Row(
        after.path, span, captioned.captions, held_out, captioned.origin, after.identity, more
    )
