"""MiniMax H3's flow matching: video and sound leave one noise level, each by a shift of its own."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
from pydantic import model_validator
from torch import Tensor

from mm.config.keys import fixed
from mm.config.values import Shift
from mm.device import current
from mm.objectives.base import SCHEDULER_CONFIG, Noised, Sampler, Span, StreamObjective
from mm.objectives.flow import FlowMatching
from mm.objectives.schedules import shifted

_SCHEDULER = "MiniMaxH3Scheduler"
_FIXED = {"num_train_timesteps": 1000, "even_sigmas": False, "linear_quadratic": False}


class MiniMaxH3Flow(FlowMatching):
    """Timesteps and velocities are those of `FlowMatching`. The model's own run the other way."""

    shift: Shift = 12.0
    image_shift: Shift | None = fixed(None, "The shift for training on stills; by default `shift`.")
    video_shift: Shift = fixed(12.0, "Sampling's shift for the video.")
    audio_shift: Shift = fixed(
        3.0, "Sampling's shift for sound. With `video_shift`, it pairs a sample's two noise levels."
    )

    @model_validator(mode="after")
    def _one_schedule(self) -> Self:
        if self.sampler == "unipc":
            raise ValueError(
                "diffusion.sampler must be euler or another of ComfyUI's for MiniMax H3"
            )
        for key, value in _FIXED.items():
            if getattr(self, key) != value:
                raise ValueError(f"diffusion.{key} must be {value} for MiniMax H3")
        return self

    @classmethod
    def recognises(cls, published: dict[str, Any]) -> bool:
        return published.get("_class_name") == _SCHEDULER

    @classmethod
    def read_published(cls, published: dict[str, Any]) -> dict[str, Any]:
        return dict.fromkeys(("shift", "video_shift"), published.get("shift", 12.0))

    @classmethod
    def read_pipeline(cls, read: Callable[[str], dict[str, Any]]) -> dict[str, Any]:
        published = read(f"audio_scheduler/{SCHEDULER_CONFIG}")
        return {"audio_shift": published["shift"]} if "shift" in published else {}

    def noise(
        self, clean: Tensor, generator: torch.Generator, span: Span = (0, 1), patch: int = 1
    ) -> Noised:
        if clean.shape[1] > 1 or self.image_shift is None:
            return super().noise(clean, generator, span, patch)
        for_stills = self.model_copy(update={"shift": self.image_shift, "image_shift": None})
        return for_stills.noise(clean, generator, span, patch)

    def for_stage(self, length: float, area: float) -> Self:
        """`image_shift` is that of one frame already, so only the area changes it."""
        objective = super().for_stage(length, area)
        if objective is self or self.image_shift is None:
            return objective
        return objective.model_copy(update={"image_shift": self.image_shift * math.sqrt(area)})

    def for_stream(self, name: str) -> StreamObjective:
        return StreamObjective(self._noise_audio, self._start_audio_sampling)

    def _noise_audio(self, clean: Tensor, generator: torch.Generator, timestep: float) -> Noised:
        scale = self.num_train_timesteps
        level = shifted(timestep / scale, self.audio_shift / self.video_shift)
        return self.noise_at(clean, generator, level * scale)

    def scheduler(self) -> Any:
        return self._shifted_by(self.sample_shift or self.video_shift)

    def schedulers(self) -> dict[str, Any]:
        return super().schedulers() | {"audio_scheduler": self._shifted_by(self.audio_shift)}

    def start_sampling(self, steps: int, tokens: int, generator: torch.Generator) -> Sampler:
        if self.samples_as_published:
            return self._sampler(self.scheduler(), steps, generator)
        return super().start_sampling(steps, tokens, generator)

    def _start_audio_sampling(self, steps: int, tokens: int, generator: torch.Generator) -> Sampler:
        """ComfyUI's samplers step the sound through the video's levels.

        Scaled by the ratio of the two levels, it is a flow at the video's level, whose clean
        latents are larger by the ratio of the two shifts.
        """
        if self.samples_as_published:
            return self._sampler(self._shifted_by(self.audio_shift), steps, generator)
        levels = self.noise_levels(steps, tokens)
        solver = self._solver(levels, generator)
        ratio = self._sampling_shift(tokens) / self.audio_shift
        scales = [ratio + (1 - ratio) * level for level in levels]

        def step(velocity: Tensor, index: int, latents: Tensor) -> Tensor:
            scaled_velocity = (1 - ratio) * latents + ratio / scales[index] * velocity
            return solver(scaled_velocity, index, scales[index] * latents) / scales[index + 1]

        return self._sampler_through([shifted(level, 1 / ratio) for level in levels], step)

    def _scheduler_for(self, steps: int, tokens: int) -> Any:
        scheduler = self.scheduler()
        scheduler.set_timesteps(max(steps, 2))
        return scheduler

    def _shifted_by(self, shift: float) -> Any:
        import diffusers

        settings = (self.published_scheduler() or {}) | {"shift": shift}
        return getattr(diffusers, _SCHEDULER).from_config(settings)

    def _sampler(self, scheduler: Any, steps: int, generator: torch.Generator) -> Sampler:
        """As in diffusers, `steps` counts the noise levels, of which the last is zero."""
        scheduler.set_timesteps(max(steps, 2), device=current().torch_device)
        scheduler.set_begin_index(0)

        def step(prediction: Tensor, index: int, latents: Tensor) -> Tensor:
            time = scheduler.timesteps[index]
            return scheduler.step(-prediction, time, latents, generator=generator).prev_sample

        def start_at(clean: Tensor, noise: Tensor, index: int) -> Tensor:
            scheduler.set_begin_index(index)
            return clean.lerp(noise, scheduler.sigmas[index])

        return Sampler(scheduler.sigmas[:-1] * self.num_train_timesteps, step, start_at=start_at)
