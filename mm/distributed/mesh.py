"""This rank's place in a layout, and its process groups."""

import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from mm.common.errors import UserError
from mm.device import current
from mm.distributed.groups import my_group, take_buffers
from mm.distributed.layout import Layout
from mm.distributed.packing import CARRIER, pack, unpack

_AXES = ("pp", "replicate", "shard", "cp", "tp")  # from slowest to fastest changing
_SAMPLE_AXES = ("pp", "cp", "tp")


class Mesh:
    """The busiest axes come last, so their ranks share a machine. Context-parallel ranks also
    shard the weights, so the device mesh has shard and cp as one dimension."""

    def __init__(self, layout: Layout, timeout_seconds: float) -> None:
        self.layout, self._timeout = layout, timedelta(seconds=timeout_seconds)
        self.distributed = layout.ranks > 1 or layout.megatron or layout.uses_fsdp
        sizes = (layout.pp_size, layout.replicate, layout.shard, layout.cp_size, layout.tp_size)
        self._ranks = torch.arange(layout.ranks).view(sizes)
        rank = dist.get_rank() if layout.ranks > 1 else 0
        place = (self._ranks.flatten(1, 2) == rank).nonzero()[0]
        self.pp_rank, self.dp_rank, self.cp_rank, self.tp_rank = place.tolist()
        if not self.distributed:
            return
        if not dist.is_initialized():  # Megatron wants groups even for one process
            if sys.platform == "win32":
                raise UserError("parallel.mode=megatron needs Linux. Remove that key.")
            dist.init_process_group(current().backend, store=dist.HashStore(), rank=0, world_size=1)
        if layout.ranks > 1:
            take_buffers(dist.group.WORLD)
        axes = (("pp",), ("replicate",), ("shard", "cp"), ("tp",))
        self.devices = DeviceMesh.from_group(
            [self.group_along(*names) for names in axes],
            current().type,
            self._ranks.flatten(2, 3),
            mesh_dim_names=tuple(names[0] for names in axes),
        )
        self.cp_group = self.group_along("cp")

    def group_along(self, *names: str) -> dist.ProcessGroup:
        """Collective. This rank's group, of those that differ only along these axes."""
        dims = [_AXES.index(name) for name in names]
        others = [dim for dim in range(len(_AXES)) if dim not in dims]
        members = self._ranks.permute(*others, *dims).flatten(len(others)).flatten(0, -2)
        group = my_group("-".join(names), members.tolist(), self._timeout)
        # These ranks also send to each other directly, through buffers for each pair.
        take_buffers(group, pairwise=names in (("pp",), ("cp",), _SAMPLE_AXES))
        return group

    def sample_group(self) -> dist.ProcessGroup:
        """Collective. The ranks that work on the same samples as this one."""
        return self.group_along(*_SAMPLE_AXES)

    def sum(self, values: Tensor) -> Tensor:
        """Collective, over all ranks, and in place."""
        if self.layout.ranks > 1:
            dist.all_reduce(values)
        return values

    def sum_within_stage(self, values: Tensor) -> Tensor:
        """Collective, and in place: over the ranks that run the same blocks on the same samples."""
        if self.layout.cp_size > 1:
            dist.all_reduce(values, group=self.cp_group)
        if self.layout.tp_size > 1:
            dist.all_reduce(values, group=self.devices.get_group("tp"))
        return values

    def all_sharers(self, holds: bool) -> bool:
        """Collective: whether it holds on all data-parallel ranks that shard the same weights."""
        if self.layout.shard == 1:
            return holds
        flag = current().upload(torch.tensor(int(holds)))
        dist.all_reduce(flag, dist.ReduceOp.MIN, self.devices.get_group("shard"))
        return bool(flag)

    def from_stage(self, pp_rank: int, tree: Any) -> Any:
        """Collective: what that pipeline rank passes, on every rank of its pipeline."""
        if self.layout.pp_size == 1:
            return tree
        group, device = self.devices.get_group("pp"), current().torch_device
        packed = pack(tree).flatten() if pp_rank == self.pp_rank else None
        size = current().upload(torch.tensor(0 if packed is None else len(packed)))
        dist.broadcast(size, group=group, group_src=pp_rank)
        packed = torch.empty(int(size), dtype=CARRIER, device=device) if packed is None else packed
        dist.broadcast(packed, group=group, group_src=pp_rank)
        return tree if pp_rank == self.pp_rank else unpack(packed)
