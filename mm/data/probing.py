"""Looking inside many clips, and only once for each version of a file."""

import hashlib
import io
import zlib
from collections.abc import Callable, Sequence
from typing import Any

from mm.common.errors import UserError
from mm.common.memo import Memo
from mm.data.workers import Workers
from mm.media.base import ClipError, Media
from mm.media.clips import probe


def survey(
    memo: Memo, look: Callable[[Media], Any], files: Sequence[Media], workers: Workers
) -> list[tuple[int, Any]]:
    """Each file's stamp, and `look(file)` or its `ClipError`."""
    found = workers.recall(memo, look, [(m.path, f"{m.path}@{m.offset}", m) for m in files])
    for place, (stamp, value) in enumerate(found):
        if isinstance(value, UserError) and not isinstance(value, ClipError):  # the disk's failure
            found[place] = stamp, ClipError(files[place].name, str(value).rstrip("."))
    return found


def describe(media: Media) -> tuple[int, int, float, int]:
    """Height, width and seconds, and a mark that tells a replaced clip from the old one."""
    facts = probe(media)
    with media.open() as file:
        size = file.seek(0, io.SEEK_END)
        file.seek(max(0, size // 2 - 32768))
        return *facts, zlib.crc32(file.read(65536), size & 0xFFFFFFFF)


def content_digest(media: Media) -> str:
    with media.open() as file:
        return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
