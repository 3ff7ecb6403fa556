"""Reading text, which is Unicode or in one named code page. No code page is ever guessed."""

import io
import json
import locale
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from charset_normalizer import CharsetMatch, from_bytes
from charset_normalizer.utils import iana_name

from mm.common.errors import UserError, first_line
from mm.common.files import MIB

_UNICODE = ["utf_8", "utf_16", "utf_32"]


class EncodingError(UserError):
    """It stops a job: skipping such files would drop every caption that is not in English."""


def system_encoding() -> str:
    """What this system's programs save as plain text: its code page on Windows, else UTF-8."""
    return iana_name(locale.getencoding(), strict=False) if sys.platform == "win32" else "utf_8"


def _decode(data: bytes, code_page: str | None) -> CharsetMatch | None:
    """The bytes as Unicode if they are that, and else in the code page."""
    # The options turn off the library's judgement of what the text looks like.
    allowed = [*_UNICODE, code_page or system_encoding()]
    matches = from_bytes(data, cp_isolation=allowed, threshold=math.inf, preemptive_behaviour=False)
    return min(matches, key=lambda match: match.encoding not in _UNICODE, default=None)


def _undecodable(name: object, file: IO[bytes], code_page: str | None) -> EncodingError:
    with io.TextIOWrapper(file, "utf-8", errors="replace") as lines:
        number = next((number for number, line in enumerate(lines, 1) if "\ufffd" in line), 1)
    message = f"{name}, line {number}: the text is not valid Unicode. Save it as UTF-8"
    if code_page is None:
        return EncodingError(f"{message}.")
    now = "" if code_page in _UNICODE else f" It is not in {code_page} throughout."
    return EncodingError(
        f"{message}, or set data.encoding to its code page, such as cp1252 (Western), cp1250 "
        f"(Central European), cp1251 (Cyrillic), cp932 (Japanese) or gbk (Chinese).{now}"
    )


def _not_text(name: object) -> EncodingError:
    return EncodingError(
        f"{name} is not a text file, or is UTF-16 without a BOM. Save it as UTF-8."
    )


def decode_text(data: bytes, name: object, code_page: str | None = None) -> str:
    """The text, with every line end as a newline.

    `code_page` is the value of `data.encoding`. For a file that this key cannot describe, such as
    a config, it is None, and the system's encoding applies.
    """
    if (match := _decode(data, code_page)) is None:
        raise _undecodable(name, io.BytesIO(data), code_page)
    if "\0" in (text := str(match)):
        raise _not_text(name)
    return text.replace("\r\n", "\n").replace("\r", "\n")


@contextmanager
def _reading(path: Path) -> Iterator[IO[bytes]]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}.") from error


def read_text(path: Path, limit: int, code_page: str | None = None) -> str:
    """The text of a file of at most `limit` bytes."""
    with _reading(path) as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise UserError(f"{path} is larger than the limit of {limit / MIB:g} MiB.")
    return decode_text(data, path, code_page)


def _first_non_ascii_block(file: IO[bytes]) -> bytes:
    """About 1 MiB. To split no character, it ends on a space, punctuation or control byte."""
    while block := bytearray(file.read(MIB)):
        if not block.isascii():
            while block[-1] >= ord("0") and (more := file.read(4)):
                block += more  # four bytes, to stay aligned in UTF-16 and UTF-32
            return bytes(block)
    return b""


@contextmanager
def open_text(path: Path, code_page: str | None = None) -> Iterator[IO[str]]:
    """A stream, for a file too large to hold. Bytes that do not decode raise as they are read."""
    with _reading(path) as file:
        match = _decode(_first_non_ascii_block(file), code_page)
        file.seek(0)
        if match is None:
            raise _undecodable(path, file, code_page)
        encoding = "utf_8_sig" if match.encoding == "utf_8" else match.encoding
        with io.TextIOWrapper(file, encoding) as text:
            try:
                # Unmarked UTF-16 has a NUL by its first line end. Later ones are strays in a cell.
                if "\0" in text.readline(MIB) + text.read(1):
                    raise _not_text(path)
                text.seek(0)
                yield text
            except UnicodeDecodeError:
                file.seek(0)
                raise _undecodable(path, file, code_page) from None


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
