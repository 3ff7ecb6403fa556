"""FSDP2 over the data-parallel ranks, and the sums that describe a whole step."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mm.device import current
from mm.distributed.mesh import Mesh
from mm.storage.shards import is_distributed


def shard(root: nn.Module, blocks: Iterable[nn.Module], mesh: Mesh, precision: torch.dtype) -> None:
    """Blocks are gathered in `precision`; the rest in fp32, as timestep embedders need."""
    if not mesh.layout.uses_fsdp:
        return
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    ranks = mesh.devices[("replicate", "shard") if mesh.layout.replicate > 1 else "shard"]
    mixed = MixedPrecisionPolicy(precision, torch.float32, cast_forward_inputs=False)
    for block in blocks:
        fully_shard(block, mesh=ranks, mp_policy=mixed)
    fully_shard(root, mesh=ranks)


def reshard(root: Any) -> None:
    """After a forward pass with no backward one, the root's gathered weights would go stale."""
    if hasattr(root, "reshard"):
        root.reshard()


def meet_replicas_once(root: Any, output: Tensor, last: bool) -> None:
    """Replicas exchange gradients only in the backward pass of a step's last micro-batch."""
    if output.requires_grad:
        output.register_hook(lambda _: root.set_requires_all_reduce(last))


def summed(values: Tensor, mesh: Mesh) -> Tensor:
    if mesh.layout.ranks > 1:
        dist.all_reduce(values)
    return values


class Totals:
    def __init__(self, parameters: Mapping[str, Tensor], mesh: Mesh, batch_size: int) -> None:
        self.mesh, self.batch_size = mesh, batch_size
        copies = [float(self._copies(weight)) for weight in parameters.values()]
        self._copies_of = current().upload(torch.tensor(copies))

    def _copies(self, weight: Any) -> int:
        """How many ranks hold the same piece of this weight."""
        cut = is_distributed(weight) and any(
            name == "tp" and not placement.is_replicate()
            for name, placement in zip(
                weight.device_mesh.mesh_dim_names, weight.placements, strict=True
            )
        )
        return self.mesh.layout.replicate * (1 if cut else self.mesh.layout.tp)

    def __call__(self, own: Tensor, grads: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """From this rank's sums of losses and of weights: the global loss and gradient norm, and
        the factor by which the gradients are off. It is 1 unless a sample had no stand-in."""
        squares = torch.stack(torch._foreach_norm(grads)).square() / self._copies_of
        loss, weight, square = summed(torch.cat([own, squares.sum()[None]]), self.mesh).unbind()
        factor = weight / self.batch_size
        return loss / weight, square.sqrt() / factor, factor
