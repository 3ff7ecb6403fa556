"""CUDA's attention kernels, called directly since torch's own function hides the log-sum-exp.

Tensors are [B, L, heads, D], as in `Device.attention_forward` and `attention_backward`.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from mm.device.base import as_bias, heads_first

aten = torch.ops.aten

_WIDTH_MULTIPLE = 8
_WIDEST_FLASH = 192  # Its backward pass takes wider heads only on cards with more shared memory.


def forward(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, has_flash: bool
) -> tuple[Tensor, Tensor]:
    _, length, _, width = q.shape
    tensors, scale = _for_kernel(q, k, v), width**-0.5
    if has_flash and _suits_flash(q, visible):
        out, lse, *_ = aten._scaled_dot_product_flash_attention(*tensors, scale=scale)
    else:
        bias = _aligned_bias(visible, q)
        out, lse, *_ = aten._scaled_dot_product_efficient_attention(
            *tensors, bias, True, scale=scale
        )
    return out[..., :width].transpose(1, 2), lse[..., :length].transpose(1, 2)


def backward(
    grad: Tensor,
    out: Tensor,
    lse: Tensor,
    qkv: Sequence[Tensor],
    visible: Tensor | None,
    has_flash: bool,
) -> Sequence[Tensor]:
    q, k, v = qkv
    _, length, _, width = q.shape
    *inputs, out = _for_kernel(grad.contiguous(), q, k, v, out.contiguous())
    lse, scale = lse.transpose(1, 2).contiguous(), width**-0.5
    seed = torch.zeros((), dtype=torch.int64)
    if has_flash and _suits_flash(q, visible):
        rest = (None, None, length, k.shape[1], 0.0, False, seed, seed)
        grads = aten._scaled_dot_product_flash_attention_backward(
            *inputs, out, lse, *rest, scale=scale
        )
    else:
        # NVIDIA's kernel reads the log-sum-exp in rows of a multiple of 32, and AMD's as it is.
        if not torch.version.hip:
            lse = F.pad(lse, (0, -length % 32))
        bias, wanted = _aligned_bias(visible, q), [True, True, True, False]
        grads = aten._scaled_dot_product_efficient_attention_backward(
            *inputs, bias, out, lse, seed, seed, 0.0, wanted, scale=scale
        )
    return heads_first(*(x[..., :width] for x in grads[:3]))


def compile_for_any_length() -> None:
    """Inductor asks whether the log-sum-exp's rows start at multiples of 8, and compiles a graph
    for each answer. These two kernels take either, so they get their inputs as they do eagerly."""
    from torch._inductor.lowering import add_layout_constraint, constrain_to_fx_strides

    for kernel in (
        aten._scaled_dot_product_flash_attention_backward,
        aten._scaled_dot_product_cudnn_attention_backward,
    ):
        add_layout_constraint(kernel.default, constrain_to_fx_strides)


def _suits_flash(q: Tensor, visible: Tensor | None) -> bool:
    return visible is None and q.dtype != torch.float32 and q.shape[3] <= _WIDEST_FLASH


def _for_kernel(*tensors: Tensor) -> list[Tensor]:
    """Heads first, and widened with zeros, which change no score."""
    spare = -tensors[0].shape[3] % _WIDTH_MULTIPLE
    return heads_first(*(F.pad(x, (0, spare)) if spare else x for x in tensors))


def _aligned_bias(visible: Tensor | None, q: Tensor) -> Tensor | None:
    """The memory-efficient kernel takes [B, heads, L, keys], with rows that start aligned."""
    if (bias := as_bias(visible, q.dtype)) is None:
        return None
    keys = bias.shape[3]
    return F.pad(bias, (0, -keys % 16))[..., :keys].expand(len(q), q.shape[2], q.shape[1], -1)
