"""Counting the memory of real code, by running it on tensors that have shapes and no values."""

import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mm.device.meta import AnyDevice, standing_in
from mm.nn.layers import forget_tables


class LiveBytes(TorchDispatchMode):
    """Counts the tensors that operators make inside it, under the `label` of the moment."""

    def __init__(self, on_host: bool = False) -> None:
        """A convolution on the host works on copies of its tensors, in a layout of its own."""
        super().__init__()
        self._on_host = on_host
        self.label = ""
        self.by_label = Counter[str]()
        self.peak = 0

    @property
    def now(self) -> int:
        return self.by_label.total()

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = operator(*args, **(kwargs or {}))
        if made := _storages(result):
            for key in made.keys() - _storages((args, kwargs)).keys():  # A view makes no storage.
                size = made[key].nbytes()
                self.by_label[self.label] += size
                weakref.finalize(made[key], self.by_label.subtract, {self.label: size})
            workspace = 0
            if self._on_host and operator is torch.ops.aten.convolution.default:
                workspace = args[1].nbytes + max(args[0].nbytes, result.nbytes)
            self.peak = max(self.peak, self.now + workspace)
        return result


def _storages(tree: Any) -> dict[int, Any]:
    found = (leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, Tensor))
    return {id(storage): storage for storage in found}


@contextmanager
def shapes_only() -> Iterator[None]:
    """Unlike the meta device, fake CPU tensors have autocast and fused attention."""
    forget_tables()
    try:
        with standing_in(AnyDevice()), FakeTensorMode(allow_non_fake_inputs=True):
            yield
    finally:
        forget_tables()
