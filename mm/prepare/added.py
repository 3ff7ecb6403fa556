"""What mm adds to the rows of clips.csv, and the record that tells it from what people typed."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from mm.data.sources.manifests import tidy_path
from mm.media.base import ClipError
from mm.prepare.analysis import identity_of
from mm.prepare.made import FOLDERS, content_of
from mm.prepare.rows import SPEECH, Place, Row

log = logging.getLogger(__name__)


class Added:
    def __init__(self, saved: Iterable[Sequence[Any]]) -> None:
        self.rows = [replace(Row.from_json(row), added=added) for row, added in saved]

    @property
    def kinds(self) -> set[str]:
        return {kind for row in self.rows for kind, text in row.added.items() if text}

    @staticmethod
    def as_json(rows: Sequence[Row]) -> list[Any]:
        return [[replace(row, more={}).as_json(), row.added] for row in rows if row.added]

    def take_out(self, rows: Sequence[Row]) -> None:
        """Moves it from the cells of rows that were just read to their `added`."""
        spoken = {(row.file, *row.full_captions): row for row in self.rows if row.added.get(SPEECH)}
        for row in rows:
            if before := spoken.get((row.file, *row.captions)):
                row.captions = before.captions
                row.added[SPEECH] = before.added[SPEECH]
            for kind in FOLDERS:
                for column in row.columns_of(kind):
                    if content_of(kind, cell := row.more[column]):
                        row.added[kind] = f"./{tidy_path(cell)}"
                        row.more[column] = ""

    def mark_removed(self, rows: Sequence[Row]) -> None:
        """What the user took out of a row stays out. Deleting a whole column starts it afresh."""
        added = {row.key: row for row in self.rows}
        for row in rows:
            if not (before := added.get(row.key)):
                continue
            for kind in before.added.keys() - row.added.keys():
                if kind == SPEECH:
                    is_removed = row.captions == before.captions
                else:
                    is_removed = bool(row.columns_of(kind)) and not row.own_file(kind)
                if is_removed:
                    row.added[kind] = ""

    def drop_stale(self, rows: Sequence[Row], folder: Path, rate: float) -> None:
        """What was made for a file's former content is wrong for it now."""
        identities = {row.file: row.identity for row in self.rows}
        for row in rows:
            with suppress(ClipError, OSError):
                row.identity = identity_of(row.media(folder, rate))
            if row.identity and identities.get(row.file, "") not in ("", row.identity):
                row.added = {kind: text for kind, text in row.added.items() if not text}


def lacks(kind: str, row: Row) -> bool:
    """Whether it is for mm to make. The user's own file wins, and so does an emptied cell."""
    return bool(row.path) and row.added.get(kind) != "" and not row.own_file(kind)


def may_speak(row: Row) -> bool:
    return bool(row.path) and row.added.get(SPEECH) != "" and row.origin != "emptied"


def put_in(
    rows: Sequence[Row], results: Mapping[str, Mapping[Place, str]], written: Sequence[Row]
) -> None:
    """`results` are by kind. A caption that no `written` row has was typed, and gets no speech."""
    untyped = {(row.file, *row.captions) for row in written}
    passed_over = 0
    for row, (kind, found) in product(rows, results.items()):
        if row.place not in found or row.added.get(kind) == "":
            continue
        row.added.pop(kind, None)
        if not found[row.place]:
            continue
        is_typed = row.origin == "you" and row.captions and (row.file, *row.captions) not in untyped
        if kind == SPEECH and is_typed:
            passed_over += 1
        else:
            row.added[kind] = found[row.place]
    if passed_over:
        log.warning("%d clip(s) with speech keep the caption that you typed.", passed_over)
