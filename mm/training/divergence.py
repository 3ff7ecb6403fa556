"""Telling a loss that has exploded from one that is only noisy."""

import math

import torch

from mm.weights.shards import Shard

FIRST_LOSS = "optimizer.first_loss"


class LossLimit:
    """A multiple of the run's first loss, which checkpoints hold so that a resume keeps it."""

    def __init__(self, growth: float) -> None:
        self._growth = growth or math.inf
        self._first = torch.tensor(-1.0, dtype=torch.float64)  # negative until a step is finite
        self.state = {FIRST_LOSS: Shard.of(self._first)}

    @property
    def first_loss(self) -> float:
        return self._first.item()

    def is_exceeded_by(self, loss: float) -> bool:
        if not math.isfinite(loss):
            return False
        if self.first_loss < 0:
            self._first.fill_(abs(loss))
        # A student that begins as its teacher has a first loss near zero, which sets no scale.
        return abs(loss) > self._growth * max(1.0, self.first_loss)
