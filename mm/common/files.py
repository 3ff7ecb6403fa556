"""Reading text as people save it, and writing files that are whole or absent."""

import codecs
import json
import os
import re
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from safetensors import SafetensorError

from mm.common.errors import CannotWrite, UserError, first_line

MIB, GIB = 1 << 20, 1 << 30
SCRATCH = re.compile(r"\.[0-9a-f]{32}\.partial")  # a file or folder that is being written
WRITE_ERRORS = (OSError, SafetensorError)
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def marked_encoding(head: bytes) -> str | None:
    """The encoding that a file's first bytes give away, if any."""
    for mark, encoding in _BOMS:
        if head.startswith(mark):
            return encoding
    if len(head) >= 4 and head[1] == head[3] == 0 and head[0] and head[2]:
        return "utf-16-le"
    if len(head) >= 4 and head[0] == head[2] == 0 and head[1] and head[3]:
        return "utf-16-be"
    return None


def decode_text(data: bytes, name: object) -> str:
    """UTF-8, UTF-16, UTF-32 or Western Windows text, with every line end as a newline."""
    encoding = marked_encoding(data[:4])
    try:
        text = data.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        if encoding or not looks_western(data):
            raise _unclear(name, data.count(b"\n", 0, error.start) + 1) from None
        text = data.decode("cp1252")
    if "\0" in text:
        raise UserError(f"{name} is not a text file.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def looks_western(data: bytes) -> bool:
    """Whether Windows-1252 is a safe reading of bytes that are not UTF-8.

    Nearly any bytes decode as Windows-1252. Western text has lone accents, where GBK, Shift JIS
    or Cyrillic text has runs of high bytes. Damaged UTF-8 keeps some valid sequences.
    """
    if any(byte in data for byte in b"\x81\x8d\x8f\x90\x9d"):
        return False
    if not data.decode("utf-8", "ignore").isascii():
        return False
    return b"\1\1\1\1" not in data.translate(bytes(128) + b"\1" * 128)


def read_text(path: Path, limit: int) -> str:
    """The text of a file of at most `limit` bytes."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}.") from None
    if len(data) > limit:
        raise UserError(f"{path} is larger than the limit of {limit / MIB:g} MiB.")
    return decode_text(data, path)


def open_text(path: Path) -> IO[str]:
    """Like `read_text`, for a file too large to hold."""
    try:
        with path.open("rb") as file:
            encoding = marked_encoding(file.read(4))
            for attempt in [encoding] if encoding else ["utf-8", "cp1252"]:
                file.seek(0)
                if (line := _first_bad_line(file, attempt)) is None:
                    return path.open(encoding=attempt)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}.") from None
    raise _unclear(path, line or 1)


def _first_bad_line(file: IO[bytes], encoding: str) -> int | None:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    while True:
        block = file.read(4 * MIB)
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            return line + block.count(b"\n", 0, error.start)
        if encoding == "cp1252" and not looks_western(block):
            return line + next(
                i for i, row in enumerate(block.split(b"\n")) if not looks_western(row)
            )
        if not block:
            return None
        line += text.count("\n")


def _unclear(name: object, line: int) -> UserError:
    return UserError(f"{name}, line {line}: the text's encoding is unclear. Save it as UTF-8.")


def read_json(path: Path, limit: int = 64 * MIB) -> dict[str, Any]:
    """A JSON object that a program wrote, such as a model's config."""
    text = read_text(path, limit)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {first_line(error)}.") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} should hold a JSON object.")
    return value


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
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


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
    """Of a new file there. Asking for the umask would change it under other threads."""
    (probe := scratch_in(folder)).touch()
    mode = probe.stat().st_mode & 0o777
    probe.unlink()
    return mode


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch name that becomes `path` only if the block succeeds.

    Whether `path` may be replaced is for `mm.common.outputs` to say.
    """
    scratch = scratch_in(path.parent)
    try:
        scratch.touch()
        mode = scratch.stat().st_mode
        yield scratch
        with suppress(PermissionError):  # not every file system has modes
            scratch.chmod(mode)  # safetensors makes its files private, whatever the umask
        sync(scratch)
        scratch.replace(path)
    except WRITE_ERRORS as error:
        raise CannotWrite(path, first_line(error)) from None
    finally:
        with suppress(OSError):
            scratch.unlink()


def write_json(
    path: Path, value: object, opening: Callable[[Path], AbstractContextManager[Path]] = replacing
) -> None:
    with opening(path) as scratch:
        scratch.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
