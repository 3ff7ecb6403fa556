"""Leaves the verdict in each run that it judged, where `RUN@best` and `mm export` find it."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mm.common.errors import UserError
from mm.common.files import write_json
from mm.common.memo import digest_of
from mm.common.runs import BEST_MARK, VERDICT
from mm.common.terminal import command_line
from mm.export.usage import sampling_of
from mm.loading.config import Config
from mm.loading.trained import Trained
from mm.sampling.denoise import Settings
from mm.weights.verdict import FORMAT_VERSION, Leader, Verdict, read_verdict, run_with

log = logging.getLogger(__name__)


class Entrant(NamedTuple):
    """One of the report's models."""

    name: str
    checkpoint: Trained | None  # the one that is judged, and not the base that it went on
    settings: Settings
    config: Config  # the one that it sampled with
    loras: Sequence[str] = ()  # those of --lora, which went on top of every model


def record_verdict(verdict: Mapping[str, Any], entrants: Sequence[Entrant]) -> str | None:
    """Returns the command that exports the winner or a tie's leader, if that is a checkpoint.

    A run that cannot be written to gets a warning, since the report is worth having without it.
    """
    if len(entrants) < 2:
        return None
    bases = {row["model"] for row in verdict["judged"] if row["status"] == "base"}
    runs = defaultdict[Path, dict[int, Trained]](dict)
    for number, entrant in enumerate(entrants):
        judged = None if number in bases else entrant.checkpoint
        if judged and (run := run_with(judged.folder, judged.manifest)):
            runs[run][number] = judged
    leaders = _leaders(verdict, entrants)
    named_best = dict[int, str]()
    for run, checkpoints in runs.items():
        own = [number for number in leaders if number in checkpoints]
        record = Verdict(
            format_version=FORMAT_VERSION,
            outcome=verdict["outcome"] if own or not leaders else "other",
            answer=verdict["answer"],
            judged=sorted({checkpoint.manifest.step for checkpoint in checkpoints.values()}),
            leader=_leader(entrants[own[0]], leaders[own[0]]) if own else None,
            tied=[checkpoints[n].manifest.step for n in own] if verdict["outcome"] == "tie" else [],
        )
        try:
            _store(run, record)
            named_best |= dict.fromkeys(own, f"{run}{BEST_MARK}")
        except UserError as error:
            log.warning("%s@best does not follow this verdict. %s", run, error)
    first = next(iter(leaders), None)
    if first is None or first in bases or not (checkpoint := entrants[first].checkpoint):
        return None
    # After a tie, RUN@best may be another checkpoint than the leader.
    is_winner = verdict["outcome"] == "winner"
    return _export_command(checkpoint, named_best.get(first) if is_winner else None)


def _leaders(verdict: Mapping[str, Any], entrants: Sequence[Entrant]) -> dict[int, float]:
    """The strength of the winner, or of each in a tie, by its number and with the best first."""
    names = {"winner": [verdict["best"]], "tie": verdict["tied"], "none": []}[verdict["outcome"]]
    rows = [row for row in verdict["judged"] if row["status"] in ("best", "tied")]
    leaders = dict[int, float]()
    for name in names:
        number = [entrant.name for entrant in entrants].index(name)
        strength = next((row["strength"] for row in rows if row["name"] == name), 1.0)
        if not leaders:
            strength = verdict["strength"] or strength
        leaders.setdefault(number, strength)
    return leaders


def _leader(entrant: Entrant, strength: float) -> Leader:
    _, checkpoint, settings, config, loras = entrant
    assert checkpoint
    base = config.spec.predictor.from_pretrained
    is_elsewhere = checkpoint.lora and base != checkpoint.predictor.from_pretrained
    return Leader(
        step=checkpoint.manifest.step,
        files=digest_of(checkpoint.manifest.files),
        ema=checkpoint.ema,
        strength=strength,
        base=base if is_elsewhere else None,
        sampling=sampling_of(config, settings.steps, settings.guidance, loras),
    )


def _store(run: Path, record: Verdict) -> None:
    """An earlier choice stands if this verdict neither makes one here nor puts it in doubt."""
    earlier = read_verdict(run)
    if earlier and (chosen := earlier.winner) and (folder := chosen.folder_in(run)):
        was_judged = chosen.step in record.judged
        if record.outcome == "other" or not (record.winner or was_judged):
            log.info("%s@best stays %s, which an earlier verdict chose.", run, folder.name)
            return
        if not was_judged:
            log.warning(
                "%s@best was %s, which took no part this time. To compare that too, add "
                "--all-checkpoints.",
                *(run, folder.name),
            )
    write_json(run / VERDICT, record.model_dump(mode="json"))


def _export_command(checkpoint: Trained, best: str | None) -> str:
    source = [best or str(checkpoint.folder)]
    if checkpoint.ema and not best:
        source.append("--ema")
    name = (run_with(checkpoint.folder, checkpoint.manifest) or checkpoint.folder).name.lstrip("-")
    output = f"{name}.safetensors" if checkpoint.lora else f"{name}-export"
    return command_line(["mm", "export", *source, "--output", output])
