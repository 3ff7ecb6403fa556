"""The ways in which an adapter changes a tensor, and merging one in for sampling."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mm.loading.lora.names import Piece, Target
from mm.nn.lora import Factors
from mm.nn.quantized import quantized_layers


class Difference(NamedTuple):
    values: Tensor

    def dense(self, device: torch.device) -> Tensor:
        return self.values.to(device).float()


class Kronecker(NamedTuple):
    """LoKr."""

    first: Tensor
    second: Tensor

    def dense(self, device: torch.device) -> Tensor:
        return torch.kron(self.first.to(device), self.second.to(device))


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
    magnitude: Tensor | None = None  # DoRA's: [outputs, 1, 1] or [1, inputs, 1]

    def applied_to(self, weight: Tensor) -> Tensor:
        changed = weight + self.delta.dense(weight.device).reshape(weight.shape)
        if self.magnitude is None:
            return changed
        grouped = changed.reshape(*weight.shape[:2], -1)  # a convolution's kernel comes last
        others = [axis for axis, size in enumerate(self.magnitude.shape) if size == 1]
        norm = grouped.norm(dim=others, keepdim=True).clamp(min=1e-12)
        return (grouped * self.magnitude.to(weight.device) / norm).reshape(weight.shape)


def matrix_shape(target: Target) -> tuple[int, int]:
    return sum(piece.size for piece in target), math.prod(target[0].row_shape)


@torch.no_grad()
def merge_updates(model: nn.Module, updates: Iterable[Update], strength: float) -> None:
    """The model must be whole. Strength 0 leaves it as it is, with DoRA too."""
    weights: Mapping[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    quantized = quantized_layers(model)
    for update in updates:
        sizes, delta = [piece.size for piece in update.target], update.delta
        layers = [quantized.get(piece.name) for piece in update.target]
        if all(layers) and isinstance(delta, Factors) and update.magnitude is None:
            for piece, up in zip(update.target, delta.up.split(sizes), strict=True):
                layer, scale = quantized[piece.name], strength * delta.scale
                layer.add_product(_among_zeros(up.float() * scale, piece, layer), delta.down)
            continue
        parts = [
            (layer.dense() if layer else weights[piece.name])[piece.rows]
            for piece, layer in zip(update.target, layers, strict=True)
        ]
        whole = torch.cat(parts).float()
        merged = whole.lerp_(update.applied_to(whole), strength)
        for piece, part, rows in zip(update.target, parts, merged.split(sizes), strict=True):
            if own := quantized.get(piece.name):
                own.add(_among_zeros(rows - part, piece, own))
            else:
                part.copy_(rows)


def _among_zeros(rows: Tensor, piece: Piece, layer: nn.Linear) -> Tensor:
    return F.pad(rows, (0, 0, piece.start, layer.out_features - piece.start - piece.size))
