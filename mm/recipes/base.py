"""What the loop asks of a recipe. Every method that computes is collective."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from mm.common.progress import Progress
from mm.config.schema import Config
from mm.config.values import Recompute, Shape
from mm.data.changes import Changes
from mm.distributed.mesh import Mesh
from mm.distributed.world import World
from mm.optim.adamw import AdamW, Update
from mm.storage.shards import Shard


class Data(Protocol):
    """What a checkpoint records of a recipe's data."""

    fingerprint: str
    held_out_fingerprint: str
    shape: Shape

    def changes_since(self, fingerprint: str) -> Changes | None:
        """Collective. If the data turns out to be that one after all, it takes its fingerprint."""

    def record(self) -> None:
        """Leave in the run folder what `changes_since` needs. On the main rank."""

    def summary(self) -> str: ...


@dataclass(frozen=True)
class Job:
    config: Config
    world: World
    mesh: Mesh
    progress: Progress
    digests: Mapping[str, str]  # of the weights that it starts from
    done: int  # steps in the checkpoint that will be read
    recompute: Sequence[Recompute] = ()  # for each of this rank's blocks, where a plan chose it
    stated: list[str] | None = None  # the keys that the user set when the run began


class StepResult(NamedTuple):
    update: Update
    flops: float  # of the whole job, forward and backward
    more: Mapping[str, float] = {}


@dataclass
class Panel:
    """Rows of labelled clips, [T, H, W, 3] bytes each."""

    name: str
    rows: list[list[tuple[str, np.ndarray]]]
    captions: list[str]  # one a row
    figures: dict[str, float] = field(default_factory=dict)


class Recipe(ABC):
    """The static methods run first, so that most mistakes show before any weights load."""

    optimizers: list[AdamW]

    @staticmethod
    @abstractmethod
    def read_data(config: Config, world: World, progress: Progress) -> Data: ...

    @staticmethod
    def digests(config: Config, resuming: bool) -> dict[str, str]:
        """Of the outside weights that must not change while the run goes on."""
        return {}

    @abstractmethod
    def __init__(self, job: Job, data: Any) -> None:
        """Takes what `read_data` returned."""

    @abstractmethod
    def weights(self) -> dict[str, Shard]:
        """The trained weights, by global name: what EMA averages."""

    def state(self) -> dict[str, Shard]:
        return self.weights() | {n: s for o in self.optimizers for n, s in o.state().items()}

    @abstractmethod
    def train_step(self, step: int, lr: float) -> StepResult:
        """Update the weights, unless the loss or a gradient is not finite."""

    @abstractmethod
    def sample_names(self) -> list[str]:
        """This rank's data in the last step."""

    @abstractmethod
    def validate(self) -> dict[str, float]:
        """`val_loss`, and any other figures."""

    @abstractmethod
    def preview(self, step: int) -> list[Panel]:
        """Only the main rank's result is used."""

    @abstractmethod
    def close(self) -> None:
        """Stop reading data."""

    @staticmethod  # noqa: B027
    def check_outputs(run: Path) -> None:
        """Refuse a folder in which `publish` could not write."""

    @staticmethod  # noqa: B027
    def publish(config: Config) -> None:
        """On the main rank, once the last checkpoint is saved."""
