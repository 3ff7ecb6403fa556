"""A LoRA layer whose rows' lengths train apart from their directions: DoRA."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mm.nn.lora import SHORTEST, Dora, Magnitude
from mm.nn.model import OWN_ADAPTER
from mm.nn.quantized import QuantizedLinear, row_statistics
from mm.transforms.lora_layer import LoraLinear
from mm.transforms.lora_parts import split_of


class DoraLinear(LoraLinear):
    """It has peft's function and gradients, but trains how much each row's length grows.

    So it starts as exactly the base on every layout, half precision does not round a small growth
    away, and weight decay pulls towards the base.
    """

    lora_growth: Any  # a vector for each adapter, which every tensor-parallel rank holds whole

    def factors(self) -> Dora | None:  # type: ignore[override]
        if not (factors := super().factors()):
            return None
        growth = self.lora_growth[self.adapter].weight
        return Dora(factors, Magnitude(growth.view(-1, 1, 1), "growth"))

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        output = super().forward(x)
        if self.adapter is None:
            return output
        split = split_of(self.base_layer)
        growth = split.my_outputs(split.for_my_outputs(self.lora_growth[self.adapter].weight))
        before, after = self._row_lengths(output.dtype)
        # Half precision could not tell the gain from 1, so it gets the gain less 1.
        excess = (before - after + growth) / after.clamp(min=SHORTEST)
        product = output
        if (bias := self.base_layer.bias) is not None:
            product = output - split.my_rows(bias).to(output.dtype)
        return torch.addcmul(output, product, excess.to(output.dtype))

    def _row_lengths(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Those of the weight W and of W + BA. As in DoRA's paper, they have no gradients.

        A row's |w + bA|² is |w|² + b·(2 wAᵀ + bAAᵀ), so BA is never formed.
        """
        base, split = self.base_layer, split_of(self.base_layer)
        down = split.my_columns(self.lora_A[self.adapter].weight).detach().to(dtype)
        up = split.my_rows(self.lora_B[self.adapter].weight).detach().float()
        up = up * self.scaling[OWN_ADAPTER]
        if isinstance(base, QuantizedLinear):
            lengths, along = row_statistics(down, base.weight, base.format_name, base.column_scales)
        else:
            weight = split.my_columns(split.my_rows(base.weight)).detach()
            lengths = torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32)
            along = F.linear(weight.to(dtype), down)
        added = (up * (2 * along.float() + up.to(dtype) @ F.linear(down, down))).sum(1)
        squares, added = split.over_inputs(torch.stack([lengths.square(), added]))
        return squares.sqrt(), (squares + added).clamp(min=0).sqrt()
