"""How much of a LoRA run's adapter is lost when it is merged into half-precision weights."""

import torch

from mm.common.errors import UserError
from mm.common.runs import names_checkpoint
from mm.families.base import Expert
from mm.loading.weights import RunWeights, open_weights
from mm.weights.naming import Shapes
from mm.weights.shards import Shard
from mm.weights.source import WeightSource

MOST_LOST = 0.2
_MEASURED_LAYERS = 16


def share_lost(weights: WeightSource, shapes: Shapes, dtype: torch.dtype) -> float:
    """A change of less than half a step leaves a weight that lies on the dtype's grid as it was."""
    if not (isinstance(weights, RunWeights) and weights.base and weights.adapter):
        return 0.0
    names = [f"{layer}.weight" for layer in weights.adapter]
    kept = whole = 0.0
    for name in names[:: max(1, len(names) // _MEASURED_LAYERS)]:
        base = torch.empty(shapes[name])
        weights.base.read({name: Shard.of(base)})
        merged = torch.empty(shapes[name])
        weights.read({name: Shard.of(merged)})
        update = merged - base
        rounded = merged.to(dtype).float() - base.to(dtype).float()
        kept += (rounded * update).sum().item()
        whole += update.square().sum().item()
    return 1 - kept / whole if whole else 0.0


def check_frozen_base(expert: Expert, seed: int, dtype: torch.dtype) -> None:
    """Refuse to freeze a LoRA run's merged weights in a dtype that would undo its training."""
    name = expert.config.from_pretrained
    if dtype == torch.float32 or not names_checkpoint(name):
        return
    lost = share_lost(open_weights(expert, seed), expert.config.tensor_shapes(), dtype)
    if lost > MOST_LOST:
        raise UserError(
            f"The adapter of {name} is so small that frozen weights in half precision would round "
            f"away {lost:.0%} of it. Start from its base with lora.from_pretrained={name}, or "
            "set train.precision=fp32."
        )
