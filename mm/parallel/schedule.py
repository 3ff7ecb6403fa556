"""The order in which a step's micro-batches run, in either launch mode."""

from collections.abc import Callable

import torch
from torch import Tensor

from mm.distributed.mesh import Mesh

# Runs a micro-batch on one of this rank's stages, both by index, given what the stage before it
# returned. The last stage returns a scalar. The backward pass follows unless gradients are off.
StageForward = Callable[[int, int, Tensor | None], Tensor]
Schedule = Callable[[StageForward, int], None]


def schedule_for(mesh: Mesh) -> Schedule:
    if not mesh.layout.megatron:
        return _in_turn
    from mm.parallel.pipeline import MegatronSchedule  # importing Megatron takes seconds

    return MegatronSchedule(mesh)


def _in_turn(forward: StageForward, count: int) -> None:
    for index in range(count):
        output = forward(0, index, None)
        if torch.is_grad_enabled():
            output.backward()
