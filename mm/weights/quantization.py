"""Quantised matrices, each as one int8 tensor [rows, bytes a row] that holds its scales too.

So any run of rows is a matrix again, which is all that sharding and fused layers need, and no cast
to a run's precision can round a scale.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_SCALE_BYTES = 4  # fp32
_NF4_GROUP = 64
# The bytes of a GGUF block that hold fp16 factors. In the other types those are the first two.
_GGML_FACTORS = {
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), slice(4)),
    **dict.fromkeys(("Q3_K", "Q6_K"), slice(-2, None)),
    "Q2_K": slice(-4, None),
}


@dataclass(frozen=True)
class Format(ABC):
    name: str

    @abstractmethod
    def row_bytes(self, columns: int) -> int: ...

    @abstractmethod
    def pack(self, matrix: Tensor) -> Tensor: ...

    @abstractmethod
    def unpack(self, packed: Tensor, dtype: torch.dtype) -> Tensor:
        """It may have spare columns at the end, where a row does not fill its last group."""

    def is_finite(self, packed: Tensor) -> bool:
        return bool(self.unpack(packed, torch.float32).isfinite().all())


def _with_scales(codes: Tensor, scales: Tensor) -> Tensor:
    return torch.cat([codes.view(torch.int8), scales.float().contiguous().view(torch.int8)], dim=1)


def _scales(packed: Tensor, count: int) -> Tensor:
    tail = packed[:, -_SCALE_BYTES * count :].flatten().clone()  # a copy is aligned for fp32
    return tail.view(torch.float32).view(-1, count)


def _largest(values: Tensor) -> Tensor:
    return values.abs().amax(-1, keepdim=True).clamp(min=1e-30)


@dataclass(frozen=True)
class RowScaled(Format):
    """A byte for each value, and a scale for each row."""

    values: torch.dtype

    def row_bytes(self, columns: int) -> int:
        return columns + _SCALE_BYTES

    def join(self, values: Tensor, scale: Tensor) -> Tensor:
        """From values of this type already, and one scale or one for each row. It is exact."""
        return _with_scales(values, scale.reshape(-1, 1).expand(len(values), 1))

    def pack(self, matrix: Tensor) -> Tensor:
        floats = self.values.is_floating_point
        limit = torch.finfo(self.values).max if floats else torch.iinfo(self.values).max
        scale = _largest(matrix).float() / limit
        scaled = (matrix / scale).clamp_(-limit, limit)
        return self.join((scaled if floats else scaled.round_()).to(self.values), scale)

    def unpack(self, packed: Tensor, dtype: torch.dtype) -> Tensor:
        # Every precision holds these values exactly, so only the product rounds.
        return packed[:, :-_SCALE_BYTES].view(self.values).to(dtype).mul_(_scales(packed, 1))

    def is_finite(self, packed: Tensor) -> bool:
        # Below the sign bit, a float's codes rise with its magnitude, and end in those not finite.
        largest = (packed[:, :-_SCALE_BYTES] & 0x7F).max().view(self.values).float()
        return bool(largest.isfinite() and _scales(packed, 1).isfinite().all())


def _normal_levels() -> np.ndarray:
    """QLoRA's 16: evenly spaced quantiles of a normal distribution, on each side of a zero."""
    outermost = 1 - (1 / 30 + 1 / 32) / 2
    quantile = np.vectorize(NormalDist().inv_cdf)
    below, above = (quantile(np.linspace(0.5, outermost, count)) for count in (8, 9))
    return np.concatenate([-below[:0:-1], above]) / above[-1]


_NF4_LEVELS = torch.tensor(_normal_levels(), dtype=torch.float32)


@cache
def _level_pairs(device: torch.device, dtype: torch.dtype) -> Tensor:
    """[256, 2], by byte. Kept, since an upload would make each layer wait for the device."""
    with torch.inference_mode(False):
        return torch.cartesian_prod(_NF4_LEVELS, _NF4_LEVELS).to(device, dtype)


