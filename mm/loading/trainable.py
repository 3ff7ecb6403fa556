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
    """Any torch module, with its data and its loss, for `recipe=package.module:Class`.

    Its constructor gets the config's `options`, converted to their annotated types, and runs with
    torch's generator seeded from `train.seed`. It is written for one device. The items of its
    outermost `nn.ModuleList`s are the units of sharding, recompute and compilation.
    """

    @abstractmethod
    def dataset(self, path: str) -> Any:
        """Return anything with `len` and indexing, for `data.path` or `validation.path`."""

    @abstractmethod
    def forward(self, batch: Any) -> Any:
        """From B collated items on the device to a tensor [B, ...], or tuples and dicts of them."""

    @abstractmethod
    def compute_loss(self, outputs: Any, batch: Any) -> Tensor:
        """Return a scalar, the mean loss over the batch, from what `forward` returned for it."""

    def preview(self, outputs: Any, batch: Any) -> Mapping[str, Tensor]:
        """Pictures [B, C, H, W] or clips [B, C, T, H, W] in 0..1, by label. C is 1 or 3."""
        return {}


def create(kind: type[TrainableModule], config: Config) -> TrainableModule:
    """On the host, with the same weights on every rank."""
    options = validate_arguments(kind, config.options, "options")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive(config.train.seed, "module"))
        return kind(**options)
