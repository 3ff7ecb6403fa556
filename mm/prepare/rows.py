"""One row of clips.csv, and the form in which the record keeps it."""

import math
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from mm.data.sources import cells
from mm.data.sources.columns import (
    AUDIO_BEGINS,
    CONDITION_COLUMNS,
    HELD_OUT,
    parse_audio_start,
    plain,
)
from mm.data.sources.manifests import tidy_path
from mm.data.sources.spans import is_blank
from mm.media.base import Media
from mm.media.span import Crop, Span
from mm.prepare.speech import with_speech

Column = tuple[str, int]  # its heading, and how many columns before it have the same one
Key = tuple[str, float, float, int]
Place = tuple[Key, Span]  # changes with any edit to what a row shows
CONTROL, SPEECH = "control", "speech"  # With the loss mask, these are what mm adds to a row.
COLUMNS = [(name, 0) for name in ("path", "start", "end", "caption", HELD_OUT, "crop")]


def numbered(headings: Iterable[str]) -> list[Column]:
    """Headings may be equal or blank, so they alone cannot tell columns apart."""
    counts: dict[str, int] = {}
    columns = []
    for heading in headings:
        counts[heading] = counts.get(heading, -1) + 1
        columns.append((heading, counts[heading]))
    return columns


def span_as_json(span: Span) -> list[Any]:
    return list(span._replace(end=span.end if span.end < math.inf else None))  # type: ignore[arg-type]


def span_from_json(values: Sequence[Any]) -> Span:
    start, end, crop, *frames = values
    return Span(start, math.inf if end is None else end, crop and Crop(*crop), *frames)


def media_at(folder: Path, path: str, span: Span, rate: float) -> Media:
    """The file or folder of frames that a path in the manifest leads to."""
    path = Path(os.path.normpath(folder.resolve() / path)).as_posix()
    if Path(path).is_dir():
        return Media(f"{path}/", span=span, rate=rate)
    return Media(path, span=span)


@dataclass
class Row:
    path: str
    span: Span
    captions: list[str]
    held_out: bool
    origin: str = "you"  # of its captions: or "model", "default", or "emptied" by the user
    identity: str = ""  # of its file, when the row was made
    more: dict[Column, str] = field(default_factory=dict)  # cells that are written as they are
    variant: int = 0  # tells apart the rows of one span, such as one for each control file
    # By kind, the paths of the files that mm made, and the sentence of speech. They are in neither
    # `more` nor `captions`. One that is empty was taken out by the user.
    added: dict[str, str] = field(default_factory=dict)

    @property
    def file(self) -> str:
        return tidy_path(self.path)

    @property
    def key(self) -> Key:
        return self.file, round(self.span.start, 4), round(self.span.end, 4), self.variant

    @property
    def place(self) -> Place:
        return self.key, self.span

    @property
    def full_captions(self) -> list[str]:
        return with_speech(self.captions, self.added.get(SPEECH, ""))

    def columns_of(self, kind: str) -> list[Column]:
        names = set(map(plain, CONDITION_COLUMNS[kind]))
        return [column for column in self.more if plain(column[0]) in names]

    def own_file(self, kind: str) -> str:
        """The file of that kind that the user or the source names, if any."""
        paths = (tidy_path(self.more[column]) for column in self.columns_of(kind))
        return next(filter(None, paths), "")

    @property
    def audio_start(self) -> float | None:
        """Where its sound file begins in its clip's file, if it says so."""
        stated = (
            text for (name, _), text in self.more.items() if plain(name) == plain(AUDIO_BEGINS)
        )
        return None if is_blank(text := next(stated, "")) else parse_audio_start(text)

    @property
    def other_cells(self) -> dict[Column, str]:
        """The filled cells outside mm's own columns."""
        more = self.more.items()
        return {column: text for column, text in more if column not in COLUMNS and text.strip()}

    def media(self, folder: Path, rate: float) -> Media:
        return media_at(folder, self.path, self.span, rate)

    def cells(self) -> dict[Column, str]:
        # With three decimals, some spreadsheets would take the point for a thousands mark.
        timed = self.span.end < math.inf
        start, end = (f"{time:.4f}" if timed else "" for time in self.span[:2])
        crop = str(list(self.span.crop)) if self.span.crop else ""
        caption = cells.guarded(cells.as_cell(self.full_captions))
        values = (self.path, start, end, caption, "yes" if self.held_out else "no", crop)
        files = {
            next(iter(self.columns_of(kind)), (f"{kind}_path", 0)): path
            for kind, path in self.added.items()
            if path and kind != SPEECH and not self.own_file(kind)
        }
        return dict(zip(COLUMNS, values, strict=True)) | self.more | files

    def as_json(self) -> list[Any]:
        return [
            self.path,
            *span_as_json(self.span)[:3],
            self.captions,
            self.held_out,
            self.origin,
            self.identity,
            [[*column, text] for column, text in self.more.items()],
            self.variant,
        ]

    @classmethod
    def from_json(cls, values: Sequence[Any]) -> "Row":
        path, start, end, crop, captions, held_out, origin, identity, others, variant = values
        span = span_from_json([start, end, crop])
        more = {(heading, number): text for heading, number, text in others}
        return cls(path, span, captions, held_out, origin, identity, more, variant)


class Spans:
    """Rows by file, to ask whether they cover a span."""

    def __init__(self, rows: Iterable[Row]) -> None:
        times = defaultdict(list)
        for row in rows:
            times[row.file].append(row.span[:2])
        self._times = {path: np.array(spans).T for path, spans in times.items()}

    def cover(self, path: str, span: Span) -> bool:
        """Whether one of them shares half of itself or of the span."""
        starts, ends = self._times.get(tidy_path(path), np.zeros((2, 0)))
        shared = np.minimum(ends, span.end) - np.maximum(starts, span.start)
        return bool((shared >= np.minimum(ends - starts, span.end - span.start) / 2).any())
