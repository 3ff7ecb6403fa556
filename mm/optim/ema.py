"""A moving average of the weights. Each rank keeps it for its own shards."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from mm.weights.checkpoint import EMA
from mm.weights.shards import Shard

TOTAL_WEIGHT = "optimizer.ema_weight"


class Ema:
    """A weighted mean of the steps so far, in which a step counts `decay` times the next."""

    def __init__(self, weights: Mapping[str, Shard], decay: float) -> None:
        self.decay = decay
        # Dividing by the sum of the steps' weights, 1 - decay ** steps, is Adam's bias correction.
        self._total_weight = torch.zeros((), dtype=torch.float64)
        self.state = {EMA + name: s.like(s.local.clone()) for name, s in weights.items()}
        self._pairs = [(self.state[EMA + name].local, s.local) for name, s in weights.items()]
        self.state[TOTAL_WEIGHT] = Shard.of(self._total_weight)

    def restart(self) -> None:
        for average, live in self._pairs:
            average.copy_(live)

    def update(self) -> None:
        averages, lives = zip(*(p for p in self._pairs if p[0].is_floating_point()), strict=True)
        total = self.decay * self._total_weight.item() + (1 - self.decay)
        self._total_weight.fill_(total)
        torch._foreach_lerp_(list(averages), list(lives), (1 - self.decay) / total)
        for average, live in self._pairs:
            if not live.is_floating_point():  # such as a counter
                average.copy_(live)

    @contextmanager
    def in_place_of_weights(self) -> Iterator[None]:
        _swap(self._pairs)
        try:
            yield
        finally:
            _swap(reversed(self._pairs))  # tied weights occur twice


def _swap(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    for average, live in pairs:
        held = live.clone()
        live.copy_(average)
        average.copy_(held)
