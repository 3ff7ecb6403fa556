"""One clip as a dataset lists it, before its file is looked at."""

from collections.abc import Sequence
from typing import NamedTuple

from mm.common.files import MIB
from mm.media.base import Facts, Media

MAX_CAPTION_BYTES = MIB


class Entry(NamedTuple):
    media: Media
    name: str  # within the dataset, so that it survives a move
    captions: Sequence[str]
    stated: Facts | None = None
    problem: str | None = None  # why it cannot be used, if that is already clear
