"""Checkpoints that other runs start from, and trained VAEs that other runs use.

A run that goes on needing one, as a LoRA needs its base, holds hard links to its files. They take
no room until the parent is pruned, rewritten or deleted, and then they are what keeps it. Files
that cannot be linked, such as those on another disk, are copied.
"""

import logging
import re
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from mm.common.errors import UserError, first_line
from mm.common.files import make_folder, rename, sync
from mm.common.memo import digest_of
from mm.common.outputs import remove_folder, remove_scratch, scratch_folder
from mm.common.paths import expanded, is_rooted
from mm.common.runs import (
    CHECKPOINT_FILES,
    CONFIG,
    EMA_MARK,
    MANIFEST,
    PARENTS,
    is_checkpoint,
    is_run,
    split_ema,
)
from mm.weights.checkpoint import Manifest, read_manifest

log = logging.getLogger(__name__)

_KEY = "train.output_dir"
_VAE, _KEPT_VAE = "vae", "kept-vae-"  # a VAE's folder in its own run, and in those that use it
_VAE_FILES = re.compile(r"config\.json|diffusion_pytorch_model\.safetensors")


def read_parent(name: str) -> Manifest:
    if not is_checkpoint(folder := split_ema(name)[0]):
        raise UserError(
            f"These weights start from the checkpoint {folder}, which is gone. Put it back, or "
            "give its new place as predictor.from_pretrained."
        )
    return read_manifest(folder)


def _place(run: Path, folder: Path) -> Path:
    return run / PARENTS / f"kept-{digest_of(folder.as_posix())[:12]}"


def kept(run: Path, name: str | None) -> str | None:
    """The run's own copy of the checkpoint with this name, or else the name."""
    folder, ema = split_ema(name)
    place = _place(run, folder)
    return f"{place.as_posix()}{EMA_MARK * ema}" if name and is_checkpoint(place) else name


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
            files = [Path(file).name for file in (MANIFEST, *read_manifest(source).files)]
            is_ours = is_checkpoint(place) and read_manifest(place)
            _link(source, files, place, CHECKPOINT_FILES if is_ours else None)
        name, holder = base_of(read_manifest(source).config, training=False), run_of(source)


def is_trained_vae(folder: Path) -> bool:
    """Whether the folder is in a run, which may rewrite it or be deleted."""
    exported = folder.name == _VAE and is_run(folder.parent)
    return is_rooted(folder) and (exported or _is_kept_vae(folder))


def _is_kept_vae(folder: Path) -> bool:
    return folder.parent.name == PARENTS and folder.name.startswith(_KEPT_VAE)


def _vae_place(run: Path, folder: Path) -> Path:
    """It is named after the VAE's first folder, in every run that it is handed on to."""
    name = folder.name if _is_kept_vae(folder) else _KEPT_VAE + digest_of(folder.as_posix())[:12]
    return run / PARENTS / name


def with_kept_vae(run: Path, section: Mapping[str, Any]) -> dict[str, Any]:
    """An `ae` section, pointed at the run's own copy of the VAE that it names, if there is one."""
    with suppress(ValueError):
        named = expanded(str(section.get("from_pretrained") or ""))
        for folder in (named, named.resolve()):
            for place in (_vae_place(run, folder / _VAE), _vae_place(run, folder)):
                if (place / CONFIG).is_file():
                    source = {"from_pretrained": place.resolve().as_posix(), "subfolder": None}
                    return {**section, **source}
    return dict(section)


def keep_vae(run: Path, folder: Path, weights: Sequence[Path]) -> Path:
    """Returns the run's own copy of the VAE in that folder."""
    place = _vae_place(run, folder)
    if place.resolve() != folder.resolve():
        is_ours = (place / CONFIG).is_file() and any(place.glob("*.safetensors"))
        names = [CONFIG, *(path.name for path in weights)]
        _link(folder, names, place, _VAE_FILES if is_ours else None)
    return place


def _link(
    source: Path, names: Sequence[str], place: Path, replaceable: re.Pattern[str] | None
) -> None:
    """`replaceable` matches the files of an earlier copy in that place, if there is one."""
    make_folder(place.parent, _KEY)
    remove_scratch(place.parent)
    try:
        with scratch_folder(place.parent, _KEY) as scratch:
            for name in names:
                _link_or_copy(source / name, scratch / name)
            if replaceable:
                remove_folder(place, replaceable)
            rename(scratch, place)
    except OSError as error:
        raise UserError(
            f"This run needs {source}, and cannot keep it in {place.parent}: {first_line(error)}. "
            f"Make room there, or set a {_KEY} on the same disk as that folder."
        ) from None


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source)
    except OSError as error:
        log.info("Copying %s into this run, since it cannot be linked: %s.", source, error.strerror)
        shutil.copyfile(source, target)
        sync(target)
