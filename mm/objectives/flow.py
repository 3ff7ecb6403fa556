"""Flow matching: predict the velocity along the straight line from clean latents to noise."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from statistics import NormalDist
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from torch import Tensor

from mm.config.keys import fixed, free
from mm.config.sampling import FlowSampler, SamplingConfig, Sigmas
from mm.config.values import Rate, Share, Shift
from mm.device import current
from mm.nn.features import normal_like
from mm.objectives import schedules
from mm.objectives.base import Noised, Objective, Sampler, Span, StreamObjective
from mm.objectives.schedules import Schedule, shifted
from mm.objectives.solvers import SOLVERS
from mm.objectives.stratified import StratifiedGenerator

Solver = Callable[[Tensor, int, Tensor], Tensor]  # like `Sampler.step`

_EULER, _UNIPC = "FlowMatchEulerDiscreteScheduler", "UniPCMultistepScheduler"
_EDGE = 1e-9  # keeps logits and quantiles finite
_LTX_SHIFTS = (1024, 0.95), (4096, 2.05)  # tokens, and the mean logit that they train at


class FlowMatching(Objective):
    """At the noise level s, the latents are (1 - s) * clean + s * noise, the timestep is
    s * `num_train_timesteps`, and the target is noise - clean.

    A subclass usually overrides `noise` alone, to draw other levels or to weigh them.
    """

    comfyui_levels: ClassVar[int] = 1000  # the size of the table that its schedules pick from

    shift: Shift = fixed(1.0, "Above 1, more of training goes to high noise.")
    timesteps: Literal["uniform", "logit_normal", "shifted_logit_normal"] = fixed(
        "uniform", "How noise levels are drawn. The shifted form adds LTX's mean for the tokens."
    )
    logit_mean: float = fixed(0.0, "The mean of the logit-normal's logits.")
    logit_std: Rate = fixed(1.0, "The standard deviation of the logit-normal's logits.")
    weighting: Literal["none", "bell"] = fixed(
        "none", "`bell` weighs middling noise more in the loss, as MindSpeed-MM does."
    )
    sampler: FlowSampler | None = free(None, "By default the published one.")
    sample_sigmas: Sigmas | None = free(
        None, "The noise levels themselves, ending in 0, in place of steps, shift and schedule."
    )
    sample_schedule: Schedule | None = free(None, "One of ComfyUI's, in place of the model's own.")
    sample_boundary: Share | None = free(
        None, "The noise level below which the low-noise expert samples, if not the model's own."
    )
    sample_shift: Shift | None = free(None, "Sampling's shift: the published one, else `shift`.")
    even_sigmas: bool = free(False, "Sample at 1, 1 - 1/n, ..., 1/n before the shift.")
    linear_quadratic: bool = free(False, "Sample on that schedule, unless `sample_shift` is set.")

    @classmethod
    def recognises(cls, published: dict[str, Any]) -> bool:
        name = published.get("_class_name")
        return name == _EULER or (name == _UNIPC and bool(published.get("use_flow_sigmas")))

    @classmethod
    def read_published(cls, published: dict[str, Any]) -> dict[str, Any]:
        return {
            "shift": _published_shift(published),
            "num_train_timesteps": published.get("num_train_timesteps", 1000),
        }

    def noise(
        self, clean: Tensor, generator: torch.Generator, span: Span = (0, 1), patch: int = 1
    ) -> Noised:
        logits = NormalDist(self.logit_mean, self.logit_std)
        if self.timesteps == "shifted_logit_normal":
            logits += _by_tokens(math.prod(clean.shape[1:]) // patch, *_LTX_SHIFTS)
        # Drawing a quantile keeps the distribution's shape within any span.
        low, high = (self._quantile(shifted(s, 1 / self.shift), logits) for s in self.within(span))
        drawn = torch.rand((), generator=generator).item()
        if isinstance(generator, StratifiedGenerator):
            drawn = generator.quantile
        quantile = low + (high - low) * drawn
        sigma = shifted(self._level(quantile, logits), self.shift)
        noise = normal_like(clean, generator)
        weight = _bell(sigma) / _mean_bell(self.shift) if self.weighting == "bell" else 1.0
        timestep = sigma * self.num_train_timesteps
        return Noised(clean.lerp(noise, sigma), noise - clean, timestep, weight)

    def for_stage(self, length: float, area: float) -> Self:
        if self.timesteps == "shifted_logit_normal":  # It follows the tokens by itself.
            return self
        return self.model_copy(update={"shift": self.shift * math.sqrt(length * area)})

    def for_stream(self, name: str) -> StreamObjective:
        """Every stream has the video's noise level."""
        return StreamObjective(self.noise_at, self.start_sampling)

    def noise_at(self, clean: Tensor, generator: torch.Generator, timestep: float) -> Noised:
        """Noises latents of any shape to the given timestep."""
        noise = normal_like(clean, generator)
        sigma = timestep / self.num_train_timesteps
        return Noised(clean.lerp(noise, sigma), noise - clean, timestep)

    def _quantile(self, level: float, logits: NormalDist) -> float:
        if self.timesteps == "uniform":
            return level
        logit = math.log(max(level, _EDGE) / max(1 - level, _EDGE))
        return logits.cdf(logit)

    def _level(self, quantile: float, logits: NormalDist) -> float:
        if self.timesteps == "uniform":
            return quantile
        inside = min(max(quantile, _EDGE), 1 - _EDGE)
        return (1 + math.tanh(logits.inv_cdf(inside) / 2)) / 2

    def scheduler(self) -> Any:
        import diffusers

        published = self.published_scheduler()
        name = _UNIPC if self.sampler == "unipc" else _EULER
        if published and not self.sampler:
            name = published["_class_name"]
        settings: dict[str, Any] = {"num_train_timesteps": self.num_train_timesteps}
        if published and published["_class_name"] == name:
            settings = published | settings
        elif name == _UNIPC:
            settings |= {"prediction_type": "flow_prediction", "use_flow_sigmas": True}
        shift = _published_shift(published) if published else self.shift
        settings[_shift_key(name)] = self.sample_shift or shift
        if self.sample_shift:
            settings["use_dynamic_shifting"] = False
        return getattr(diffusers, name).from_config(settings)

    @property
    def default_steps(self) -> int | None:
        return len(self.sample_sigmas) - 1 if self.sample_sigmas else self.sample_steps

    def expert_timestep(self, timestep: float) -> float:
        if self.sample_boundary is None:
            return timestep
        scale = self.num_train_timesteps
        return scale if timestep >= self.sample_boundary * scale else 0.0

    def for_refining(self, sampling: SamplingConfig) -> Self:
        """The objective of the second stage."""
        sampler = sampling.refine_sampler or self.sampler
        return self.model_copy(update={"sample_sigmas": sampling.refine_sigmas, "sampler": sampler})

    @property
    def samples_as_published(self) -> bool:
        """Whether a diffusers scheduler supplies both the noise levels and the steps."""
        chosen = self.sample_sigmas or self.sample_schedule
        return not chosen and self.sampler in (None, "euler", "unipc")

    def start_sampling(self, steps: int, tokens: int, generator: torch.Generator) -> Sampler:
        if self.samples_as_published:
            return _scheduler_sampler(self._scheduler_for(steps, tokens), generator)
        levels = self.noise_levels(steps, tokens)
        return self._sampler_through(levels, self._solver(levels, generator))

    def noise_levels(self, steps: int, tokens: int) -> list[float]:
        """The level before each step, and then 0."""
        if self.sample_sigmas:
            return schedules.resampled(self.sample_sigmas, steps)
        if not (schedule := self.sample_schedule):
            return list(dict.fromkeys(self._scheduler_for(steps, tokens).sigmas.tolist()))
        shift = self._sampling_shift(tokens)
        if self.sampler == "uni_pc":  # KSampler asks for one more level, and drops the lowest.
            levels = schedules.noise_levels(schedule, steps + 1, shift, self.comfyui_levels)
            return [*levels[:-2], 0.0]
        return schedules.noise_levels(schedule, steps, shift, self.comfyui_levels)

    def _sampling_shift(self, tokens: int) -> float:
        if self.sample_shift:
            return self.sample_shift
        if self.sample_schedule == "ltxv":
            return math.exp(_by_tokens(tokens, *_LTX_SHIFTS))
        known = self.scheduler().config
        if known.get("use_dynamic_shifting"):
            return math.exp(_log_shift(known, tokens))
        return known.get("flow_shift") or known["shift"]

    def _scheduler_for(self, steps: int, tokens: int) -> Any:
        scheduler = self.scheduler()
        options: dict[str, Any] = {}
        if self.linear_quadratic and not self.sample_shift:
            options["sigmas"] = schedules.linear_quadratic(steps)
        elif self.even_sigmas:
            options["sigmas"] = np.linspace(1, 1 / steps, steps)
        if scheduler.config.get("use_dynamic_shifting"):
            options["mu"] = _log_shift(scheduler.config, tokens)
        if steps == 1:  # it starts at 1, and cannot be stretched to end elsewhere
            scheduler.register_to_config(shift_terminal=None)
        scheduler.set_timesteps(steps, device=current().torch_device, **options)
        return scheduler

    def _solver(self, levels: Sequence[float], generator: torch.Generator) -> Solver:
        if self.sampler and self.sampler in SOLVERS:
            return SOLVERS[self.sampler](levels, generator)
        scheduler = self.scheduler()
        if type(scheduler).__name__ != _UNIPC:
            name = "lcm" if scheduler.config.get("stochastic_sampling") else "euler"
            return SOLVERS[name](levels, generator)
        scheduler.register_to_config(
            flow_shift=1.0, use_dynamic_shifting=False, shift_terminal=None
        )
        scheduler.set_timesteps(sigmas=np.array(levels[:-1]), device=current().torch_device)

        def step(velocity: Tensor, index: int, latents: Tensor) -> Tensor:
            if scheduler.step_index is None:
                scheduler.set_begin_index(index)
            return scheduler.step(velocity, scheduler.timesteps[index], latents).prev_sample

        return step

    def _sampler_through(self, levels: Sequence[float], solver: Solver) -> Sampler:
        """As in ComfyUI, a first level below 1 starts from latents of zeros at that level."""
        timesteps = torch.tensor([level * self.num_train_timesteps for level in levels[:-1]])
        return Sampler(
            current().upload(timesteps),
            solver,
            noise_scale=levels[0],
            start_at=lambda clean, noise, index: clean.lerp(noise, levels[index]),
        )


