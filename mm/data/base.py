"""A job's datasets, as a checkpoint records them. They are read before any weights load."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

from mm.config.values import Shape
from mm.data.changes import Changes
from mm.loading.config import Config

log = logging.getLogger(__name__)


def with_steps(config: Config, samples: int) -> Config:
    """With epochs turned into steps, and with the steps that the stages' shares refer to."""
    return with_stages_total(_epochs_as_steps(config, samples))


def with_stages_total(config: Config) -> Config:
    """A run stores it, and so keeps its stages where they are when it is extended."""
    if config.data.has_stage_shares and not config.data.stages_total:
        return config.with_values({"data.stages_total": config.train.steps})
    return config


def _epochs_as_steps(config: Config, samples: int) -> Config:
    if not (train := config.train).epochs:
        return config
    steps = max(1, math.ceil(round(train.epochs * math.ceil(samples / train.global_batch_size), 6)))
    if "train.steps" in config.stated_keys() and train.steps != steps:
        log.warning("train.epochs takes the place of train.steps=%d.", train.steps)
    log.info("%g epoch(s) are %d step(s).", train.epochs, steps)
    return config.with_values({"train.steps": steps})


class Data(ABC):
    fingerprint: str
    held_out_fingerprint = ""
    shape: Shape = (1, 1, 1)
    buckets: Sequence[Shape] = ()  # as a checkpoint's manifest has them

    @abstractmethod
    def __len__(self) -> int:
        """The samples of an epoch."""

    def completed(self, config: Config) -> Config:
        """With what only the data can tell."""
        return with_steps(config, len(self))

    def changes_since(self, fingerprint: str) -> Changes | None:
        """Collective. If the data turns out to be that one after all, it takes its fingerprint."""
        return None

    def record(self) -> None:  # noqa: B027
        """Leave in the run folder what `changes_since` needs. On the main rank."""

    def summary(self) -> str:
        """What to add to the job's last message."""
        return ""
