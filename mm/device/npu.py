"""Ascend NPUs, through torch-npu. Tested against a double only: it has never run on hardware."""

import os
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from mm.device.accelerator import EXPANDABLE_SEGMENTS, Accelerator

_SINK_CHANNELS = 16  # The kernel is fastest on widths that are multiples of this.
_SINK = 56.0  # Over those channels it lowers a product by 50,176, which fp16 still holds.


class Npu(Accelerator):
    type = "npu"
    backend = "hccl"
    missing = "torch-npu (the npu extra) is not installed or finds no Ascend device"
    # Compiling needs a separate Triton for Ascend, and the operators below are fused already.
    defaults: ClassVar = Accelerator.defaults | {"compile": False}

    def __init__(self) -> None:
        if not os.environ.get("PYTORCH_ALLOC_CONF"):
            os.environ.setdefault("PYTORCH_NPU_ALLOC_CONF", EXPANDABLE_SEGMENTS)
        self._operators = import_module("torch_npu")
        super().__init__(self._operators.npu, "Ascend")

    @staticmethod
    def available() -> bool:
        try:
            return bool(find_spec("torch_npu") and import_module("torch_npu").npu.is_available())
        except (ImportError, OSError):  # installed, but without the CANN libraries
            return False

    def attention(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        if mask is not None and mask.is_floating_point():
            return super().attention(q, k, v, mask)
        return self._fused(q.to(v.dtype), k.to(v.dtype), v, mask)[0]

    def _fused(self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None) -> Sequence[Tensor]:
        _, _, heads, width = q.shape
        out, largest, total, *_ = self._operators.npu_fusion_attention(
            *_hiding(visible, q, k, v), heads, "BSND", scale=width**-0.5
        )
        return out[..., :width], largest, total

    def attention_forward(
        self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        # The scores' maximum and their sum of exponentials are [B, heads, L, 8 repeats].
        out, largest, total = self._fused(q, k, v, visible)
        return out, (largest[..., 0] + total[..., 0].log()).transpose(1, 2)

    def attention_backward(
        self,
        grad: Tensor,
        out: Tensor,
        lse: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        visible: Tensor | None = None,
    ) -> Sequence[Tensor]:
        _, _, heads, width = q.shape
        *inputs, out = _hiding(visible, q, k, v, grad, out)
        # With the log-sum-exp in the maximum's place, the exponentials add up to 1.
        largest = lse.transpose(1, 2)[..., None].repeat(1, 1, 1, 8)
        grads = self._operators.npu_fusion_attention_grad(
            *(*inputs, heads, "BSND"),
            softmax_max=largest,
            softmax_sum=torch.ones_like(largest),
            attention_in=out,
            scale_value=width**-0.5,
        )
        return [x[..., :width] for x in grads[:3]]

    def is_attention(self, operator: Any) -> bool:
        return "npu_fusion_attention" in str(operator) or super().is_attention(operator)

    def bias_is_faster(self, query: Any, keys: int, all_keys: int) -> bool:
        return False  # repeated keys keep the fused kernel

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._operators.npu_rms_norm(x, weight.to(x.dtype), eps)[0]

    def rotary(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        # The kernel limits samples times heads, and takes one table for all of them.
        if x.shape[0] * x.shape[2] >= 1000 or cos.ndim > 3 or cos.shape[1] > 1:
            return super().rotary(x, cos, sin)
        cos, sin = (torch.stack([t, t], dim=-1).flatten(-2)[None] for t in (cos, sin))
        return self._operators.npu_rotary_mul(x.float(), cos, sin, "interleave").to(x.dtype)

    def adamw_kernel(self) -> Callable[..., Any]:
        return self._operators.npu_apply_adam_w


def _hiding(visible: Tensor | None, q: Tensor, k: Tensor, *others: Tensor) -> list[Tensor]:
    """The tensors with further channels, whose product sinks the scores of hidden keys.

    The kernel's own mask has a row for each query: 13 GiB a sample at HunyuanVideo's size.
    """
    if visible is None:
        return [q, k, *others]
    hidden = torch.where(visible[:, 0, 0, :, None, None], 0.0, -_SINK).to(k.dtype)
    return [
        F.pad(q, (0, _SINK_CHANNELS), value=_SINK),
        torch.cat([k, hidden.expand(*k.shape[:3], _SINK_CHANNELS)], dim=3),
        *(F.pad(other, (0, _SINK_CHANNELS)) for other in others),
    ]
