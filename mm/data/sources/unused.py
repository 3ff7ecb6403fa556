"""Telling the user of a manifest's columns that name files, and that mm does not read."""

import os
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from mm.common.paths import is_url
from mm.config.datasets import DatasetConfig
from mm.data.sources import cells
from mm.data.sources.columns import CONDITION_COLUMNS, Columns, plain
from mm.data.sources.files import Files
from mm.data.sources.tables import read_rows
from mm.media.base import is_media

_ROWS = 10_000
_OTHER_FILES = re.compile(
    r"\.(wav|mp3|flac|m4a|aac|ogg|opus|aiff?|wma|exr|np[yz]|pt|pth|pkl|safetensors|txt|json|srt)$",
    re.IGNORECASE,
)
_MAX_NAME = 4096
_MAX_NESTING = 4
_ITEMS = 4  # of a list, which may also be an embedding of thousands of numbers


def note_unused_files(path: Path, dataset: DatasetConfig, files: Files) -> None:
    @lru_cache(maxsize=64)
    def unused(names: tuple[str, ...]) -> list[int]:
        columns = Columns(names, dataset)
        used = set(columns.used).union(*map(columns.of_condition, files.columns))
        # Such a column records where a clip came from.
        used |= {index for index, name in enumerate(names) if plain(name).startswith("source")}
        return [index for index in range(len(names)) if index not in used]

    examples: dict[str, str] = {}
    for names, values, _ in islice(read_rows(path, dataset, every_column=True), _ROWS):
        for index in unused(tuple(names)):
            column = names[index]
            if column not in examples and (name := _file_in(values[index], path.parent)):
                examples[column] = name
    known = ", ".join(usual[0] for usual in CONDITION_COLUMNS.values())
    for column, name in examples.items():
        files.note(
            f"The column {column} of {path} names files, such as {name}, and is not used. To use "
            f"them, rename it to one of {known}."
        )


def _file_in(cell: Any, home: Path) -> str | None:
    """A folder of frames has no suffix, so only the disk tells it from a word."""
    for text in _texts(cell):
        name = text.strip().replace("\\", "/")
        if len(name) > _MAX_NAME or "\n" in name or (is_url(name) and name[:5] != "file:"):
            continue
        if is_media(name) or _OTHER_FILES.search(name) or _is_folder(home, name):
            return text
    return None


def _is_folder(home: Path, name: str) -> bool:
    return "/" in name.strip("/") and " " not in name and os.path.isdir(home / name)  # noqa: PTH112


def _texts(cell: Any, depth: int = 0) -> Iterator[str]:
    if isinstance(cell, str):
        yield from cells.listed(cell)
    elif isinstance(cell, list | dict) and depth < _MAX_NESTING:
        for item in islice(cell.values() if isinstance(cell, dict) else cell, _ITEMS):
            yield from _texts(item, depth + 1)
