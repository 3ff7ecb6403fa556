"""Training that keeps the guidance which was distilled into a model's weights."""

from collections.abc import Callable

import torch
from torch import Tensor

from mm.families.spec import ModelSpec
from mm.nn.features import Tensors, by_name
from mm.nn.predictor import Inputs
from mm.recipes.noising import NoisedBatch


@torch.no_grad()
def keep_guidance(
    batch: NoisedBatch,
    spec: ModelSpec,
    predict: Callable[[Inputs], Tensor | Tensors],
    empty: tuple[Tensor, ...],
) -> NoisedBatch:
    """The batch with guided targets for all of its streams.

    Such a model predicts u + s (v - u), where s is its guidance, v is the plain target, and u is
    its prediction for the empty prompt, whose states are `empty`. So that becomes the target.
    The weight 1 / s^2 makes the loss the error of the v that a prediction implies.
    """
    scale = spec.diffusion.distilled_guidance or 1.0
    text = spec.stack_text([empty] * len(batch.inputs.latents))
    unprompted = by_name(predict(batch.inputs._replace(text=text)))
    guided = {
        name: unprompted[name].float().lerp(target.values, scale)
        for name, target in batch.targets.items()
    }
    target = batch.target._replace(weight=batch.target.weight / scale**2)
    return batch._replace(target=target).with_targets(guided)
