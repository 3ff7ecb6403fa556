"""Arrow tables in files that never change. A file's name ends in its checksum."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from mm.common.errors import CannotWrite, first_line
from mm.common.files import checksum, sync
from mm.common.outputs import move_aside, scratch_folder

BATCH_ROWS = 8192


def encoded(text: str) -> bytes:
    """Names and captions need not be valid Unicode, which Arrow's strings must be."""
    return text.encode(errors="surrogatepass")


def decoded(data: bytes) -> str:
    return data.decode(errors="surrogatepass")


def batches_of(rows: Iterable[Sequence[Any]], schema: Any) -> Iterator[Any]:
    rows = iter(rows)
    while some := list(islice(rows, BATCH_ROWS)):
        yield pa.record_batch(list(zip(*some, strict=True)), schema=schema)


def write_table(folder: Path, stem: str, schema: Any, batches: Iterable[Any]) -> Path:
    with scratch_folder(folder, "data.index_dir") as scratch:
        try:
            with (scratch / stem).open("wb") as file, pa.ipc.new_file(file, schema) as writer:
                for batch in batches:
                    writer.write_batch(batch)
            sync(scratch / stem)
        except OSError as error:
            if error.filename:  # it came from reading the dataset, not from writing the table
                raise
            raise CannotWrite(f"the dataset's index in {folder}", first_line(error)) from None
        path = folder / f"{stem}-{checksum(scratch / stem)[1]:08x}.arrow"
        if is_intact(path):  # another job may have it mapped
            with suppress(PermissionError):
                os.utime(path)
        else:
            move_aside(path)
            (scratch / stem).replace(path)
    return path


def is_intact(path: Path) -> bool:
    return path.is_file() and path.stem.endswith(f"-{checksum(path)[1]:08x}")


def find_table(folder: Path, stem: str) -> Path | None:
    """The newest table with this stem, or None if it is absent or damaged."""
    names = re.compile(rf"{stem}-[0-9a-f]{{8}}\.arrow")
    paths = [path for path in folder.glob(f"{stem}-*") if names.fullmatch(path.name)]
    newest = max(paths, key=lambda path: path.stat().st_mtime_ns, default=None)
    return newest if newest and is_intact(newest) else None


def mapped(path: Path) -> Any:
    """A reader. Its data is paged in as it is used, and shared by the ranks of a machine."""
    if sys.platform == "win32":  # There a mapped file cannot be deleted, and a job has one rank.
        return pa.ipc.open_file(pa.OSFile(str(path)))
    return pa.ipc.open_file(pa.memory_map(os.fsencode(path)))
