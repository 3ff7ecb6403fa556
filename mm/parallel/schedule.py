"""The order in which a step's micro-batches run, in either launch mode."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from mm.distributed.mesh import Mesh

# Runs a micro-batch on one of this rank's stages, both by index. It returns the packed states,
# or on the last stage the loss. The backward pass follows unless gradients are off.
Forward = Callable[[int, int], Tensor]
Schedule = Callable[[Forward, int], None]


def schedule_for(stages: Sequence[nn.Module], mesh: Mesh) -> Schedule:
    if not mesh.layout.megatron:
        return _in_turn
    from mm.parallel.pipeline import MegatronSchedule  # importing Megatron takes seconds

    return MegatronSchedule(stages, mesh)


def _in_turn(forward: Forward, count: int) -> None:
    for index in range(count):
        loss = forward(0, index)
        if torch.is_grad_enabled():
            loss.backward()
