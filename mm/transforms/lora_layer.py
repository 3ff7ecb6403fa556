"""peft's LoRA layer, with fewer passes over the activations."""

from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from mm.nn.dropout import Droppable
from mm.nn.lora import Factors
from mm.nn.lora_linear import lora_linear, quantized_lora_linear
from mm.nn.model import OWN_ADAPTER
from mm.nn.quantized import QuantizedLinear


class LoraLinear(Droppable, lora.Linear):
    """peft writes the update, scales it and adds it: three tensors as large as the output.

    Here the scale goes on the narrow side, and one product adds itself to the other's result.
    """

    adapter: str | None = OWN_ADAPTER  # the model sets it

    def factors(self) -> Factors | None:
        """Those of the adapter in use."""
        if self.adapter is None:
            return None
        down, up = (
            side[self.adapter].get_parameter("weight") for side in (self.lora_A, self.lora_B)
        )
        return Factors(down, up, self.scaling[OWN_ADAPTER])

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.adapter is None:
            return self.base_layer(x)
        base, down, up = self.base_layer, self.lora_A[self.adapter], self.lora_B[self.adapter]
        scale = self.scaling[OWN_ADAPTER]
        if self.keep is None and _is_one_frozen_product(base):
            return _as_one_operator(x, base, down.weight, up.weight, scale)
        # The compiler fuses this sum into the next kernel. Tensor parallelism needs these calls.
        if torch.compiler.is_compiling() or not isinstance(base, nn.Linear):
            return base(x) + up(self.dropped(down(x) * scale))
        rows = x.flatten(0, -2)
        middle, output = self.dropped(down(rows) * scale), base(rows)
        middle, factor = middle.to(output.dtype), up.weight.to(output.dtype).T
        # Selective recompute keeps the output of a layer that narrows, so that must stay as it is.
        if base.in_features > base.out_features:
            output = output.addmm(middle, factor)
        else:
            output.addmm_(middle, factor)
        return output.unflatten(0, x.shape[:-1])


def _is_one_frozen_product(base: nn.Module) -> bool:
    if type(base) is QuantizedLinear:
        return base.change is None and base.down is None
    return type(base) is nn.Linear and not any(w.requires_grad for w in base.parameters())


def _as_one_operator(x: Tensor, base: nn.Linear, down: Tensor, up: Tensor, scale: float) -> Tensor:
    dtype = x.dtype if isinstance(base, QuantizedLinear) else base.weight.dtype
    if torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
    if scale != 1:
        down = down * scale
    rows = x.flatten(0, -2).to(dtype)
    bias = None if base.bias is None else base.bias.to(dtype)
    if isinstance(base, QuantizedLinear):
        output = quantized_lora_linear(rows, base, bias, down.to(dtype), up.to(dtype))
    else:
        output = lora_linear(rows, base.weight.to(dtype), bias, down.to(dtype), up.to(dtype))
    return output.unflatten(0, x.shape[:-1])
