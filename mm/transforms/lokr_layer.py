"""A frozen linear layer with a LoKr: its weight changes by a Kronecker product."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from mm.families.adapter_shapes import LokrShapes
from mm.nn.dropout import Droppable
from mm.nn.lora import Kronecker
from mm.nn.model import OWN_ADAPTER
from mm.transforms.lora_parts import for_each, split_of


class LokrLinear(Droppable, nn.Module):
    """peft forms the product, which is as large as the weight. Here the factors apply in turn.

    Under tensor parallelism every rank holds both factors whole.
    """

    adapter: str | None = OWN_ADAPTER  # the model sets it

    def __init__(self, base: Any, first: Any, second: Any) -> None:
        super().__init__()
        self.base_layer = base
        self.in_features, self.out_features = base.in_features, base.out_features
        self.lokr_w1 = first
        self.lokr_w2 = second

    @property
    def weight(self) -> Tensor:
        return self.base_layer.weight

    @property
    def bias(self) -> Tensor | None:
        return self.base_layer.bias

    def factors(self) -> Kronecker | None:
        """Those of the adapter in use."""
        if self.adapter is None:
            return None
        return Kronecker(self.lokr_w1[self.adapter].weight, self.lokr_w2[self.adapter].weight)

    def forward(self, x: Tensor) -> Tensor:
        output = self.base_layer(x)
        if self.adapter is None:
            return output
        split = split_of(self.base_layer)
        first = split.for_my_outputs(self.lokr_w1[self.adapter].weight).to(output.dtype)
        second = split.for_my_outputs(self.lokr_w2[self.adapter].weight).to(output.dtype)
        x = split.for_my_outputs(split.all_inputs(x.to(output.dtype)))
        # The second factor acts within each group of inputs, and the first one mixes the groups.
        groups = F.linear(x.unflatten(-1, (first.shape[1], second.shape[1])), second)
        groups = self.dropped(groups)
        update = F.linear(groups.mT, first).mT.flatten(-2)
        return output + split.my_outputs(update)


def add_lokr(model: nn.Module, layers: Mapping[str, LokrShapes], adapters: Sequence[str]) -> None:
    seconds = {shapes.owner: for_each(adapters, shapes.second) for shapes in layers.values()}
    for name, shapes in layers.items():
        first = for_each(adapters, shapes.first)
        layer = LokrLinear(model.get_submodule(name), first, seconds[shapes.owner])
        model.set_submodule(name, layer)
