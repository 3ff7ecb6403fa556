"""Frozen layers whose input depends on the timestep alone, held on a basis of that input.

Over all timesteps the input traces one smooth curve, which a few directions span. A matrix is only
ever applied to that curve, so its product with those directions is all that is needed of it.
"""

from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mm.device import current
from mm.device.cpu import HOST
from mm.nn import quantized
from mm.weights.shards import Shard
from mm.weights.source import WeightSource

RANK = 32  # four times that of the published pruned MiniMax H3
MOST_ERROR = 1e-5  # of the input, at any timestep. bf16 rounds it by up to 4e-3
_FITTED_EVERY = 4  # The times between those that are fitted only check the basis.

ReadBasis = Callable[[WeightSource], Tensor]


def basis_of(curve: Tensor) -> Tensor | None:
    """Orthonormal rows [RANK, width] that span a curve [times, width], or None if no such do."""
    if not curve.isfinite().all():
        return None
    curve = curve.double()
    left, _, right = torch.linalg.svd(curve[::_FITTED_EVERY], full_matrices=False)
    # Ranks fill their shards apart, so they must agree on each row's sign.
    basis = right[:RANK] * torch.where(left[0, :RANK, None] < 0, -1, 1)
    errors = (curve - curve @ basis.T @ basis).norm(dim=1)
    return basis.float() if (errors <= MOST_ERROR * curve.norm(dim=1)).all() else None


class ProjectedLinear(quantized.FrozenLinear):
    """`weight` is the matrix times `basis.T`, in fp32. So changes are merged into it exactly."""

    def __init__(self, layer: nn.Linear, read_basis: ReadBasis) -> None:
        weight = torch.empty(layer.out_features, RANK, device="meta")
        super().__init__(layer, weight, layer.bias, torch.float32)
        basis = torch.empty(RANK, layer.in_features, device="meta")
        self.basis = nn.Parameter(basis, requires_grad=False)
        self.read_basis = read_basis

    def forward(self, x: Tensor) -> Tensor:
        dtype = x.dtype
        if torch.is_autocast_enabled(x.device.type):
            dtype = torch.get_autocast_dtype(x.device.type)
        with current().autocast(torch.float32):
            return F.linear(F.linear(x.float(), self.basis), self.weight, self.bias).to(dtype)

    def _base(self) -> Tensor:
        return self.weight @ self.basis

    def add_product(self, up: Tensor, down: Tensor) -> None:
        self._merge(up.to(self.weight) @ (down.to(self.weight) @ self.basis.T))

    def add(self, change: Tensor) -> None:
        self._merge(change @ self.basis.T)

    def _merge(self, change: Tensor) -> None:
        """Not in place, since an adapter for previews is taken off again."""
        self.weight = nn.Parameter(self.weight + change, requires_grad=False)


def projected_layers(model: nn.Module) -> dict[str, ProjectedLinear]:
    """By name, without what peft's wrappers add."""
    return {
        name.removesuffix(".base_layer"): layer
        for name, layer in model.named_modules()
        if isinstance(layer, ProjectedLinear)
    }


def fill(model: nn.Module, shards: Mapping[str, Shard], source: WeightSource) -> None:
    """Read these of the model's weights. Only one matrix to be projected is ever held whole."""
    others = dict(shards)
    basis = None
    for name, layer in projected_layers(model).items():
        if basis is None:
            basis = layer.read_basis(source)
        shard = others.pop(f"{name}.basis")
        shard.local.copy_(basis[shard.index])
        shard = others.pop(f"{name}.weight")
        if shard.local.numel():
            shard.local.copy_(_read_rows(f"{name}.weight", layer, shard, source) @ basis.T)
    quantized.fill(model, others, source)


def _read_rows(name: str, layer: nn.Linear, shard: Shard, source: WeightSource) -> Tensor:
    rows = torch.empty(len(shard.local), layer.in_features, device=HOST)
    source.read({name: Shard(rows, (layer.out_features, layer.in_features), shard.offset)})
    return rows
