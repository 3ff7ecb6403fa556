"""NVIDIA GPUs."""

import logging
import os
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from mm.config.schema import TrainConfig
from mm.device import compilers, cuda_attention, cudnn, newer_flash, sage, tiled
from mm.device.accelerator import EXPANDABLE_SEGMENTS, Accelerator
from mm.device.base import Recorder, as_bias
from mm.device.packages import NOT_INSTALLED, failure

log = logging.getLogger(__name__)

_KERNELS = {"flash": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}
_FLEX_BLOCK, _FLEX_WIDTHS = 128, (16, 32, 64, 128, 256)
_FLEX_SHARED_BYTES = 131 * 1024  # What flex_attention's three stages need. An RTX card has 101 KB.
_FLEX_NARROW_BYTES = 256  # On such a card, two stages fit for a head of up to this size.
_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")
_MOST_PINNED = 0.4  # of the host's memory, on Windows, which refuses to pin more than about half
_kernel_order = ExitStack()  # torch's setting is for the whole process


class Cuda(Accelerator):
    type = "cuda"
    backend = "nccl"
    missing = "torch finds no CUDA device"
    prefers_channels_last = True

    def __init__(self) -> None:
        # torch has no expandable segments on Windows.
        if sys.platform != "win32" and not any(map(os.environ.get, _ALLOCATOR_VARIABLES)):
            torch._C._accelerator_setAllocatorSettings(EXPANDABLE_SEGMENTS)
        # NCCL then takes its buffers when a group starts, before the memory budget is read.
        os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
        super().__init__(torch.cuda, "CUDA")
        card = torch.cuda.get_device_properties(self.torch_device)
        self._major = card.major
        self._is_ampere_or_later = card.major >= 8
        # Builds for Windows may lack this kernel.
        self._has_flash = card.major >= 8 and torch.backends.cuda.is_flash_attention_available()
        self._too_old_for_triton = card.major < 7
        shared_bytes = getattr(card, "shared_memory_per_block_optin", _FLEX_SHARED_BYTES)
        self._little_shared_memory = shared_bytes < _FLEX_SHARED_BYTES
        self._compiles = self.compile_obstacle() is None
        # In recent versions of torch, some eager operators are Triton kernels too.
        if not self._compiles and (native := getattr(torch.backends, "python_native", None)):
            native.triton.enabled = False
        self._bias_wins: dict[tuple[int, ...], bool] = {}

    @staticmethod
    def available() -> bool:
        return torch.cuda.is_available()

    def compile_obstacle(self) -> str | None:
        if self._too_old_for_triton:
            return "this card is too old for Triton"
        return compilers.triton_obstacle()

    def total_memory(self) -> int:
        """Within any cap on torch's allocator."""
        _, whole = torch.cuda.mem_get_info(self.torch_device)
        cap = whole * torch.cuda.get_per_process_memory_fraction(self.torch_device)
        return min(super().total_memory(), int(cap))

    def with_defaults(self, train: TrainConfig) -> TrainConfig:
        if train.precision is None and not torch.cuda.is_bf16_supported(including_emulation=False):
            train = train.model_copy(update={"precision": "fp32"})
        return super().with_defaults(train)

    def configure(self, train: TrainConfig) -> TrainConfig:
        train = super().configure(train)
        tf32 = train.precision != "fp32" if train.tf32 is None else train.tf32
        torch.set_float32_matmul_precision("high" if tf32 else "highest")
        torch.backends.cudnn.allow_tf32 = tf32
        if train.compile:
            cuda_attention.compile_for_any_length()
        return train

    def pinned_like(self, tensor: Tensor) -> Tensor:
        """Past Windows' limit it is ordinary memory, whose copies are slower and as correct."""
        if sys.platform == "win32":
            pinned = torch.cuda.host_memory_stats().get("active_bytes.current", 0)
            if pinned + tensor.nbytes > _MOST_PINNED * psutil.virtual_memory().total:
                return torch.empty_like(tensor, device="cpu")
        return super().pinned_like(tensor)

    def recorder(self) -> Recorder:
        return _GraphRecorder(self.torch_device)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        """The kernel wants the mask's rows to start at multiples of 8, and torch compiles one
        graph for lengths that give that and one for the others. So they always get some padding."""
        trains_with_cudnn = cudnn.may_compute_gradients(v.dtype)
        if trains_with_cudnn:
            k, v, mask = cudnn.with_safe_length(k, v, mask)
        is_for_sage = self._uses_sage and sage.suits(q, k, v, mask)
        if mask is not None and torch.compiler.is_compiling() and not is_for_sage:
            bias = mask.to(v.dtype) if mask.is_floating_point() else as_bias(mask, v.dtype)
            assert bias is not None
            mask = F.pad(bias, (0, _spare(k.shape[1])))[..., : k.shape[1]]
        out = super().attention(q, k, v, mask)
        return cudnn.with_contiguous_gradient(out) if trains_with_cudnn else out

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """The kernel adds up in fp32 by itself. CUDA's autocast would also return fp32, which
        doubles the states of a model that goes on in the type that it is given."""
        with self.autocast(torch.float32):
            return super().rms_norm(x, weight, eps)

    def attention_forward(
        self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return cuda_attention.forward(q, k, v, visible, self._has_flash)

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
        return cuda_attention.backward(grad, out, lse, (q, k, v), visible, self._has_flash)

    def tile_attention(
        self, q: Tensor, k: Tensor, v: Tensor, chosen: Tensor, visible: Tensor | None
    ) -> Tensor:
        if not self._suits_flex(q):
            return super().tile_attention(q, k, v, chosen, visible)
        options = {"fwd_num_stages": 2} if self._little_shared_memory else {}
        return tiled.block_sparse(q, k, v, chosen, visible, options)

    def _suits_flex(self, q: Tensor) -> bool:
        _, _, tiles, size, width = q.shape
        if self._little_shared_memory and width * q.element_size() > _FLEX_NARROW_BYTES:
            return False
        has_kernels = self._compiles and self._is_ampere_or_later
        return has_kernels and tiles > 0 and size % _FLEX_BLOCK == 0 and width in _FLEX_WIDTHS

    def choose_attention(self, query: Sequence[int], dtype: torch.dtype, calls: float = 1) -> str:
        seconds = {}
        _kernel_order.close()
        newer_flash.use("")
        cudnn.in_use = False
        for name, kernel in _KERNELS.items():
            # A kernel that cannot take this card, shape or dtype warns, and then raises.
            with (
                suppress(RuntimeError),
                warnings.catch_warnings(action="ignore"),
                sdpa_kernel(kernel),
            ):
                seconds[name] = self._seconds_with_planning(query, dtype, calls)
        if "flash" in seconds:  # Newer versions take its place, and so only what it takes.
            seconds |= self._newer_flash_seconds(query, dtype, calls)
        best = min(seconds, key=seconds.__getitem__, default="flash")
        newer_flash.use(best)
        cudnn.in_use = best == "cuDNN"
        first = _KERNELS.get(best, SDPBackend.FLASH_ATTENTION)
        order = [first, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
        kernels = list(dict.fromkeys([*order, SDPBackend.MATH]))
        _kernel_order.enter_context(sdpa_kernel(kernels, set_priority=True))
        return best if seconds else ""

    def _newer_flash_seconds(
        self, query: Sequence[int], dtype: torch.dtype, calls: float
    ) -> dict[str, float]:
        seconds = {}
        for name in newer_flash.VERSIONS:
            obstacle = newer_flash.obstacle(name, self, self._major, query[3], dtype)
            if not obstacle:
                newer_flash.use(name)
                try:
                    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
                        seconds[name] = self._seconds_with_planning(query, dtype, calls)
                except Exception as error:  # It may fail only at full size, with any error.
                    obstacle = failure(error, newer_flash.VERSIONS[name].module)
            if obstacle not in (None, NOT_INSTALLED, newer_flash.OTHER_CARD):
                log.warning("Going on without %s, since %s.", name, obstacle)
        return seconds

    def optional_kernels(self) -> dict[str, str | None]:
        usual = 128, torch.bfloat16
        found = {
            name: newer_flash.obstacle(name, self, self._major, *usual)
            for name in newer_flash.VERSIONS
        }
        return found | {"SageAttention": self.sage_obstacle(*usual)}

    def sage_obstacle(self, width: int, dtype: torch.dtype) -> str | None:
        return sage.obstacle(self.torch_device, width, dtype)

    def _seconds_with_planning(
        self, query: Sequence[int], dtype: torch.dtype, calls: float
    ) -> float:
        """cuDNN builds a plan for each new length. The first one also loads the library, so it is
        a second length that shows the cost."""
        usual = min(self._attention_seconds(query, query[1], dtype))
        (with_plan,) = self._attention_seconds(query, query[1] + 8, dtype, repeats=1)
        return usual + max(0.0, with_plan - usual) / calls

    def bias_is_faster(self, query: Sequence[int], keys: int, all_keys: int) -> bool:
        """A bias rules out the flash kernel, so fewer keys do not always win.

        One answer, for a caption of usual length, serves every clip and caption. Measuring waits
        for the device, and another answer would compile the blocks again.
        """
        if (case := (*query[2:], all_keys)) not in self._bias_wins:
            mixed = torch.is_autocast_enabled("cuda")
            dtype = torch.get_autocast_dtype("cuda") if mixed else torch.float32
            folded = self._attention_seconds(query, max(all_keys // 4, 1), dtype, biased=True)
            whole = self._attention_seconds(query, all_keys, dtype)
            self._bias_wins[case] = min(folded) < min(whole)
        return self._bias_wins[case]

    def _attention_seconds(
        self,
        query: Sequence[int],
        keys: int,
        dtype: torch.dtype,
        biased: bool = False,
        repeats: int = 4,
    ) -> list[float]:
        training = torch.is_grad_enabled()
        q = torch.ones(*query, dtype=dtype, device=self.torch_device, requires_grad=training)
        k = q.new_ones(query[0], keys, *query[2:], requires_grad=training)
        bias = q.new_zeros(1, 1, 1, keys) if biased else None
        seconds = []
        for _ in range(repeats):
            self.synchronize()
            start = time.perf_counter()
            out = self.attention(q, k, k, bias)
            if training:
                torch.autograd.grad(out, (q, k), out.detach())
            self.synchronize()
            seconds.append(time.perf_counter() - start)
        return seconds


def _spare(length: int) -> int:
    return 8 * (length // 8 + 1) - length


class _GraphRecorder:
    """CUDA graphs that share one pool of memory."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def warm_up(self, work: Callable[[], Any]) -> None:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            work()
        torch.cuda.current_stream().wait_stream(self._stream)

    def record(self, work: Callable[[], Any]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        # Only this thread is held to the rules of a capture, since a checkpoint may be saving.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            work()
        return graph.replay
