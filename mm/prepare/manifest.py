"""clips.csv, which people edit, and the record that tells their edits from what mm wrote."""

import csv
import io
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import count, product
from pathlib import Path

from mm.common import migrations
from mm.common.errors import UserError
from mm.common.files import GIB, replacing, write_json
from mm.common.outputs import not_ours
from mm.common.paths import is_rooted
from mm.common.runs import PREPARED
from mm.common.text import read_json
from mm.config.datasets import DatasetConfig
from mm.data.sources.columns import Columns, plain
from mm.data.sources.manifests import read_row, tidy_path
from mm.data.sources.tables import read_rows
from mm.media.span import WHOLE, Span
from mm.prepare.added import Added
from mm.prepare.rows import COLUMNS, Column, Key, Row, Spans, numbered, span_as_json, span_from_json

NAME = "clips.csv"
FORMAT_VERSION = 2
_FIELDS = (
    *("format_version", "share", "sides", "rows", "removed", "captioned", "source_spans"),
    *("added", "without_subject"),
)


class Manifest:
    def __init__(self, folder: Path, encoding: str | None) -> None:
        self.folder = folder
        self.path = folder / NAME
        self._record = folder / PREPARED / "written.json"
        self._encoding = encoding
        saved = read_json(self._record, GIB) if self._record.exists() else {}
        migrations.refuse_newer_format(self._record, saved, FORMAT_VERSION)
        migrations.refuse_newer_fields(self._record, saved, _FIELDS)
        saved = migrations.upgrade_prepared(saved, folder / PREPARED / "files", WHOLE)
        self.share: float | None = saved.get("share")
        self.sides: dict[str, bool] = saved.get("sides", {})
        self.written = {row.key: row for row in map(Row.from_json, saved.get("rows", ()))}
        self.removed = list(map(Row.from_json, saved.get("removed", ())))
        # The parts of each file that its source listed.
        self.source_spans: dict[str, list[Span]] = {
            file: list(map(span_from_json, spans))
            for file, spans in saved.get("source_spans", {}).items()
        }
        # The rows that have had a caption. If one has none now, the user has emptied it.
        self._captioned = list(map(Row.from_json, saved.get("captioned", ())))
        self.added = Added(saved.get("added", ()))
        # Why each clip in which --mask found nothing is dropped, by a digest of the clip.
        self.without_subject: dict[str, str] = saved.get("without_subject", {})
        self._columns: list[Column] = []  # those of the file, when it was last read
        self._moves: dict[str, str] = {}

    @staticmethod
    def check_folder(folder: Path) -> None:
        if os.path.lexists(folder / NAME) and not (folder / PREPARED).is_dir():
            raise not_ours(folder / NAME, "--output")

    def follow_moves(self, identities: Mapping[str, str]) -> None:
        """Gives the rows of a vanished file to a new one with its content. The keys are paths."""
        known = {row.file: row for row in (*self.removed, *self.written.values())}
        new = {digest: path for path, digest in identities.items() if tidy_path(path) not in known}
        for file, row in known.items():
            if row.identity in new and not (self.folder / file).exists():
                self._moves[file] = new.pop(row.identity)
                if row.path in self.sides:
                    self.sides[self._moves[file]] = self.sides.pop(row.path)
        for row in (*self.removed, *self.written.values(), *self._captioned, *self.added.rows):
            row.path = self._moves.get(row.file, row.path)
        self.written = {row.key: row for row in self.written.values()}

    def read(self) -> list[Row]:
        """The file as it is now. A row that cannot be read stops the job, so that none is lost."""
        if not self.path.exists():
            return []
        dataset = DatasetConfig(path=str(self.path), encoding=self._encoding)
        headings = {plain(name): name for name, _ in COLUMNS}
        rows = []
        for number, (names, values, problem) in enumerate(read_rows(self.path, dataset), 1):
            columns = Columns(names, dataset)
            for indices in (columns.paths, columns.captions):
                if len(filled := [names[index] for index in indices if values[index]]) > 1:
                    raise self._bad_row(number, f"both {filled[0]} and {filled[1]} are filled")
            listed = read_row(columns, values, self.path, delimited=True)
            if problem := problem or listed.problem:
                raise self._bad_row(number, problem)
            taken = {*columns.paths, *columns.captions, *columns.held_out[:1]}
            places = numbered(headings.get(plain(name), name) for name in names)
            more = {places[i]: value for i, value in enumerate(values) if i not in taken}
            self._columns = list(more)
            if any(value.strip() for value in values):
                is_anchored = listed.name[:1] in "./" or is_rooted(listed.name)
                path = listed.name if is_anchored else f"./{listed.name}"
                path = self._moves.get(listed.name, path)
                captions = [text for caption in listed.captions if (text := caption.strip())]
                rows.append(Row(path, listed.span, captions, listed.held_out, more=more))
        self.added.take_out(rows)
        _number_variants(rows, self.written)
        self.added.mark_removed(rows)
        captioned = {row.key for row in self._captioned}
        for row in rows:
            if not row.captions and row.key in captioned:
                row.origin = "emptied"
        return rows

    def has_column(self, heading: str) -> bool:
        return any(plain(name) == plain(heading) for name, _ in self._columns)

    def _bad_row(self, number: int, problem: str) -> UserError:
        return UserError(f"{self.path}, row {number}: {problem}. Mend it, and run this again.")

    def merge(self, fresh: Sequence[Row], sources: Collection[str]) -> tuple[list[Row], list[Row]]:
        """The rows to write, and those that the user removed. Their changes win, cell by cell."""
        if not self.path.exists():
            return list(fresh), []
        now = self.read()
        new = {row.key: row for row in fresh}
        keys = {row.key for row in now}
        removed = {
            row.key: row for row in (*self.removed, *self.written.values()) if row.key not in keys
        }
        old_sides, new_sides = _sides(self.written.values()), _sides(fresh)
        rows: list[Row] = []
        users_rows: list[Row] = []
        for row in now:
            before = self.written.get(row.key)
            if after := new.pop(row.key, None):
                # Without a record, it is the user's own row, or one whose record was lost.
                before = before or Row(row.path, after.span, [], after.held_out)
                rows.append(_updated(row, before, after))
            elif not before or _differences(row, before):
                was_with_file = old_sides[row.file] == {row.held_out}
                if was_with_file and new_sides[row.file] == {not row.held_out}:
                    row.held_out = not row.held_out  # it goes with the rest of its file
                rows.append(row)
                users_rows.append(row)
            elif row.file not in sources and (self.folder / row.file).exists():
                rows.append(_updated(row, before, before))  # from another SOURCE
        taken = Spans([*users_rows, *removed.values()])
        rows += (row for row in new.values() if not taken.cover(row.path, row.span))
        return rows, list(removed.values())

    def write(self, rows: Sequence[Row], fresh: Sequence[Row], removed: Sequence[Row]) -> None:
        """The manifest goes first. After a kill in between, its new rows count as the user's."""
        table = [row.cells() for row in sorted(rows, key=lambda row: (row.held_out, row.key[:3]))]
        filled = (column for row in table for column, text in row.items() if text)
        columns = list(dict.fromkeys([*COLUMNS, *self._columns, *filled]))
        writer = csv.writer(text := io.StringIO())
        writer.writerow(heading for heading, _ in columns)
        writer.writerows([row.get(column, "") for column in columns] for row in table)
        data = text.getvalue().encode("utf-8-sig", "replace")  # Excel needs the mark
        if not self.path.exists() or self.path.read_bytes() != data:
            if self.path.exists():
                with replacing(self._record.with_name(f"previous-{NAME}")) as scratch:
                    scratch.write_bytes(self.path.read_bytes())
            with replacing(self.path) as scratch:
                scratch.write_bytes(data)
        made = self.written | {row.key: row for row in fresh}
        keys = {row.key for row in rows}
        files = {row.file for row in rows}
        record = {
            "format_version": FORMAT_VERSION,
            "share": self.share,
            "sides": self.sides,
            "rows": [row.as_json() for key, row in made.items() if key in keys],
            "removed": [row.as_json() for row in removed],
            "captioned": [
                Row(row.path, row.span, [], row.held_out, variant=row.variant).as_json()
                for row in rows
                if row.captions or row.origin == "emptied"
            ],
            "source_spans": {
                file: list(map(span_as_json, spans))
                for file, spans in self.source_spans.items()
                if file in files
            },
            "added": Added.as_json(rows),
            "without_subject": self.without_subject,
        }
        write_json(self._record, record)


