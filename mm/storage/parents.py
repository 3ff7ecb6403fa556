"""Checkpoints that other runs start from.

A run that goes on needing one, as a LoRA needs its base, holds hard links to its files. They take
no room until the parent is pruned or deleted, and then they are what keeps it.
"""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mm.common.errors import UserError, first_line
from mm.common.files import make_folder
from mm.common.memo import digest_of
from mm.common.outputs import remove_folder, remove_scratch, scratch_folder
from mm.common.runs import (
    CHECKPOINT_FILES,
    EMA_MARK,
    MANIFEST,
    PARENTS,
    is_checkpoint,
    split_ema,
)
from mm.storage.format import Manifest, read_manifest

log = logging.getLogger(__name__)


def read_parent(name: str) -> Manifest:
    if not is_checkpoint(folder := split_ema(name)[0]):
        raise UserError(
            f"These weights start from the checkpoint {folder}, which is gone. Put it back, or "
            "give its new place as predictor.from_pretrained."
        )
    return read_manifest(folder)


def _place(run: Path, folder: Path) -> Path:
    return run / PARENTS / f"kept-{digest_of(str(folder))[:12]}"


def kept(run: Path, name: str | None) -> str | None:
    """The run's own copy of the checkpoint with this name, or else the name."""
    folder, ema = split_ema(name)
    place = _place(run, folder)
    return f"{place}{EMA_MARK * ema}" if name and is_checkpoint(place) else name


def run_of(checkpoint: Path) -> Path:
    """The run that holds a checkpoint, in its checkpoints or its parents folder."""
    return checkpoint.parent.parent


def base_of(config: Mapping[str, Any], training: bool) -> str | None:
    """The weights that a run with this config needs beside its own, if any."""
    predictor, distill = config.get("predictor") or {}, config.get("distill") or {}
    partial = config.get("lora") or predictor.get("expert", "both") != "both"
    name = distill.get("teacher") or predictor.get("from_pretrained")
    return name if (partial or (training and (distill or config.get("dpo")))) else None


def keep(run: Path, config: Mapping[str, Any], fresh: bool) -> None:
    """Link to the run's base, and to that one's base in turn."""
    name, holder, places = base_of(config, training=True), None, []
    while name and (place := _place(run, split_ema(name)[0])) not in places:
        places.append(place)
        source = split_ema(kept(holder, name) if holder else name)[0]
        # A run that has no checkpoint yet starts from what is there now.
        if is_checkpoint(place) and not (fresh and is_checkpoint(source)):
            source = place
        elif not is_checkpoint(source):
            return
        else:
            _link(source, place)
        name, holder = base_of(read_manifest(source).config, training=False), run_of(source)


def _link(source: Path, place: Path) -> None:
    make_folder(place.parent, "train.output_dir")
    remove_scratch(place.parent)
    try:
        with scratch_folder(place.parent, "train.output_dir") as scratch:
            for name in (MANIFEST, *read_manifest(source).files):
                (scratch / Path(name).name).hardlink_to(source / Path(name).name)
            if is_checkpoint(place) and read_manifest(place):
                remove_folder(place, CHECKPOINT_FILES)
            scratch.rename(place)
    except OSError as error:
        log.warning(
            "This run and its checkpoints need %s, so do not let it be pruned. It cannot be "
            "linked into %s: %s.",
            *(source, place.parent, first_line(error)),
        )
