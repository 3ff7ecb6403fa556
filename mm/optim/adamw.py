"""AdamW over this rank's shards, with clipping and the guard against non-finite values."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mm.config.schema import TrainConfig
from mm.device import current
from mm.device.base import AdamWUpdate
from mm.storage.shards import Shard, local

LOSS_SCALE = "optimizer.loss_scale"
_FIRST_LOSS_SCALE, _GROWTH_STEPS = 2.0**16, 2000


def learning_rate(config: TrainConfig, step: int) -> float:
    """At a step counted from 1."""
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    if config.schedule == "constant":
        return config.lr
    span = max(1, (config.decay_steps or config.steps) - config.warmup_steps)
    done = min(1.0, (step - 1 - config.warmup_steps) / span)
    left = 1 - done if config.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
    return config.min_lr + (config.lr - config.min_lr) * left


class Update(NamedTuple):
    """How a step went. The same on every rank."""

    loss: float
    grad_norm: float
    overflow: bool  # skipped only because fp16's loss scale was too high, which mends itself

    @property
    def applied(self) -> bool:
        return math.isfinite(self.loss + self.grad_norm)


class AdamW:
    """Works on local tensors, so one fused kernel serves every layout."""

    def __init__(
        self, parameters: Mapping[str, nn.Parameter], config: TrainConfig, suffix: str = ""
    ) -> None:
        self.parameters, self.config, self.suffix = dict(parameters), config, suffix
        self.shards = {name: Shard.of(weight) for name, weight in self.parameters.items()}
        self.means = [torch.zeros_like(shard.local) for shard in self.shards.values()]
        self.squares = [torch.zeros_like(shard.local) for shard in self.shards.values()]
        self.updates = torch.zeros((), device=current().torch_device)
        self._scales = config.precision == "fp16"  # whose small gradients would round to zero
        self.loss_scale = self.updates + (_FIRST_LOSS_SCALE if self._scales else 1)

    def state(self) -> dict[str, Shard]:
        state = {f"optimizer.step{self.suffix}": Shard.of(self.updates)}
        if self._scales:
            state[f"{LOSS_SCALE}{self.suffix}"] = Shard.of(self.loss_scale)
        for (name, shard), mean, square in zip(
            self.shards.items(), self.means, self.squares, strict=True
        ):
            state[f"optimizer.exp_avg.{name}"] = shard.like(mean)
            state[f"optimizer.exp_avg_sq.{name}"] = shard.like(square)
        return state

    def grads(self) -> list[Tensor]:
        """A weight that the loss did not reach has a zero gradient, as it would when sharded."""
        return [
            torch.zeros_like(local(weight)) if weight.grad is None else local(weight.grad)
            for weight in self.parameters.values()
        ]

    def step(self, lr: float, loss: Tensor, norm: Tensor, factor: Tensor | float = 1.0) -> Update:
        """Apply the gradients, unless a value is not finite. The host waits only at the end.

        The gradients and their `norm` include the loss scale, and the gradients `factor` too.
        """
        config, grad_norm = self.config, norm / self.loss_scale
        skip = (~(loss + grad_norm).isfinite()).float()
        excess = (grad_norm / (config.max_grad_norm or math.inf)).clamp(min=1)
        weights = [local(weight) for weight in self.parameters.values()]
        # The kernel wants a counter for each weight; they are all the same.
        steps = list(self.updates.repeat(len(weights)).unbind())
        current().adamw(
            AdamWUpdate(
                weights,
                self.grads(),
                self.means,
                self.squares,
                steps,
                lr,
                config.betas,
                config.eps,
                config.weight_decay,
                divisor=excess * factor * self.loss_scale,
                skip=skip,
            )
        )
        self.updates += 1 - skip
        for weight in self.parameters.values():
            weight.grad = None
        overflow = skip * loss.isfinite() * (self.loss_scale > 1)
        if self._scales:
            grow = (1 - skip) * (self.updates % _GROWTH_STEPS == 0)
            self.loss_scale *= 1 + grow - overflow / 2
        loss_value, norm_value, overflowed = torch.stack([loss, grad_norm, overflow]).tolist()
        return Update(loss_value, norm_value, bool(overflowed))
