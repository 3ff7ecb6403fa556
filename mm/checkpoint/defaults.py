"""A resumed run keeps the defaults that it began with, whatever presets and families say now."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from mm.common.errors import UserError, some
from mm.common.runs import recorded_config
from mm.config.conditions import FILE_KINDS, ConditionsConfig
from mm.config.schema import CheckpointConfig
from mm.config.validation import validate
from mm.families.config import Config
from mm.loading.resolve import resolve
from mm.storage.format import Manifest, latest_readable

log = logging.getLogger(__name__)

_SOURCE = {"model_id", "from_pretrained", "subfolder"}
# The keys whose defaults belong to a model. None stands for all of a section's settings.
_KEPT: dict[str, tuple[str, ...] | None] = {
    "diffusion": None,
    "predictor": ("boundary_ratio", "expand_timesteps", "expert", "causal_stride"),
    "text_encoder": ("max_length", "padding"),
    "data": ("frames", "height", "width", "fps"),
    "distill": ("teacher_steps", "guidance", "critic_steps", "critic_shift"),
}


def keep_defaults(config: Config, saved: Manifest) -> Config:
    """What the user sets now, or set then, stays as it is for `check_settings` to judge."""
    before, config = resolve(saved.config, read_published=False), config.model_copy(deep=True)
    if not config.is_diffusion or type(before.predictor) is not type(config.predictor):
        return config
    stated, kept = config.stated_keys().union(saved.stated or ()), []
    if config.data.listed_buckets or before.data.listed_buckets:
        stated |= {"data.frames", "data.height", "data.width"}
    experts = len(config.spec.predictor.experts())
    for section, old, new in _sections(before, config):
        for name in _KEPT[section] or sorted(type(new).model_fields.keys() - _SOURCE):
            key, value = f"{section}.{name}", getattr(old, name, None)
            if key not in stated and value != getattr(new, name, None):
                kept.append(f"{key}={value!r} (now {str(getattr(new, name))[:24]})")
                setattr(new, name, value)
    if "conditions" not in saved.config:  # it began before a manifest's files were read
        before.conditions = ConditionsConfig.model_validate(dict.fromkeys(FILE_KINDS, 0.0))
    unread = [kind for kind in FILE_KINDS if getattr(before.chances, kind) == 0]
    if unread := [kind for kind in unread if f"conditions.{kind}" not in stated]:
        config.conditions = config.chances.model_copy(update=dict.fromkeys(unread, 0.0))
    if kept:
        log.warning("This run keeps the defaults that it began with: %s.", some(kept, 12))
    if len(config.spec.predictor.experts()) < experts:
        log.warning(
            "This run trains the high-noise expert alone, on all noise, and these weights have "
            "two. Start it again in another train.output_dir."
        )
    return config


def keep_retention(config: Config, saved: Manifest) -> Config:
    """Left out, these would fall back to defaults that delete what the user asked to keep."""
    before = validate(CheckpointConfig, saved.config["checkpoint"], "checkpoint")
    # The folder's config is that of the last job, which may have ended before it saved.
    with suppress(UserError):
        if last := recorded_config(Path(config.train.output_dir)):
            before = validate(CheckpointConfig, last["checkpoint"], "checkpoint")
    unset = {"checkpoint.keep", "checkpoint.keep_best"} - config.stated_keys()
    return config.with_values({key: getattr(before, key.partition(".")[2]) for key in unset})


def as_in_its_run(config: Config) -> Config:
    """So that `mm encode` stores what the run in `train.output_dir` reads, if it is its store."""
    found = latest_readable(Path(config.train.output_dir))
    same = found and found[1].config["data"]["cache_dir"] == config.data.cache_dir
    return keep_defaults(config, found[1]) if found and same else config


def _sections(before: Config, now: Config) -> Iterator[tuple[str, Any, Any]]:
    for section in _KEPT:
        old, new = getattr(before, section), getattr(now, section)
        pairs = zip(old, new, strict=False) if isinstance(new, list) else [(old, new)]
        yield from ((section, a, b) for a, b in pairs if b and type(a) is type(b))
