"""What the index records about the content of one clip."""

import hashlib
import io
import zlib

from mm.common.memo import digest_of
from mm.media.alignment import Timing
from mm.media.audio import sound_seconds
from mm.media.base import ClipError, Media
from mm.media.clips import frame_times, open_footage, times_beside
from mm.media.excerpts import Excerpt
from mm.media.mask_files import mask_content
from mm.media.probing import probe, probe_whole
from mm.media.sequences import frame_files


def _files(media: Media) -> list[Media]:
    return [Media(str(path)) for path in frame_files(media)] if media.is_folder else [media]


def describe(media: Media) -> tuple[float, ...]:
    """Its facts, and a checksum that tells a replaced clip from the old one."""
    return *probe(media), checksum(media)


def checksum(media: Media) -> int:
    """Of its file's size and the bytes in its middle, which take one read."""
    files = _files(media)
    with files[len(files) // 2].open() as file:
        size = file.seek(0, io.SEEK_END)
        file.seek(max(0, size // 2 - 32768))
        return zlib.crc32(file.read(65536), size & 0xFFFFFFFF)


def measure(media: Media) -> tuple[float, ...]:
    """The index's `SIZES` of a whole file, and its checksum.

    A file of sound alone has no height or width.
    """
    if (seconds := sound_seconds(media)) is not None:
        return 0, 0, seconds, 0, 0, 0, 0, *Excerpt(), *Timing(), *Timing(), checksum(media)
    with open_footage(media, threads=1) as footage:
        rate = footage.frame_rate() if footage else 0.0
        excerpt = Excerpt.of(media, footage)
    facts = probe_whole(media)
    sizes = facts.height, facts.width, facts.seconds, rate, facts.revision, float(media.is_folder)
    # An excerpt is of a part of its clip's file, so its number of frames says nothing.
    stored = written = Timing()
    if facts.seconds and not excerpt.source_start:
        stored, written = Timing.of(frame_times(media)), Timing.of(times_beside(media))
    return *sizes, _mask_revision(media), *excerpt, *stored, *written, checksum(media)


def _mask_revision(media: Media) -> int:
    try:
        return mask_content(media).revision
    except ClipError:  # A damaged frame is reported if a sample needs it.
        return 0


def content_digest(media: Media) -> str:
    """Of its whole file."""
    if media.is_folder:
        return digest_of(list(map(content_digest, _files(media))))
    with media.open() as file:
        return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
