"""What the loop asks of a recipe. A recipe is written as for one device: its feed and its networks
take care of the layout."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from mm.config.sources import Tree
from mm.data.base import Data
from mm.data.feeds.base import Feed
from mm.data.splits import Clips
from mm.job import Job
from mm.loading.config import Config
from mm.loading.recipe import RecipeSchema
from mm.optim.adamw import AdamW, Update
from mm.sampling.previews import Panel
from mm.weights.shards import Shard


class StepResult(NamedTuple):
    update: Update
    flops: float  # of the whole job, forward and backward
    metrics: Mapping[str, float] = {}  # the recipe's own, which are logged too


class Recipe(RecipeSchema, ABC):
    """The class methods run first, so that most mistakes show before any weights load."""

    data_type: ClassVar[Callable[..., Data]] = Clips
    # In place of the device's own, which suit our transformers.
    device_defaults: ClassVar[Tree] = {"train.compile": False, "train.recompute": "none"}
    feed: Feed
    optimizers: list[AdamW]

    @classmethod
    def check(cls, config: Config) -> None:
        """Refuse what it cannot train."""

    @classmethod
    def check_outputs(cls, run: Path) -> None:
        """Refuse a folder in which `publish` could not write."""

    @classmethod
    def digests(cls, config: Config, resuming: bool) -> dict[str, str]:
        """Digests of the outside weights that must not change while the run goes on."""
        return {}

    @classmethod
    def missing_weights(cls, config: Config) -> str | None:
        """If the run starts from random weights, the key that would name others."""
        return None

    @classmethod
    def publish(cls, config: Config) -> None:
        """Write the run's final outputs, once its last checkpoint is saved."""

    @abstractmethod
    def __init__(self, job: Job, data: Any) -> None:
        """Takes an instance of `data_type`."""

    def weights(self) -> dict[str, Shard]:
        """What EMA averages, by global name."""
        return {name: s for optimizer in self.optimizers for name, s in optimizer.shards.items()}

    def state(self) -> dict[str, Shard]:
        """What a checkpoint holds."""
        states = (item for o in self.optimizers for item in (o.shards | o.state()).items())
        return self.weights() | dict(states)

    @abstractmethod
    def train_step(self, step: int, lr: float) -> StepResult:
        """Update the weights, unless the loss or a gradient is not finite."""

    @abstractmethod
    def validate(self) -> dict[str, float]:
        """`val_loss`, and any other metrics."""

    @abstractmethod
    def preview(self, step: int) -> list[Panel]: ...
