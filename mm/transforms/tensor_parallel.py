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

from mm.device import current
from mm.nn.layers import Norm, RMSNorm
from mm.nn.predictor import ParallelStyle

_collectives = torch.ops._c10d_functional  # unlike dist's, these compile


def parallelize_block(
    block: nn.Module, styles: Mapping[str, ParallelStyle], mesh: DeviceMesh
) -> None:
    for name, style in styles.items():
        layer: Any = block.get_submodule(name)
        if style in ("column", "row"):
            pieces = [name]
            if not isinstance(layer, nn.Linear):  # of a LoRA's factors, the one on the cut side
                factor = "lora_B" if style == "column" else "lora_A"
                adapters = (f"{name}.{factor}.{own}" for own in getattr(layer, factor))
                pieces = [f"{name}.base_layer", *adapters]
            for piece in pieces:
                block.set_submodule(
                    piece, _Linear(block.get_submodule(piece), mesh, style == "column")
                )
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


def _spread(weight: Tensor, mesh: DeviceMesh, dim: int) -> Any:
    spread = distribute_tensor(weight.detach(), mesh, [Shard(dim)], src_data_rank=None)
    return nn.Parameter(spread, weight.requires_grad)


class _Linear(nn.Module):
    def __init__(self, whole: Any, mesh: DeviceMesh, by_outputs: bool) -> None:
        super().__init__()
        self.group, self.by_outputs = mesh.get_group().group_name, by_outputs
        self.weight = _spread(whole.weight, mesh, 0 if by_outputs else 1)
        self.bias = (
            _spread(whole.bias, mesh, 0) if by_outputs and whole.bias is not None else whole.bias
        )

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight.to_local(), self.bias
        if self.by_outputs:
            return F.linear(
                _shared(x, self.group), weight, None if bias is None else bias.to_local()
            )
        total = _AllReduce.apply(F.linear(x, weight), self.group, True, False)
        return total if bias is None else total + bias.to(total.dtype)


class _Gather(nn.Module):
    def __init__(self, mesh: DeviceMesh) -> None:
        super().__init__()
        self.group = mesh.get_group().group_name
        self.ranks = mesh.size()
        self.rank = mesh.get_local_rank()

    def forward(self, x: Tensor) -> Tensor:
        gathered = _collectives.all_gather_into_tensor(
            x.detach()[None].contiguous(), self.ranks, self.group
        )
        parts = list(_collectives.wait_tensor(gathered).unbind())
        parts[self.rank] = x  # every rank has the whole gradient, and takes its own channels'
        return torch.cat(parts, dim=-1)


class _MyHeads(nn.Module):
    def __init__(self, mesh: DeviceMesh) -> None:
        super().__init__()
        self.ranks, self.rank = mesh.size(), mesh.get_local_rank()

    def forward(self, table: Tensor) -> Tensor:
        return table if table.shape[-2] == 1 else table.chunk(self.ranks, -2)[self.rank]


class _HeadNorm(nn.Module):
    """In place of diffusers' RMS norm within each head, whose weight all ranks use."""

    def __init__(self, norm: Any, mesh: DeviceMesh) -> None:
        super().__init__()
        self.eps, self.weight, self.group = norm.eps, norm.weight, mesh.get_group().group_name

    def forward(self, x: Tensor) -> Tensor:
        return current().rms_norm(x, _shared(self.weight, self.group), self.eps)


class _WideNorm(nn.Module):
    """An RMS norm over channels that are spread across the ranks."""

    def __init__(self, norm: RMSNorm, mesh: DeviceMesh) -> None:
        super().__init__()
        self.eps, self.width, self.group = norm.eps, len(norm.weight), mesh.get_group().group_name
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
        ctx.group, ctx.gradients = group, gradients
        return _all_reduce(x, group) if values else x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _all_reduce(grad, ctx.group) if ctx.gradients else grad, None, None, None


def _shared(x: Tensor, group: str) -> Tensor:
    """A value that each rank uses for its own channels, so that its gradients add up."""
    return _AllReduce.apply(x, group, False, True)
