"""The learning rate."""

import math

from mm.config.schema import TrainConfig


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
