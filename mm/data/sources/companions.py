"""Masks, depth maps and the like, which other trainers keep among the clips."""

import re
from collections.abc import Collection

from mm.media.base import is_media

_KINDS = (
    "mask|masks|masklabel|condlabel|matte|alpha|depth|normal|normals|seg|segmentation|pose|"
    "openpose|canny|edge|edges|line|lineart|flow|control|controls|cond|conditioning|inpaint|"
    "thumb|thumbnail|thumbnails"
)
_TAIL = re.compile(rf"(.+?)[-_. ](?:{_KINDS})(?:[-_.]?(?:map|\d+))?", re.I)
_FOLDER = re.compile(rf"_?(?:{_KINDS})(?:[-_]?(?:images?|videos?|maps?|data))?", re.I)
# OneTrainer's and ai-toolkit's names, which nothing else uses.
_CERTAIN = re.compile(r"-(?:mask|cond)label\.\w+$|(?:^|/)_controls/")


def _stem(name: str) -> str:
    return name.rpartition("/")[2].rpartition(".")[0]


def companions(names: Collection[str], uncaptioned: Collection[str]) -> set[str]:
    """Those of `uncaptioned` that are named after another clip, as a_mask.png or masks/a.png."""

    def in_their_folder(name: str) -> bool:
        return any(map(_FOLDER.fullmatch, name.split("/")[:-1]))

    stems = {
        _stem(n) for n in (names if uncaptioned else ()) if is_media(n) and not in_their_folder(n)
    }

    def belongs(name: str) -> bool:
        tail = _TAIL.fullmatch(_stem(name))
        return bool(tail and tail[1] in stems) or (in_their_folder(name) and _stem(name) in stems)

    return {name for name in uncaptioned if _CERTAIN.search(name) or belongs(name)}


def is_companion_part(part: str) -> bool:
    """For the middle of a WebDataset member's name, as in 7.depth.png."""
    return bool(_FOLDER.fullmatch(part))