def _scheduler_sampler(scheduler: Any, generator: torch.Generator) -> Sampler:
    scheduler.set_begin_index(0)

    def step(prediction: Tensor, index: int, latents: Tensor) -> Tensor:
        extra = {"generator": generator} if scheduler.config.get("stochastic_sampling") else {}
        time = scheduler.timesteps[index]
        return scheduler.step(prediction, time, latents, return_dict=False, **extra)[0]

    def start_at(clean: Tensor, noise: Tensor, index: int) -> Tensor:
        scheduler.set_begin_index(index)
        return clean.lerp(noise, float(scheduler.sigmas[index]))

    return Sampler(scheduler.timesteps.float(), step, start_at=start_at)


def _log_shift(known: dict[str, Any], tokens: int) -> float:
    """For a scheduler with this config that shifts longer videos more."""
    few, many = known.get("base_image_seq_len", 256), known.get("max_image_seq_len", 4096)
    least, most = known.get("base_shift", 0.5), known.get("max_shift", 1.15)
    return _by_tokens(tokens, (few, least), (many, most))


def _by_tokens(tokens: int, short: tuple[int, float], long: tuple[int, float]) -> float:
    """On the line through two points, and beyond them."""
    return short[1] + (long[1] - short[1]) * (tokens - short[0]) / (long[0] - short[0])


def _shift_key(scheduler: str) -> str:
    return "shift" if scheduler == _EULER else "flow_shift"


def _published_shift(published: dict[str, Any]) -> float:
    return published.get(_shift_key(published["_class_name"]), 1.0)


def _bell(sigma: float) -> float:
    return math.exp(-2 * (sigma - 0.5) ** 2) - math.exp(-0.5)


@lru_cache
def _mean_bell(shift: float) -> float:
    return sum(_bell(shifted((index + 0.5) / 1000, shift)) for index in range(1000)) / 1000
