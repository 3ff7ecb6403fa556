"""Dropping the clips in which `--mask` finds nothing, since no part of them would train."""

from collections.abc import Mapping, Sequence
from typing import Any

from mm.common.memo import digest_of
from mm.config.conditions import LOSS_MASK
from mm.data.sources.manifests import tidy_path
from mm.prepare.manifest import Manifest
from mm.prepare.rows import Place
from mm.prepare.selection import Clip

_COLUMN = f"{LOSS_MASK}_path"


def note(
    clips: Sequence[Clip], boxes: Mapping[Place, list[Any]], manifest: Manifest, labels: list[str]
) -> None:
    """Drops them, and tells the record."""
    empty = {(key[0], span) for (key, span), found in boxes.items() if not any(found)}
    reason = f"no subject: the detector found no {' or '.join(labels)} for --mask"
    for clip in clips:
        manifest.without_subject.pop(_digest(clip), None)
        has_own_mask = any((_COLUMN, 0) in row.cells for row in clip.source.rows)
        if (tidy_path(clip.source.path), clip.span) in empty and not has_own_mask:
            clip.reason = manifest.without_subject[_digest(clip)] = reason


def drop_as_before(clips: Sequence[Clip], manifest: Manifest) -> None:
    """For a run without the flag. They come back once the user has deleted the masks' column."""
    if not manifest.has_column(_COLUMN):
        manifest.without_subject.clear()
    for clip in clips:
        clip.reason = clip.reason or manifest.without_subject.get(_digest(clip), "")


def _digest(clip: Clip) -> str:
    return digest_of(clip.identity, clip.span)[:32]
