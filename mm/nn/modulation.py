"""Shifts, scales and gates that have one row for each timestep, applied to the tokens.

States are [B, L, D], and a modulation is [B, R, D]. `rows` gives each token's row: [L], or [B, L]
if samples differ. Without `rows`, each row is for L / R tokens in a run, such as a frame's. Nothing
here keeps a modulation for each token until the backward pass.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def gather_rows(x: Tensor, rows: Tensor) -> Tensor:
    """x[:, rows] in fp32; `rows` is [L], or [B, L] for each sample's own.

    The backward pass adds a repeated row's gradients one at a time, and in half precision a sum of
    hundreds stops growing.
    """
    if rows.ndim == 1:
        return x.float().index_select(1, rows)
    picked = x.float().flatten(0, 1).index_select(0, _among_all_samples(rows, x.shape))
    return picked.unflatten(0, rows.shape)


def scale_and_shift(
    normed: Tensor, shift: Tensor, scale: Tensor, rows: Tensor | None = None
) -> Tensor:
    """In the widest of the tensors' types."""
    return _in_runs(_scale_and_shift, (normed,), (shift, scale), rows)


def add_gated(x: Tensor, update: Tensor, gate: Tensor, rows: Tensor | None = None) -> Tensor:
    """Computes in fp32, and returns the type of `x`."""
    return _in_runs(_add_gated, (x, update), (gate,), rows)


def _scale_and_shift(normed: Tensor, shift: Tensor, scale: Tensor, rows: Tensor | None) -> Tensor:
    if rows is None:
        return torch.addcmul(shift, normed, 1 + scale)
    return _add_scaled(gather_rows(shift, rows), normed, 1 + scale.float(), rows)


def _add_gated(x: Tensor, update: Tensor, gate: Tensor, rows: Tensor | None) -> Tensor:
    if rows is not None:
        return _add_scaled(x, update, gate, rows).to(x.dtype)
    if x.dtype == torch.float32:
        return torch.addcmul(x, update.float(), gate)
    return (update * gate.float()).add_(x).to(x.dtype)  # in fp32, with no copy of either state


def _in_runs(
    function: Callable[..., Tensor],
    states: Sequence[Tensor],
    parts: Sequence[Tensor],
    rows: Tensor | None,
) -> Tensor:
    """Gives each run of tokens a dimension of its own, over which its row then broadcasts."""
    if rows is not None or parts[0].ndim != 3 or parts[0].shape[1] in (1, states[0].shape[1]):
        return function(*states, *parts, rows)
    runs = [x.unflatten(1, (parts[0].shape[1], -1)) for x in states]
    return function(*runs, *(part[:, :, None] for part in parts), None).flatten(1, 2)


def _among_all_samples(rows: Tensor, shape: Sequence[int]) -> Tensor:
    """The rows' places once the first two dimensions of this shape are one."""
    starts = torch.arange(shape[0], device=rows.device)[:, None] * shape[1]
    return (starts + rows).flatten()


def _add_scaled(base: Tensor, x: Tensor, factor: Tensor, rows: Tensor) -> Tensor:
    """In fp32. The compiler looks a row up inside the kernel that uses it.

    It gets no addition in place, since it then fails to recompute chunks of the result.
    """
    if torch.compiler.is_compiling():
        return base + x * gather_rows(factor, rows)
    return _ScaledByRow.apply(x, factor, rows).add_(base)


class _ScaledByRow(torch.autograd.Function):
    """Looks the rows up again in the backward pass, where autograd would keep each token's."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, factor, rows)
        return x * gather_rows(factor, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x, factor, rows = ctx.saved_tensors
        x_grad = factor_grad = None
        if ctx.needs_input_grad[0]:
            x_grad = gather_rows(factor, rows).mul_(grad)
        if ctx.needs_input_grad[1]:
            sums = grad.new_zeros(factor.shape).flatten(0, 1)
            sums.index_add_(0, _among_all_samples(rows, factor.shape), (grad * x).flatten(0, 1))
            factor_grad = sums.view(factor.shape)
        return x_grad, factor_grad, None
