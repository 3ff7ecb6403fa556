"""From a manifest's rows to entries: which file each names, and with which captions."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from mm.common.errors import UserError
from mm.config.schema import DatasetConfig
from mm.data.sources.columns import Columns, as_captions
from mm.data.sources.entry import Entry
from mm.data.sources.files import Files
from mm.data.sources.sidecars import is_litter
from mm.data.sources.tables import read_rows
from mm.media.base import IMAGE_SUFFIXES, Facts, Media, suffix_of

_SAMPLED_ROWS = 32
_SAMPLED_FOLDERS = 64


class Listed(NamedTuple):
    """A row, with its path as written."""

    name: str
    captions: list[str]
    stated: Facts | None = None
    problem: str | None = None


def read_manifest(path: Path, dataset: DatasetConfig, files: Files) -> Iterator[Entry]:
    files.depend_on(path)
    if path.suffix.lower() != ".parquet":
        files.check_encoding(path)
    return locate(listed_in(path, dataset), path, dataset.media_root, files)


def listed_in(path: Path, dataset: DatasetConfig) -> Iterator[Listed]:
    columns_of = lru_cache(maxsize=64)(lambda names: Columns(names, dataset))
    for number, (names, row, problem) in enumerate(read_rows(path, dataset), 1):
        columns = columns_of(names)
        if not columns.complete and number == 1:
            raise columns.explain(path)
        name = _as_name(columns.pick("path", columns.paths, row, path), path)
        captions = as_captions(columns.pick("caption", columns.captions, row, path))
        if name:
            stated = columns.stated(row, suffix_of(name) in IMAGE_SUFFIXES)
            yield Listed(name, captions, stated, problem)
        elif any(caption.strip() for caption in captions):
            yield Listed(f"{path.name}, row {number}", [], None, "no file: the row names none")


def _as_name(value: Any, manifest: Path) -> str:
    if isinstance(value, dict) and not value.get("bytes"):  # as the datasets library stores files
        value = value.get("path")
    if isinstance(value, dict | bytes | list):
        raise UserError(f"{manifest} embeds its media or lists several a row. Give one path a row.")
    return tidy_path("" if value is None else str(value))


def tidy_path(text: str) -> str:
    """Accepts Windows paths too, with backslashes or the quotes of "Copy as path"."""
    return text.strip().strip('"').replace("\\", "/").replace("\0", "").removeprefix("./")


def locate(
    rows: Iterable[Listed], manifest: Path, media_root: str | None, files: Files
) -> Iterator[Entry]:
    """Consecutive rows for one file become one clip with several captions."""
    rows = iter(rows)
    first = list(islice(rows, _SAMPLED_ROWS))
    root = f"{media_root or _find_root(manifest, [row.name for row in first], files)}/"
    held: Entry | None = None
    for name, captions, stated, problem in chain(first, rows):
        if "://" in name:
            media, problem = Media(name), "not a file: it is a URL, and must be downloaded first"
        else:
            media = Media(name if name.startswith("/") else root + name)
        if held and held.media == media and not (problem or held.problem):
            held = held._replace(captions=[*held.captions, *captions])
            continue
        if held:
            yield held
        held = Entry(media, name.removeprefix(root), captions, stated, problem)
    if held:
        yield held


def _find_root(manifest: Path, names: Sequence[str], files: Files) -> Path:
    """The base of relative paths: the manifest's folder, or a nearby one that has the files."""

    def found(folder: Path) -> int:
        return sum(files.exists(folder / name) for name in relative)

    home, relative = manifest.parent, [name for name in names if not name.startswith("/")]
    if not relative or 2 * found(home) > len(relative):
        return home
    with os.scandir(home) as entries:
        inside = sorted(Path(e.path) for e in entries if e.is_dir() and not is_litter(e.name))
    nearby = {
        folder.resolve(): folder for folder in [*inside[:_SAMPLED_FOLDERS], home.parent, Path.cwd()]
    }
    hits = {folder: found(folder) for folder in nearby.values()}
    most = max(hits.values())
    if most <= found(home):
        files.depend_on(home, ".")  # the clips may yet turn up
        return home
    best, *rivals = (folder for folder, count in hits.items() if count == most)
    if rivals:
        raise UserError(
            f"The files of {manifest} are in both {best} and {rivals[0]}. "
            "Choose with data.media_root."
        )
    if best == Path.cwd():
        files.depend_on(".")
    return best
