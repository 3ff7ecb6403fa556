"""`train.offload_activations`: what a block's backward pass needs waits on the host."""

from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from mm.device import current
from mm.storage.shards import local
from mm.transforms.wrapping import Forward

_SMALLEST = 1 << 18  # bytes


class _Stashed:
    """A tensor's whole storage, which moves once however many views of it are saved."""

    def __init__(self, tensor: Tensor) -> None:
        count = tensor.untyped_storage().nbytes() // tensor.element_size()
        self._on_host = current().stash(tensor.detach().as_strided((count,), (1,), 0))

    @cached_property
    def on_device(self) -> Tensor:
        return current().unstash(self._on_host)


class _View(NamedTuple):
    """A compiled backward pass needs the very strides that its forward pass saved."""

    storage: _Stashed
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


def _unpack(packed: Tensor | _View) -> Tensor:
    return packed.storage.on_device.as_strided(*packed[1:]) if isinstance(packed, _View) else packed


def offloaded(forward: Forward) -> Forward:
    def run(block: nn.Module, *inputs: Any, **named: Any) -> Any:
        # By storage, since a compiled block saves views of its weights that do not say so.
        weights = {StorageWeakRef(local(w).untyped_storage()) for w in block.parameters()}
        stashed: dict[tuple[StorageWeakRef, torch.dtype, int], _Stashed] = {}

        def pack(tensor: Tensor) -> Tensor | _View:
            if type(tensor) is not Tensor or tensor.nbytes < _SMALLEST:
                return tensor.detach()
            if (storage := StorageWeakRef(tensor.untyped_storage())) in weights:
                return tensor.detach()
            if (key := (storage, tensor.dtype, tensor._version)) not in stashed:
                stashed[key] = _Stashed(tensor)
            return _View(stashed[key], tensor.shape, tensor.stride(), int(tensor.storage_offset()))

        try:
            with torch.autograd.graph.saved_tensors_hooks(pack, _unpack):
                return forward(block, *inputs, **named)
        finally:
            stashed.clear()  # autograd keeps `pack`, and each copy should go once it is used

    return run
