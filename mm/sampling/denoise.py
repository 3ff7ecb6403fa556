"""From noise to latents, with classifier-free guidance. Previews and `mm sample` share this."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mm.common.progress import Progress, silent
from mm.conditioning.base import NoisedSample
from mm.config.values import Shape
from mm.device import current
from mm.families.spec import ModelSpec
from mm.nn.features import Tensors, Text
from mm.nn.predictor import Inputs
from mm.objectives.base import Guidance, Sampler

# From latents [1, C, T, H, W] and a step's index, one prediction a prompt: [prompts, C, T, H, W].
Predict = Callable[[Tensor, int], Tensor]


class Pass(NamedTuple):
    """Which call of the predictor this is."""

    expert: int
    step: tuple[int, int]  # done, and in all
    prompt: int  # above 0 only if the prompts run one after the other


Forward = Callable[[Inputs, Pass], Tensor]


class Settings(NamedTuple):
    shape: Shape
    fps: float
    steps: int
    guidance: Guidance
    batch_guidance: bool = True

    def guidance_of(self, expert: int) -> float:
        return self.guidance[expert] if isinstance(self.guidance, tuple) else self.guidance

    def prompts(self, spec: ModelSpec) -> int:
        """How many prompts a step runs: two if there is a negative prompt."""
        guided = max(self.guidance_of(0), self.guidance_of(-1)) > 1
        return 1 + (guided and not spec.predictor.family.embedded_guidance)


def sample_latents(
    spec: ModelSpec,
    forward: Forward,
    text: tuple[Text, ...],
    conditions: Tensors,
    settings: Settings,
    generator: torch.Generator,
    progress: Progress = silent,
) -> Tensor:
    """[C, t, h, w]. `text` holds this rank's prompts."""
    family, batches = spec.predictor.family, [text]
    if not settings.batch_guidance:
        batches = [tuple(t.only(index) for t in text) for index in range(settings.prompts(spec))]
    count = len(batches[0][0].lengths)
    sampler = spec.diffusion.start_sampling(settings.steps, spec.tokens(settings.shape), generator)
    times, scale = sampler.timesteps.tolist(), spec.diffusion.num_train_timesteps
    lowest = [expert.noise[0] * scale for expert in spec.predictor.experts()]
    experts = [next(number for number, low in enumerate(lowest) if time >= low) for time in times]
    guidance = [
        spec.diffusion.guidance_at(own, time, settings.steps) if own > 1 else 1.0
        for own, time in zip(map(settings.guidance_of, experts), times, strict=True)
    ]

    def each(tensor: Tensor) -> Tensor:
        return tensor.expand(count, *tensor.shape)

    def predict(latents: Tensor, index: int) -> Tensor:
        noisy = spec.condition(NoisedSample(latents[0], sampler.timesteps[index], conditions))
        given, expert = {name: each(t) for name, t in noisy.conditions.items()}, experts[index]
        embedded, stride = settings.guidance_of(expert), spec.latent_stride(settings.fps)
        inputs = Inputs(each(noisy.latents), each(noisy.timesteps), text, given, embedded, stride)
        return torch.cat(
            [
                forward(inputs._replace(text=own), Pass(expert, (index, len(times)), prompt))
                for prompt, own in enumerate(batches)
            ]
        )

    frames, *area = spec.ae.latent_shape(settings.shape)
    lead = spec.lead_frames(frames)
    outer = (spec.ae.latent_channels, lead + frames)[:: -1 if family.frames_first else 1]
    noise = current().upload(torch.randn((1, *outer, *area), generator=generator))
    latents = denoise(predict, sampler, noise, guidance, family.frames_first, progress)[0]
    for conditioner in spec.conditioners:
        latents = conditioner.finish(latents, conditions)
    return latents[:, lead:]


def denoise(
    predict: Predict,
    sampler: Sampler,
    noise: Tensor,
    guidance: Sequence[float],
    frames_first: bool,
    progress: Progress,
) -> Tensor:
    """With two prompts, the second is the negative one. `guidance` is by step.

    With `frames_first`, the noise is [1, T, C, H, W] and the scheduler works in that order, so that
    the noise which it adds lands where it does in diffusers.
    """

    def swapped(tensor: Tensor) -> Tensor:
        return tensor.transpose(1, 2) if frames_first else tensor

    latents, steps = noise * sampler.noise_scale, len(sampler.timesteps)
    progress("sample", 0, steps)
    for index in range(steps):
        prediction = swapped(predict(swapped(sampler.as_input(latents, index)), index)).float()
        if len(prediction) == 2:
            positive, negative = prediction.chunk(2)
            prediction = negative + guidance[index] * (positive - negative)
        latents = sampler.step(prediction, index, latents).float()
        progress("sample", index + 1, steps)
    return swapped(latents)
