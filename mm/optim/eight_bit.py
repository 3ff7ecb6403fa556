"""AdamW whose two moments take a byte a weight each.

Scales belong to groups within a row. Sharding never cuts a row, so the state is the same on every
layout, and a checkpoint holds it as it is.
"""

import math
from typing import Any

import torch
from torch import Tensor

MOMENTS = ("exp_avg", "exp_avg_sq")
_GROUP = 256
_SMALLEST_GROUP = 4  # below which the scales would take more than the codes
_SMALLEST = 4096  # weights in a tensor
# Codes are even in a root of the value, which keeps small values apart: its degree, and their type.
_CODES = {"exp_avg": (2, torch.int8), "exp_avg_sq": (4, torch.uint8)}
_GOLDEN = (math.sqrt(5) - 1) / 2


def group_size(shape: tuple[int, ...]) -> int:
    """0 for a tensor whose moments stay in fp32."""
    if len(shape) < 2 or math.prod(shape) < _SMALLEST:
        return 0
    size = next(size for size in range(_GROUP, 0, -1) if math.prod(shape[1:]) % size == 0)
    return size if size >= _SMALLEST_GROUP else 0


def state_bytes(shape: tuple[int, ...]) -> float:
    group = group_size(shape)
    return 2 * math.prod(shape) * (1 + 4 / group if group else 4)


def empty_state(weight: Tensor, group: int) -> dict[str, Tensor]:
    if not group:
        return {name: torch.zeros_like(weight) for name in MOMENTS}
    scales = (len(weight), math.prod(weight.shape[1:]) // group)
    state = {name: torch.zeros_like(weight, dtype=_CODES[name][1]) for name in MOMENTS}
    return state | {f"{name}_scale": weight.new_zeros(scales) for name in MOMENTS}


def _decoded(state: dict[str, Tensor], name: str) -> Tensor:
    if (scales := state.get(f"{name}_scale")) is None:
        return state[name]
    root, dtype = _CODES[name]
    levels = state[name].reshape(*scales.shape, -1) / torch.iinfo(dtype).max
    return (levels.pow(root).copysign_(levels) * scales[..., None]).view(state[name].shape)


def _encode(state: dict[str, Tensor], name: str, values: Tensor, dither: float) -> None:
    if (scales := state.get(f"{name}_scale")) is None:
        return
    root, dtype = _CODES[name]
    top = torch.iinfo(dtype).max
    groups = values.reshape(*scales.shape, -1)
    sizes = groups.abs()
    scales.copy_(sizes.amax(-1))
    sizes /= scales[..., None].clamp(min=torch.finfo(scales.dtype).tiny)
    # A second moment of zero under a first that is not would make a huge step.
    codes = (
        sizes.pow_(1 / root).mul_(top).add_(dither).floor_().clamp_(int(not dtype.is_signed), top)
    )
    state[name].copy_(codes.copysign_(groups).view(values.shape))


class AdamW8bit(torch.optim.Optimizer):
    """It takes `grad_scale` and `found_inf` as torch's fused AdamW does."""

    grad_scale: Tensor
    found_inf: Tensor

    def step(self, closure: Any = None) -> Any:
        if not self.state:  # a pipeline stage with nothing to train
            return
        first = next(iter(self.state.values()))
        skip, done = float(self.found_inf), float(first["step"])
        # A step changes a moment by less than one code, which rounding to the nearest would lose.
        # This threshold covers 0..1 evenly over the steps, and so keeps the changes on average.
        step = done + 1
        dither = (done + 0.5) * _GOLDEN % 1
        for group in () if skip else self.param_groups:
            lr, (beta1, beta2) = group["lr"], group["betas"]
            for weight in filter(torch.numel, group["params"]):
                state = self.state[weight]
                grad = weight.grad / self.grad_scale
                mean, square = (_decoded(state, name) for name in MOMENTS)
                mean.lerp_(grad, 1 - beta1)
                square.lerp_(grad.square_(), 1 - beta2)
                spread = (square / (1 - beta2**step)).sqrt_().add_(group["eps"])
                weight.mul_(1 - lr * group["weight_decay"])
                weight.addcdiv_(mean, spread, value=-lr / (1 - beta1**step))
                for name, values in zip(MOMENTS, (mean, square), strict=True):
                    _encode(state, name, values, dither)