def _sides(rows: Iterable[Row]) -> defaultdict[str, set[bool]]:
    sides = defaultdict(set)
    for row in rows:
        sides[row.file].add(row.held_out)
    return sides


def _number_variants(rows: Sequence[Row], written: Mapping[Key, Row]) -> None:
    """Of a span's rows, the one most like a written row is that row. The others are the user's."""
    now, before = defaultdict(list), defaultdict(list)
    for row in rows:
        now[row.key[:3]].append(row)
    for row in written.values():
        before[row.key[:3]].append(row)
    for span, same in now.items():
        pairs = product(enumerate(same), before[span])
        variants: dict[int, int] = {}
        for (place, _), old in sorted(pairs, key=lambda pair: _differences(pair[0][1], pair[1])):
            if place not in variants and old.variant not in variants.values():
                variants[place] = old.variant
        unused = count(max((old.variant + 1 for old in before[span]), default=0))
        for place, row in enumerate(same):
            row.variant = variants[place] if place in variants else next(unused)


def _differences(row: Row, before: Row) -> int:
    """How many cells the user has changed."""
    now, then = (
        [version.captions, version.held_out, version.span.crop] for version in (row, before)
    )
    changed = [cell for cell, old in zip(now, then, strict=True) if cell != old]
    return len(changed) + len(_changed_cells(row, before))


def _changed_cells(row: Row, before: Row) -> dict[Column, str]:
    now, then = row.other_cells, before.other_cells
    return {name: now.get(name, "") for name in now | then if now.get(name) != then.get(name)}


def _updated(row: Row, before: Row, after: Row) -> Row:
    edited = row.origin == "emptied" or row.captions not in ([], before.captions)
    captioned = row if edited else after
    held_out = after.held_out if row.held_out == before.held_out else row.held_out
    crop = after.span.crop if row.span.crop == before.span.crop else row.span.crop
    return replace(
        after,
        span=after.span._replace(crop=crop),
        captions=captioned.captions,
        origin=captioned.origin,
        held_out=held_out,
        more=dict.fromkeys(row.more.keys() - COLUMNS, "")
        | after.more
        | _changed_cells(row, before),
        added=row.added,
    )
