"""What a run keeps of its last verdict, and which checkpoint `RUN@best` therefore names."""

import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from mm.common.errors import UserError, some
from mm.common.files import MIB
from mm.common.memo import digest_of
from mm.common.migrations import refuse_newer_format
from mm.common.runs import (
    BEST,
    CHECKPOINTS,
    CONFIG,
    VERDICT,
    folder_name,
    followed,
    is_checkpoint,
    is_run,
    list_checkpoints,
    split_best,
    split_ema,
    step_of,
)
from mm.common.terminal import command_line
from mm.common.text import read_json
from mm.weights.checkpoint import Damaged, Manifest, read_manifest
from mm.weights.parents import run_of

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


class Sampling(BaseModel):
    """What another program has to be told to sample as mm did."""

    steps: int
    guidance: float | list[float]  # a list has one for each expert
    sampler: str | None = None
    shift: float | None = None
    sigmas: list[float] | None = None
    loras: list[str] = []  # the other adapters, each as in --lora
    refine_loras: list[str] | None = None  # those of a second stage, if they differ


class Leader(BaseModel):
    """The checkpoint that won, or the run's first one in a tie."""

    step: int
    files: str  # a digest, which tells it from a later checkpoint of the same step
    ema: bool
    strength: float
    base: str | None = None  # the weights that its adapter went on, unless it trained on those
    sampling: Sampling

    def matches(self, manifest: Manifest) -> bool:
        return self.files == digest_of(manifest.files)

    def folder_in(self, run: Path) -> Path | None:
        """None if it is no longer there as it was judged."""
        folder = run / CHECKPOINTS / folder_name(self.step)
        with suppress(Damaged):
            return folder if self.matches(read_manifest(folder)) else None
        return None


class Verdict(BaseModel):
    """It names nothing in the run by its path, so the run may move."""

    model_config = ConfigDict(allow_inf_nan=False)

    format_version: int
    outcome: Literal["winner", "tie", "none", "other"]  # "other": the best is not of this run
    answer: str
    judged: list[int] = Field(min_length=1)  # the steps of this run that took part
    leader: Leader | None
    tied: list[int] = []  # the steps of this run that are in a tie

    @property
    def winner(self) -> Leader | None:
        return self.leader if self.outcome == "winner" else None


def run_with(checkpoint: Path, manifest: Manifest) -> Path | None:
    """None for a lone checkpoint. One that is behind a link lies outside the run that has it."""
    folder = checkpoint.resolve()
    name = folder_name(manifest.step)
    places = (run_of(folder), Path(manifest.config["train"]["output_dir"]))
    runs = [run for run in places if (run / CHECKPOINTS / name).resolve() == folder]
    return max(runs, key=lambda run: (run / CONFIG).is_file(), default=None)


def read_verdict(run: Path) -> Verdict | None:
    if not os.path.lexists(path := run / VERDICT):
        return None
    fields = read_json(path, MIB)
    refuse_newer_format(path, fields, FORMAT_VERSION)
    try:
        return Verdict.model_validate(fields)
    except ValidationError:
        raise UserError(f"{path} is not a verdict as mm eval writes it. Move it away.") from None


def resolve_best(name: object, key: str, ema: bool = False) -> tuple[str, bool]:
    """The name without `@best` and `@ema`, and whether the averaged weights are meant.

    `RUN@best` becomes a checkpoint's full path, and the log says which and why.
    """
    run, marked_ema = split_ema(name, follow=False)
    ema = ema or marked_ema
    run, marked_best = split_best(run)
    if not marked_best:
        return (run.as_posix() if marked_ema else str(name)), ema
    if not (run.is_dir() and is_run(run)):
        raise UserError(f"{key}: @best goes after a run's folder, and {run} is not one.")
    folder, judged_ema = _choose(run, key, ema)
    return folder.resolve().as_posix(), ema or judged_ema


def _choose(run: Path, key: str, ema: bool) -> tuple[Path, bool]:
    verdict = read_verdict(run)
    leader = verdict.leader if verdict else None
    folder = leader.folder_in(run) if leader else None
    if verdict and verdict.winner and folder:
        log.info("%s@best is %s", run, _describe_winner(verdict, folder, ema))
        if later := [c.name for c in list_checkpoints(run) if step_of(c) > max(verdict.judged)]:
            log.warning("That verdict did not judge %s. mm eval can compare them.", some(later, 3))
        return folder, verdict.winner.ema
    why = _why_no_winner(verdict)
    lowest = followed(run / CHECKPOINTS / BEST)
    if is_checkpoint(lowest) and not (folder and _lost_to_a_tie(verdict, lowest)):
        log.log(
            logging.WARNING if verdict else logging.INFO,
            "%s@best is %s, which is checkpoints/best: it has the lowest val_loss. %s",
            *(run, lowest.resolve().name, why),
        )
        return lowest, False
    if leader and folder:
        weights = _weights(folder, leader.ema or ema)
        log.warning("%s@best is %s, which only leads a tie. %s", run, weights, why)
        return folder, leader.ema
    command = ["mm", "eval", str(run), "--all-checkpoints"]
    raise UserError(
        f"{key}: {run} has no best checkpoint. {why} There is no checkpoints/best either. Name a "
        f"checkpoint in {run / CHECKPOINTS}, or get a verdict on all of them: "
        f"{command_line(command)}"
    )


def _lost_to_a_tie(verdict: Verdict | None, checkpoint: Path) -> bool:
    step = step_of(checkpoint.resolve())
    return bool(verdict and verdict.tied and step in verdict.judged and step not in verdict.tied)


def _weights(folder: Path, ema: bool) -> str:
    return f"the EMA of {folder.name}" if ema else folder.name


def _describe_winner(verdict: Verdict, folder: Path, ema: bool) -> str:
    winner = verdict.winner
    assert winner
    text = f"{_weights(folder, winner.ema)}, which the last verdict chose"
    if winner.strength != 1:
        text += f" at strength {winner.strength:g}. That applies only where you give it"
    if len(verdict.judged) == 1:
        text += ". It judged no other checkpoint of this run"
    if ema and not winner.ema:
        text += ". You asked for its EMA, which is not what was chosen"
    return f"{text}."


def _why_no_winner(verdict: Verdict | None) -> str:
    if not verdict:
        return "No verdict has judged this run."
    if verdict.winner:
        return (
            f"The last verdict chose {folder_name(verdict.winner.step)}, which has since been "
            "removed or written again."
        )
    what = {"tie": "was a tie", "none": "chose none", "other": "preferred another model"}
    return f'The last verdict {what[verdict.outcome]}: "{verdict.answer}"'