@dataclass(frozen=True)
class NormalFloat4(Format):
    """Half a byte for each value, and a scale for each group of 64."""

    def row_bytes(self, columns: int) -> int:
        return -(-columns // _NF4_GROUP) * (_NF4_GROUP // 2 + _SCALE_BYTES)

    def pack(self, matrix: Tensor) -> Tensor:
        groups = F.pad(matrix, (0, -matrix.shape[1] % _NF4_GROUP)).unflatten(1, (-1, _NF4_GROUP))
        scales = _largest(groups).float()
        edges = (_NF4_LEVELS[1:] + _NF4_LEVELS[:-1]) / 2
        codes = torch.bucketize(groups / scales, edges.to(matrix.device), out_int32=True)
        codes = codes.flatten(1).to(torch.uint8)
        return _with_scales(codes[:, ::2] * 16 + codes[:, 1::2], scales.flatten(1))

    def unpack(self, packed: Tensor, dtype: torch.dtype) -> Tensor:
        groups = packed.shape[1] // self.row_bytes(_NF4_GROUP)
        codes = packed[:, : groups * _NF4_GROUP // 2].view(torch.uint8).int()
        levels = F.embedding(codes, _level_pairs(packed.device, dtype))
        return (
            levels.view(-1, groups, _NF4_GROUP).mul_(_scales(packed, groups)[..., None]).flatten(1)
        )


@cache
def _constant(values: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(values, device=device, dtype=dtype)


class _KeptConstants(TorchFunctionMode):
    """diffusers' decoders upload their shifts and levels in each call, and each upload waits for
    the device. Inside this, they get the same tensors again."""

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function is torch.tensor and kwargs and kwargs.keys() == {"device", "dtype"}:
            return _constant(tuple(args[0]), **kwargs)
        return function(*args, **(kwargs or {}))


@dataclass(frozen=True)
class Ggml(Format):
    """The blocks of a GGUF file as they are, which diffusers decodes on any device."""

    values: int  # in a block
    size: int  # its bytes

    def row_bytes(self, columns: int) -> int:
        return columns // self.values * self.size

    def pack(self, matrix: Tensor) -> Tensor:
        raise NotImplementedError(f"{self.name} only comes from files")

    def unpack(self, packed: Tensor, dtype: torch.dtype) -> Tensor:
        from diffusers.quantizers.gguf.utils import dequantize_functions
        from gguf import GGMLQuantizationType

        decode = dequantize_functions[GGMLQuantizationType[self.name]]
        blocks = packed.view(torch.uint8).reshape(-1, self.size)
        with nullcontext() if packed.is_cpu else _KeptConstants():
            values = decode(blocks, self.values, self.size)
        return values.reshape(len(packed), -1).to(dtype)

    def is_finite(self, packed: Tensor) -> bool:
        """All else in a block is integers, so nothing is decoded."""
        factors = packed.reshape(-1, self.size)[:, _GGML_FACTORS.get(self.name, slice(2))]
        return bool(factors.flatten().clone().view(torch.float16).isfinite().all())


FP8 = RowScaled("fp8", torch.float8_e4m3fn)
FP8_E5M2 = RowScaled("fp8_e5m2", torch.float8_e5m2)
INT8 = RowScaled("int8", torch.int8)
FORMATS: dict[str, Format] = {
    kind.name: kind for kind in (INT8, FP8, FP8_E5M2, NormalFloat4("nf4"))
}


@cache
def format_named(name: str) -> Format:
    """One of `FORMATS`, or a GGUF type such as Q4_K. Raises KeyError if it cannot be decoded."""
    if name in FORMATS:
        return FORMATS[name]
    from diffusers.quantizers.gguf.utils import dequantize_functions
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

    if (kind := GGMLQuantizationType[name]) not in dequantize_functions:
        raise KeyError(name)
    return Ggml(name, *GGML_QUANT_SIZES[kind])
