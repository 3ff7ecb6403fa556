"""Flow matching: predict the velocity along the straight line from clean latents to noise."""

import math
from functools import lru_cache
from statistics import NormalDist
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from mm.config.keys import fixed, free
from mm.config.values import Rate, Shift
from mm.device import current
from mm.nn.features import normal_like
from mm.objectives.base import Noised, Objective, Sampler, Span, StreamObjective

_EULER, _UNIPC = "FlowMatchEulerDiscreteScheduler", "UniPCMultistepScheduler"
_EDGE = 1e-9  # keeps logits and quantiles finite
_LTX_SHIFTS = (1024, 0.95), (4096, 2.05)  # tokens, and the mean logit that they train at


def shifted(level: float, shift: float) -> float:
    """Moves a noise level towards 1 if the shift is above 1. The inverse has 1 / shift."""
    return shift * level / (1 + (shift - 1) * level)


class FlowMatching(Objective):
    """At the noise level s, the latents are (1 - s) * clean + s * noise, the timestep is
    s * `num_train_timesteps`, and the target is noise - clean.

    A subclass usually overrides `noise` alone, to draw other levels or to weigh them.
    """

    shift: Shift = fixed(1.0, "Above 1, more of training goes to high noise.")
    timesteps: Literal["uniform", "logit_normal", "shifted_logit_normal"] = fixed(
        "uniform", "How noise levels are drawn. The shifted form adds LTX's mean for the tokens."
    )
    logit_mean: float = fixed(0.0, "The mean of the logit-normal's logits.")
    logit_std: Rate = fixed(1.0, "The standard deviation of the logit-normal's logits.")
    weighting: Literal["none", "bell"] = fixed(
        "none", "`bell` weighs middling noise more in the loss, as MindSpeed-MM does."
    )
    sampler: Literal["euler", "unipc"] | None = free(None, "By default the published one.")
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
        quantile = low + (high - low) * torch.rand((), generator=generator).item()
        sigma = shifted(self._level(quantile, logits), self.shift)
        noise = normal_like(clean, generator)
        weight = _bell(sigma) / _mean_bell(self.shift) if self.weighting == "bell" else 1.0
        timestep = sigma * self.num_train_timesteps
        return Noised(clean.lerp(noise, sigma), noise - clean, timestep, weight)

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
        name = {"euler": _EULER, "unipc": _UNIPC, None: None}[self.sampler]
        name = name or (published["_class_name"] if published else _EULER)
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

    def start_sampling(self, steps: int, tokens: int, generator: torch.Generator) -> Sampler:
        scheduler = self.scheduler()
        options: dict[str, Any] = {}
        if self.linear_quadratic and not self.sample_shift:
            options["sigmas"] = _linear_quadratic(steps)
        elif self.even_sigmas:
            options["sigmas"] = np.linspace(1, 1 / steps, steps)
        if (known := scheduler.config).get("use_dynamic_shifting"):  # longer videos shift more
            few, many = known.get("base_image_seq_len", 256), known.get("max_image_seq_len", 4096)
            least, most = known.get("base_shift", 0.5), known.get("max_shift", 1.15)
            options["mu"] = _by_tokens(tokens, (few, least), (many, most))
        if steps == 1:  # it starts at 1, and cannot be stretched to end elsewhere
            scheduler.register_to_config(shift_terminal=None)
        scheduler.set_timesteps(steps, device=current().torch_device, **options)
        scheduler.set_begin_index(0)

        def step(prediction: Tensor, index: int, latents: Tensor) -> Tensor:
            extra = {"generator": generator} if known.get("stochastic_sampling") else {}
            time = scheduler.timesteps[index]
            return scheduler.step(prediction, time, latents, return_dict=False, **extra)[0]

        def start_at(clean: Tensor, noise: Tensor, index: int) -> Tensor:
            scheduler.set_begin_index(index)
            return clean.lerp(noise, float(scheduler.sigmas[index]))

        return Sampler(scheduler.timesteps.float(), step, start_at=start_at)


def _by_tokens(tokens: int, short: tuple[int, float], long: tuple[int, float]) -> float:
    """On the line through two points, and beyond them."""
    return short[1] + (long[1] - short[1]) * (tokens - short[0]) / (long[0] - short[0])


def _linear_quadratic(steps: int) -> np.ndarray:
    """Half of the steps go evenly from 1 to 0.975. A parabola continues that line down to 0."""
    index = np.arange(steps)
    even = max(steps // 2, 1)
    slope = 0.025 / even
    late = np.maximum(index - even, 0) / max(steps - even, 1)
    return 1 - slope * index - (1 - slope * steps) * late**2


def _shift_key(scheduler: str) -> str:
    return "shift" if scheduler == _EULER else "flow_shift"


def _published_shift(published: dict[str, Any]) -> float:
    return published.get(_shift_key(published["_class_name"]), 1.0)


def _bell(sigma: float) -> float:
    return math.exp(-2 * (sigma - 0.5) ** 2) - math.exp(-0.5)


@lru_cache
def _mean_bell(shift: float) -> float:
    return sum(_bell(shifted((index + 0.5) / 1000, shift)) for index in range(1000)) / 1000
