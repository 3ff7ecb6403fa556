"""Nested tensors and plain values as one tensor, for a single message between ranks.

The bytes are copied, not converted, so bf16 states and fp32 targets both arrive exactly. A
gradient travels back in the same layout. Nothing may do arithmetic on a packed tensor.
"""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mm.device import current

CARRIER = torch.float32  # autograd and Megatron both need a floating type
_ALIGN = 16
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
Spec = tuple[list[int], str, bool]  # shape, dtype, whether it takes a gradient


def pack(tree: Any) -> Tensor:
    """[1, 1, N]. Sequences come back as tuples, and mappings as dicts."""
    tensors: list[Tensor] = []

    def outline(node: Any) -> Any:
        if isinstance(node, Tensor):
            tensors.append(node)
            return {"tensor": len(tensors) - 1}
        if isinstance(node, Mapping):
            return {"named": {name: outline(child) for name, child in node.items()}}
        return [outline(child) for child in node] if isinstance(node, list | tuple) else node

    shape = outline(tree)
    specs = [(list(t.shape), str(t.dtype), t.requires_grad) for t in tensors]
    text = json.dumps([shape, specs]).encode()
    header = bytearray(len(text).to_bytes(_ALIGN, "little") + text.ljust(_aligned(len(text))))
    on_device = current().upload(torch.frombuffer(header, dtype=torch.uint8))
    return _Pack.apply(on_device, specs, *tensors)


def unpack(packed: Tensor) -> Any:
    raw = _bytes(packed.detach())
    length = int.from_bytes(bytes(raw[:_ALIGN].tolist()), "little")
    shape, specs = json.loads(bytes(raw[_ALIGN : _ALIGN + length].tolist()))
    tensors = _Unpack.apply(packed, _ALIGN + _aligned(length), specs) if specs else ()

    def rebuild(node: Any) -> Any:
        if isinstance(node, dict) and "named" in node:
            return {name: rebuild(child) for name, child in node["named"].items()}
        if isinstance(node, dict):
            return tensors[node["tensor"]]
        return tuple(rebuild(child) for child in node) if isinstance(node, list) else node

    return rebuild(shape)


def _aligned(size: int) -> int:
    return -(-size // _ALIGN) * _ALIGN


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).view(torch.uint8)


def _views(raw: Tensor, start: int, specs: Sequence[Spec]) -> list[Tensor]:
    views = []
    for shape, name, _ in specs:
        size = math.prod(shape) * _DTYPES[name].itemsize
        views.append(raw[start : start + size].view(_DTYPES[name]).view(shape))
        start += _aligned(size)
    return views


def _join(start: int, specs: Sequence[Spec], tensors: Sequence[Tensor | None]) -> Tensor:
    size = sum(_aligned(math.prod(shape) * _DTYPES[name].itemsize) for shape, name, _ in specs)
    words = (start + size) // CARRIER.itemsize
    packed = torch.zeros(1, 1, words, dtype=CARRIER, device=current().torch_device)
    for view, tensor in zip(_views(_bytes(packed), start, specs), tensors, strict=True):
        if tensor is not None:
            view.copy_(tensor)
    return packed


class _Pack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, header: Tensor, specs: list[Spec], *tensors: Tensor) -> Tensor:
        ctx.start, ctx.specs = len(header), specs
        packed = _join(len(header), specs, tensors)
        _bytes(packed)[: len(header)] = header
        return packed

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        views = zip(_views(_bytes(grad), ctx.start, ctx.specs), ctx.specs, strict=True)
        return None, None, *(view if spec[2] else None for view, spec in views)


class _Unpack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, packed: Tensor, start: int, specs: list[Spec]) -> tuple[Tensor, ...]:
        ctx.start, ctx.specs = start, specs
        ctx.set_materialize_grads(False)
        tensors = tuple(view.clone() for view in _views(_bytes(packed), start, specs))
        ctx.mark_non_differentiable(*(t for t, s in zip(tensors, specs, strict=True) if not s[2]))
        return tensors

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor, None, None]:
        return _join(ctx.start, ctx.specs, grads), None, None
