"""How to use an exported LoRA: its trigger, its strength, and how it was sampled."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from mm.common.errors import UserError
from mm.common.runs import folder_name
from mm.loading.config import Config
from mm.loading.sampling_loras import split_source
from mm.loading.source import ModelSource
from mm.objectives.flow import FlowMatching
from mm.weights.verdict import Leader, Sampling, Verdict, read_verdict, run_with

log = logging.getLogger(__name__)


def sampling_of(
    config: Config, steps: int, guidance: float | Sequence[float], loras: Sequence[str] = ()
) -> Sampling:
    """`loras` are those that were on beside the config's own."""
    refining = config.sampling.refine_loras if config.sampling.upscaler else None
    sampling = Sampling(
        steps=steps,
        guidance=list(guidance) if isinstance(guidance, Sequence) else guidance,
        loras=[*loras, *config.sampling.loras],
        refine_loras=None if refining is None else [*loras, *refining],
    )
    if isinstance(diffusion := config.spec.diffusion, FlowMatching):
        sampling.sampler = diffusion.sampler
        if not diffusion.sample_sigmas:
            sampling.shift = diffusion.sample_shift
        elif len(diffusion.sample_sigmas) == steps + 1:
            sampling.sigmas = list(diffusion.sample_sigmas)
    return sampling


def usage(source: ModelSource, merged: bool) -> str | None:
    """None for a run that is not of a LoRA."""
    run = source.run
    config = source.config
    if not (run and run.lora):
        return None
    folder = run_with(run.folder, run.manifest)
    try:
        verdict = read_verdict(folder) if folder else None
    except UserError as error:
        log.warning("%s", error)
        verdict = None
    leader = verdict.leader if verdict else None
    if leader and not (leader.matches(run.manifest) and leader.ema == run.ema):
        leader = None
    strength = leader.strength if leader else 1
    rows = [("Trigger", " or ".join(run.triggers) or "none")]
    if not merged:
        rows.append(("Strength", f"{strength:g}" + (" (training's is 1)" if strength != 1 else "")))
    elif strength != 1:
        log.warning("It is merged at strength 1, and was judged at %g.", strength)
    if leader and leader.base:
        rows.append(("Judged on", leader.base))
    if leader:
        rows += _rows(leader.sampling)
    else:
        rows += _rows(sampling_of(config, *config.spec.sampling_defaults()))
    lines = (f"  {f'{name}:':14}{value}" for name, value in rows)
    return "\n".join(["How to use it:", *lines, _origin(verdict, leader, folder)])


def _rows(sampling: Sampling) -> Iterator[tuple[str, str]]:
    yield "Steps", str(sampling.steps)
    if isinstance(sampling.guidance, list):
        yield "Guidance", "{:g} at high noise, {:g} at low noise".format(*sampling.guidance)
    else:
        yield "Guidance", f"{sampling.guidance:g}"
    if sampling.sampler:
        yield "Sampler", sampling.sampler
    if sampling.shift:
        yield "Shift", f"{sampling.shift:g}"
    if sampling.sigmas:
        yield "Sigmas", ", ".join(f"{sigma:g}" for sigma in sampling.sigmas)
    for source in sampling.loras:
        yield "With", _adapter(source)
    for source in sampling.refine_loras or ():
        yield "Second stage", _adapter(source)


def _adapter(source: str) -> str:
    name, expert, strength = split_source(source)
    where = f", on the {expert}-noise expert" if expert else ""
    return f"{name} at strength {strength:g}{where}"


def _origin(verdict: Verdict | None, leader: Leader | None, run: Path | None) -> str:
    if verdict and leader:
        result = "chose it" if verdict.winner else "was a tie, and judged it"
        return f"The last verdict {result} with these settings."
    origin = "These are the run's own settings."
    if not (verdict and run):
        return f"{origin} mm eval tells which checkpoint and strength are best."
    if verdict.winner and verdict.winner.folder_in(run):
        weights = "the EMA of " if verdict.winner.ema else ""
        chosen = f"{weights}{folder_name(verdict.winner.step)}"
        return f"{origin} The last verdict chose {chosen} instead, which is {run}@best."
    return f'{origin} The last verdict did not choose this checkpoint: "{verdict.answer}"'
