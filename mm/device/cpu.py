"""The host's processor."""

import ctypes
import math
import re
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor

from mm.config.schema import TrainConfig
from mm.device import compilers, openmp
from mm.device.base import Device, as_bias, heads_first
from mm.device.launch import launched_size

HOST = torch.device("cpu")
_M_MMAP_THRESHOLD = -3
_MOST_PIECES = 8


class Cpu(Device):
    type = "cpu"
    backend = "gloo"
    accelerator = False
    prefers_channels_last = True
    defaults: ClassVar = {"precision": "fp32", "compile": False, "recompute": "none"}
    torch_device = HOST

    def __init__(self) -> None:
        self._threads = torch.get_num_threads()

    @staticmethod
    def available() -> bool:
        return True

    @staticmethod
    def unused_gpu() -> str | None:
        """Why a GPU that the machine seems to have is not the device, as a clause."""
        if sys.platform == "darwin":
            return "mm does not use a Mac's GPU"
        if torch.version.cuda is None and shutil.which("nvidia-smi"):
            return "this torch is built without CUDA. For the card, install its CUDA build"
        return None

    def describe(self) -> str:
        return f"CPU, {torch.get_num_threads()} thread(s)"

    def compile_obstacle(self) -> str | None:
        return compilers.cpp_obstacle()

    def configure(self, train: TrainConfig) -> TrainConfig:
        openmp.share_cores()
        if launched_size() > 1 or train.memory_gb:
            # glibc's heap never gives back the holes between the tensors that stay, which would
            # cost more memory than sharding or recompute saves.
            _call_glibc("mallopt", _M_MMAP_THRESHOLD, 1 << 20)
        return super().configure(train)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        """The backward kernel gives each thread whole heads. Where that would leave threads idle,
        pieces of the queries go in as further samples."""
        batch, length, heads, _ = q.shape
        pieces = min(self._threads // math.gcd(heads, self._threads), _MOST_PIECES)
        if pieces == 1 or batch > 1 or mask is not None or not torch.is_grad_enabled():
            return super().attention(q, k, v, mask)
        rows = length // pieces + 1  # always some padding, so that every length compiles alike
        q = F.pad(q, (0, 0, 0, 0, 0, pieces * rows - length)).reshape(pieces, rows, heads, -1)
        k, v = (x.expand(pieces, -1, -1, -1) for x in (k, v))
        return super().attention(q, k, v).flatten(0, 1)[None, :length]

    def attention_forward(
        self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        out, lse = kernel(*heads_first(q, k, v), attn_mask=as_bias(visible, q.dtype))
        return out.transpose(1, 2), lse.transpose(1, 2)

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
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        tensors = heads_first(grad, q, k, v, out, lse)
        return heads_first(*kernel(*tensors, 0.0, False, attn_mask=as_bias(visible, q.dtype)))

    def gelu(self, x: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            return super().gelu(x)
        # The same function: once fused, an exponential is far cheaper here than a tanh.
        return x * torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))

    def synchronize(self) -> None:
        """Operators on the host finish before they return."""

    def peak_memory(self) -> int:
        if sys.platform == "win32":
            return int(psutil.Process().memory_info().peak_wset)
        with suppress(OSError):
            if found := re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text()):
                return int(found[1]) * 1024
        import resource

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak if sys.platform == "darwin" else peak * 1024

    def reset_peak_memory(self) -> None:
        if sys.platform == "linux":
            with suppress(OSError):
                Path("/proc/self/clear_refs").write_text("5")

    def release_memory(self) -> None:
        _call_glibc("malloc_trim", 0)


def _call_glibc(function: str, *arguments: int) -> None:
    """Where the C library is another one, nothing happens."""
    if sys.platform == "linux":
        with suppress(OSError, AttributeError):
            getattr(ctypes.CDLL(None), function)(*arguments)
