"""Whether a job may continue a run folder."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mm.checkpoint.defaults import stored_config
from mm.common.errors import UserError, some
from mm.common.runs import names_checkpoint
from mm.config.conditions import FILE_KINDS
from mm.data.changes import Changes, different_dataset
from mm.loading.config import Config
from mm.weights.checkpoint import Manifest
from mm.weights.digests import is_digest_of
from mm.weights.parents import base_of

log = logging.getLogger(__name__)

_FIX = "Restore it to continue that run, or set another train.output_dir to start a new one."
_LOGGED_CLIPS = 1000
_STAGE = "To start that from these weights, give this run as from_pretrained."
# These do not change what is learned, so changing them is not worth a warning.
_FREE = {
    "output_dir",
    "steps",
    "epochs",
    "micro_batch_size",
    "pack_tokens",
    "device",
    "compile",
    "memory_gb",
    "recompute",
    "activation_budget_gb",
    "offload_activations",
    "stream_blocks",
    "feed_forward_chunks",
    "cuda_graph",
    "path",
    "workers",
    "cache_dir",
    "media_root",
    "index_dir",
    "on_change",
    "on_overlap",
    "max_skipped",
    "max_loss_growth",
}


def check_settings(folder: Path, saved: Manifest, config: Config) -> None:
    """Refuse another model or other clip shapes; mention other changes that affect learning."""
    before = stored_config(saved)
    if "conditions" not in saved.config:  # it began before that section
        before.conditions = config.conditions
    stated = config.stated_keys()  # a plug-in may have gained options since, at their defaults
    before.options = {
        key: value for key, value in config.options.items() if f"options.{key}" not in stated
    } | before.options
    if changes := _changes(_identity(before), _identity(config)):
        raise UserError(f"{folder} holds a different model: {some(changes)}. {_FIX}")
    if changes := _changes(_sampling(before), _sampling(config)):
        raise UserError(f"{folder} was trained on different data: {some(changes)}. {_FIX} {_STAGE}")
    changes = _changes(_encoding(before), _encoding(config))
    if changes and config.data.on_change == "refuse":
        raise UserError(
            f"{folder} was trained on features that were encoded otherwise: {some(changes)}. "
            "Leave that out, or set data.on_change=continue to go on with the new features."
        )
    if changes := changes + _changes(_tuning(before), _tuning(config)):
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


def _identity(config: Config) -> dict[str, Any]:
    settings = {"recipe": config.recipe, "task": config.task}
    settings["train.optimizer"] = config.train.optimizer  # each has its own state
    if config.lora:
        settings |= {f"lora.{key}": value for key, value in config.lora if key != "from_pretrained"}
    if vae := config.vae:
        settings |= {f"vae.architecture.{key}": value for key, value in vae.architecture.items()}
        settings |= {
            f"vae.{key}": getattr(vae, key) for key in ("model_id", "gan_width", "gan_layers")
        }
    if config.distill:
        keys = ("method", "steps", "teacher_ema")
        settings |= {f"distill.{key}": getattr(config.distill, key) for key in keys}
    if config.dpo and config.lora:  # the reference then has that adapter
        settings["lora.from_pretrained"] = config.lora.from_pretrained and "set"
    settings |= {f"options.{key}": value for key, value in config.options.items()}
    for key, part in config.spec.parts.items() if config.is_diffusion else ():
        settings |= {f"{key}.{name}": value for name, value in part.identity().items()}
    return settings


def _sampling(config: Config) -> dict[str, Any]:
    data = config.data
    if data.listed_buckets:
        return {"data.buckets": data.shapes, "data.fps": data.fps}
    sizes = {f"data.{key}": getattr(data, key) for key in ("frames", "height", "width", "fps")}
    return sizes | {"data.buckets": data.buckets or None}


def _encoding(config: Config) -> dict[str, Any]:
    """The settings with which the same encoders give other features."""
    settings = {}
    for key, part in config.spec.weighted_parts.items() if config.is_diffusion else ():
        if key.startswith("text_encoder"):  # left out, its dtype follows the job's precision
            settings[f"{key}.dtype"] = part.dtype
        elif not key.startswith("predictor"):
            settings[f"{key}.dtype"] = part.dtype or "fp32"
    return settings | {"ae.tiling": getattr(config.ae, "tiling", False)}


def _tuning(config: Config) -> dict[str, Any]:
    names = ("train", "data", "vae", "distill", "dpo", "ema")
    sections = {name: getattr(config, name) for name in names}
    weights = [dataset.weight for dataset in config.data.datasets]
    keys = ("quantize", "sparsity", "sparse_tile", "sparse_min_tokens")
    predictor = {f"predictor.{key}": getattr(config.predictor, key, None) for key in keys}
    condition_probs = {
        f"conditions.{key}": 1.0 if key in FILE_KINDS and value is None else value
        for key, value in config.condition_probs
    }
    return {"the weights in data.path": weights, **predictor, **condition_probs} | {
        f"{name}.{key}": value
        for name, section in sections.items()
        if section
        for key, value in section.model_dump(exclude=_FREE).items()
    }


def _changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [
        f"{key} was {before.get(key)} and is now {now.get(key)}"
        for key in {**before, **now}
        if before.get(key) != now.get(key)
    ]
