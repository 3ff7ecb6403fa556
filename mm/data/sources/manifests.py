"""From a manifest's rows to entries: which clip each names, and with which captions."""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from mm.common.errors import UserError
from mm.common.paths import is_url
from mm.config.conditions import AUDIO_FILE, MAX_REFERENCES, REFERENCE_SLOTS
from mm.config.datasets import DatasetConfig
from mm.data.sources import cells
from mm.data.sources.columns import Columns, as_captions, is_remark
from mm.data.sources.entry import Entry, NamedFile
from mm.data.sources.files import Files
from mm.data.sources.finding import SAMPLED_ROWS, Finder
from mm.data.sources.spans import is_blank
from mm.data.sources.tables import Row, as_value, is_delimited, read_rows
from mm.data.sources.unused import note_unused_files
from mm.media.base import IMAGE_SUFFIXES, VIDEO_SUFFIXES, Facts, Media, suffix_of
from mm.media.span import WHOLE, Span

log = logging.getLogger(__name__)

_URL = "it is a URL, and must be downloaded first"
_EMBEDDED = "the manifest embeds it. Give its path"
# What comes before the path in file:///data/a.mp4 and file:///D:/a.mp4. A server's name stays.
_FILE_URL = re.compile(r"file:(?://(?:localhost)?(?=/))?(?:/*(?=[a-z]:/)|(?=/))", re.IGNORECASE)
_ROWS_FOR_COLUMNS = 10_000  # in JSON, a row may leave out its caption


class Listed(NamedTuple):
    """A row, with its path as written."""

    name: str
    captions: list[str]
    stated: Facts | None = None
    problem: str | None = None
    span: Span = WHOLE
    rate: float | None = None
    held_out: bool = False
    named: tuple[NamedFile, ...] = ()
    row: tuple[Sequence[str], Sequence[Any]] = ((), ())


def read_manifest(path: Path, dataset: DatasetConfig, files: Files) -> Iterator[Entry]:
    files.depend_on(path)
    rows = read_rows(path, dataset, files.whole_rows or bool(files.columns))
    head = list(islice(rows, 1))
    if head and Columns(head[0][0], dataset).has_unused_tags:
        log.warning("The column tags of %s is not used. Put them in the captions.", path)
    listed = _listed(chain(head, rows), path, dataset, files.columns)
    yield from locate(listed, lambda: listed_in(path, dataset), path, dataset, files)
    if not files.whole_rows:
        note_unused_files(path, dataset, files)


def listed_in(path: Path, dataset: DatasetConfig) -> Iterator[Listed]:
    yield from _listed(read_rows(path, dataset), path, dataset)


def _listed(
    rows: Iterator[Row], path: Path, dataset: DatasetConfig, conditions: Sequence[str] = ()
) -> Iterator[Listed]:
    columns_of = lru_cache(maxsize=64)(lambda names: Columns(names, dataset))
    first: list[Row] = []
    for row in islice(rows, _ROWS_FOR_COLUMNS):
        first.append(row)
        if columns_of(row[0]).complete:
            break
    if first and not columns_of(first[-1][0]).complete:
        raise columns_of(first[0][0]).explain(path)
    delimited = is_delimited(path)
    for number, (names, values, problem) in enumerate(chain(first, rows), 1):
        listed = read_row(columns := columns_of(names), values, path, delimited)
        if conditions:
            named = (_named_column(columns, name, values, delimited) for name in conditions)
            listed = listed._replace(named=(*listed.named, *filter(None, named)))
        if dataset.pairs:
            other = _as_name(columns.pick("path", columns.rejected, values, path), path)
            listed = listed._replace(problem=problem or listed.problem)
            yield from _pair(listed, other, f"{path.name}, row {number}")
        elif listed.name:
            yield listed._replace(problem=problem) if problem else listed
        elif any(caption.strip() for caption in listed.captions):
            yield Listed(f"{path.name}, row {number}", [], None, "no file: the row names none")


def _pair(chosen: Listed, rejected: str, place: str) -> Iterator[Listed]:
    """Always two rows, or none for an empty one. A stated size may be of either file."""
    if not (chosen.name or rejected or any(caption.strip() for caption in chosen.captions)):
        return
    same = chosen.name == rejected and "bad row: chosen and rejected are the same file"
    for column, name in (("chosen", chosen.name), ("rejected", rejected)):
        problem = (chosen.problem or same or None) if name else f"no file: {column} is empty"
        yield chosen._replace(name=name or place, stated=None, problem=problem)


def read_row(columns: Columns, row: Any, manifest: Path, delimited: bool) -> Listed:
    name = _as_name(columns.pick("path", columns.paths, row, manifest), manifest)
    caption = columns.pick("caption", columns.captions, row, manifest)
    if delimited and caption:
        captions = cells.listed(cells.unguarded(caption) if columns.held_out else caption)
        captions = [text.replace("\0", "") for text in captions]
    else:
        captions = as_captions(caption)
    try:
        span, held_out = columns.span(row), columns.is_held_out(row)
        begins = columns.audio_start(row)
    except ValueError as error:
        return Listed(name, captions, None, str(error))
    stated = columns.stated(row, (suffix := suffix_of(name)) in IMAGE_SUFFIXES, span)
    rate = None if suffix in VIDEO_SUFFIXES else columns.rate(row)  # for a folder of frames
    named = tuple(
        file._replace(begins=begins) if kind == AUDIO_FILE else file
        for kind, indices in columns.conditions.items()
        for file in _named_files(columns, kind, indices, row, delimited)
    )
    return Listed(name, captions, stated, None, span, rate, held_out, named, (columns.names, row))


