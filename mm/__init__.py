"""Train and sample SoRA-style video diffusion models.

The names in `__all__` are the public Python interface. They load on first use, so that
`mm --help` does not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mm.common.terminal import escape_log_records

if TYPE_CHECKING:
    from mm import data, plugins
    from mm.common.errors import UserError
    from mm.loading.resolve import load_config
    from mm.loading.trainable import TrainableModule
    from mm.recipes.model import SoRAModel
    from mm.sampling.pipeline import load
    from mm.training.predict import predict
    from mm.training.run import train

__version__ = "0.2.0"
__all__ = [
    "SoRAModel",
    "TrainableModule",
    "UserError",
    "data",
    "load",
    "load_config",
    "plugins",
    "predict",
    "train",
]

_HOMES = {
    "SoRAModel": "mm.recipes.model",
    "TrainableModule": "mm.loading.trainable",
    "predict": "mm.training.predict",
    "UserError": "mm.common.errors",
    "load": "mm.sampling.pipeline",
    "load_config": "mm.loading.resolve",
    "train": "mm.training.run",
}

escape_log_records()


def __getattr__(name: str) -> Any:
    if name in ("data", "plugins"):
        return import_module(f"mm.{name}")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'mm' has no attribute {name!r}")
