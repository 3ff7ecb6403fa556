"""A resumed run's model keeps the defaults that it began with, whatever presets say now."""

import logging
from collections.abc import Iterator
from typing import Any

from mm.common.errors import UserError, some
from mm.config.conditions import FILE_KINDS
from mm.loading.config import Config
from mm.loading.resolve import resolve
from mm.weights.checkpoint import Manifest

log = logging.getLogger(__name__)

_EARLIER_DATA = {"encoding": "cp1252", "skip_stills": False}
_SOURCE = {"model_id", "from_pretrained", "subfolder"}
# The parts' keys that the weights do not fix. None stands for all of a section's settings.
_KEPT: dict[str, tuple[str, ...] | None] = {
    "diffusion": None,
    "predictor": (
        *("boundary_ratio", "expand_timesteps", "expert", "causal_stride", "quantize"),
        *("sparsity", "sparse_tile", "sparse_min_tokens", "step_distilled"),
    ),
    "text_encoder": ("max_length", "padding", "dtype", "quantize"),
    "ae": ("dtype", "tiling"),
    "audio_ae": ("dtype",),
    "image_encoder": ("dtype",),
}


def stored_config(saved: Manifest) -> Config:
    """The checkpoint's config, with what earlier releases did where they stored no value."""
    data = saved.config["data"]
    earlier = {key: value for key, value in _EARLIER_DATA.items() if data.get(key) is None}
    return resolve(saved.config | {"data": data | earlier}, read_published=False)


def keep_defaults(config: Config, saved: Manifest, stated: frozenset[str]) -> Config:
    """What the user sets stays as it is, for `check_settings` to judge."""
    before = stored_config(saved)
    if not config.is_diffusion or type(before.predictor) is not type(config.predictor):
        return config
    config = config.model_copy(deep=True)
    experts = len(config.spec.predictor.experts())
    kept = []
    for section, old, new in _sections(before, config):
        for name in _KEPT[section] or sorted(type(new).model_fields.keys() - _SOURCE):
            key, value = f"{section}.{name}", getattr(old, name, None)
            if key not in stated and value != getattr(new, name, None):
                kept.append(f"{key}={value!r} (now {str(getattr(new, name))[:24]})")
                setattr(new, name, value)
    if len(config.spec.predictor.experts()) < experts:
        raise UserError(
            f"{config.train.output_dir} trained the high-noise expert alone, on all noise, and "
            "these weights have two. It can still be sampled and exported. Start it again in "
            "another train.output_dir."
        )
    if "conditions" not in saved.config:  # it began before a manifest's files were read
        unread = [kind for kind in FILE_KINDS if f"conditions.{kind}" not in stated]
        config.conditions = config.condition_probs.model_copy(update=dict.fromkeys(unread, 0.0))
    if kept:
        log.info("This run keeps the defaults that it began with: %s.", some(kept, 12))
    return config


def _sections(before: Config, now: Config) -> Iterator[tuple[str, Any, Any]]:
    for section in _KEPT:
        old, new = getattr(before, section), getattr(now, section)
        pairs = zip(old, new, strict=False) if isinstance(new, list) else [(old, new)]
        yield from ((section, a, b) for a, b in pairs if b and type(a) is type(b))
