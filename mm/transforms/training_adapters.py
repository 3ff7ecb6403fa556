"""`lora.training_adapters`: frozen changes to the base, which previews do without.

A linear layer's change runs beside it, so that neither half precision nor quantising rounds it
away. Those branches are frozen weights of the block like any other, and are sharded and streamed
with it. The other parameters, such as norms, are in fp32 and take their changes in.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from mm.loading.lora.names import Piece
from mm.loading.lora.updates import Difference, Update
from mm.loading.training_adapters import Branch, TrainingAdapters
from mm.nn.model import TRAINING_ADAPTER, Model
from mm.nn.wrapping import Forward, wrap_forward
from mm.transforms.lora_overlay import Change
from mm.weights.shards import Shard
from mm.weights.source import WeightSource


def add_branches(model: Model, adapters: TrainingAdapters, dtype: torch.dtype) -> None:
    """After tensor parallelism, which replaces the layers that it cuts."""
    rounded = {
        f"{place}.{name}"
        for place, block in model.named_blocks().items()
        for name, _ in block.named_modules()
        if name not in model.fp32_matrices
    }
    for name, layer in list(model.named_modules()):
        if name not in adapters.branches:
            continue
        branch = _empty_branch(adapters.branches[name], dtype if name in rounded else torch.float32)
        base: Any = getattr(layer, "base_layer", layer)
        if hasattr(base, "cut_alike"):
            side = 0 if base.style == "row" else -1
            branch[side] = base.cut_alike(branch[side], name)
        layer.add_module(TRAINING_ADAPTER, branch)
        wrap_forward(layer, _with_branch)


def _empty_branch(sizes: Branch, dtype: torch.dtype) -> nn.Sequential:
    *narrowing, last = pairwise(sizes.widths)
    layers = [nn.Linear(*sides, bias=False, device="meta", dtype=dtype) for sides in narrowing]
    layers.append(nn.Linear(*last, bias=sizes.has_bias, device="meta", dtype=dtype))
    return nn.Sequential(*layers).requires_grad_(False)


def _with_branch(forward: Forward) -> Forward:
    def run(layer: Any, x: Tensor) -> Tensor:
        output: Tensor = forward(layer, x)
        return output + layer.training_adapter(x).to(output.dtype)

    return run


def branches_of(model: nn.Module) -> dict[str, nn.Module]:
    """By the name of the layer that each runs beside."""
    return {
        name.removesuffix(f".{TRAINING_ADAPTER}"): module
        for name, module in model.named_modules()
        if name.endswith(f".{TRAINING_ADAPTER}")
    }


@torch.no_grad()
def fill_training_adapters(model: Model, adapters: TrainingAdapters, base: WeightSource) -> None:
    """For the part of the model that this rank holds, once its base is filled."""
    for name, branch in branches_of(model).items():
        values = adapters.branch_weights(name, base)
        for shard, whole in zip(map(Shard.of, branch.parameters()), values, strict=True):
            shard.local.copy_(whole[shard.index])
    shards = model.shards()
    merged = []
    for name in filter(shards.__contains__, adapters.others):
        shard, whole = shards[name], adapters.difference(name, base)
        shard.local.add_(whole[shard.index].to(shard.local.device))
        merged.append(Update((Piece(name, 0, len(whole), whole.shape[1:]),), Difference(whole)))
    model.merged_updates = merged


@contextmanager
def without_training_adapters(stages: Sequence[Model]) -> Iterator[Change]:
    """Inside, no branch runs. It yields the change that takes the merged part out again."""
    with ExitStack() as stack:
        for stage in stages:
            for layer in map(stage.get_submodule, branches_of(stage)):
                stack.callback(setattr, layer, "__class__", type(layer))
                layer.__class__ = type(layer).__bases__[0]
        yield Change([update for stage in stages for update in stage.merged_updates], -1.0)
