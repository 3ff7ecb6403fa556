"""Small pictures of a clip, in a JPEG strip that the page plays.

An animated WebP of them takes ten times as long to write, which would show in the whole job.
"""

import io
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from mm.common.files import make_folder, replacing
from mm.media.base import Framing, Media
from mm.media.clips import read_frames
from mm.media.probing import probe
from mm.media.span import Span

AREA = 192 * 108
_PICTURES, _LEAST_GAP = 12, 0.25


def gap_for(seconds: float) -> float:
    """The seconds between two pictures of a clip of this length."""
    return min(max(seconds / _PICTURES, _LEAST_GAP), seconds / 3)


def shrunk(size: Sequence[int], area: int) -> tuple[int, int]:
    scale = min(1, math.sqrt(area / (size[0] * size[1])))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def write(path: Path, pictures: Sequence[np.ndarray], gap: float) -> None:
    strip = Image.fromarray(np.concatenate(pictures))
    strip.save(path, "JPEG", quality=60, comment=f"{len(pictures)} {gap}")


def layout(data: bytes) -> tuple[int, float, float]:
    """A strip's number of pictures, its seconds, and a picture's width over its height."""
    with Image.open(io.BytesIO(data), formats=["JPEG"]) as strip:
        count, gap = map(float, strip.info["comment"].split())
        return int(count), count * gap, strip.width * count / strip.height


def spread(
    media: Media, count: int, area: int, most_seconds: float = math.inf
) -> tuple[np.ndarray, float]:
    """Pictures from the middles of a clip's equal parts, and the seconds between them."""
    facts = probe(media)
    count, gap = count if facts.seconds else 1, min(facts.seconds, most_seconds) / count
    end = facts.start + facts.seconds if facts.seconds else math.inf
    span = Span(facts.start, end, media.span.crop)
    framing = Framing(count, *shrunk(facts[:2], area), 1 / (gap or 1), gap / 2)
    return np.ascontiguousarray(read_frames(media._replace(span=span), framing)), gap


def make(path: Path, media: Media) -> None:
    """For a row that someone added or changed."""
    if not path.exists():
        pictures, gap = spread(media, _PICTURES, AREA, most_seconds=20)
        make_folder(path.parent, "--output")
        with replacing(path) as scratch:
            write(scratch, list(pictures), gap)
