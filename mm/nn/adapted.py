"""Layers that an adapter changes for sampling, without half precision rounding the change away.

Published weights lie on bf16's grid, so rounding undoes any change of less than half a step.
"""

from typing import Any

import torch
from torch import Tensor, nn

from mm.device import current
from mm.nn.layers import PatchEmbedding
from mm.nn.quantized import FrozenLinear, quantized_linear
from mm.nn.wrapping import Forward, wrap_forward
from mm.weights.quantization import INT8

_AUTOCAST_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, PatchEmbedding)


class AdaptedLinear(FrozenLinear):
    """Its product is in half precision. The bias is in fp32, so changes can be merged into that."""

    def __init__(self, layer: nn.Linear) -> None:
        bias = None if layer.bias is None else layer.bias.float()
        super().__init__(layer, layer.weight, bias, layer.weight.dtype)

    def forward(self, x: Tensor) -> Tensor:
        dtype = self.weight.dtype
        if torch.is_autocast_enabled(x.device.type):
            dtype = torch.get_autocast_dtype(x.device.type)
        rows = x.reshape(-1, self.in_features).to(dtype)
        output = None
        if self.change is not None:
            output = quantized_linear(rows, self.change, None, INT8.name)
        if self.down is not None and self.up is not None:
            middle, up = rows @ self.down.to(dtype).T, self.up.to(dtype).T
            output = middle @ up if output is None else output.addmm_(middle, up)
        # The large product comes last. It adds the small ones in fp32, before it is rounded.
        weight = self.weight.to(dtype).T
        output = rows @ weight if output is None else output.addmm_(rows, weight)
        if self.bias is not None:
            output.add_(self.bias)
        return output.view(*x.shape[:-1], self.out_features)

    def _base(self) -> Tensor:
        return self.weight.to(torch.float32, copy=True)


def protect_from_rounding(model: nn.Module, name: str) -> None:
    """Prepare this layer for a change.

    A half-precision matrix then keeps changes beside it. A layer in fp32 takes them into its
    weights, and from then on multiplies in fp32.
    """
    layer = model.get_submodule(name)
    if type(layer) not in _AUTOCAST_LAYERS:  # a subclass computes in a way of its own
        return
    if layer.get_parameter("weight").dtype == torch.float32:
        wrap_forward(layer, _without_autocast)
    elif isinstance(layer, nn.Linear):
        model.set_submodule(name, AdaptedLinear(layer))


def _without_autocast(forward: Forward) -> Forward:
    """The output keeps the dtype that autocast would have given it."""

    def run(layer: nn.Module, x: Tensor) -> Any:
        if not torch.is_autocast_enabled(x.device.type):
            return forward(layer, x)
        dtype = torch.get_autocast_dtype(x.device.type)
        with current().autocast(torch.float32):
            return forward(layer, x.float()).to(dtype)

    return run
