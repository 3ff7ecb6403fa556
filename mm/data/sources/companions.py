"""Masks, depth maps and the like, which other trainers keep among the clips."""

import re
from collections.abc import Collection

from mm.common.names import composed
from mm.media.base import is_media

_KINDS = (
    "masks?|matte|depth|canny|openpose|lineart|segmentation|controls?|conditioning|"
    "thumb|thumbnails?"
)
_WORDS = "alpha|normals?|seg|pose|edges?|line|flow|cond|inpaint"  # river_flow.mp4 is just a clip
_TAIL = re.compile(rf"(.+?)(?:[-_. ](?:{_KINDS})|\.(?:{_WORDS}))(?:[-_.]?(?:map|\d+))?", re.I)
_FOLDER = re.compile(
    rf"_?(?:{_KINDS}|poses?|normals)(?:[-_]?(?:images?|videos?|maps?|data))?", re.I
)
# OneTrainer's and ai-toolkit's names, which nothing else uses.
_CERTAIN = re.compile(r"-(?:mask|cond)label\.\w+$|(?:^|/)_controls/")


def _stem(name: str) -> str:
    return composed(name.rpartition("/")[2].rpartition(".")[0])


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
    return bool(_TAIL.fullmatch(f"7.{part}"))
