"""The size and length of a clip, from those of its file and the span that a manifest gives."""

import math
from functools import lru_cache

from mm.common.memo import settled_stamp
from mm.media.base import ClipError, Facts, Media
from mm.media.clips import frame_times, open_footage
from mm.media.images import probe_image
from mm.media.span import WHOLE

_ALREADY_CUT = 0.25  # seconds by which a file may differ from the span that it was cut to


def probe(media: Media) -> Facts:
    if media.span == WHOLE:
        return _probe_file(media)
    try:
        return _within(media, probe_whole(media))
    except ClipError as error:
        raise ClipError(media.name, error.reason) from None


def probe_whole(media: Media) -> Facts:
    """Of its whole file. The last few are remembered."""
    return _shared_probe(media.whole, settled_stamp(media.path))


def _probe_file(media: Media) -> Facts:
    with open_footage(media, threads=1) as footage:
        if footage:
            height, width = footage.converter.displayed_size(footage.first)
            seconds = footage.seconds()
            return Facts(round(height), round(width), seconds, 0, seconds, footage.revision)
    return probe_image(media)


@lru_cache(maxsize=32)
def _shared_probe(media: Media, stamp: int) -> Facts:
    """An hour of footage has hundreds of spans."""
    return _probe_file(media)


def _within(media: Media, file: Facts) -> Facts:
    span, facts = media.span, file
    if crop := span.crop:
        if crop.right > file.width or crop.bottom > file.height:
            raise ClipError(
                media.name,
                f"bad crop: {list(crop)} is not within {file.width}x{file.height} pixels. It "
                "should be [left, right, top, bottom]",
            )
        facts = facts._replace(height=crop.size[0], width=crop.size[1])
    if not (file.seconds and span.is_timed):
        return facts
    start = _time(media, file, span.start, span.start_frame)
    end = _time(media, file, span.end, span.end_frame)
    # Published sets of clips often keep the times at which each was cut from its source.
    if end > file.seconds + _ALREADY_CUT and abs(end - start - file.seconds) <= _ALREADY_CUT:
        return facts
    if start >= file.seconds:
        raise ClipError(
            media.name,
            f"bad span: the file ends at {file.seconds:.2f} s. If the files are cut already, set "
            "data.spans=false",
        )
    if end <= start:
        raise ClipError(media.name, "bad span: it does not end after it starts")
    return facts._replace(start=start, seconds=min(end, file.seconds) - start)


def _time(media: Media, file: Facts, seconds: float, frame: int | None) -> float:
    if frame is None:
        return seconds
    times = frame_times(media)
    rate = len(times) / file.seconds
    frame += math.floor(seconds) * round(rate)  # a timecode counts 30 frames a second at 29.97
    return float(times[frame]) if frame < len(times) else frame / rate
