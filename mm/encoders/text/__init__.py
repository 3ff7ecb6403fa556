"""Frozen text encoders, by `model_id`."""

from mm.encoders.text import published
from mm.encoders.text.base import TextEncoderConfig

TEXT_ENCODERS: dict[str, type[TextEncoderConfig]] = {
    "t5": published.T5Config,
    "umt5": published.Umt5Config,
    "llama": published.LlamaConfig,
    "clip": published.ClipConfig,
}
