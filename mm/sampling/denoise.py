"""From prompts and conditions to latents: the first noise, and guided predictions for the rollout.

Shapes: B samples. A pass has a row for each sample and prompt, with the negative prompts last.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from mm.common.errors import UserError
from mm.common.progress import Progress, silent
from mm.conditioning.base import NoisedSample
from mm.config.values import Shape
from mm.device import current
from mm.families.capabilities import supports
from mm.families.spec import ModelSpec
from mm.nn.features import AUDIO, NOTHING, VIDEO, Tensors, by_name
from mm.nn.states import Inputs, Perturbation, Stream
from mm.objectives.base import Guidance, Sampler, Step
from mm.parallel.experts import index_at
from mm.sampling.rollout import rollout, side_by_side
from mm.sampling.step_cache import StepCache

log = logging.getLogger(__name__)

_UNPERTURBED = Perturbation()


class Pass(NamedTuple):
    """Which call of the predictor this is."""

    timestep: float  # picks the expert
    name: Hashable  # the same at every step, for the same prompts and perturbation
    cache: StepCache


Forward = Callable[[Inputs, Pass], Tensor | Tensors]


class Settings(NamedTuple):
    """What the samples of a batch share."""

    shape: Shape
    fps: float
    steps: int
    guidance: Guidance
    batch_guidance: bool = True  # whether both prompts share a pass, if the model allows it
    strength: float = 1.0  # the share of the steps that run, when a video is the start
    refining: bool = False  # whether these are the second stage's
    step_cache: float = 1  # 1 is off, more is an interval, and less is a threshold

    @property
    def skipped(self) -> int:
        return self.steps - int(self.steps * self.strength)

    def guidance_at(self, spec: ModelSpec, timestep: float) -> float:
        if isinstance(self.guidance, tuple):
            return self.guidance[index_at(spec, spec.diffusion.expert_timestep(timestep))]
        return self.guidance

    def prompts(self, spec: ModelSpec) -> int:
        """How many prompts a step runs: two if there is a negative prompt."""
        strongest = max(self.guidance) if isinstance(self.guidance, tuple) else self.guidance
        guided = spec.predictor.cfg_scale(strongest) > 1
        return 2 if guided or spec.diffusion.needs_negative_prompt else 1


class SampleInputs(NamedTuple):
    """What one sample of a batch has to itself."""

    prompts: Sequence[tuple[Tensor, ...]]  # the encoders' states for each prompt of this rank
    generator: torch.Generator
    conditions: Tensors = NOTHING
    start: Tensors = NOTHING  # clean latents by stream, for video-to-video


def sample_latents(
    spec: ModelSpec,
    forward: Forward,
    samples: Sequence[SampleInputs],
    settings: Settings,
    progress: Progress = silent,
) -> list[Tensors]:
    """Each sample's latents by stream, where `video` is [C, t, h, w].

    Samples share their passes if their conditions have the same shapes, and the model allows it.
    With a threshold for the step cache they do not, since each sample skips steps of its own.
    """
    batching = supports(spec.predictor, "batching")
    if not batching:
        settings = settings._replace(batch_guidance=False)
    sharing = batching and settings.step_cache >= 1
    batches = defaultdict[Hashable, list[int]](list)
    for place, sample in enumerate(samples):
        shapes = frozenset((name, tensor.shape) for name, tensor in sample.conditions.items())
        batches[(shapes, bool(sample.start)) if sharing else place].append(place)
    results: dict[int, Tensors] = {}
    for places in batches.values():
        batch = _Batch(spec, forward, [samples[place] for place in places], settings)
        results.update(zip(places, batch.run(progress), strict=True))
    return [results[place] for place in range(len(samples))]


class _Batch:
    """Samples that go through the predictor together."""

    def __init__(
        self, spec: ModelSpec, forward: Forward, samples: Sequence[SampleInputs], settings: Settings
    ) -> None:
        self.spec = spec
        self.forward = forward
        self.samples = samples
        self.settings = settings
        self.lead, self.shapes = _latent_shapes(spec, samples[0].conditions, settings)
        self.by_sample = [self._start_samplers(sample) for sample in samples]
        self.samplers = {
            name: side_by_side([samplers[name] for samplers in self.by_sample])
            for name in self.shapes
        }
        self.times: list[float] = self.samplers[VIDEO].timesteps[:, 0].tolist()
        self.first = min(settings.skipped, len(self.times) - 1) if samples[0].start else 0
        self.steps = len(self.times) - self.first
        self.cache = StepCache(settings.step_cache, self.steps)
        by_prompt = list(zip(*(sample.prompts for sample in samples), strict=True))
        self.positive_text = spec.stack_text(by_prompt[0])
        if settings.batch_guidance:
            self.texts = [spec.stack_text([states for rows in by_prompt for states in rows])]
        else:
            self.texts = [spec.stack_text(rows) for rows in by_prompt]

    def run(self, progress: Progress) -> list[Tensors]:
        latents = _concatenated(list(map(self._first_latents, self.samples, self.by_sample)))
        task = "refine" if self.settings.refining else "sample"
        progress(task, 0, self.steps)
        transitions = rollout(self._guided, self.samplers, latents, self.first)
        for done, transition in enumerate(transitions, start=1):
            latents = transition.next_latents
            progress(task, done, self.steps)
        if self.settings.step_cache != 1:
            log.info("The step cache skipped %d of %d steps.", self.cache.skipped, self.steps)
        results: list[Tensors] = []
        for row, sample in enumerate(self.samples):
            video = self.spec.conditioning.finish(latents[VIDEO][row], sample.conditions)
            streams = {name: batch[row] for name, batch in latents.items()}
            results.append(streams | {VIDEO: video[:, self.lead :]})
        return results

    def _start_samplers(self, sample: SampleInputs) -> dict[str, Sampler]:
        spec, steps = self.spec, self.settings.steps
        shapes = {name: tensor.shape for name, tensor in sample.conditions.items()}
        tokens = spec.tokens(self.settings.shape) + spec.condition_tokens(shapes)
        video = spec.diffusion.start_sampling(steps, tokens, sample.generator)
        others = {
            name: spec.diffusion.for_stream(name).start_sampling(steps, tokens, sample.generator)
            for name in self.shapes
            if name != VIDEO
        }
        if spec.predictor.family.frames_first:
            video = _frames_first(video)
        return {VIDEO: video} | others

    def _first_latents(self, sample: SampleInputs, samplers: Mapping[str, Sampler]) -> Tensors:
        """One sample's, with a batch of one."""
        spec = self.spec
        start = dict(sample.start)
        if start:
            video = start[VIDEO]
            repeated = [video[:, :1]] * spec.lead_frames(video.shape[1])
            leading = spec.conditioning.leading(sample.conditions)
            start[VIDEO] = torch.cat([*leading, *repeated, video], dim=1)
        latents = {}
        predictor = spec.predictor
        draw = predictor.draw_refining_noise if self.settings.refining else predictor.draw_noise
        for name, noise in draw(self.shapes, sample.conditions, sample.generator).items():
            noise = current().upload(noise)[None]
            sampler = samplers[name]
            if not start:
                latents[name] = noise * sampler.noise_scale
            elif sampler.start_at:
                latents[name] = sampler.start_at(start[name][None], noise, self.first)
            else:
                raise UserError(f"--video: {spec.diffusion.model_id} cannot start from a video.")
        return latents

    def _guided(self, latents: Tensors, index: int) -> Tensors:
        """The objective guides each sample alone, and the passes that it asks for are shared."""
        spec, count = self.spec, len(self.samples)
        time = self.times[index]
        expert = index_at(spec, spec.diffusion.expert_timestep(time))
        self.cache.start_step(index - self.first, time, expert)
        scale = spec.predictor.cfg_scale(self.settings.guidance_at(spec, time))
        guidance = spec.diffusion.guidance_at(scale, time, self.steps) if scale > 1 else 1.0
        predict = cache(partial(self._predict, latents, index))

        def perturbed(row: int, perturbation: Perturbation) -> Tensors:
            return {name: rows[row : row + 1] for name, rows in predict(perturbation).items()}

        guided = []
        for row in range(count):
            step = Step(
                {name: batch[row : row + 1] for name, batch in latents.items()},
                {name: sampler.timesteps[index, row] for name, sampler in self.samplers.items()},
                guidance,
                partial(perturbed, row),
            )
            by_prompt = {name: rows[row::count] for name, rows in predict(_UNPERTURBED).items()}
            guided.append(spec.diffusion.guide(by_prompt, step))
        return _concatenated(guided)

    def _predict(self, latents: Tensors, index: int, perturbation: Perturbation) -> Tensors:
        """For all prompts; or, in a perturbed pass, without the negative ones."""
        spec, settings = self.spec, self.settings
        texts = self.texts if perturbation == _UNPERTURBED else [self.positive_text]
        prompts = len(texts[0][0].lengths) // len(self.samples)
        timesteps = {name: sampler.timesteps[index] for name, sampler in self.samplers.items()}
        noised = [
            spec.conditioning.apply(NoisedSample(video, time, sample.conditions))
            for video, time, sample in zip(
                latents[VIDEO], timesteps[VIDEO], self.samples, strict=True
            )
        ]

        def rows(tensors: Sequence[Tensor] | Tensor) -> Tensor:
            """From each sample's tensor to a row for each sample and prompt."""
            if len(tensors) == 1:
                return tensors[0].expand(prompts, *tensors[0].shape)
            return torch.stack([*tensors] * prompts)

        inputs = Inputs(
            rows([sample.latents for sample in noised]),
            rows(torch.broadcast_tensors(*(sample.timesteps for sample in noised))),
            texts[0],
            conditions={
                name: rows([sample.conditions[name] for sample in noised])
                for name in noised[0].conditions
            },
            guidance=settings.guidance_at(spec, self.times[index]),
            latent_stride=spec.latent_stride(settings.fps),
            fps=settings.fps,
            streams={
                name: Stream(rows(batch), rows(timesteps[name]))
                for name, batch in latents.items()
                if name != VIDEO
            },
            perturbation=perturbation,
        )
        timestep = spec.diffusion.expert_timestep(self.times[index])
        outputs = []
        for prompt, text in enumerate(texts):
            call = Pass(timestep, (prompt, perturbation), self.cache)
            outputs.append(by_name(self.forward(inputs._replace(text=text), call)))
        return {name: output.float() for name, output in _concatenated(outputs).items()}


def _concatenated(parts: Sequence[Tensors]) -> Tensors:
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def _latent_shapes(
    spec: ModelSpec, conditions: Tensors, settings: Settings
) -> tuple[int, dict[str, Sequence[int]]]:
    """How many latent frames stand in front of the video's, and one sample's shape by stream."""
    frames, *area = spec.ae.latent_shape(settings.shape)
    leading = spec.conditioning.leading(conditions)
    lead = spec.lead_frames(frames) + sum(latents.shape[1] for latents in leading)
    shapes: dict[str, Sequence[int]] = {VIDEO: (spec.ae.latent_channels, lead + frames, *area)}
    if spec.audio_ae and settings.shape[0] > 1:
        shapes[AUDIO] = spec.audio_ae.latent_shape(settings.shape[0] / settings.fps)
    return lead, shapes


def _frames_first(sampler: Sampler) -> Sampler:
    """It steps on [1, T, C, H, W], so that the noise that it adds lands as in diffusers."""

    def step(prediction: Tensor, index: int, latents: Tensor) -> Tensor:
        stepped = sampler.step(prediction.transpose(1, 2), index, latents.transpose(1, 2))
        return stepped.transpose(1, 2)

    return sampler._replace(step=step)
