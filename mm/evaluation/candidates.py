"""What each name of `mm eval` stands for: a base, an adapter on one, or a run's checkpoints."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mm.common.errors import UserError
from mm.common.memo import digest_of
from mm.common.runs import (
    EMA_MARK,
    EVAL,
    is_checkpoint,
    is_run,
    list_checkpoints,
    names_checkpoint,
    names_run,
    split_ema,
)
from mm.evaluation.options import MAX_MODELS, Options
from mm.loading.sampling_loras import split_source
from mm.loading.source import find_checkpoint
from mm.loading.trained import Trained
from mm.weights import parents
from mm.weights.checkpoint import Damaged, latest_readable, verify_once
from mm.weights.verdict import resolve_best

log = logging.getLogger(__name__)


class Candidate(NamedTuple):
    name: str
    model: str
    loras: tuple[str, ...]
    steps: int | None
    guidance: float | None
    is_lora: bool = False  # It stands for the last of its `loras`.
    is_base: bool = False  # Later ones are tuned from it.
    before_training: bool = False  # It stands for what the run `model` started from.


def candidates(names: Sequence[str], options: Options) -> list[Candidate]:
    """A LoRA's `model` is the last whole one before it.

    Where models are judged as they will be used, a LoRA run is a LoRA on the last base before it,
    and a run without any gets its own.
    """
    _check_count(names)
    runs = [_peek(split_source(name)[0]) for name in names]
    found: list[Candidate] = []
    whole = base = None
    for index, (name, run) in enumerate(zip(names, runs, strict=True)):
        plain = Candidate(name, name, tuple(options.lora), options.steps, options.guidance)
        is_lora = _is_lora(name)
        if not is_lora and _is_base(names[index:], runs[index:], options, is_first=index == 0):
            base = whole = plain._replace(is_base=True)
            found.append(base)
            continue
        is_adapter_run = bool(run and run.lora and options.as_used)
        if run and options.as_used and not (base and base.name in names):
            base = _own_base(run, plain, found)
            found += [base] if base and base not in found else []
        if is_adapter_run:
            whole = base
        for each in _checkpoints(name) if options.all_checkpoints else [name]:
            if not (is_lora or is_adapter_run):
                whole = plain._replace(name=each, model=each)
                found.append(whole)
            elif whole:
                loras = (*options.lora, each)
                found.append(whole._replace(name=each, loras=loras, is_lora=True, is_base=False))
            else:
                raise UserError(f"{name} is taken for a LoRA. Give its base model before it.")
    _check_count(found, " Name some of the checkpoints." if options.all_checkpoints else "")
    return found


def default_output(names: Sequence[str]) -> Path:
    """A folder in the last run that is named, since a base comes before those tuned from it."""
    for name in reversed(names):
        run = _peek(split_source(name)[0])
        if run and is_run(folder := parents.run_of(run.folder)):
            return folder / EVAL
    raise UserError("--output is missing. Only where a run is compared can it be left out.")


def find_run(name: str, ema: bool = False) -> Trained:
    """The checkpoint that a name of a run means. It is verified once in a process."""
    name, ema = resolve_best(name, "MODEL", ema)
    if is_checkpoint(folder := split_ema(name)[0]):
        verify_once(folder)
    else:
        found = find_checkpoint(name, ema=False)
        assert found, "the name is that of a run"
        folder = found[0]
    return Trained.open(f"{folder.resolve()}{EMA_MARK if ema else ''}")


def is_student(run: Trained) -> bool:
    return bool(run.manifest.config.get("distill"))


def teacher_of(run: Trained) -> str | None:
    distill = run.manifest.config.get("distill") or {}
    if not (teacher := parents.kept(parents.run_of(run.folder), distill.get("teacher"))):
        return None
    return teacher + EMA_MARK if distill["teacher_ema"] else teacher


def started_from(run: Trained, other: Trained) -> bool:
    """Whether its first weights, or its teacher, are a checkpoint of the other's run."""
    name = parents.base_of({**run.manifest.config, "lora": True}, training=False)
    if not name:
        return False
    folder = parents.run_of(split_ema(name)[0])
    if names_checkpoint(name) and folder == parents.run_of(other.folder.resolve()):
        return True
    files = other.manifest.files  # These also tell a run that has moved.
    digests = {digest_of(files), digest_of(files, False), digest_of(files, True)}
    return not digests.isdisjoint(run.manifest.weights.values())


