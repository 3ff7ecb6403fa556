"""From noise to latents, with classifier-free guidance. Previews and `mm sample` share this."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from mm.common.errors import UserError
from mm.common.progress import Progress, silent
from mm.conditioning.base import NoisedSample
from mm.config.values import Shape
from mm.device import current
from mm.families.spec import ModelSpec
from mm.nn.features import AUDIO, AUDIO_TIMESTEPS, NOTHING, VIDEO, Tensors, Text, by_name
from mm.nn.predictor import Inputs
from mm.objectives.base import Guidance, Sampler, Step


class Pass(NamedTuple):
    """Which call of the predictor this is."""

    expert: int
    step: tuple[int, int]  # done, and in all
    prompt: int  # above 0 only if the prompts run one after the other


Forward = Callable[[Inputs, Pass], Tensor | Tensors]


class Settings(NamedTuple):
    shape: Shape
    fps: float
    steps: int
    guidance: Guidance
    batch_guidance: bool = True
    strength: float = 1.0  # the share of the steps that run, when a video is the start

    @property
    def skipped(self) -> int:
        return self.steps - int(self.steps * self.strength)

    def guidance_of(self, expert: int) -> float:
        return self.guidance[expert] if isinstance(self.guidance, tuple) else self.guidance

    def prompts(self, spec: ModelSpec) -> int:
        """How many prompts a step runs: two if there is a negative prompt."""
        guided = spec.predictor.cfg_scale(max(self.guidance_of(0), self.guidance_of(-1))) > 1
        return 1 + (guided or spec.diffusion.needs_negative_prompt)


def sample_latents(
    spec: ModelSpec,
    forward: Forward,
    text: tuple[Text, ...],
    conditions: Tensors,
    settings: Settings,
    generator: torch.Generator,
    progress: Progress = silent,
    start: Tensors = NOTHING,
) -> Tensors:
    """By name: `video` is [C, t, h, w]. `text` holds this rank's prompts."""
    batches, diffusion = [text], spec.diffusion
    if not settings.batch_guidance:
        batches = [tuple(t.only(index) for t in text) for index in range(settings.prompts(spec))]
    samplers = _samplers(spec, conditions, settings, generator)
    times, scale = samplers[VIDEO].timesteps.tolist(), diffusion.num_train_timesteps
    lowest = [expert.noise[0] * scale for expert in spec.predictor.experts()]
    experts = [next(number for number, low in enumerate(lowest) if time >= low) for time in times]
    first = min(settings.skipped, len(times) - 1) if start else 0

    def predict(
        latents: Tensors, index: int, prompts: Sequence[tuple[Text, ...]], more: Tensors = NOTHING
    ) -> Tensors:
        timestep, expert = samplers[VIDEO].timesteps[index], experts[index]
        noisy = spec.conditioning.apply(NoisedSample(latents[VIDEO][0], timestep, conditions))
        given, count = {**noisy.conditions, **more}, len(prompts[0][0].lengths)
        if AUDIO in latents:
            audio_time = samplers[AUDIO].timesteps[index][None]
            given |= {AUDIO: latents[AUDIO][0], AUDIO_TIMESTEPS: audio_time}

        def each(tensor: Tensor) -> Tensor:
            return tensor.expand(count, *tensor.shape)

        given = {name: each(tensor) for name, tensor in given.items()}
        embedded, stride = settings.guidance_of(expert), spec.latent_stride(settings.fps)
        inputs = Inputs(
            each(noisy.latents), each(noisy.timesteps), text, given, embedded, stride, settings.fps
        )
        step = (index - first, len(times) - first)
        outputs = [
            by_name(forward(inputs._replace(text=own), Pass(expert, step, prompt)))
            for prompt, own in enumerate(prompts)
        ]
        return {name: torch.cat([own[name] for own in outputs]).float() for name in outputs[0]}

    def for_the_prompt(latents: Tensors, index: int, more: Tensors) -> Tensors:
        predictions = predict(latents, index, [tuple(t.only(0) for t in text)], more)
        return {name: own[:1] for name, own in predictions.items()}

    def guided(latents: Tensors, index: int) -> Tensors:
        own = spec.predictor.cfg_scale(settings.guidance_of(experts[index]))
        own = diffusion.guidance_at(own, times[index], len(times) - first) if own > 1 else 1.0
        now = {name: sampler.timesteps[index] for name, sampler in samplers.items()}
        step = Step(latents, now, own, partial(for_the_prompt, latents, index))
        return diffusion.guide(predict(latents, index, batches), step)

    lead, latents = _first_latents(spec, samplers, conditions, settings, generator, start, first)
    latents = denoise(guided, samplers, latents, progress, first)
    video = spec.conditioning.finish(latents[VIDEO][0], conditions)[:, lead:]
    return {name: own[0] for name, own in latents.items()} | {VIDEO: video}


