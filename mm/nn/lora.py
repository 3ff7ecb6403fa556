"""LoRA adapters: which layers get one, and merging them into weights."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mm.common.errors import UserError, did_you_mean
from mm.nn.model import Model
from mm.weights.shards import Shard

DOWN, UP = "lora_A.weight", "lora_B.weight"


class Factors(NamedTuple):
    """A layer's weight changes by scale * up @ down."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    scale: float  # alpha / rank

    def dense(self, device: torch.device) -> Tensor:
        return self.scale * self.up.to(device).float() @ self.down.to(device).float()


Adapter = dict[str, Factors]  # by layer name


def linear_layers(model: Model) -> dict[str, nn.Linear]:
    return {name: m for name, m in model.named_modules() if isinstance(m, nn.Linear)}


def targets(model: Model, requested: Sequence[str] | None) -> list[str]:
    """By default, every attention and feed-forward projection in the blocks."""
    layers = list(linear_layers(model))
    if requested is None:
        usual = model.usual_lora_targets()
        return [name for name in layers if name in usual]
    endings = tuple(f".{ending}" for ending in requested)
    for ending in endings:
        if not any(f".{name}".endswith(ending) for name in layers):
            known = {".".join(name.split(".")[-count:]) for name in layers for count in (1, 2, 3)}
            raise UserError(
                f"lora.target_modules: no linear layer's name ends in {ending[1:]}."
                f"{did_you_mean(ending[1:], sorted(known))}"
            )
    return [name for name in layers if f".{name}".endswith(endings)]


@torch.no_grad()
def merge(shards: Mapping[str, Shard], adapter: Adapter) -> None:
    for name, (down, up, scale) in adapter.items():
        if shard := shards.get(f"{name}.weight"):
            weight, (rows, columns) = shard.local, shard.index
            change = up[rows].to(weight.device) @ down[:, columns].to(weight.device)
            weight.copy_(weight.float() + scale * change)
