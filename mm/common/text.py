"""Reading text as people save it."""

import json
import logging
import math
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO, Any

from charset_normalizer import CharsetMatch, from_bytes

from mm.common.errors import UserError, first_line
from mm.common.files import MIB

log = logging.getLogger(__name__)

GUESSED = "cp1252"  # nearly any bytes decode as this, so it is never certain
_UNICODE = ["utf_8", "utf_16", "utf_32"]


def _detect(
    data: bytes, name: object, code_page: str | None, lines_before: int = 0
) -> CharsetMatch:
    """Unicode, or else the code page. Without one, cp1252 is the guess."""
    # The options keep valid UTF-8 from being passed over because it is full of symbols, or because
    # it contains words such as "coding: cp1252".
    codecs = [*_UNICODE, code_page or GUESSED]
    matches = from_bytes(data, cp_isolation=codecs, threshold=math.inf, preemptive_behaviour=False)
    match = min(matches, key=lambda match: match.encoding not in _UNICODE, default=None)
    # Read as cp1252, sentences in other scripts score above 0.5 for noise, and Western ones rarely
    # above 0.3. Short text needs more room: "£5" scores 1.
    if match is None or (is_guess(match.encoding, code_page) and match.chaos > 0.4 + 8 / len(data)):
        raise _unclear(name, data, lines_before)
    return match


def is_guess(encoding: str, code_page: str | None) -> bool:
    return encoding == GUESSED and not code_page


def _unclear(name: object, data: bytes, lines_before: int) -> UserError:
    line = lines_before + data.decode(errors="replace").partition("\ufffd")[0].count("\n") + 1
    return UserError(
        f"{name}, line {line}: the text's encoding is unclear. Save it as UTF-8, or for a dataset "
        "set data.encoding."
    )


def _not_text(name: object) -> UserError:
    return UserError(f"{name} is not a text file, or is UTF-16 without a BOM. Save it as UTF-8.")


def warn_guessed(name: object) -> None:
    log.warning(
        "Reading %s as Western Windows text (Windows-1252), since it is not UTF-8. If that is "
        "wrong, save it as UTF-8, or for a dataset set data.encoding.",
        name,
    )


def decode_text(
    data: bytes,
    name: object,
    on_guess: Callable[[Any], None] = warn_guessed,
    code_page: str | None = None,
) -> str:
    """UTF-8, UTF-16, UTF-32 or text in a code page, with every line end as a newline."""
    match = _detect(data, name, code_page)
    if "\0" in (text := str(match)):
        raise _not_text(name)
    if is_guess(match.encoding, code_page):
        on_guess(name)
    return text.replace("\r\n", "\n").replace("\r", "\n")


@contextmanager
def _reading(path: Path, mode: str = "rb", encoding: str | None = None) -> Iterator[IO[Any]]:
    try:
        with path.open(mode, encoding=encoding) as file:
            yield file
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}.") from error


def read_text(
    path: Path,
    limit: int,
    on_guess: Callable[[Any], None] = warn_guessed,
    code_page: str | None = None,
) -> str:
    """The text of a file of at most `limit` bytes."""
    with _reading(path) as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise UserError(f"{path} is larger than the limit of {limit / MIB:g} MiB.")
    return decode_text(data, path, on_guess, code_page)


def _blocks(file: IO[bytes]) -> Iterator[bytearray]:
    """About 1 MiB each. To split no character, they end on a space, punctuation or control byte."""
    while block := bytearray(file.read(MIB)):
        while block[-1] >= ord("0") and (more := file.read(4)):
            block += more  # four bytes, to stay aligned in UTF-16 and UTF-32
        yield block


def encoding_of(path: Path, code_page: str | None = None) -> str:
    """Judged one block at a time, so that a large file is never in memory whole."""
    encoding, lines = None, 0
    with _reading(path) as file:
        for index, block in enumerate(map(bytes, _blocks(file))):
            if not (index and block.isascii()):
                text = str(match := _detect(block, path, code_page, lines))
                # Unmarked UTF-16 has a NUL by its first line end. Later ones are strays in a cell.
                if not index and re.match(r"[^\n\0]*\n?\0", text):
                    raise _not_text(path)
                if match.encoding in ("utf_16", "utf_32"):  # only the first block has the BOM
                    return match.encoding
                if not text.isascii() or match.bom:
                    if encoding not in (None, match.encoding):
                        raise _unclear(path, block, lines)
                    encoding = match.encoding
            lines += block.count(b"\n")
    return encoding if encoding and encoding != "utf_8" else "utf_8_sig"


def open_text(path: Path, code_page: str | None = None) -> AbstractContextManager[IO[str]]:
    """A stream, for a file too large to hold. It is for the caller to warn of a guess."""
    return _reading(path, "r", encoding_of(path, code_page))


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
