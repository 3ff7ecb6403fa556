"""Tensor parallelism: each block's declared plan, with its weights as DTensors.

Activations stay plain tensors, since DTensor's operators do not compile for varying lengths.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

from mm.common.errors import UserError
from mm.device import current
from mm.nn.block import ParallelStyle
from mm.nn.layers import Norm, RMSNorm
from mm.transforms.context_parallel import all_to_all
from mm.transforms.lora_parts import Split

_collectives = torch.ops._c10d_functional  # unlike dist's, these compile


def parallelize_block(
    block: nn.Module, styles: Mapping[str, ParallelStyle], mesh: DeviceMesh
) -> None:
    for name, style in styles.items():
        layer: Any = block.get_submodule(name)
        if style in ("column", "gated_column", "row"):
            for piece in _matrices(name, layer, "lora_A" if style == "row" else "lora_B"):
                block.set_submodule(piece, _Linear(block.get_submodule(piece), mesh, style, name))
        elif style == "head_count":
            layer.heads //= mesh.size()
        elif style == "head_norm" and not isinstance(layer, Norm):
            block.set_submodule(name, _HeadNorm(layer, mesh))
        elif style == "head_norm":
            layer.share = partial(_shared, group=mesh.get_group().group_name)
        elif style == "wide_norm":
            block.set_submodule(name, _WideNorm(layer, mesh))
        else:
            block.set_submodule(name, _Gather(mesh) if style == "gather" else _MyHeads(mesh))


def _matrices(name: str, layer: nn.Module, factor: str) -> list[str]:
    """The linear layers to cut. With a LoRA, those are the base and the factors on the cut side.

    A LoKr has no such factors.
    """
    if isinstance(layer, nn.Linear):
        return [name]
    adapters = (f"{name}.{factor}.{adapter}" for adapter in getattr(layer, factor, ()))
    return [f"{name}.base_layer", *adapters]


def _spread(weight: Tensor, mesh: DeviceMesh, dim: int) -> Any:
    spread = distribute_tensor(weight.detach(), mesh, [Shard(dim)], src_data_rank=None)
    return nn.Parameter(spread, weight.requires_grad)


class _Linear(nn.Module, Split):
    def __init__(self, whole: Any, mesh: DeviceMesh, style: ParallelStyle, name: str) -> None:
        super().__init__()
        self.style = style
        self.mesh = mesh
        self.group = mesh.get_group().group_name
        self.ranks = mesh.size()
        self.rank = mesh.get_local_rank()
        dim = 1 if style == "row" else 0
        if (width := whole.weight.shape[dim]) % self.ranks:
            raise UserError(f"parallel.tp={self.ranks} must divide the {width} channels of {name}.")
        self.weight = _spread(whole.weight, mesh, dim)
        self.bias = whole.bias
        if style != "row" and whole.bias is not None:
            self.bias = _spread(whole.bias, mesh, 0)

    def forward(self, x: Tensor) -> Tensor:
        if self.style == "row":
            total = _AllReduce.apply(F.linear(x, self.weight.to_local()), self.group, True, False)
            return total if self.bias is None else total + self.bias.to(total.dtype)
        bias = None if self.bias is None else self.my_rows(self.bias)
        return F.linear(_shared(x, self.group), self.my_rows(self.weight), bias)

    def cut_alike(self, whole: nn.Module, name: str) -> nn.Module:
        """Another linear layer, which then takes or gives the same channels as this one."""
        return _Linear(whole, self.mesh, self.style, name)

    def around(self, whole: nn.Module) -> nn.Module:
        """A layer that takes and gives this rank's channels, though `whole` computes them all."""
        if self.style == "row":
            return nn.Sequential(_Gather(self.mesh), whole)
        return nn.Sequential(
            whole, _MyChannels(self.mesh, 2 if self.style == "gated_column" else 1)
        )

    def my_columns(self, stored: Any) -> Tensor:
        return stored.to_local() if self.style == "row" else stored

    def over_inputs(self, partial: Tensor) -> Tensor:
        return _all_reduce(partial, self.group) if self.style == "row" else partial

    def all_inputs(self, x: Tensor) -> Tensor:
        return _gathered(x, self.group, self.ranks, self.rank) if self.style == "row" else x

    def for_my_outputs(self, whole: Tensor) -> Tensor:
        return whole if self.style == "row" else _shared(whole, self.group)

    def my_outputs(self, whole: Tensor) -> Tensor:
        if self.style == "row":
            return whole
        return _my_channels(whole, 2 if self.style == "gated_column" else 1, self.ranks, self.rank)

    def my_rows(self, stored: Any) -> Tensor:
        """A gated layer is stored in consecutive rows like any other, so that its shards are plain
        slices. To run, ranks trade halves of those, and each gets some values with their gates."""
        if self.style == "row":
            return stored
        rows = stored.to_local()
        if self.style != "gated_column":
            return rows
        half = len(rows) // 2
        # Of the 2n halves, rank r holds 2r and 2r + 1, and needs r and n + r.
        receivers = (2 * self.rank % self.ranks, (2 * self.rank + 1) % self.ranks)
        senders = (self.rank // 2, (self.ranks + self.rank) // 2)
        if receivers[0] > receivers[1]:
            rows = rows.roll(half, 0)
        receive, send = (
            [half if rank in peers else 0 for rank in range(self.ranks)]
            for peers in (senders, receivers)
        )
        return all_to_all(rows, receive, send, self.group)


class _Gather(nn.Module):
    def __init__(self, mesh: DeviceMesh) -> None:
        super().__init__()
        self.group = mesh.get_group().group_name
        self.ranks = mesh.size()
        self.rank = mesh.get_local_rank()

    def forward(self, x: Tensor) -> Tensor:
        return _gathered(x, self.group, self.ranks, self.rank)


def _gathered(x: Tensor, group: str, ranks: int, rank: int) -> Tensor:
    gathered = _collectives.all_gather_into_tensor(x.detach()[None].contiguous(), ranks, group)
    parts = list(_collectives.wait_tensor(gathered).unbind())
    parts[rank] = x  # every rank has the whole gradient, and takes its own channels'
    return torch.cat(parts, dim=-1)


class _MyChannels(nn.Module):
    """This rank's share of each of so many equal parts, such as the values and the gates."""

    def __init__(self, mesh: DeviceMesh, parts: int) -> None:
        super().__init__()
        self.parts = parts
        self.ranks = mesh.size()
        self.rank = mesh.get_local_rank()

    def forward(self, x: Tensor) -> Tensor:
        return _my_channels(x, self.parts, self.ranks, self.rank)


def _my_channels(x: Tensor, parts: int, ranks: int, rank: int) -> Tensor:
    return x.unflatten(-1, (parts, ranks, -1))[..., rank, :].flatten(-2).contiguous()


class _MyHeads(nn.Module):
    def __init__(self, mesh: DeviceMesh) -> None:
        super().__init__()
        self.ranks = mesh.size()
        self.rank = mesh.get_local_rank()

    def forward(self, table: Tensor) -> Tensor:
        return table if table.shape[-2] == 1 else table.chunk(self.ranks, -2)[self.rank]


class _HeadNorm(nn.Module):
    """In place of diffusers' RMS norm within each head, whose weight all ranks use."""

    def __init__(self, norm: Any, mesh: DeviceMesh) -> None:
        super().__init__()
        self.eps = norm.eps
        self.weight = norm.weight
        self.group = mesh.get_group().group_name

    def forward(self, x: Tensor) -> Tensor:
        return current().rms_norm(x, _shared(self.weight, self.group), self.eps)


class _WideNorm(nn.Module):
    """An RMS norm over channels that are spread across the ranks."""

    def __init__(self, norm: RMSNorm, mesh: DeviceMesh) -> None:
        super().__init__()
        self.eps = norm.eps
        self.width = len(norm.weight)
        self.group = mesh.get_group().group_name
        self.weight = _spread(norm.weight, mesh, 0)

    def forward(self, x: Tensor) -> Tensor:
        squares = _AllReduce.apply(x.float().square().sum(-1, keepdim=True), self.group, True, True)
        normed = x * torch.rsqrt(squares / self.width + self.eps)
        return (normed * self.weight.to_local()).to(x.dtype)


def _all_reduce(x: Tensor, group: str) -> Tensor:
    return _collectives.wait_tensor(_collectives.all_reduce(x.contiguous(), "sum", group))


class _AllReduce(torch.autograd.Function):
    """Adds up the ranks' values, their gradients, or both."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: str, values: bool, gradients: bool) -> Tensor:
        ctx.group = group
        ctx.gradients = gradients
        return _all_reduce(x, group) if values else x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _all_reduce(grad, ctx.group) if ctx.gradients else grad, None, None, None


def _shared(x: Tensor, group: str) -> Tensor:
    """A value that each rank uses for its own channels, so that its gradients add up."""
    return _AllReduce.apply(x, group, False, True)
