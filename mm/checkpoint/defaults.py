"""A checkpoint's config, for callers that do not have its folder."""

from pathlib import Path

from mm.loading.config import Config
from mm.loading.stored import config_as_trained
from mm.weights.checkpoint import Manifest


def stored_config(saved: Manifest) -> Config:
    return config_as_trained(Path(saved.config["train"]["output_dir"]), saved.config)