def denoise(
    predict: Callable[[Tensors, int], Tensors],
    samplers: Mapping[str, Sampler],
    latents: Tensors,
    progress: Progress = silent,
    first: int = 0,
) -> Tensors:
    """Each name's latents have a batch of one, and a sampler of their own."""
    steps = len(samplers[VIDEO].timesteps)
    progress("sample", 0, steps - first)
    for index in range(first, steps):
        inputs = {name: samplers[name].as_input(own, index) for name, own in latents.items()}
        predictions = predict(inputs, index)
        latents = {
            name: samplers[name].step(predictions[name], index, own).float()
            for name, own in latents.items()
        }
        progress("sample", index + 1 - first, steps - first)
    return latents


def _samplers(
    spec: ModelSpec, conditions: Tensors, settings: Settings, generator: torch.Generator
) -> dict[str, Sampler]:
    tokens = spec.tokens(settings.shape)
    tokens += spec.condition_tokens({name: tensor.shape for name, tensor in conditions.items()})
    video = spec.diffusion.start_sampling(settings.steps, tokens, generator)
    samplers = {VIDEO: _frames_first(video) if spec.predictor.family.frames_first else video}
    if spec.audio_ae and settings.shape[0] > 1:
        samplers[AUDIO] = spec.diffusion.for_stream(AUDIO).start_sampling(
            settings.steps, tokens, generator
        )
    return samplers


def _frames_first(sampler: Sampler) -> Sampler:
    """It steps on [1, T, C, H, W], so that the noise that it adds lands as in diffusers."""

    def step(prediction: Tensor, index: int, latents: Tensor) -> Tensor:
        stepped = sampler.step(prediction.transpose(1, 2), index, latents.transpose(1, 2))
        return stepped.transpose(1, 2)

    return sampler._replace(step=step)


def _first_latents(
    spec: ModelSpec,
    samplers: Mapping[str, Sampler],
    conditions: Tensors,
    settings: Settings,
    generator: torch.Generator,
    start: Tensors,
    first: int,
) -> tuple[int, Tensors]:
    """How many latent frames stand in front of the video's, and the latents of the first step."""
    frames, *area = spec.ae.latent_shape(settings.shape)
    leading, repeats = spec.conditioning.leading(conditions), spec.lead_frames(frames)
    lead = repeats + sum(own.shape[1] for own in leading)
    shapes = {VIDEO: (spec.ae.latent_channels, lead + frames, *area)}
    if spec.audio_ae and AUDIO in samplers:
        shapes[AUDIO] = spec.audio_ae.latent_shape(settings.shape[0] / settings.fps)
    if start:
        video = start[VIDEO]
        start = {**start, VIDEO: torch.cat([*leading, *[video[:, :1]] * repeats, video], dim=1)}
    latents = {}
    for name, noise in spec.predictor.draw_noise(shapes, conditions, generator).items():
        noise, sampler = current().upload(noise)[None], samplers[name]
        if not start:
            latents[name] = noise * sampler.noise_scale
        elif sampler.start_at:
            latents[name] = sampler.start_at(start[name][None], noise, first)
        else:
            raise UserError(f"--video: {spec.diffusion.model_id} cannot start from a video.")
    return lead, latents
