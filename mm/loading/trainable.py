"""A user's own model, for `recipe=package.module:Class`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from mm.common.seeding import derive
from mm.config.validation import validate_arguments
from mm.loading.config import Config


class TrainableModule(nn.Module, ABC):
    """Its constructor gets the config's `options`, converted to their annotated types."""

    @abstractmethod
    def dataset(self, path: str) -> Any:
        """Anything with `len` and indexing, for `data.path` or `validation.path`."""

    @abstractmethod
    def forward(self, batch: Any) -> Any:
        """Outputs, batch first: a tensor, or tuples and dicts of them."""

    @abstractmethod
    def compute_loss(self, outputs: Any, batch: Any) -> Tensor:
        """The mean over the batch."""

    def preview(self, outputs: Any, batch: Any) -> Mapping[str, Tensor]:
        """Pictures [B, C, H, W] or clips [B, C, T, H, W] in 0..1, by label. C is 1 or 3."""
        return {}


def create(kind: type[TrainableModule], config: Config) -> TrainableModule:
    """On the host, with the same weights on every rank."""
    options = validate_arguments(kind, config.options, "options")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive(config.train.seed, "module"))
        return kind(**options)
