"""The order in which a step's micro-batches run, in either launch mode."""

from collections.abc import Callable

import torch
from torch import Tensor

# Runs a micro-batch on one of this rank's stages, both by index, given what the stage before it
# returned. The last stage returns a scalar. The backward pass follows unless gradients are off.
StageForward = Callable[[int, int, Tensor | None], Tensor]
Schedule = Callable[[StageForward, int], None]


def in_turn(forward: StageForward, count: int) -> None:
    """The schedule without a pipeline. `megatron.py` has the others."""
    for index in range(count):
        output = forward(0, index, None)
        if torch.is_grad_enabled():
            output.backward()
