"""Training that keeps the guidance which was distilled into a model's weights.

Such a model predicts u + s (v - u), where s is its guidance, v is the plain target, and u is its
prediction for the empty prompt. So that becomes the target. The weight 1 / s^2 makes the loss the
error of the v that a prediction implies.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from mm.families.spec import ModelSpec
from mm.nn.features import VIDEO, Tensors, by_name
from mm.nn.states import Inputs
from mm.recipes.noising import NoisedBatch, Target


def without_prompt(inputs: Inputs, spec: ModelSpec, empty: tuple[Tensor, ...]) -> Inputs:
    """`empty` has each text encoder's states for the empty prompt."""
    return inputs._replace(text=spec.stack_text([empty] * len(inputs.latents)))


def guided_targets(
    targets: Mapping[str, Target], unprompted: Tensor | Tensors, spec: ModelSpec
) -> dict[str, Target]:
    """Each stream's target, given the prediction for the empty prompt."""
    scale = spec.diffusion.distilled_guidance or 1.0
    return {
        name: target._replace(
            values=by_name(unprompted)[name].float().lerp(target.values, scale),
            weight=target.weight / scale**2,
        )
        for name, target in targets.items()
    }


@torch.no_grad()
def keep_guidance(
    batch: NoisedBatch,
    spec: ModelSpec,
    predict: Callable[[Inputs], Tensor | Tensors],
    empty: tuple[Tensor, ...],
) -> NoisedBatch:
    """The batch with guided targets."""
    unprompted = predict(without_prompt(batch.inputs, spec, empty))
    targets = guided_targets(batch.targets, unprompted, spec)
    video = targets.pop(VIDEO)
    values = {name: target.values for name, target in targets.items()}
    return batch._replace(target=video, stream_values=values)
