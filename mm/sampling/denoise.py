"""From noise to latents, with classifier-free guidance. Previews and `mm sample` share this."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mm.common.progress import Progress, silent
from mm.config.values import Shape
from mm.device import current
from mm.families.spec import ModelSpec
from mm.nn.features import Text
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
        """Two if a negative prompt runs beside the prompt."""
        guided = max(self.guidance_of(0), self.guidance_of(-1)) > 1
        return 1 + (guided and not spec.predictor.family.embedded_guidance)


class FirstFrame(NamedTuple):
    """What an image becomes, depending on how the model takes it."""

    clean: Tensor | None = None  # [C, 1, h, w]
    condition: Tensor | None = None
    states: Tensor | None = None


def sample_latents(
    spec: ModelSpec,
    forward: Forward,
    text: tuple[Text, ...],
    first: FirstFrame,
    settings: Settings,
    generator: torch.Generator,
    progress: Progress = silent,
) -> Tensor:
    """[C, t, h, w]. `text` holds this rank's prompts; a later pipeline stage has none."""
    family, batches = spec.predictor.family, [text]
    if not settings.batch_guidance:
        batches = [tuple(t.only(index) for t in text) for index in range(settings.prompts(spec))]
    count = len(batches[0][0].lengths) if text else 1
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

    def with_clean_frame(latents: Tensor) -> Tensor:
        return latents if first.clean is None else torch.cat([first.clean, latents[:, 1:]], 1)

    def predict(latents: Tensor, index: int) -> Tensor:
        timestep = sampler.timesteps[index]
        if first.clean is not None:
            timestep = timestep * (torch.arange(latents.shape[2], device=timestep.device) > 0)
        condition, image = (None if given is None else each(given) for given in first[1:])
        noisy, cell = each(with_clean_frame(latents[0])), spec.cell(settings.fps)
        expert = experts[index]
        embedded = settings.guidance_of(expert)
        inputs = Inputs(noisy, each(timestep), text, condition, image, embedded, cell)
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
    latents = denoise(predict, sampler, noise, guidance, family.frames_first, progress)
    return with_clean_frame(latents[0, :, lead:])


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
            wanted, unwanted = prediction.chunk(2)
            prediction = unwanted + guidance[index] * (wanted - unwanted)
        latents = sampler.step(prediction, index, latents).float()
        progress("sample", index + 1, steps)
    return swapped(latents)
