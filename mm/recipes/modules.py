"""A module that a recipe trains beside the predictor. Every rank keeps all of it."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from mm.common.errors import UserError
from mm.common.seeding import derive
from mm.device import current
from mm.job import Job


class AddedModule:
    """What the optimizer needs of such a module: its weights by name, and their gradients."""

    def __init__(self, job: Job, name: str, create: Callable[[], nn.Module]) -> None:
        self._mesh = job.mesh
        # The first weights are drawn on the host, so that every rank and device gets the same.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive(job.config.train.seed, "module", name))
            module = create()
        if problem := _problem(module):
            raise UserError(f"recipe={job.config.recipe}: the module {name} {problem}")
        self.module = module.to(current().torch_device, torch.float32)
        named = module.named_parameters(prefix=name)
        self.parameters = {key: weight for key, weight in named if weight.requires_grad}

    def gradients(self) -> tuple[list[Tensor], Tensor]:
        """Collective. The gradients over the global batch, and their squared norm."""
        layout = self._mesh.layout
        weights = list(self.parameters.values())
        # Only the last pipeline stage computes the loss. The others add zeros.
        grads = [torch.zeros_like(w) if w.grad is None else w.grad for w in weights]
        total = self._mesh.sum(torch.cat([grad.flatten() for grad in grads]))
        # The ranks that share a sample each have its whole gradient. And the loss was scaled up
        # for the predictor's gradients, which FSDP2 averages over data and context ranks.
        repeats = layout.cp_size * layout.tp_size
        total /= repeats * layout.dp_size * layout.cp_size
        pieces = zip(total.split([weight.numel() for weight in weights]), weights, strict=True)
        return [piece.view_as(weight) for piece, weight in pieces], total.square().sum()


def _problem(module: nn.Module) -> str | None:
    if not any(weight.requires_grad for weight in module.parameters()):
        return "has no weights to train. Keep a frozen module in an attribute of the recipe."
    if buffers := [name for name, _ in module.named_buffers()]:
        return (
            f"has the buffer {buffers[0]}, which would not be saved and could differ between "
            "ranks. Use layers without buffers, such as LayerNorm in place of BatchNorm."
        )
    for name, layer in module.named_modules():
        if isinstance(layer, nn.modules.dropout._DropoutNd) and layer.p:
            return f"has the dropout layer {name}, whose draws depend on the layout. Remove it."
    return None
