"""What cuDNN's attention needs in order to give right gradients.

Tensors are [B, L, heads, D], and masks are those of `Device.attention`.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_KEY_TILE = 128
_HIDDEN_KEYS = 8

# For the whole process, as torch's setting is. Until a kernel is chosen, torch may pick this one.
in_use = True


def may_compute_gradients(dtype: torch.dtype) -> bool:
    return in_use and torch.is_grad_enabled() and dtype != torch.float32


def with_safe_length(
    k: Tensor, v: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Appends a few hidden keys if the last tile would be exactly half full.

    The backward kernel gives such a tile's other half a score of zero. That overflows for a query
    whose own scores are all far below zero, and its gradient becomes NaN.
    """
    keys = k.shape[1]
    if keys % _KEY_TILE != _KEY_TILE // 2:
        return k, v, mask
    if mask is None:
        mask = k.new_ones(1, 1, 1, keys, dtype=torch.bool)
    hidden = -torch.inf if mask.is_floating_point() else False
    k, v = (F.pad(x, (0, 0, 0, 0, 0, _HIDDEN_KEYS)) for x in (k, v))
    return k, v, F.pad(mask, (0, _HIDDEN_KEYS), value=hidden)


def with_contiguous_gradient(out: Tensor) -> Tensor:
    """torch keeps one plan for all calls with like inputs, and that plan reads every gradient of
    the output in the layout of the first one. So they must all have the same layout."""
    result: Tensor = _ContiguousGradient.apply(out)
    return result


class _ContiguousGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.contiguous()
