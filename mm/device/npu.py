"""Ascend NPUs, through torch-npu. Tested against a double only: it has never run on hardware."""

from collections.abc import Callable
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
        batch, queries, heads, width = q.shape
        # Ascend's mask is true for the keys to hide, the opposite of torch's, and has every row.
        hide = None if mask is None else (~mask).expand(batch, 1, queries, -1).contiguous()
        return self._operators.npu_fusion_attention(
            q.to(v.dtype), k.to(v.dtype), v, heads, "BSND", atten_mask=hide, scale=width**-0.5
        )[0]

    def is_attention(self, operator: Any) -> bool:
        return "npu_fusion_attention" in str(operator) or super().is_attention(operator)

    def bias_is_faster(self, query: Any, keys: int, all_keys: int) -> bool:
        return False  # repeated keys keep the fused kernel

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._operators.npu_rms_norm(x, weight.to(x.dtype), eps)[0]

    def rotary(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        # The kernel limits samples times heads, and takes one table for all heads.
        if x.shape[0] * x.shape[2] >= 1000 or cos.shape[1] > 1:
            return super().rotary(x, cos, sin)
        cos, sin = (torch.stack([t, t], dim=-1).flatten(-2)[None] for t in (cos, sin))
        return self._operators.npu_rotary_mul(x.float(), cos, sin, "interleave").to(x.dtype)

    def adamw_kernel(self) -> Callable[..., Any]:
        return self._operators.npu_apply_adam_w
