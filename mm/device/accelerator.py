"""What CUDA and Ascend share: a caching allocator, streams, and copies beside the computation."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mm.device.base import Device
from mm.device.launch import local_index

# A fixed segment cannot join its neighbours, so clips of several sizes leave holes that add up to
# more than the plan's margin.
EXPANDABLE_SEGMENTS = "expandable_segments:True"


class Accelerator(Device):
    def __init__(self, runtime: Any, name: str) -> None:
        """`runtime` is `torch.cuda`, or a module with the same functions."""
        self._runtime = runtime
        index = local_index(name, runtime.device_count())
        runtime.set_device(index)
        self.torch_device = torch.device(self.type, index)
        self._uploads = runtime.Stream(self.torch_device)
        self._to_host = runtime.Stream(self.torch_device)
        self._from_host = runtime.Stream(self.torch_device)

    def describe(self) -> str:
        return str(self._runtime.get_device_name(self.torch_device))

    def synchronize(self) -> None:
        self._runtime.synchronize(self.torch_device)

    def wait_for_queue(self) -> None:
        self._runtime.current_stream(self.torch_device).synchronize()

    def total_memory(self) -> int:
        """Less what other programs hold, and what libraries hold outside torch's allocator."""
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

    def upload(self, tensor: Tensor) -> Tensor:
        """On a side stream, so the copy overlaps with the work that is already queued."""
        if tensor.device == self.torch_device:
            return tensor
        main = self._runtime.current_stream(self.torch_device)
        with self._runtime.stream(self._uploads):
            copy = tensor.pin_memory().to(self.torch_device, non_blocking=True)
        main.wait_stream(self._uploads)
        copy.record_stream(main)
        return copy

    def pinned_like(self, tensor: Tensor) -> Tensor:
        return torch.empty_like(tensor, device="cpu", pin_memory=True)

    def copy_aside(
        self, targets: Sequence[Tensor], sources: Sequence[Tensor]
    ) -> Callable[[], None]:
        main = self._runtime.current_stream(self.torch_device)
        side = self._to_host if targets[0].is_cpu else self._from_host
        side.wait_stream(main)
        with self._runtime.stream(side):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        return partial(main.wait_event, side.record_event())
