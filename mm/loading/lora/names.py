"""What adapter files call a model's layers: diffusers' names, the authors' and ComfyUI's."""

import re
from collections import defaultdict
from typing import NamedTuple

from torch import nn

from mm.families.base import PredictorConfig
from mm.families.state_dict import StateDictAdapter


class Piece(NamedTuple):
    """Consecutive rows of one of our parameters."""

    name: str
    start: int
    size: int
    row_shape: tuple[int, ...]

    @property
    def rows(self) -> slice:
        return slice(self.start, self.start + self.size)


Target = tuple[Piece, ...]  # one tensor of the file's model, which may fuse several of ours
Layer = dict[str, Target]  # its "weight", and its "bias" if it has one
Layers = dict[str, Layer]


def own_layers(model: nn.Module) -> Layers:
    """A parameter that belongs to no layer, such as a modulation table, counts as a weight."""
    layers: Layers = defaultdict(dict)
    for name, weight in model.named_parameters(remove_duplicate=False):
        layer, _, kind = name.rpartition(".")
        if kind not in ("weight", "bias"):
            layer, kind = name, "weight"
        layers[layer][kind] = (Piece(name, 0, len(weight), tuple(weight.shape[1:])),)
    return dict(layers)


def original_layers(layers: Layers, naming: StateDictAdapter) -> Layers:
    fused = Layers()
    for name, layer in layers.items():
        original = naming.original_name(name)
        for kind, (whole,) in layer.items():
            half = whole._replace(size=whole.size // 2)
            swapped = naming.swaps_halves(name)
            pieces = (half._replace(start=half.size), half) if swapped else (whole,)
            by_kind = fused.setdefault(original, {})
            by_kind[kind] = by_kind.get(kind, ()) + pieces
    return fused


def predictor_layers(config: PredictorConfig) -> Layers:
    """The predictor's layers, under every flattened name that an adapter file may use."""
    layers = own_layers(config.build())
    original = original_layers(layers, config.file_spec)
    others = {
        re.sub(pattern, replacement, name): layer
        for pattern, replacement in config.file_spec.other_spellings.items()
        for name, layer in original.items()
    }
    return by_flattened_name(others | _unfused(original) | original | layers)


def _unfused(layers: Layers) -> Layers:
    """A trainer may keep q, k and v apart where ComfyUI fuses them."""
    return {
        name.removesuffix("qkv") + letter: {
            kind: (pieces[index],) for kind, pieces in layer.items()
        }
        for name, layer in layers.items()
        if name.endswith("qkv") and len(layer["weight"]) == 3
        for index, letter in enumerate("qkv")
    }


def by_flattened_name(layers: Layers) -> Layers:
    return {flattened(name): layer for name, layer in layers.items()}


def flattened(name: str) -> str:
    """As kohya spells it, and without the wrappers that only some library versions have."""
    name = re.sub(r"^(text_)?model_|_orig_mod_|processor_", "", name.replace(".", "_"))
    return re.sub(r"_to_out$", "_to_out_0", name)
