"""NVIDIA GPUs. This has never run on one: `ci/gpu.sh` checks it."""

import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from mm.config.schema import TrainConfig
from mm.device import tiled
from mm.device.base import Device, as_bias, heads_first
from mm.device.launch import local_index

_KERNELS = {"flash": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}
_FLEX_BLOCK, _FLEX_WIDTHS = 128, (16, 32, 64, 128, 256)
_kernel_order = ExitStack()  # torch's setting is for the whole process


class Cuda(Device):
    type = "cuda"
    backend = "nccl"
    missing = "torch finds no CUDA device"

    def __init__(self) -> None:
        self.torch_device = torch.device("cuda", local_index("CUDA", torch.cuda.device_count()))
        torch.cuda.set_device(self.torch_device)
        self._bias_wins: dict[tuple[int, ...], bool] = {}
        self._copies, self._to_host, self._from_host = (
            torch.cuda.Stream(self.torch_device) for _ in range(3)
        )

    @staticmethod
    def available() -> bool:
        return torch.cuda.is_available()

    def describe(self) -> str:
        return torch.cuda.get_device_name(self.torch_device)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.torch_device)

    def total_memory(self) -> int:
        """Less what other programs hold, and within any cap on torch's allocator."""
        free, whole = torch.cuda.mem_get_info(self.torch_device)
        cap = whole * torch.cuda.get_per_process_memory_fraction(self.torch_device)
        return int(min(free + torch.cuda.memory_reserved(self.torch_device), cap))

    def peak_memory(self) -> int:
        return torch.cuda.max_memory_allocated(self.torch_device)

    def reset_peak_memory(self) -> None:
        torch.cuda.reset_peak_memory_stats(self.torch_device)

    def release_memory(self) -> None:
        torch.cuda.empty_cache()

    def seed(self, value: int) -> None:
        super().seed(value)
        torch.cuda.manual_seed(value)

    def with_defaults(self, train: TrainConfig) -> TrainConfig:
        if train.precision is None and not torch.cuda.is_bf16_supported(including_emulation=False):
            train = train.model_copy(update={"precision": "fp32"})
        return super().with_defaults(train)

    def configure(self, train: TrainConfig) -> TrainConfig:
        train = super().configure(train)
        tf32 = train.precision != "fp32" if train.tf32 is None else train.tf32
        torch.set_float32_matmul_precision("high" if tf32 else "highest")
        torch.backends.cudnn.allow_tf32 = tf32
        return train

    def upload(self, tensor: Tensor) -> Tensor:
        """On a side stream, so the copy overlaps with the work that is already queued."""
        if tensor.device == self.torch_device:
            return tensor
        main = torch.cuda.current_stream(self.torch_device)
        with torch.cuda.stream(self._copies):
            copy = tensor.pin_memory().to(self.torch_device, non_blocking=True)
        main.wait_stream(self._copies)
        copy.record_stream(main)
        return copy

    def pinned_like(self, tensor: Tensor) -> Tensor:
        return torch.empty_like(tensor, device="cpu", pin_memory=True)

    def copy_aside(
        self, targets: Sequence[Tensor], sources: Sequence[Tensor]
    ) -> Callable[[], None]:
        main = torch.cuda.current_stream(self.torch_device)
        side = self._to_host if targets[0].is_cpu else self._from_host
        side.wait_stream(main)
        with torch.cuda.stream(side):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        return partial(main.wait_event, side.record_event())

    def capture(self, module: nn.Module, examples: tuple[Tensor, ...]) -> Callable[..., Any]:
        graphed: Any = torch.cuda.make_graphed_callables(module, examples, allow_unused_input=True)
        return graphed

    def attention_forward(
        self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        aten, tensors = torch.ops.aten, heads_first(q, k, v)
        if self._has_flash(q, visible):
            out, lse, *_ = aten._scaled_dot_product_flash_attention(*tensors)
        else:
            bias = _aligned_bias(visible, q)
            out, lse, *_ = aten._scaled_dot_product_efficient_attention(*tensors, bias, True)
        return out.transpose(1, 2), lse[..., : q.shape[1]].transpose(1, 2)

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
        aten, tensors = torch.ops.aten, heads_first(grad.contiguous(), q, k, v, out.contiguous())
        lse, seed = lse.transpose(1, 2).contiguous(), torch.zeros((), dtype=torch.int64)
        if self._has_flash(q, visible):
            rest = (None, None, q.shape[1], k.shape[1], 0.0, False, seed, seed)
            grads = aten._scaled_dot_product_flash_attention_backward(*tensors, lse, *rest)
        else:  # this kernel reads the log-sum-exp in rows of a multiple of 32
            lse, wanted = F.pad(lse, (0, -q.shape[1] % 32)), [True, True, True, False]
            grads = aten._scaled_dot_product_efficient_attention_backward(
                *tensors[:4], _aligned_bias(visible, q), tensors[4], lse, seed, seed, 0.0, wanted
            )
        return heads_first(*grads[:3])

    def _has_flash(self, q: Tensor, visible: Tensor | None) -> bool:
        recent = torch.cuda.get_device_capability(self.torch_device) >= (8, 0)
        return recent and visible is None and q.dtype != torch.float32

    def tile_attention(
        self, q: Tensor, k: Tensor, v: Tensor, chosen: Tensor, visible: Tensor | None
    ) -> Tensor:
        if q.shape[2] and q.shape[3] % _FLEX_BLOCK == 0 and q.shape[4] in _FLEX_WIDTHS:
            return tiled.block_sparse(q, k, v, chosen, visible)
        return super().tile_attention(q, k, v, chosen, visible)

    def choose_attention(self, query: Sequence[int], dtype: torch.dtype) -> str:
        seconds = {}
        _kernel_order.close()
        for name, kernel in _KERNELS.items():
            # A kernel that cannot take this card, shape or dtype warns, and then raises.
            with (
                suppress(RuntimeError),
                warnings.catch_warnings(action="ignore"),
                sdpa_kernel(kernel),
            ):
                seconds[name] = self._attention_seconds(query, query[1], dtype, biased=False)
        if not seconds:
            return ""
        best = min(seconds, key=seconds.__getitem__)
        order = [_KERNELS[best], SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
        kernels = list(dict.fromkeys([*order, SDPBackend.MATH]))
        _kernel_order.enter_context(sdpa_kernel(kernels, set_priority=True))
        return best

    def bias_is_faster(self, query: Sequence[int], keys: int, all_keys: int) -> bool:
        """A bias rules out the flash kernel, so fewer keys do not always win.

        Measuring waits for the device, so one answer serves all short captions, and one all long.
        """
        keys = all_keys // 4 if 2 * keys <= all_keys else all_keys
        if (case := (*query, keys, all_keys)) not in self._bias_wins:
            mixed = torch.is_autocast_enabled("cuda")
            dtype = torch.get_autocast_dtype("cuda") if mixed else torch.float32
            folded = self._attention_seconds(query, max(keys, 1), dtype, biased=True)
            self._bias_wins[case] = folded < self._attention_seconds(query, all_keys, dtype, False)
        return self._bias_wins[case]

    def _attention_seconds(
        self, query: Sequence[int], keys: int, dtype: torch.dtype, biased: bool
    ) -> float:
        training = torch.is_grad_enabled()
        q = torch.ones(*query, dtype=dtype, device=self.torch_device, requires_grad=training)
        k = q.new_ones(query[0], keys, *query[2:], requires_grad=training)
        bias = q.new_zeros(1, 1, 1, keys) if biased else None
        seconds = []
        for _ in range(4):
            self.synchronize()
            start = time.perf_counter()
            out = self.attention(q, k, k, bias)
            if training:
                torch.autograd.grad(out, (q, k), out.detach())
            self.synchronize()
            seconds.append(time.perf_counter() - start)
        return min(seconds)


def _aligned_bias(visible: Tensor | None, q: Tensor) -> Tensor | None:
    """The memory-efficient kernel takes [B, heads, L, keys], with rows that start aligned."""
    if (bias := as_bias(visible, q.dtype)) is None:
        return None
    keys = bias.shape[3]
    return F.pad(bias, (0, -keys % 16))[..., :keys].expand(len(q), q.shape[2], q.shape[1], -1)
