"""Datasets of format 1, which knew a file by its size and time. A copy changes those."""

import json
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from mm.common.memo import digest_of, stamp
from mm.media.base import Media
from mm.media.span import WHOLE

_LOOKS = "looks:"  # starts an identity that is the colours of a clip's first picture
_SAME_COLOURS = 4  # levels. Decoders round differently


def from_format_1(saved: Mapping[str, Any], work: Path) -> dict[str, Any]:
    """The record as format 2. Each row is known by how it looked, until its file is read again."""

    @cache
    def colours(path: str) -> dict[float, str]:
        folder = work / digest_of(path, "", WHOLE)[:32]
        found = {}
        with suppress(OSError, ValueError, KeyError, TypeError):
            tracks = (folder / "tracks.bin").read_bytes()
            for piece in json.loads((folder / "spans.json").read_bytes())["pieces"]:
                offset, _, columns = piece["track"]
                found[round(piece["start"], 4)] = tracks[offset : offset + columns].hex()
        return found

    def upgraded_row(row: list[Any]) -> list[Any]:
        return [*row[:7], _LOOKS + colours(row[0]).get(row[1], ""), [], 0]

    rows = [upgraded_row(row) for row in saved.get("rows", ())]
    removed = [upgraded_row(row) for row in saved.get("removed", ())]
    captioned = [row for row in rows if row[4]]
    return {**saved, "format_version": 2, "rows": rows, "removed": removed, "captioned": captioned}


def looked_like(identity: str, colours: bytes) -> bool:
    """Whether a row of format 1 showed this first picture, for all that is known of it."""
    if not identity.startswith(_LOOKS):
        return False
    before = bytes.fromhex(identity.removeprefix(_LOOKS))
    if len(before) != len(colours):
        return not before
    return bool(np.abs(np.subtract(list(before), list(colours))).mean() < _SAME_COLOURS)


def former_identity(media: Media) -> str:
    """What format 1 stored a file's captions under."""
    status = Path(media.path).stat()
    return digest_of(stamp(media.path) if media.is_folder else [status.st_size, status.st_mtime_ns])
