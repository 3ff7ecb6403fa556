"""The settings that trade memory for time, and leave the result as it is."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mm.config.values import Recompute
from mm.loading.config import Config

# Each field's config key.
KEYS = {
    "recompute": "train.recompute",
    "activation_budget_gb": "train.activation_budget_gb",
    "offload_activations": "train.offload_activations",
    "stream_blocks": "train.stream_blocks",
    "feed_forward_chunks": "train.feed_forward_chunks",
    "encode_once": "encode_once",
    "stream_text_encoders": "stream_text_encoders",
    "encoder_offload_interval": "encoder_offload_interval",
    "batch_guidance": "sampling.batch_guidance",
    "tiled_decoding": "sampling.tiled_decoding",
    "background_save": "checkpoint.background",
}
VIDEO_FLAG, TEXT_FLAG = FLAGS = ("load_video_features", "load_text_features")
TILED = "are decoded in tiles, as the last way to fit. That changes the pictures slightly."


@dataclass(frozen=True)
class Settings:
    """The defaults take the most memory."""

    recompute: Recompute | None = None
    activation_budget_gb: float | None = None  # in place of `recompute`
    offload_activations: bool = False
    stream_blocks: int = 0  # True stands for as few as will fit, until that is known
    feed_forward_chunks: int = 1
    encode_once: bool = False
    stream_text_encoders: bool = False
    encoder_offload_interval: int = 1
    batch_guidance: bool = True
    tiled_decoding: bool = False  # the one that changes a result: the pictures, slightly
    background_save: bool = True

    def chosen(self, config: Config) -> dict[str, Any]:
        """The settings that mm chose and that are not the defaults, by config key."""
        stated = given(config)
        defaults = Settings()
        fields = [f for f in KEYS if f not in stated and getattr(self, f) != getattr(defaults, f)]
        if stated.get("stream_blocks") is True:
            fields.append("stream_blocks")
        return {KEYS[field]: getattr(self, field) for field in fields}


def given(config: Config) -> dict[str, Any]:
    """What the user set, by field."""
    values = {field: config.given(key) for field, key in KEYS.items()}
    if config.given("ae.tiling") is not None and values["tiled_decoding"] is None:
        values["tiled_decoding"] = config.given("ae.tiling")
    return {field: value for field, value in values.items() if value is not None}


def storable(config: Config) -> dict[str, bool]:
    """The flags that `encode_once` sets, for the features that are the same in every epoch."""
    fixed = not config.data.random_framing_key
    flags = FLAGS if fixed else (TEXT_FLAG,)
    if config.spec.conditioning.shown and not (fixed and config.given(VIDEO_FLAG) is None):
        return {}  # A caption's states then depend on the clip's pictures.
    return {flag: True for flag in flags if config.given(flag) is None}


def as_overrides(values: Mapping[str, Any]) -> list[str]:
    def text(value: Any) -> str:
        if isinstance(value, tuple):
            return f"[{','.join(map(str, value))}]"
        return "null" if value is None else str(value).lower()

    return [f"{key}={text(value)}" for key, value in values.items()]