def _check_count(models: Sequence[object], remedy: str = "") -> None:
    if not 0 < len(models) <= MAX_MODELS:
        raise UserError(f"mm eval takes 1 to {MAX_MODELS} models, and got {len(models)}.{remedy}")


def _is_lora(name: str) -> bool:
    path, *_ = split_source(name)
    if path != name or path.lower().endswith(".safetensors"):  # only a LoRA takes :STRENGTH or @
        return True
    folder = Path(path)
    return not any(folder.glob("*model_index.json")) and any(folder.glob("*.safetensors"))


def _peek(name: str) -> Trained | None:
    """A run by its manifest alone. What is wrong with a name is reported when it is opened."""
    if not names_run(name):
        return None
    with suppress(Damaged):
        name, ema = resolve_best(name, "MODEL", False)
        if is_checkpoint(folder := split_ema(name)[0]):
            run = Trained.open(str(folder.resolve()))
        elif latest := latest_readable(folder.resolve()):
            run = Trained(*latest, ema)
        else:
            return None
        return run if run.manifest.config.get("predictor") else None
    return None


def _is_base(
    names: Sequence[str], runs: Sequence[Trained | None], options: Options, is_first: bool
) -> bool:
    """Whether the first of these models is the base of later ones, and not judged itself."""
    run, *later = runs
    if not run:
        return not names_run(names[0])
    if any(other and started_from(other, run) for other in later):
        return True
    if not (is_first and later and options.as_used) or (run.lora and not is_student(run)):
        return False
    if not later[0]:
        return _is_lora(names[1])
    if is_student(run):  # A LoRA that trained on its teacher is to be used on it.
        return bool(later[0].lora) and not is_student(later[0])
    # A whole model before a LoRA run is its base, unless both are tunings of one model.
    return bool(later[0].lora) and _origin(run) != _origin(later[0])


def _origin(run: Trained) -> object:
    """It is equal for runs that started from the same weights."""
    weights = run.manifest.weights
    digests = [weights[key] for key in sorted(weights) if key.startswith("predictor")]
    return digests or [run.manifest.config["train"]["seed"], run.predictor.to_published()]


def _own_base(run: Trained, plain: Candidate, earlier: Sequence[Candidate]) -> Candidate | None:
    """None for a whole model that trained from scratch, or whose base is gone."""
    if teacher := teacher_of(run):
        return plain._replace(name=teacher, model=teacher, is_base=True)
    for base in (candidate for candidate in earlier if candidate.is_base):
        other = base.before_training and _peek(base.model)
        if other and _origin(other) == _origin(run):
            return base
    start = run.predictor.from_pretrained
    if not run.lora and (not start or (names_checkpoint(start) and not run.predictor.is_cached())):
        return None
    name = run.manifest.config["predictor"]["from_pretrained"] or "base"
    model = split_source(plain.name)[0]
    return plain._replace(name=name, model=model, is_base=True, before_training=True)


def _checkpoints(name: str) -> list[str]:
    """Those that a run has now, each with the name's marks. Any other name stands for itself."""
    path, expert, strength = split_source(name)
    run, ema = split_ema(path)
    if not (names_run(path) and is_run(run)):
        return [name]
    marks = EMA_MARK if ema else ""
    if path != name:
        marks += f":{strength}@{expert}" if expert else f":{strength}"
    found = []
    for folder in list_checkpoints(run):
        try:
            verify_once(folder)
            found.append(f"{folder}{marks}")
        except Damaged as error:
            log.warning("%s It is left out.", error)
    if not found:
        raise UserError(f"{run} has no intact checkpoint.")
    return found
