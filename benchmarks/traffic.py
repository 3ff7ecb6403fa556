"""Counts the FLOPs of a card's kernels and the bytes that they move, eager or compiled.

A kernel is taken to read each of its inputs once and to write each of its outputs once. So a
compiled kernel that uses only a part of a tensor is charged for all of it.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from math import prod
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

aten = torch.ops.aten
_FORMULAS = flop_registry | {aten.addmm_: flop_registry[aten.addmm]}
_NO_KERNEL = ("_unsafe_view", "_reinterpret_tensor", "record_stream", "set_", "resize_")
_FIRST_IS_NOT_READ = ("copy_", "fill_", "zero_", "_like", "new_")
_ON_THE_CARD = torch.DispatchKeySet(torch.DispatchKey.CUDA)
_COMPOSITES = (aten.linear, aten.matmul, aten.to)
_GATHERS = (aten.embedding, aten.gather, aten.index, aten.index_select)


class Traffic(TorchDispatchMode):
    """Products are matrix products, convolutions and attention."""

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0
        self.product_bytes = 0
        self.other_bytes = Counter[str]()  # by kernel

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """So that compiled blocks run their kernels, and do not fall back to eager operators."""
        return True

    @contextmanager
    def counting(self) -> Iterator[None]:
        run = CachingAutotuner.run

        def counted(kernel: CachingAutotuner, *args: Any, **kwargs: Any) -> Any:
            self._count_compiled(kernel, args)
            return run(kernel, *args, **kwargs)

        with patch.object(CachingAutotuner, "run", counted), self:
            yield

    def _count_compiled(self, kernel: CachingAutotuner, args: Sequence[Any]) -> None:
        named = zip(kernel.triton_meta["signature"], args, strict=False)
        moved = _bytes(args) + _bytes(arg for name, arg in named if name.startswith("in_out_"))
        self.other_bytes[kernel.inductor_meta["kernel_name"]] += moved

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if operator.namespace == "mm":  # Our own operators are counted by what they call.
            with self:
                return operator.redispatch(_ON_THE_CARD, *args, **kwargs)
        if operator.overloadpacket in _COMPOSITES:  # Inside our operators, these come whole.
            with self:
                return operator.decompose(*args, **kwargs)
        result = operator(*args, **kwargs)
        kind = operator.overloadpacket
        name = kind.__name__
        if operator.is_view or torch.Tag.inplace_view in operator.tags or "empty" in name:
            return result
        if name in _NO_KERNEL:
            return result
        moved = _moved(operator, args, kwargs, result)
        if kind not in _FORMULAS:
            self.other_bytes[name] += moved
            return result
        inputs = {key: value for key, value in kwargs.items() if key != "out"}
        self.flops += _FORMULAS[kind](*args, **inputs, out_val=result)
        self.product_bytes += moved
        # torch first copies a summand of the result's size into the result, unless it is the same.
        copies = kind is aten.addmm and args[0].data_ptr() != result.data_ptr()
        if copies and _bytes([args[0]]) == _bytes([result]):
            self.other_bytes["addmm's copy"] += 2 * _bytes([result])
        return result


def _moved(operator: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> int:
    kind = operator.overloadpacket
    read = [*args, *(value for key, value in kwargs.items() if key != "out")]
    written = _bytes([result])
    if result is None:  # An operator on lists of tensors changes them in place.
        declared = zip(operator._schema.arguments, args, strict=False)
        written = _bytes(arg for it, arg in declared if it.alias_info and it.alias_info.is_write)
    if kind in _GATHERS:
        return min(_bytes(read[:1]), written) + _bytes(read[1:]) + written
    name = kind.__name__
    if name.startswith(_FIRST_IS_NOT_READ) or name.endswith(_FIRST_IS_NOT_READ):
        read = read[1:]
    return _bytes(read) + written


def _bytes(values: Iterable[Any]) -> int:
    """Of the distinct tensors on the card. A broadcast value counts once."""
    tensors = {id(x): x for x in tree_leaves(list(values)) if isinstance(x, Tensor) and x.is_cuda}
    return sum(
        x.element_size() * prod(n for n, step in zip(x.shape, x.stride(), strict=True) if step)
        for x in tensors.values()
    )
