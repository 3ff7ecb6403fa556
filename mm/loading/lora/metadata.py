"""What our adapter files say of their run: which it was, its triggers, and how to sample it."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from mm.common.errors import UserError
from mm.common.memo import digest_of
from mm.config.sources import combine, is_override
from mm.config.validation import validate
from mm.families.sparsity import SPARSE_ENTRY, SPARSE_KEYS
from mm.loading.config import Config
from mm.loading.exported import FEW_STEP_ENTRY
from mm.loading.source import ModelSource
from mm.loading.trained import Trained
from mm.objectives.flow import FlowMatching

_RUN = "training_run"
_TRIGGERS = ("trigger", "modelspec.trigger_phrase")  # LoRA browsers look for the second
_SCHEDULE = ("sampler", "sample_steps", "sample_guidance", "even_sigmas", "linear_quadratic")
# Each of these entries holds overrides, and may set only these keys.
_SETTINGS = {
    FEW_STEP_ENTRY: {f"diffusion.{key}" for key in (*_SCHEDULE, "sample_shift")},
    SPARSE_ENTRY: {f"predictor.{key}" for key in SPARSE_KEYS},
}
_MAX_ENTRY = 1000  # characters


class Metadata(NamedTuple):
    run: str  # empty unless mm wrote it
    triggers: tuple[str, ...]
    settings: dict[str, Any]  # by config key


def run_id(run: Trained) -> str:
    """It is the same for all of a run's checkpoints, and for copies of them."""
    return digest_of(run.manifest.config["train"]["output_dir"], run.manifest.data)[:16]


def export_metadata(source: ModelSource) -> dict[str, str]:
    assert source.run
    spec = source.config.spec
    entries = {_RUN: run_id(source.run), **spec.predictor.sparse_metadata()}
    if words := source.run.triggers:
        entries |= dict.fromkeys(_TRIGGERS, ", ".join(words))
    if source.run.manifest.config.get("distill") and isinstance(spec.diffusion, FlowMatching):
        entries[FEW_STEP_ENTRY] = _schedule(spec.diffusion)
    return entries


def _schedule(diffusion: FlowMatching) -> str:
    """A student knows only its own noise levels, so the shift is stated, wherever it came from."""
    values = diffusion.model_dump(include=set(_SCHEDULE))
    values["sample_shift"] = diffusion.sample_shift
    if not (diffusion.sample_shift or diffusion.linear_quadratic):
        with suppress(UserError):  # if the base has moved, null stands for its own shift
            scheduler = diffusion.scheduler().config
            if not scheduler.get("use_dynamic_shifting"):
                values["sample_shift"] = scheduler["shift"]
    words = (f"diffusion.{key}={'null' if own is None else own}" for key, own in values.items())
    return " ".join(words).lower()


def read_metadata(name: object, entries: Mapping[str, str], config: Config) -> Metadata:
    """The settings are checked against this model's parts."""
    settings: dict[str, Any] = {}
    for entry, allowed in _SETTINGS.items():
        if text := entries.get(entry):
            try:
                settings |= _parse(text, allowed, config)
            except UserError as error:
                raise UserError(
                    f"{name}: the {entry} in its metadata is unusable. {error}"
                ) from None
    phrases = next((entries[key] for key in _TRIGGERS if entries.get(key)), "")
    words = (word.strip() for word in phrases[:_MAX_ENTRY].split(","))
    return Metadata(entries.get(_RUN, ""), tuple(filter(None, words)), settings)


def _parse(text: str, allowed: set[str], config: Config) -> dict[str, Any]:
    words = text.split()
    known = all(is_override(word) and word.partition("=")[0] in allowed for word in words)
    if len(text) > _MAX_ENTRY or not known:
        raise UserError(f"It should hold only KEY=VALUE for {', '.join(sorted(allowed))}.")
    settings: dict[str, Any] = {}
    for section, values in combine(words).items():
        part = getattr(config, section)
        checked = validate(type(part), part.model_dump() | values, section)
        settings |= {f"{section}.{key}": getattr(checked, key) for key in values}
    return settings
