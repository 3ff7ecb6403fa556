"""`train.offload_activations`: what a block's backward pass needs waits on the host.

It leaves while the next block computes, and comes back during that block's backward pass.
"""

from typing import Any, ClassVar, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from mm.device.transfer import HostCopy
from mm.nn.gradients import needs_gradients, trains
from mm.nn.wrapping import Forward
from mm.weights.shards import local

_SMALLEST = 1 << 18  # bytes


class _Stashed:
    """A tensor's whole storage, which moves once however many views of it are saved."""

    def __init__(self, tensor: Tensor) -> None:
        count = tensor.untyped_storage().nbytes() // tensor.element_size()
        whole = tensor.detach().as_strided((count,), (1,), 0)
        self._empty, self._on_host = (count, whole.dtype, whole.device), HostCopy(whole)
        self._on_device: Tensor | None = whole
        self._transfer = self._on_host.take(whole)

    def leave(self) -> None:
        self._transfer.wait()
        self._on_device = None

    def fetch(self) -> Tensor:
        if self._on_device is None:
            count, dtype, device = self._empty
            self._on_device = torch.empty(count, dtype=dtype, device=device)
            self._transfer = self._on_host.give(self._on_device)
        return self._on_device

    def arrived(self) -> Tensor:
        whole = self.fetch()
        self._transfer.wait()
        return whole


# Weak, since each copy should go once it is used.
_Saved = WeakValueDictionary[tuple[StorageWeakRef, torch.dtype, int], _Stashed]


class _Blocks:
    latest: ClassVar[_Saved] = WeakValueDictionary()  # of the last one that ran


class _View(NamedTuple):
    """A compiled backward pass needs the very strides that its forward pass saved."""

    storage: _Stashed
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


def offloaded(forward: Forward) -> Forward:
    def run(block: nn.Module, *inputs: Any, **named: Any) -> Any:
        if not (trains(block) or needs_gradients((inputs, named))):  # No backward pass comes here.
            return forward(block, *inputs, **named)
        # By storage, since a compiled block saves views of its weights that do not say so.
        weights = {StorageWeakRef(local(w).untyped_storage()) for w in block.parameters()}
        before, saved = _Blocks.latest, _Saved()

        def pack(tensor: Tensor) -> Tensor | _View:
            # A small view, such as the text's part of a joint sequence, keeps all of its storage.
            if type(tensor) is not Tensor or tensor.untyped_storage().nbytes() < _SMALLEST:
                return tensor.detach()
            if (storage := StorageWeakRef(tensor.untyped_storage())) in weights:
                return tensor.detach()
            key = (storage, tensor.dtype, tensor._version)
            saved[key] = stashed = saved.get(key) or _Stashed(tensor)
            return _View(stashed, tensor.shape, tensor.stride(), int(tensor.storage_offset()))

        def unpack(packed: Tensor | _View) -> Tensor:
            if not isinstance(packed, _View):
                return packed
            tensor = packed.storage.arrived().as_strided(*packed[1:])
            for stashed in before.values():
                stashed.fetch()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            output = forward(block, *inputs, **named)
        for stashed in before.values():
            stashed.leave()
        _Blocks.latest = saved
        return output

    return run
