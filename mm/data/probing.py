"""What the index records about the content of one clip."""

import hashlib
import io
import zlib

from mm.media.base import Media
from mm.media.clips import probe


def describe(media: Media) -> tuple[int, int, float, int]:
    """Height, width and seconds, and a checksum that tells a replaced clip from the old one."""
    facts = probe(media)
    with media.open() as file:
        size = file.seek(0, io.SEEK_END)
        file.seek(max(0, size // 2 - 32768))
        return *facts, zlib.crc32(file.read(65536), size & 0xFFFFFFFF)


def content_digest(media: Media) -> str:
    with media.open() as file:
        return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
