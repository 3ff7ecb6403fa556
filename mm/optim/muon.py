"""Muon: Nesterov momentum whose update is made orthogonal, for the blocks' matrices.

The momentum is sharded as the weights are. An update needs its whole matrix, so each is gathered,
made orthogonal on one rank, and sent to the others.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mm.config.schema import TrainConfig
from mm.parallel.network import Network
from mm.weights.shards import Shard, is_distributed

_QUINTIC = (3.4445, -4.775, 2.0315)  # Keller Jordan's, as in torch.optim.Muon
_ITERATIONS = 5
_ADAMW_RMS = 0.2  # of a typical AdamW update. Matching it lets one learning rate serve both.
_STACK_VALUES = 1 << 24  # small matrices of one shape go through the iteration together


def orthogonalize(matrices: Tensor) -> Tensor:
    """[N, rows, columns]. Newton-Schulz iteration takes every singular value close to 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT
    x = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-7)
    linear, cubic, quintic = _QUINTIC
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, gram.baddbmm(gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x


def flops(rows: int, columns: int) -> int:
    short, long = sorted((rows, columns))
    return _ITERATIONS * 2 * short * short * (2 * long + short)


def is_matrix(name: str, weight: Tensor) -> bool:
    """Of a weight within a block: whether it is a linear layer's, or a LoRA's factor."""
    return weight.ndim == 2 and name.endswith(".weight")


class Muon:
    """For one network. Every method is collective."""

    def __init__(self, network: Network, config: TrainConfig) -> None:
        inside = {id(w) for s in network.stages for b in s.own_blocks() for w in b.parameters()}
        named = network.parameters.items()
        self._weights = {n: w for n, w in named if id(w) in inside and is_matrix(n, w)}
        self.shards = {name: Shard.of(weight) for name, weight in self._weights.items()}
        self.momentum = {name: torch.zeros_like(s.local) for name, s in self.shards.items()}
        self._beta = config.muon_momentum
        self._decay = config.weight_decay
        layout = network.layout
        self._dtype = torch.bfloat16 if network.dtype == torch.bfloat16 else torch.float32
        self._ranks = layout.ranks // layout.pp_size  # that hold these matrices
        if self._ranks > 1:
            self._group = network.mesh.group_along("replicate", "shard", "cp", "tp")

    def step(self, grads: Mapping[str, Tensor], grad_scale: Tensor, lr: float) -> None:
        stacks = list(self._stacks())
        for start in range(0, len(stacks), self._ranks):
            turn = stacks[start : start + self._ranks]
            updates = [
                torch.stack([self._direction(name, grads[name] / grad_scale) for name in names])
                for names in turn
            ]
            for names, update in zip(turn, self._orthogonalized(updates), strict=True):
                rate = lr * _ADAMW_RMS * math.sqrt(max(update.shape[1:]))
                for name, whole in zip(names, update, strict=True):
                    shard = self.shards[name]
                    shard.local.mul_(1 - lr * self._decay).sub_(whole[shard.index], alpha=rate)

    def _stacks(self) -> Iterator[Sequence[str]]:
        by_shape = defaultdict[tuple[int, ...], list[str]](list)
        for name, shard in self.shards.items():
            by_shape[shard.shape].append(name)
        for shape, names in by_shape.items():
            size = max(1, _STACK_VALUES // math.prod(shape))
            yield from (names[start : start + size] for start in range(0, len(names), size))

    def _direction(self, name: str, grad: Tensor) -> Tensor:
        """Moves the momentum on, and returns the whole matrix of the step that it suggests."""
        momentum = self.momentum[name].lerp_(grad, 1 - self._beta)
        piece = grad.lerp_(momentum, self._beta).to(self._dtype)
        weight: Any = self._weights[name]
        if not is_distributed(weight):
            return piece
        place = (weight.device_mesh, weight.placements)
        spread = type(weight).from_local(piece, *place, shape=weight.shape, stride=weight.stride())
        return spread.full_tensor()

    def _orthogonalized(self, stacks: list[Tensor]) -> list[Tensor]:
        """Each rank does one of them."""
        if self._ranks == 1:
            return list(map(orthogonalize, stacks))
        if (rank := self._group.rank()) < len(stacks):
            stacks[rank].copy_(orthogonalize(stacks[rank]))
        for owner, stack in enumerate(stacks):
            dist.broadcast(stack, group=self._group, group_src=owner)
        return stacks
