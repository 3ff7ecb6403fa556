"""The tensors that each type of adapter trains."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from mm.config.schema import LoraConfig
from mm.families.state_dict import StateDictAdapter
from mm.nn.lora import (
    DOWN,
    FIRST,
    GROWTH,
    SECOND,
    UP,
    Adapter,
    Dora,
    Factors,
    Kronecker,
    Magnitude,
    linear_layers,
)
from mm.nn.model import Model


class LokrShapes(NamedTuple):
    first: tuple[int, int]
    second: tuple[int, int]
    owner: str  # the layer under whose name the second factor is stored


def factorize(size: int, factor: int | None) -> tuple[int, int]:
    """A side of the first factor and of the second, as LyCORIS and peft choose them."""
    if not factor or size % factor:
        most = min(factor or size, math.isqrt(size))
        factor = next(divisor for divisor in range(most, 0, -1) if not size % divisor)
    return factor, size // factor


def lokr_shapes(
    model: Model, layers: Sequence[str], factor: int | None, naming: StateDictAdapter
) -> dict[str, LokrShapes]:
    """Layers that ComfyUI fuses share their second factor, whose rows divide each piece there.

    Only then is the change to the fused layer one Kronecker product, which is all that a file can
    hold for it.
    """
    linear = linear_layers(model)
    chosen = set(layers)
    fused = defaultdict[str, dict[str, int]](dict)  # the rows of each layer's pieces there
    for name, layer in linear.items():
        pieces = 2 if naming.swaps_halves(name) else 1
        fused[naming.original_name(name)][name] = layer.out_features // pieces
    shapes = {}
    for sizes in fused.values():
        if not (members := [name for name in sizes if name in chosen]):
            continue
        owner = linear[members[0]]
        groups, columns = factorize(owner.in_features, factor)
        rows = factorize(owner.out_features, factor)[1]
        if (common := math.gcd(*sizes.values())) % rows:
            rows = factorize(common, factor)[1]
        for name in members:
            first = (linear[name].out_features // rows, groups)
            shapes[name] = LokrShapes(first, (rows, columns), members[0])
    return shapes


def trained_shapes(
    model: Model, layers: Sequence[str], lora: LoraConfig, naming: StateDictAdapter
) -> dict[str, dict[str, tuple[int, ...]]]:
    """By layer, and then by the ending of the tensor's name. A shared factor comes once."""
    shapes: dict[str, dict[str, tuple[int, ...]]] = {}
    if lora.type == "lokr":
        for name, lokr in lokr_shapes(model, layers, lora.lokr_factor, naming).items():
            shapes[name] = {FIRST: lokr.first}
            if name == lokr.owner:
                shapes[name][SECOND] = lokr.second
        return shapes
    linear = linear_layers(model)
    rank = lora.sizes[0]
    for name in layers:
        inputs, outputs = linear[name].in_features, linear[name].out_features
        shapes[name] = {DOWN: (rank, inputs), UP: (outputs, rank)}
        if lora.type == "dora":
            shapes[name][GROWTH] = (outputs,)
    return shapes


def with_tensors(
    model: Model,
    layers: Sequence[str],
    lora: LoraConfig,
    naming: StateDictAdapter,
    tensors: Mapping[str, Tensor],
) -> Adapter:
    """The adapter that trained tensors make, which have their names in a checkpoint."""
    if lora.type == "lokr":
        return {
            name: Kronecker(tensors[f"{name}.{FIRST}"], tensors[f"{shapes.owner}.{SECOND}"])
            for name, shapes in lokr_shapes(model, layers, lora.lokr_factor, naming).items()
        }
    rank, alpha = lora.sizes
    adapter = Adapter()
    for name in layers:
        factors = Factors(tensors[f"{name}.{DOWN}"], tensors[f"{name}.{UP}"], alpha / rank)
        adapter[name] = factors
        if lora.type == "dora":
            growth = tensors[f"{name}.{GROWTH}"].view(-1, 1, 1)
            adapter[name] = Dora(factors, Magnitude(growth, "growth"))
    return adapter
