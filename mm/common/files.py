"""Writing files that are whole or absent."""

import json
import os
import re
import sys
import time
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from mm.common.errors import CannotWrite, UserError, first_line

MIB, GIB = 1 << 20, 1 << 30
SCRATCH = re.compile(r"\.[0-9a-f]{32}\.partial")  # a file or folder that is being written
WRITE_ERRORS = (OSError, SafetensorError)
_RENAME_PAUSES = (0.05, 0.2, 0.5, 1, 3)  # in seconds


def make_folder(path: Path, key: str) -> None:
    """Create a folder to write in, failing before any long work if that cannot be done."""
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"{key}: cannot create the folder {path}: {first_line(error)}.") from None
    if not os.access(path, os.W_OK):
        raise UserError(f"{key}: no permission to write in {path}.")


def sync(path: Path) -> None:
    """Push a file, or a folder's list of names, to the disk."""
    on_windows = sys.platform == "win32"
    if on_windows and path.is_dir():
        return  # Windows cannot open one, and NTFS journals its names.
    descriptor = os.open(path, os.O_RDWR if on_windows else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def rename(source: Path, target: Path) -> None:
    """In place of any file or empty folder that has the name.

    Windows refuses while a file is open, and virus scanners open each new one for a moment.
    """
    if sys.platform == "win32":
        if source.is_dir():
            with suppress(OSError):
                target.rmdir()
        for pause in _RENAME_PAUSES:
            with suppress(PermissionError):
                source.replace(target)
                return
            time.sleep(pause)
    source.replace(target)


def checksum(path: Path) -> tuple[int, int]:
    """Size and CRC-32."""
    size = crc = 0
    with path.open("rb") as file:
        while block := file.read(4 * MIB):
            size, crc = size + len(block), zlib.crc32(block, crc)
    return size, crc


def scratch_in(folder: Path) -> Path:
    return folder / f".{uuid.uuid4().hex}.partial"


def usual_mode(folder: Path) -> int:
    """The permissions that a new file gets there. Reading the umask is not thread-safe."""
    (probe := scratch_in(folder)).touch()
    mode = probe.stat().st_mode & 0o777
    probe.unlink()
    return mode


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch name that becomes `path` only if the block succeeds.

    It does not check that `path` may be overwritten: see `mm.common.outputs`.
    """
    scratch = scratch_in(path.parent)
    try:
        scratch.touch()
        mode = scratch.stat().st_mode
        yield scratch
        with suppress(PermissionError):  # not every file system has modes
            scratch.chmod(mode)  # safetensors makes its files private, whatever the umask
        sync(scratch)
        rename(scratch, path)
    except WRITE_ERRORS as error:
        raise CannotWrite(path, first_line(error)) from None
    finally:
        with suppress(OSError):
            scratch.unlink()


def write_json(
    path: Path, value: object, opening: Callable[[Path], AbstractContextManager[Path]] = replacing
) -> None:
    with opening(path) as scratch:
        scratch.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8", newline="\n")
