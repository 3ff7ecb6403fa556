"""The one loop from noise to latents. Sampling, previews, evaluation and distillation all run it.

It knows nothing of prompts or networks, and leaves gradients to its caller.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mm.nn.features import VIDEO, Tensors
from mm.objectives.base import Sampler


class Transition(NamedTuple):
    """One step of a batch. Each mapping is by stream, and its tensors have the batch first."""

    prediction: Tensors
    next_latents: Tensors


def rollout(
    predict: Callable[[Tensors, int], Tensors],
    samplers: Mapping[str, Sampler],
    latents: Tensors,
    first: int = 0,
) -> Iterator[Transition]:
    """Takes the steps from the index `first` on, each when it is asked for.

    `predict` takes the latents and the step's index. Each stream has a sampler of its own, with as
    many steps as the video's.
    """
    for index in range(first, len(samplers[VIDEO].timesteps)):
        inputs = {name: samplers[name].as_input(x, index) for name, x in latents.items()}
        prediction = predict(inputs, index)
        latents = {
            name: samplers[name].step(prediction[name], index, x).float()
            for name, x in latents.items()
        }
        yield Transition(prediction, latents)


def side_by_side(samplers: Sequence[Sampler]) -> Sampler:
    """One sampler for a batch, whose timesteps are [steps, B].

    Each sample keeps its own solver state and generator, so the others cannot change its result.
    """

    def step(prediction: Tensor, index: int, latents: Tensor) -> Tensor:
        rows = zip(samplers, prediction.split(1), latents.split(1), strict=True)
        return torch.cat([sampler.step(row, index, x) for sampler, row, x in rows])

    def as_input(latents: Tensor, index: int) -> Tensor:
        rows = zip(samplers, latents.split(1), strict=True)
        return torch.cat([sampler.as_input(x, index) for sampler, x in rows])

    timesteps = torch.stack([sampler.timesteps for sampler in samplers], dim=1)
    return Sampler(timesteps, step, as_input=as_input)


def euler(levels: Tensor) -> Sampler:
    """Flow matching's Euler steps through the noise levels [steps + 1, B]."""

    def step(velocity: Tensor, index: int, latents: Tensor) -> Tensor:
        distance = levels[index + 1] - levels[index]
        return latents + distance.view(-1, *[1] * (latents.ndim - 1)) * velocity

    return Sampler(levels[:-1], step)
