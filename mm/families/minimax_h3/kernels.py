"""A block's operations on each token, written so that the compiler fuses them both ways.

Autograd would take a lookup back by scattering, and slices by joining them. Either is a kernel of
its own, with tensors as large as the states between it and its neighbours.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mm.nn.layers import Rotary


def whole_head_tables(cos: Tensor, sin: Tensor, head_dim: int) -> Rotary:
    """From each pair's angle to each channel's factors, for itself and for its partner."""
    still = (0, head_dim - 2 * cos.shape[-1])
    cos, sin = torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)
    return Rotary(F.pad(cos, still, value=1), F.pad(sin, still))


def rotate(heads: Tensor, tables: Rotary, pairs: int) -> Tensor:
    """Channel i turns with channel i + pairs. The channels after those do not turn."""
    cos, sin = (table.to(heads.dtype) for table in tables)
    return _Rotate.apply(heads, cos, sin, pairs)


def _turned(heads: Tensor, cos: Tensor, sin: Tensor, pairs: int) -> Tensor:
    """Partners are looked up in runs of channels, which a CPU loads as vectors."""
    run = math.gcd(pairs, heads.shape[-1])
    runs = heads.unflatten(-1, (-1, run))
    order = (torch.arange(runs.shape[-2], device=heads.device) + pairs // run) % (2 * pairs // run)
    return torch.addcmul(heads * cos, runs.index_select(-2, order).flatten(-2), sin)


class _Rotate(torch.autograd.Function):
    """The gradient turns by the opposite angle."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor, pairs: int) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.pairs = pairs
        return _turned(heads, cos, sin, pairs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        cos, sin = ctx.saved_tensors
        return _turned(grad, cos, -sin, ctx.pairs), None, None, None


def by_token(table: Tensor, rows: Tensor) -> Tensor:
    """table[rows]."""
    return _ByToken.apply(table, rows) if table.requires_grad else F.embedding(rows, table)


class _ByToken(torch.autograd.Function):
    """The backward pass of indexing would add up a row's gradients one at a time, and in half
    precision such a sum stops growing. A matrix product adds them in fp32."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(table, rows)
        return F.embedding(rows, table)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        table, rows = ctx.saved_tensors
        chosen = torch.arange(len(table), device=rows.device)[:, None] == rows.flatten()
        return chosen.to(grad.dtype) @ grad.flatten(0, -2), None
