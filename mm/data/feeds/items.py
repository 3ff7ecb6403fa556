"""Batches of a user's own dataset."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mm.common.errors import UserError, first_line
from mm.common.progress import Progress
from mm.common.runs import list_checkpoints
from mm.common.seeding import derive
from mm.config.registry import RECIPES
from mm.data import items
from mm.data.base import Data
from mm.data.feeds.base import Feed
from mm.data.order import Order, Sample
from mm.device import current
from mm.distributed.world import World
from mm.job import Job
from mm.loading import trainable
from mm.loading.config import Config

log = logging.getLogger(__name__)


def _refuse_overlap(config: Config, world: World) -> None:
    """A run that is under way goes on as it began."""
    if not world.on_main(lambda: list_checkpoints(Path(config.train.output_dir))):
        raise UserError(
            "validation.path is the training data. Hold out other items. To measure the loss on "
            "items that train, set data.on_overlap=keep."
        )
    log.warning("validation.path is the training data, so val_loss will flatter the model.")


class Items(Data):
    """A `TrainableModule`, and the datasets that it opens."""

    def __init__(self, config: Config, world: World, progress: Progress) -> None:
        self.module = trainable.create(RECIPES[config.recipe], config)
        self.train = self._open(config.data.path, "data.path")
        self.fingerprint = items.fingerprint(self.train)
        if config.validation:
            if not config.validation.path:
                raise UserError("validation.path is missing.")
            self.held_out = self._open(config.validation.path, "validation.path")
            self.held_out_fingerprint = items.fingerprint(self.held_out)
            if self.held_out_fingerprint == self.fingerprint and config.data.on_overlap == "skip":
                _refuse_overlap(config, world)

    def __len__(self) -> int:
        return len(self.train)

    def _open(self, path: object, key: str) -> Any:
        if not isinstance(path, str):
            raise UserError(f"{key} must be one path, which the recipe's dataset method gets.")
        try:
            dataset = self.module.dataset(path)
        except OSError as error:
            raise UserError(f"{key}: cannot read {path}: {first_line(error)}.") from None
        if not len(dataset):
            raise UserError(f"{key}: {path} holds no items.")
        return dataset


class ItemFeed(Feed):
    """A micro-batch is the collated items, and how many of them count."""

    def __init__(self, job: Job, data: Items) -> None:
        train, one_bucket = job.config.train, np.zeros(len(data.train), int)
        super().__init__(job, Order([data.shape], one_bucket, train.global_batch_size, train.seed))
        self.data, draws = data, map(self._draws, self._remaining())
        self._loaded = items.batches(data.train, draws, job.config.data.workers)

    def _draws(self, samples: Sequence[Sample]) -> list[items.Draw]:
        return [(s.clip, derive(self.config.train.seed, s.step, s.position)) for s in samples]

    def take(self, step: int) -> list[tuple[Any, int]]:
        self.names = [f"item {s.clip}" for batch in self.own_batches(step) for s in batch]
        batches = [(next(self._loaded), len(batch)) for batch in self.own_batches(step)]
        # Reading items moves the global random state.
        current().seed(derive(self.config.train.seed, "step", step, self.mesh.dp_rank))
        return batches

    def held_out(self) -> list[tuple[list[items.Draw], int]]:
        """Not read yet, since there may be many: see `read_held_out`."""
        every = items.in_order(range(len(self.data.held_out)), self.config.train.micro_batch_size)
        mine = [(draws, len(draws)) for draws in self._share(every)]
        return mine + [(every[0], 0)] * (self._largest_share(len(every)) - len(mine))

    def read_held_out(self, draws: list[items.Draw]) -> Any:
        return next(items.batches(self.data.held_out, [draws]))

    def read(self, samples: Sequence[Sample]) -> Any:
        return next(items.batches(self.data.train, [self._draws(samples)]))
