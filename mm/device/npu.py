"""Ascend NPUs, through torch-npu. Tested against a double only: it has never run on hardware."""

from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any, ClassVar

import torch
from torch import Tensor

from mm.device.base import Device
from mm.device.launch import local_index


class Npu(Device):
    type = "npu"
    backend = "hccl"
    missing = "torch-npu (the npu extra) is not installed or finds no Ascend device"
    # Compiling needs a separate Triton for Ascend, and the operators below are fused already.
    defaults: ClassVar = Device.defaults | {"compile": False}

    def __init__(self) -> None:
        self._operators = import_module("torch_npu")
        self._runtime = self._operators.npu
        index = local_index("Ascend", self._runtime.device_count())
        self._runtime.set_device(index)
        self.torch_device = torch.device(self.type, index)

    @staticmethod
    def available() -> bool:
        try:
            return bool(find_spec("torch_npu") and import_module("torch_npu").npu.is_available())
        except (ImportError, OSError):  # installed, but without the CANN libraries
            return False

    def describe(self) -> str:
        return str(self._runtime.get_device_name(self.torch_device))

    def synchronize(self) -> None:
        self._runtime.synchronize(self.torch_device)

    def total_memory(self) -> int:
        free, _ = self._runtime.mem_get_info(self.torch_device)
        return int(free + self._runtime.memory_reserved(self.torch_device))

    def peak_memory(self) -> int:
        return int(self._runtime.max_memory_allocated(self.torch_device))

    def reset_peak_memory(self) -> None:
        self._runtime.reset_peak_memory_stats(self.torch_device)

    def release_memory(self) -> None:
        self._runtime.empty_cache()

    def seed(self, value: int) -> None:
        super().seed(value)
        self._runtime.manual_seed(value)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        if mask is not None and mask.is_floating_point():
            return super().attention(q, k, v, mask)
        return self._fused(q.to(v.dtype), k.to(v.dtype), v, mask)[0]

    def _fused(self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None) -> Any:
        return self._operators.npu_fusion_attention(
            q, k, v, q.shape[2], "BSND", atten_mask=_hidden(visible, q), scale=q.shape[3] ** -0.5
        )

    def attention_forward(
        self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        # The scores' maximum and their sum of exponentials are [B, heads, L, 8 repeats].
        out, largest, total, *_ = self._fused(q, k, v, visible)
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
        # With the log-sum-exp in the maximum's place, the exponentials add up to 1.
        largest = lse.transpose(1, 2)[..., None].repeat(1, 1, 1, 8)
        return self._operators.npu_fusion_attention_grad(
            *(q, k, v, grad, q.shape[2], "BSND"),
            atten_mask=_hidden(visible, q),
            softmax_max=largest,
            softmax_sum=torch.ones_like(largest),
            attention_in=out,
            scale_value=q.shape[3] ** -0.5,
        )[:3]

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


def _hidden(visible: Tensor | None, q: Tensor) -> Tensor | None:
    """Ascend's mask is true for the keys to hide, the opposite of torch's, and has every row."""
    return None if visible is None else (~visible).expand(len(q), 1, q.shape[1], -1).contiguous()
