"""The loss of each stream, and their weighted sum."""

from collections.abc import Iterable, Mapping

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from mm.common.errors import UserError
from mm.nn.features import NOTHING, VIDEO, Tensors, by_name
from mm.objectives.base import Objective
from mm.recipes.noising import REDUCED, NoisedBatch, Target


def stream_losses(
    predictions: Tensors, targets: Mapping[str, Target], given: Tensors = NOTHING
) -> dict[str, Tensor]:
    """Each stream's loss, [B]: the one that is `given`, or else its squared error."""
    return {
        name: given[name] if name in given else target.squared_error(predictions[name])
        for name, target in targets.items()
    }


def total_loss(losses: Tensors, objective: Objective) -> Tensor:
    """Each sample's loss over all of its streams, [B]."""
    total = losses[VIDEO]
    for name, loss in losses.items():
        if name != VIDEO:
            total = total + objective.stream_weight(name) * loss
    return total


def checked_losses(returned: Tensor | Tensors, batch: NoisedBatch, recipe: str) -> Tensors:
    """What a recipe's `loss` returned, by stream name."""
    targets = batch.targets
    if lost := [name for name in batch.inputs.streams if name not in targets]:
        raise UserError(
            f"recipe={recipe}: add_noise gave the {lost[0]} stream no target. Change the inherited "
            "batch with _replace, which keeps the targets of all streams."
        )
    losses = by_name(returned)
    for name, loss in losses.items():
        if name not in targets:
            raise UserError(
                f"recipe={recipe}: loss returned a value for {name}, and this batch's streams are "
                f"{', '.join(targets)}. Add any further term to the video's loss."
            )
        # A mean would depend on the size of the micro-batch.
        if loss.shape != batch.inputs.latents.shape[:1]:
            raise UserError(
                f"recipe={recipe}: loss must return one value a sample, as batch.target.reduce "
                f"does, and returned the shape {list(loss.shape)}."
            )
    return losses


def bypasses_reduce(losses: Iterable[Tensor], outputs: Iterable[Tensor]) -> bool:
    """Whether a gradient would reach one of a network's outputs without passing a `reduce`.

    It follows autograd's graph, so it computes nothing and does not wait for the device.
    """
    ends = {get_gradient_edge(output).node for output in outputs if output.requires_grad}
    waiting = [loss.grad_fn for loss in losses]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen or REDUCED in node.metadata:  # type: ignore[operator]
            continue
        if node in ends:
            return True
        seen.add(node)
        waiting += [earlier for earlier, _ in node.next_functions]
    return False
