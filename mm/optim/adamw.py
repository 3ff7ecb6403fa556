"""AdamW over this rank's shards, with clipping and the guard against non-finite values.

With `train.optimizer=muon`, it leaves the blocks' matrices to Muon.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from mm.common.errors import UserError
from mm.config.schema import TrainConfig
from mm.device import current
from mm.device.cpu import HOST
from mm.optim.eight_bit import MOMENTS, AdamW8bit, empty_state, group_size
from mm.optim.muon import Muon
from mm.parallel.network import Network, Totals
from mm.weights.shards import Shard

LOSS_SCALE = "optimizer.loss_scale"
_FIRST_LOSS_SCALE, _GROWTH_STEPS = 2.0**16, 2000


class Update(NamedTuple):
    """How a step went. The same on every rank."""

    loss: float
    grad_norm: float
    overflow: bool  # skipped only because fp16's loss scale was too high, which mends itself

    @property
    def applied(self) -> bool:
        return math.isfinite(self.loss + self.grad_norm)


class Trainable(Protocol):
    """A `Network`, or a module that a recipe added."""

    @property
    def parameters(self) -> Mapping[str, Tensor]:
        """The weights that train, by their names in a checkpoint."""

    def gradients(self) -> tuple[list[Tensor], Tensor]:
        """This rank's pieces, reduced over the ranks, and the squared norm of the whole."""


class AdamW:
    """For the networks that one loss trains, with a parameter group for each.

    torch's optimizer gets their local tensors, so one fused kernel serves every layout.
    """

    def __init__(
        self, networks: Sequence[Trainable], config: TrainConfig, suffix: str = ""
    ) -> None:
        self.networks = networks
        self.config = config
        self.suffix = suffix
        groups = [{n: Shard.of(w) for n, w in network.parameters.items()} for network in networks]
        self.shards = {name: shard for group in groups for name, shard in group.items()}
        muon = config.optimizer == "muon"
        self._muons = [Muon(n, config) for n in networks if muon and isinstance(n, Network)]
        self._momentum = {name: m for part in self._muons for name, m in part.momentum.items()}
        if muon and self.shards and not self._momentum:
            raise UserError(
                "train.optimizer=muon is for the linear layers of a transformer's blocks, and "
                "this run trains none. Use adamw."
            )
        self._names = [[name for name in group if name not in self._momentum] for group in groups]
        rest = [[self.shards[name] for name in names] for names in self._names]
        self._torch, self._steps = create(rest, config)
        self.updates = torch.zeros((), device=current().torch_device)
        self._scales = config.precision == "fp16"  # whose small gradients would round to zero
        self.loss_scale = self.updates + (_FIRST_LOSS_SCALE if self._scales else 1)

    @property
    def scale(self) -> Tensor:
        """What `forward_backward` must multiply the samples' losses by."""
        return self.loss_scale / self.config.global_batch_size

    def state(self) -> dict[str, Shard]:
        state = {f"optimizer.step{self.suffix}": Shard.of(self.updates)}
        if self._scales:
            state[f"{LOSS_SCALE}{self.suffix}"] = Shard.of(self.loss_scale)
        for name, shard in self.shards.items():
            if name in self._momentum:
                state[f"optimizer.momentum.{name}"] = shard.like(self._momentum[name])
            for kind, tensor in self._torch.state.get(shard.local, {}).items():
                if kind in MOMENTS:
                    state[f"optimizer.{kind}.{name}"] = shard.like(tensor)
                elif kind != "step":  # scales, a few for each row
                    shape = (shard.shape[0], tensor.shape[1])
                    state[f"optimizer.{kind}.{name}"] = Shard(tensor, shape, (shard.offset[0], 0))
        return state

    def step(self, lr: float, totals: Totals) -> Update:
        """Apply the gradients, unless a value is not finite. The host waits once."""
        grads, squares = zip(*(network.gradients() for network in self.networks), strict=True)
        # The weight is the batch size, unless a clip could not be read and had no stand-in.
        loss = totals.value / totals.weight
        scaled_by = self.scale * totals.weight
        grad_norm = torch.stack(squares).sum().sqrt() / scaled_by
        finite = (loss + grad_norm).isfinite()
        skip = (~finite).float()
        excess = (grad_norm / (self.config.max_grad_norm or math.inf)).clamp(min=1)
        named = dict(zip(self.shards, chain(*grads), strict=True))
        for group, names in zip(self._torch.param_groups, self._names, strict=True):
            group["lr"] = lr
            for weight, name in zip(group["params"], names, strict=True):
                weight.grad = named[name]
        overflow = ~finite & loss.isfinite() & (self.loss_scale > 1)
        outcome = torch.stack([loss, grad_norm, overflow.float(), skip, self.updates])
        # An optimizer that counts its steps on the host also decides there whether to skip one.
        outcome = outcome.to(self._steps.device)
        # As GradScaler sets them: the kernel divides by the first, and skips on the second.
        self._torch.grad_scale = excess * scaled_by
        self._torch.found_inf = outcome[3]
        self._steps.copy_(outcome[4])  # torch counts for each weight, and a checkpoint once
        self._torch.step()
        self._torch.zero_grad()
        for weight in (w for network in self.networks for w in network.parameters.values()):
            weight.grad = None
        self.updates += 1 - skip
        if self._scales:
            grow = finite & (self.updates % _GROWTH_STEPS == 0)
            self.loss_scale *= torch.where(grow, 2.0, torch.where(overflow, 0.5, 1.0))
        loss_value, norm_value, overflowed, skipped, _ = outcome.tolist()
        if not skipped:
            for muon in self._muons:
                muon.step(named, self._torch.grad_scale, lr)
        return Update(loss_value, norm_value, bool(overflowed))


def create(groups: Sequence[Sequence[Shard]], config: TrainConfig) -> tuple[Any, Tensor]:
    """The optimizer, and its weights' step counts. Its state exists before the first step, so
    that a checkpoint can be read into it."""
    tensors = [{"params": [shard.local for shard in group]} for group in groups]
    settings = config.model_dump(include={"lr", "betas", "eps", "weight_decay"})
    optimizer: torch.optim.Optimizer
    if small := config.optimizer == "adamw8bit":
        optimizer = AdamW8bit(tensors, settings)
    else:
        kind = _KernelAdamW if current().adamw_kernel() and any(groups) else torch.optim.AdamW
        optimizer = kind(tensors, **settings, fused=True)
    shards = [shard for group in groups for shard in group]
    is_fused = type(optimizer) is torch.optim.AdamW
    steps = torch.zeros(len(shards), device=current().torch_device if is_fused else HOST)
    for shard, step in zip(shards, steps, strict=True):
        moments = empty_state(shard.local, group_size(shard.shape) if small else 0)
        optimizer.state[shard.local] = {"step": step} | moments
    return optimizer, steps


class _KernelAdamW(torch.optim.AdamW):
    """For a device with an update kernel of its own, which takes one weight at a time."""

    grad_scale: Tensor
    found_inf: Tensor

    def step(self, closure: Any = None) -> Any:
        kernel = current().adamw_kernel()
        first = next(iter(self.state.values()))
        skip, done = float(self.found_inf), float(first["step"])
        assert kernel
        if skip:
            return
        for group in self.param_groups:
            powers = [beta**done for beta in group["betas"]]  # from before this step
            scalars = (*powers, group["lr"], group["weight_decay"], *group["betas"], group["eps"])
            for weight in filter(torch.numel, group["params"]):
                out = (weight, *(self.state[weight][name] for name in MOMENTS))
                kernel(*scalars, weight.grad / self.grad_scale, None, False, False, out=out)
