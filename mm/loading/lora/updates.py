"""The ways in which an adapter changes a tensor, and merging one in for sampling."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mm.loading.lora.names import Piece, Target
from mm.nn.adapted import protect_from_rounding
from mm.nn.lora import Dora, Factors, Kronecker, LayerAdapter, Magnitude
from mm.nn.quantized import FrozenMatrix
from mm.weights.quantization import INT8


class Difference(NamedTuple):
    values: Tensor

    def dense(self, device: torch.device) -> Tensor:
        return self.values.to(device).float()


class Hadamard(NamedTuple):
    """LoHa."""

    first: Factors
    second: Factors

    def dense(self, device: torch.device) -> Tensor:
        return self.first.dense(device) * self.second.dense(device)


Delta = Factors | Difference | Kronecker | Hadamard  # `dense` gives it as [rows, everything else]


class Update(NamedTuple):
    target: Target
    delta: Delta
    magnitude: Magnitude | None = None  # DoRA's

    @classmethod
    def of(cls, target: Target, change: LayerAdapter) -> "Update":
        return cls(target, *change) if isinstance(change, Dora) else cls(target, change)

    def applied_to(self, weight: Tensor) -> Tensor:
        changed = weight + self.delta.dense(weight.device).reshape(weight.shape)
        if self.magnitude is None:
            return changed
        grouped = changed.reshape(*weight.shape[:2], -1)  # a convolution's kernel comes last
        gains = self.magnitude.gains(weight.reshape(grouped.shape), grouped)
        return (grouped * gains).reshape(weight.shape)


def matrix_shape(target: Target) -> tuple[int, int]:
    return sum(piece.size for piece in target), math.prod(target[0].row_shape)


class Beside(NamedTuple):
    """What a weight keeps beside it, if it cannot take changes in."""

    factors: int = 0  # values
    matrix: int = 0  # bytes


def kept_beside(updates: Sequence[Update]) -> dict[str, Beside]:
    """By the name of each matrix that these change."""
    kept: dict[str, Beside] = {}
    for target, delta, magnitude in updates:
        for piece in (piece for piece in target if len(piece.row_shape) == 1):
            rows = sum(other.size for other in target if other.name == piece.name)
            (columns,) = piece.row_shape
            factors, matrix = kept.get(piece.name, Beside())
            if isinstance(delta, Factors) and magnitude is None:
                factors += len(delta.down) * (rows + columns)
            else:
                matrix = rows * INT8.row_bytes(columns)
            kept[piece.name] = Beside(factors, matrix)
    return kept


@torch.no_grad()
def merge_updates(model: nn.Module, updates: Sequence[Update], strength: float) -> None:
    """The model must be whole. Strength 0 leaves it as it is, with DoRA too."""
    if not strength:
        return
    for name in {piece.name.rpartition(".")[0] for update in updates for piece in update.target}:
        protect_from_rounding(model, name)
    weights: Mapping[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    modules = model.named_modules(remove_duplicate=False)
    frozen = {f"{n}.weight": m for n, m in modules if isinstance(m, FrozenMatrix)}
    for update in updates:
        sizes = [piece.size for piece in update.target]
        delta = update.delta
        layers = [frozen.get(piece.name) for piece in update.target]
        if all(layers) and isinstance(delta, Factors) and update.magnitude is None:
            for piece, up in zip(update.target, delta.up.split(sizes), strict=True):
                layer = frozen[piece.name]
                scale = strength * delta.scale
                layer.add_product(_among_zeros(up.float() * scale, piece, layer), delta.down)
            continue
        parts = [
            (layer.dense() if layer else weights[piece.name])[piece.rows]
            for piece, layer in zip(update.target, layers, strict=True)
        ]
        whole = torch.cat(parts).float()
        merged = whole.lerp_(update.applied_to(whole), strength)
        for piece, part, rows in zip(update.target, parts, merged.split(sizes), strict=True):
            if quantized := frozen.get(piece.name):
                quantized.add(_among_zeros(rows - part, piece, quantized))
            else:
                part.copy_(rows)


def _among_zeros(rows: Tensor, piece: Piece, layer: FrozenMatrix) -> Tensor:
    if piece.size == len(layer.weight):  # Padding would copy them.
        return rows
    return F.pad(rows, (0, 0, piece.start, len(layer.weight) - piece.start - piece.size))
