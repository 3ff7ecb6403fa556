"""What every feed does: follow the order, and give each data-parallel group its share."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from functools import lru_cache
from typing import Any, TypeVar

from torch import Tensor

from mm.config.values import Shape
from mm.data.order import MicroBatch, Order, Sample, assign, clips_of
from mm.job import Job

T = TypeVar("T")


class Feed(ABC):
    """Every method is collective. A feed holds only what the step's number implies, so a
    checkpoint needs nothing from it."""

    _loaded: Generator[Any, None, None]

    def __init__(self, job: Job, order: Order) -> None:
        self.job = job
        self.config = job.config
        self.mesh = job.mesh
        self.order = order
        self.names: list[str] = []  # of the samples that this rank read for the last step
        self.rank_batches = lru_cache(maxsize=64)(self._assign)

    @abstractmethod
    def take(self, step: int) -> Sequence[Any]:
        """The step's micro-batches. Steps must come in turn."""

    @abstractmethod
    def held_out(self) -> Sequence[Any]:
        """The micro-batches of a validation."""

    def close(self) -> None:
        self._loaded.close()

    def samples(self, step: int) -> list[Sample]:
        """The step's samples, in the shapes that they train at."""
        return self.order.samples(step)

    def shapes(self, step: int) -> list[Shape]:
        """All that the data has in the step's stage."""
        return list(self.order.shapes)

    def own_batches(self, step: int) -> list[MicroBatch]:
        return self.rank_batches(step)[self.mesh.dp_rank]

    def first_samples(self, step: int) -> list[Sample]:
        """The step's first samples, which a preview shows at the run's own size."""
        assert self.config.preview
        return self.order.samples(max(step, 1))[: self.config.preview.batch]

    def sum(self, values: Tensor) -> Tensor:
        """Over all shares of the data, for figures that a recipe adds up itself."""
        return self.mesh.sum(values) * self.mesh.layout.dp_size / self.mesh.layout.ranks

    def _assign(self, step: int) -> list[list[MicroBatch]]:
        micro = self.config.train.micro_batch_size
        shares = assign(self.samples(step), self.mesh.layout.dp_size, micro)
        return [[clips_of(batch, self.order.stride) for batch in share] for share in shares]

    def _remaining(self) -> Iterator[MicroBatch]:
        steps = range(self.job.done + 1, self.config.train.steps + 1)
        return (batch for step in steps for batch in self.own_batches(step))

    def _share(self, items: list[T]) -> list[T]:
        return items[self.mesh.dp_rank :: self.mesh.layout.dp_size]

    def _largest_share(self, count: int) -> int:
        return -(-count // self.mesh.layout.dp_size)
