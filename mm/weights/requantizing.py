"""Quantising a changed matrix again, with the scales and the random rounding of ComfyUI."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mm.weights.quantization import (
    INT8,
    BlockScaled,
    Format,
    MxFloat8,
    NvFloat4,
    Rotated,
    RowScaled,
    unpack_column_scales,
)

_FP8 = torch.float8_e4m3fn
_FP4_LARGEST = 6.0
_FP4_EDGES = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)  # between its magnitudes
_FP4_DITHER = 1.25  # of a step
_MANTISSA_BITS = 23  # of fp32
_MANTISSA = (1 << _MANTISSA_BITS) - 1
_MOST_DRAWS = 1_048_573  # a prime, so that no two rows get the same ones
_TINY = 1e-30


def can_requantize(format: Format) -> bool:
    """A weight in any other format stays as it is, and is patched each time that it is decoded."""
    return isinstance(format, RowScaled | Rotated | BlockScaled)


def requantize(
    values: Tensor, before: Tensor, format: Format, generator: torch.Generator
) -> Tensor:
    """Pack `values`, which take the place of the packed matrix `before`.

    They are scaled in their own dtype. Rows that shared a scale share one again.
    """
    if isinstance(format, BlockScaled):
        blocks = F.pad(values, (0, -values.shape[1] % format.block))
        blocks = blocks.unflatten(1, (-1, format.block))
        if isinstance(format, NvFloat4):
            return _nvfp4(blocks, format, generator)
        assert isinstance(format, MxFloat8)
        return _mxfp8(blocks, format, generator)
    if isinstance(format, Rotated):
        values = format.rotate(values)
        return _int8(values, values.abs().amax(1, keepdim=True).float(), generator)
    if format == INT8:
        return _int8(values, _largest(values, before), generator)
    assert isinstance(format, RowScaled)
    if (_old_scales(before) == 1).all():  # plain fp8, which has no scale
        scales = torch.ones(1, device=values.device)
    else:
        smallest = 1 / torch.finfo(values.dtype).max  # The scale's inverse must fit the dtype.
        scales = (_largest(values, before) / torch.finfo(format.values).max).clamp(min=smallest)
        values = values * (1 / scales).to(values.dtype)
    return format.join(_to_fp8(values, format.values, generator), scales)


def _old_scales(packed: Tensor) -> Tensor:
    """Each row's, on the host. These formats end a row with it."""
    return unpack_column_scales(packed[:, -4:].cpu())


def _largest(values: Tensor, before: Tensor) -> Tensor:
    """For each row, the largest magnitude in all rows that shared its scale: [rows, 1] in fp32."""
    groups = _old_scales(before).unique(return_inverse=True)[1]
    by_row = values.abs().amax(1).float().cpu()
    by_group = torch.zeros_like(by_row).scatter_reduce(0, groups, by_row, "amax")
    return by_group[groups, None].to(values.device)


def _uniform(like: Tensor, generator: torch.Generator) -> Tensor:
    """Drawn on the host, so that every device rounds alike. A large matrix repeats the draws."""
    count = like.numel()
    draws = torch.rand(min(count, _MOST_DRAWS), generator=generator, device=generator.device)
    return draws.to(like.device).repeat(-(-count // len(draws)))[:count].view(like.shape)


def _power_of_two_below(magnitudes: Tensor) -> Tensor:
    """For fp32 values. Clearing the mantissa is exact, and a logarithm is not."""
    return (magnitudes.view(torch.int32) >> _MANTISSA_BITS << _MANTISSA_BITS).view(torch.float32)


def _to_fp8(values: Tensor, kind: torch.dtype, generator: torch.Generator) -> Tensor:
    """Each goes to one of its two neighbours, and is right on average."""
    limits = torch.finfo(kind)
    values = values.float()
    steps = _power_of_two_below(values.abs().clamp(min=limits.smallest_normal)) * limits.eps
    rounded = (values / steps + _uniform(values, generator)).floor() * steps
    return rounded.clamp(limits.min, limits.max).to(kind)


def _int8(values: Tensor, largest: Tensor, generator: torch.Generator) -> Tensor:
    scales = (largest / 127).clamp(min=_TINY)
    codes = (values.float() / scales + _uniform(values, generator)).floor()
    return INT8.join(codes.clamp(-128, 127).to(torch.int8), scales)


def _nvfp4(blocks: Tensor, format: NvFloat4, generator: torch.Generator) -> Tensor:
    most = torch.finfo(_FP8).max
    blocks = blocks.float()
    scale = (blocks.abs().amax() / (most * _FP4_LARGEST)).clamp(min=_TINY)
    block_scales = (blocks.abs().amax(2) / _FP4_LARGEST / scale).clamp(max=most).to(_FP8)
    values = (blocks / (scale * block_scales.float()[..., None])).nan_to_num().flatten(1)
    steps = _power_of_two_below(values.abs().clamp(0.5, 4)) / 2
    dithered = (values + (_uniform(values, generator) - 0.5) * steps * _FP4_DITHER).abs()
    # From 7 up, ComfyUI's mantissa overflows, which leaves a 4.
    dithered = torch.where(dithered >= 7, 4.0, dithered)
    codes = torch.bucketize(dithered, torch.tensor(_FP4_EDGES).to(values.device), out_int32=True)
    codes = torch.where(values < 0, codes + 8, codes).to(torch.uint8)
    return format.join(codes[:, ::2] * 16 + codes[:, 1::2], block_scales.view(torch.uint8), scale)


def _mxfp8(blocks: Tensor, format: MxFloat8, generator: torch.Generator) -> Tensor:
    blocks = blocks.float()
    needed = (blocks.abs().amax(2) / torch.finfo(_FP8).max).clamp(min=_TINY)
    exponents = (needed.view(torch.int32) + _MANTISSA) >> _MANTISSA_BITS  # rounded up
    scales = (exponents << _MANTISSA_BITS).view(torch.float32)
    codes = _to_fp8(blocks / scales[..., None], _FP8, generator).flatten(1)
    one = torch.ones(1, device=blocks.device)
    return format.join(codes.view(torch.uint8), exponents.to(torch.uint8), one)
