"""What is in a run folder, and how to tell one."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from mm.common.errors import UserError, some
from mm.common.files import MIB, SCRATCH
from mm.common.text import read_json

CHECKPOINTS = "checkpoints"
MANIFEST = "checkpoint.json"  # in each checkpoint
CONFIG, METRICS, LOCK = "config.json", "metrics.jsonl", ".lock"
INDEX, PARENTS = "index", "parents"
PREPARED = ".prepared"  # where mm prepare keeps its work, in its output folder
BASE_CLIPS = "base-clips.safetensors"  # what the base generated, for a LoRA to keep its motion
VERDICT = "verdict.json"  # what mm eval last said of the run
EVAL = "eval"  # where mm eval puts its report, unless it is given another folder
EMA_MARK = "@ema"
BEST_MARK = "@best"
BEST = "best"  # among the checkpoints: a link to one, or else a file that holds its name
CHECKPOINT_FILES = re.compile(
    rf"checkpoint\.json|\.metadata(\.tmp)?|__\d+_\d+\.distcp|{SCRATCH.pattern}"
)
# What a run keeps at its top, and a dataset in the same folder must not take for its own.
RUN_FILES = re.compile(
    r"checkpoints|config\.json|metrics(-\d+)?(\.damaged)?\.jsonl|index|parents|features|previews"
    r"|profile|tensorboard|wandb|contact-sheet(-\d+)?\.png|verdict\.json|eval"
    r"|base-clips\.safetensors"
)
_NAME = re.compile(r"step-(\d{1,18})")
_SECTIONS = {"recipe", "options", "data", "train", "parallel", "checkpoint", "logging"}


def folder_name(step: int) -> str:
    return f"step-{step:06d}"


def step_of(folder: Path) -> int:
    """The step in a checkpoint folder's name, or 0 for any other name."""
    return int(match[1]) if (match := _NAME.fullmatch(folder.name)) else 0


def list_checkpoints(run: Path) -> list[Path]:
    """A run's checkpoints, oldest first, including damaged ones."""
    folders = filter(step_of, (run / CHECKPOINTS).glob("step-*"))
    return sorted(filter(_holds_checkpoint_files, folders), key=step_of)


def _holds_checkpoint_files(folder: Path) -> bool:
    names = (path.name for path in folder.glob("*"))
    return is_checkpoint(folder) or any(map(CHECKPOINT_FILES.fullmatch, names))


def is_checkpoint(folder: Path) -> bool:
    return (folder / MANIFEST).exists()


def recorded_config(folder: Path) -> dict[str, Any] | None:
    """The folder's config.json if mm wrote it, which shows in its having every section."""
    with suppress(UserError):
        tree = read_json(folder / CONFIG, 4 * MIB) if (folder / CONFIG).is_file() else {}
        sections = (tree[name] for name in _SECTIONS - {"recipe"})
        if tree.keys() >= _SECTIONS and all(isinstance(section, dict) for section in sections):
            return tree
    return None


def is_run(folder: Path) -> bool:
    """Whether mm made this run. A checkpoints folder is no proof: other trainers have one."""
    return (folder / CHECKPOINTS).is_dir() and bool(
        recorded_config(folder) or any(map(is_checkpoint, list_checkpoints(folder)))
    )


def is_eval_folder(folder: Path) -> bool:
    """Whether it is a run's own folder for reports. No dataset takes its videos for clips."""
    return folder.name == EVAL and is_run(folder.parent)


def holds_samples(folder: Path) -> bool:
    """Whether mm eval has begun to write videos there. Its cache comes before its checks."""
    return (folder / "cache").is_dir() and (folder / "samples").is_dir()


def followed(path: Path) -> Path:
    """The checkpoint that the file `best` names. Any other path stays as it is."""
    if path.name == BEST and os.path.isfile(path):
        with suppress(OSError), path.open("rb") as file:
            name = file.read(64).decode(errors="replace").strip()
            return path.with_name(name) if _NAME.fullmatch(name) else path
    return path


def split_ema(name: object, follow: bool = True) -> tuple[Path, bool]:
    """Split `RUN@ema` into (RUN, True), unless a folder really has that name.

    A `@best` on either side of the mark stays with the run.
    """
    text = os.path.expanduser(str(name))
    if text.lower().endswith(both := EMA_MARK + BEST_MARK) and not os.path.exists(text):
        text = text[: -len(both)] + BEST_MARK + EMA_MARK
    ema = text.lower().endswith(EMA_MARK) and not os.path.exists(text)
    path = Path(text[: -len(EMA_MARK)] if ema else text)
    return followed(path) if follow else path, ema


def split_best(path: Path) -> tuple[Path, bool]:
    """Split `RUN@best` into (RUN, True), unless a folder really has that name."""
    best = path.name.lower().endswith(BEST_MARK) and not os.path.exists(path)
    return (Path(str(path)[: -len(BEST_MARK)]) if best else path), best


def names_checkpoint(name: object) -> bool:
    """Whether this is the path of a checkpoint, even one that has since been pruned."""
    folder = split_ema(name)[0]
    gone = step_of(folder) and folder.parent.name == CHECKPOINTS and not os.path.exists(folder)
    return bool(name) and bool(gone or os.path.exists(folder / MANIFEST))


def refuse_pruned(name: object, key: str) -> None:
    """Explain why a checkpoint is missing from a run that has gone past its step."""
    folder = split_ema(name)[0]
    if not names_checkpoint(name) or folder.exists():
        return
    steps = [step_of(kept) for kept in list_checkpoints(folder.parent.parent)]
    if steps and steps[-1] > step_of(folder):
        raise UserError(
            f"{key}: the checkpoint {folder} is gone: it was pruned, or never saved. The run has "
            f"the steps {some(steps, 20)}. With checkpoint.keep=0, a run keeps them all."
        )


def names_run(name: object) -> bool:
    """Whether this is the path of a run or a checkpoint, and not of a diffusers pipeline."""
    folder = split_best(split_ema(name)[0])[0]
    if not name or os.path.exists(folder / "model_index.json"):
        return False
    return names_checkpoint(folder) or (os.path.isdir(folder) and is_run(folder))