def _named_files(
    columns: Columns, kind: str, indices: Sequence[int], row: Any, delimited: bool
) -> list[NamedFile]:
    """In the row's order, each name once. Only references can be several."""
    column_of: dict[str | None, str] = {}
    for index in indices:
        for name in _names_in(cells.listed(row[index]) if delimited else row[index]):
            if name is None or not is_remark(columns.names[index], name):
                column_of.setdefault(name, columns.names[index])
    slots = REFERENCE_SLOTS if kind == "reference" else (kind,)
    files = []
    for slot, (name, column) in zip(slots, column_of.items(), strict=False):
        problem = _EMBEDDED if name is None else _URL if is_url(name) else None
        files.append(NamedFile(slot, column, name or "its data", problem))
    if beyond := list(column_of)[len(slots) :]:
        most = f"at most {MAX_REFERENCES} reference files" if len(slots) > 1 else f"one {kind} file"
        files[0] = _also_naming(files[0], beyond[0], most)
    return files


def _also_naming(file: NamedFile, other: str | None, most: str) -> NamedFile:
    if file.problem == _EMBEDDED:
        return file
    return file._replace(problem=f"the row also names {other or 'its data'}. Give {most} a row")


def _with_one_reference(named: tuple[NamedFile, ...]) -> tuple[NamedFile, ...]:
    """For a model that takes no more, a second one is a problem of the first."""
    second = next((file for file in named if file.kind == REFERENCE_SLOTS[1]), None)
    return tuple(
        _also_naming(file, second.name, "one reference file")
        if second and file.kind == "reference"
        else file
        for file in named
    )


def _named_column(columns: Columns, name: str, row: Any, delimited: bool) -> NamedFile | None:
    """What the row has for a conditioner's own kind, which is named as `scan` says."""
    indices = columns.of_condition(name)
    if name.endswith("_path"):
        files = _named_files(columns, name.removesuffix("_path"), indices, row, delimited)
        return files[0] if files else None
    for index in indices:
        value = as_value(row[index])
        if value not in (None, "") and value == value:  # Tables mark an empty cell with NaN too.
            return NamedFile(name, columns.names[index], json.dumps(value), value=value)
    return None


def _names_in(value: Any) -> list[str | None]:
    """The paths in a cell, with None for a file that is embedded."""
    if isinstance(value, list):
        return [name for item in value for name in _names_in(item)]
    if isinstance(value, dict):
        return _names_in(value.get("bytes") or value.get("path"))
    if isinstance(value, bytes):
        return [None]
    return [] if is_blank(value) or not (name := tidy_path(str(value))) else [name]


def _as_name(value: Any, manifest: Path) -> str:
    if isinstance(value, dict) and not value.get("bytes"):  # as the datasets library stores files
        value = value.get("path")
    if isinstance(value, dict | bytes | list):
        raise UserError(f"{manifest} embeds its media or lists several a row. Give one path a row.")
    return tidy_path("" if value is None else str(value))


def tidy_path(text: str) -> str:
    """Accepts ~ and file URLs too, and backslashes or the quotes of Windows' "Copy as path"."""
    path = text.strip().strip('"').replace("\\", "/")
    if url := _FILE_URL.match(path):
        path = unquote(path[url.end() :])
    if path.startswith("~/"):
        path = Path.home().as_posix() + path[1:]
    return path.replace("\0", "").removeprefix("./")


def locate(
    rows: Iterator[Listed],
    again: Callable[[], Iterable[Listed]],
    manifest: Path,
    dataset: DatasetConfig,
    files: Files,
) -> Iterator[Entry]:
    """Consecutive rows for one span of a file become one clip with several captions.

    They stay apart if they differ in a kind of condition that is in use.
    """
    first = list(islice(rows, SAMPLED_ROWS))
    names = [listed.name for listed in first]
    kinds = files.condition_kinds

    def every_name() -> Iterator[tuple[str, bool]]:
        for listed in again():
            yield listed.name, True
            yield from ((file.name, False) for file in listed.named if not file.problem)

    finder = Finder(manifest, dataset, files, names, every_name)
    root = f"{finder.root}/"
    held = None
    finders = defaultdict[str, Finder](finder.twin)
    takes_one_reference = "reference" in kinds and REFERENCE_SLOTS[1] not in kinds

    def found(file: NamedFile) -> NamedFile:
        if file.value is not None:
            return file
        media = Media(file.name) if file.problem else finders[file.kind].find(file.name, None)
        return file._replace(name=file.name.removeprefix(root), media=media)

    def in_use(named: tuple[NamedFile, ...]) -> list[tuple[object, ...]]:
        used = (file for file in named if file.kind in kinds)
        return [(file.kind, file.media, file.value, file.problem, file.begins) for file in used]

    for name, captions, stated, problem, span, rate, held_out, named, row in chain(first, rows):
        if named and takes_one_reference:
            named = _with_one_reference(named)
        named = named and tuple(map(found, named))
        if is_url(name):
            media, problem = Media(name), f"not a file: {_URL}"
        else:
            media = finder.find(name, rate)
            media = media if span is WHOLE else media._replace(span=span)
        if (
            held
            and held.media == media
            and not (dataset.pairs or files.whole_rows)
            and not (problem or held.problem)
            and in_use(held.named) == in_use(named)
        ):
            named = tuple({file.kind: file for file in (*named, *held.named)}.values())
            held = held._replace(captions=[*held.captions, *captions], named=named)
            continue
        if held:
            yield held
        label = name.removeprefix(root) + ("" if span is WHOLE else str(span))
        stated = None if media.is_folder else stated
        held = Entry(media, label, captions, stated, problem, held_out, named, row)
    if held:
        yield held
