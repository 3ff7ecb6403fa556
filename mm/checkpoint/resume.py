"""Whether a job may continue a run folder."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mm.common.errors import UserError, some
from mm.common.runs import names_checkpoint
from mm.config.conditions import FILE_KINDS, ConditionsConfig
from mm.config.data import DataConfig
from mm.config.keys import Key, Resume, declared_keys, names_with
from mm.config.values import Section
from mm.data.changes import Changes, different_dataset
from mm.loading import training_adapters
from mm.loading.config import Config
from mm.loading.recipe import RecipeSchema, recipe_of
from mm.loading.sections import KINDS
from mm.loading.stored import config_as_trained
from mm.weights.checkpoint import Manifest
from mm.weights.digests import is_digest_of
from mm.weights.parents import base_of

log = logging.getLogger(__name__)

_FIX = "Restore it to continue that run, or set another train.output_dir to start a new one."
_LOGGED_CLIPS = 1000
_STAGE = "To start that from these weights, give this run as from_pretrained."
_ENCODED_IN_FP32 = ("ae", "audio_ae", "image_encoder")  # text encoders follow the job's precision


def check_settings(folder: Path, saved: Manifest, config: Config) -> None:
    """Apply each key's rule: refuse another model or other clip shapes, and log other changes."""
    before = config_as_trained(folder, saved.config)
    stated = config.stated_keys()  # a plug-in may have gained options since, at their defaults
    before.options = {
        key: value for key, value in config.options.items() if f"options.{key}" not in stated
    } | before.options
    recipe = recipe_of(config)
    old, new = _values_by_rule(before, recipe), _values_by_rule(config, recipe)

    refused = _changes(old[Resume.FIXED], new[Resume.FIXED])
    if changes := [change for change in refused if not change.startswith("data.")]:
        raise UserError(f"{folder} holds a different model: {some(changes)}. {_FIX}")
    if refused:
        raise UserError(f"{folder} was trained on different data: {some(refused)}. {_FIX} {_STAGE}")
    changes = _changes(old[Resume.ENCODING], new[Resume.ENCODING])
    if changes and config.data.on_change == "refuse":
        raise UserError(
            f"{folder} was trained on features that were encoded otherwise: {some(changes)}. "
            "Leave that out, or set data.on_change=continue to go on with the new features."
        )
    if changes := changes + _changes(old[Resume.TUNABLE], new[Resume.TUNABLE]):
        log.warning("Resuming with changed settings: %s.", some(changes, 20))


def accept_new_data(folder: Path, config: Config, changes: Changes | None) -> dict[str, object]:
    """Refuse changed data, or warn of it and return the changes for metrics.jsonl."""
    if config.data.on_change == "refuse":
        raise different_dataset(folder, changes)
    what = changes or "clips or captions were added, removed or changed"
    log.warning("The data has changed: %s. Going on with it, in a new order.", what)
    named = changes.names.items() if changes else ()
    return {kind: {"count": len(names), "clips": names[:_LOGGED_CLIPS]} for kind, names in named}


def check_weights(
    folder: Path, saved: Manifest, config: Config, weights: Mapping[str, str]
) -> None:
    before, now = (
        (tree["predictor"] or {}).get("from_pretrained")
        for tree in (saved.config, config.as_tree())
    )
    if before == now and names_checkpoint(now) and not base_of(saved.config, training=True):
        # The parent's folder may hold a new run by now, and this one no longer reads it.
        weights = {part: digest for part, digest in weights.items() if "predictor" not in part}
    differing = [key for key, digest in weights.items() if saved.weights.get(key, digest) != digest]
    known = config.spec.weighted_parts if config.is_diffusion else {}
    if parts := [
        key
        for key in differing
        if not (key in known and is_digest_of(saved.weights[key], known[key]))
    ]:
        raise UserError(
            f"{folder} holds a different model: the weights that it started from have changed "
            f"for {some(parts)}. {_FIX}"
        )


def check_training_adapters(folder: Path, saved: Manifest, digests: Mapping[str, str]) -> None:
    """Unlike other weights, a run that records none has none."""
    key = training_adapters.KEY
    if saved.weights.get(key) != digests.get(key):
        before = (saved.config.get("lora") or {}).get("training_adapters")
        raise UserError(
            f"{folder} holds a different model: the files or strengths in {key} are not those that "
            f"it trained with ({some(before or ['none'])}). {_FIX}"
        )


def _values_by_rule(config: Config, recipe: type[RecipeSchema]) -> dict[Resume, dict[str, Any]]:
    """Every setting by its dotted key, under the rule that its field has."""
    found: dict[Resume, dict[str, Any]] = {rule: {} for rule in Resume}

    def collect(prefix: str, values: Mapping[str, Any], keys: Mapping[str, Key]) -> None:
        for name, value in values.items():
            rule = keys.get(name, Key()).resume
            if isinstance(value, Section):
                collect(f"{name}.", dict(value), declared_keys(type(value)))
            elif isinstance(value, dict) and value and rule is Resume.FIXED:
                found[rule] |= {f"{prefix}{name}.{key}": item for key, item in value.items()}
            elif value != {}:
                found[rule][prefix + name] = value

    apart = (*KINDS, "conditions", "options")
    collect("", {name: value for name, value in config if name not in apart}, declared_keys(Config))
    collect("options.", config.options, declared_keys(recipe.Options or Section))
    probs = _condition_probs(config)
    plugin_kinds = dict.fromkeys(probs, Key(resume=Resume.TUNABLE))
    collect("conditions.", probs, plugin_kinds | declared_keys(ConditionsConfig))
    for key, part in config.spec.parts.items() if config.is_diffusion else ():
        found[Resume.FIXED] |= {f"{key}.{name}": value for name, value in part.identity().items()}
        for rule in (Resume.ENCODING, Resume.TUNABLE):
            names = sorted(names_with(type(part), rule))
            found[rule] |= {f"{key}.{name}": getattr(part, name) for name in names}
        if key in _ENCODED_IN_FP32:
            found[Resume.ENCODING][f"{key}.dtype"] = getattr(part, "dtype", None) or "fp32"
    found[Resume.FIXED] |= recipe.resume_identity(config) | _clip_shapes(config.data)
    weights = [dataset.weight for dataset in config.data.datasets]
    found[Resume.TUNABLE]["the weights in data.path"] = weights
    # Their repeats and sizes are compared with the clips, as a change of the data.
    for index, dataset in enumerate(config.data.datasets):
        for name in ("loss_weight", "window"):
            found[Resume.TUNABLE][f"data.path.{index}.{name}"] = getattr(dataset, name)
    return found


def _clip_shapes(data: DataConfig) -> dict[str, Any]:
    """Listed buckets overrule the single size."""
    if not data.listed_buckets:
        return {"data.buckets": data.buckets or None}
    return dict.fromkeys(("data.frames", "data.height", "data.width")) | {
        "data.buckets": data.shapes
    }


def _condition_probs(config: Config) -> dict[str, Any]:
    """A kind of file that is left out is given wherever the data names one."""
    return {
        kind: 1.0 if kind in FILE_KINDS and value is None else value
        for kind, value in config.condition_probs
    }


def _changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [
        f"{key} was {before.get(key)} and is now {now.get(key)}"
        for key in {**before, **now}
        if before.get(key) != now.get(key)
    ]
