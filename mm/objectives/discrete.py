"""Discrete-time diffusion, with epsilon or v prediction."""

import inspect
import math
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from pydantic import PrivateAttr, model_validator
from torch import Tensor

from mm.config.keys import fixed, free
from mm.config.values import Beta, Rate
from mm.device import current
from mm.nn.features import normal_like
from mm.objectives.base import Noised, Objective, Sampler, Span
from mm.objectives.stratified import StratifiedGenerator

_DDIM, _DPM = "CogVideoXDDIMScheduler", "CogVideoXDPMScheduler"
# Stable Diffusion's, which have no SNR shift.
_PLAIN = tuple(
    f"{name}Scheduler" for name in ("DDIM", "DDPM", "PNDM", "EulerDiscrete", "DPMSolverMultistep")
)
_SCHEDULE = {
    "num_train_timesteps",
    "beta_start",
    "beta_end",
    "beta_schedule",
    "snr_shift_scale",
    "rescale_betas_zero_snr",
    "prediction_type",
}


class Discrete(Objective):
    """The defaults are CogVideoX 2B's. The noise schedule is the diffusers scheduler's own."""

    published_as: ClassVar = (_DDIM, _DPM, *_PLAIN)

    prediction_type: Literal["epsilon", "v_prediction"] = fixed("v_prediction", "The target.")
    beta_start: Beta = 0.00085
    beta_end: Beta = 0.012
    beta_schedule: Literal["linear", "scaled_linear", "squaredcos_cap_v2"] = "scaled_linear"
    snr_shift_scale: Rate = fixed(3.0, "CogVideoX's division of every signal-to-noise ratio.")
    rescale_betas_zero_snr: bool = fixed(True, "End in pure noise. It needs `v_prediction`.")
    snr_gamma: Rate | None = fixed(None, "Min-SNR weighting: above this SNR, steps count less.")
    sampler: Literal["ddim", "dpm"] | None = free(None, "By default the published one.")
    dynamic_guidance: bool = free(False, "CogVideoX's guidance, which varies from step to step.")
    _token_share: float = PrivateAttr(default=1.0)  # in a stage, of those at the final size

    @model_validator(mode="after")
    def _learnable(self) -> Self:
        if self.rescale_betas_zero_snr and self.prediction_type == "epsilon":
            raise ValueError(
                "diffusion.rescale_betas_zero_snr needs diffusion.prediction_type=v_prediction: "
                "at zero SNR the input is the noise, so predicting it says nothing"
            )
        return self

    @classmethod
    def read_published(cls, published: dict[str, Any]) -> dict[str, Any]:
        unstated = {"prediction_type": "epsilon", "rescale_betas_zero_snr": False}
        if published["_class_name"] in _PLAIN:
            unstated |= {"snr_shift_scale": 1.0}
        return unstated | {key: published[key] for key in _SCHEDULE if key in published}

    @cached_property
    def alphas_cumprod(self) -> list[float]:
        """Alpha bar at each timestep."""
        from diffusers import CogVideoXDDIMScheduler

        return CogVideoXDDIMScheduler(**self.model_dump(include=_SCHEDULE)).alphas_cumprod.tolist()

    def noise(
        self, clean: Tensor, generator: torch.Generator, span: Span = (0, 1), patch: int = 1
    ) -> Noised:
        low, high = (level * self.num_train_timesteps for level in self.within(span))
        first, end = math.floor(low), math.ceil(high)
        timestep = int(torch.randint(first, end, (), generator=generator))
        if isinstance(generator, StratifiedGenerator):
            timestep = first + int(generator.quantile * (end - first))
        if self._token_share != 1:
            timestep = max(first, self._shifted(timestep))
        share = self.alphas_cumprod[timestep]
        noise = normal_like(clean, generator)
        alpha, sigma = math.sqrt(share), math.sqrt(1 - share)
        target = noise if self.prediction_type == "epsilon" else alpha * noise - sigma * clean
        return Noised(alpha * clean + sigma * noise, target, timestep, self._weight(share))

    def for_stage(self, length: float, area: float) -> Self:
        _ = self.alphas_cumprod  # It is computed here once, and not by every copy.
        objective = self.model_copy()
        objective._token_share = length * area
        return objective

    def _shifted(self, timestep: int) -> int:
        """The timestep whose SNR is nearest to this one's over the share of the tokens."""
        share = self.alphas_cumprod[timestep]
        wanted = share / (share + (1 - share) * self._token_share)
        return int(np.abs(np.subtract(self.alphas_cumprod, wanted)).argmin())

    def _weight(self, share: float) -> float:
        if self.snr_gamma is None:
            return 1.0
        snr = share / (1 - share)
        return min(snr, self.snr_gamma) / (snr if self.prediction_type == "epsilon" else snr + 1)

    def guidance_at(self, guidance: float, timestep: float, steps: int) -> float:
        if not self.dynamic_guidance:
            return guidance
        # The authors subtract the timestep, not the step's number, so this swings and is no ramp.
        phase = ((steps - timestep) / steps) ** 5
        return 1 + guidance * (1 - math.cos(math.pi * phase)) / 2

    def scheduler(self) -> Any:
        import diffusers

        unpublished = {"_class_name": _DDIM, "timestep_spacing": "trailing"}
        settings = (self.published_scheduler() or unpublished) | self.model_dump(include=_SCHEDULE)
        name = {"ddim": _DDIM, "dpm": _DPM, None: settings["_class_name"]}[self.sampler]
        if name in _PLAIN and self.snr_shift_scale != 1:
            name = _DDIM
        if settings["_class_name"] in _PLAIN:  # as Stable Diffusion's pipeline corrects old files
            settings["steps_offset"] = 1
        kind = getattr(diffusers, str(name))
        known = inspect.signature(kind.__init__).parameters
        return kind(**{k: v for k, v in (settings | {"clip_sample": False}).items() if k in known})

    def start_sampling(self, steps: int, tokens: int, generator: torch.Generator) -> Sampler:
        scheduler = self.scheduler()
        estimate = None
        scheduler.set_timesteps(min(steps, self.num_train_timesteps - 1))
        times = scheduler.timesteps
        draws = "generator" in inspect.signature(scheduler.step).parameters
        options = {"return_dict": False} | ({"generator": generator} if draws else {})

        def step(prediction: Tensor, index: int, latents: Tensor) -> Tensor:
            nonlocal estimate
            if type(scheduler).__name__ != _DPM:
                return scheduler.step(prediction, times[index], latents, **options)[0]
            before = None if estimate is None else times[index - 1]
            latents, estimate = scheduler.step(
                prediction, estimate, times[index], before, latents, **options
            )
            return latents

        return Sampler(
            current().upload(times.float()),
            step,
            float(scheduler.init_noise_sigma),
            lambda latents, index: scheduler.scale_model_input(latents, times[index]),
            lambda clean, noise, index: scheduler.add_noise(clean, noise, times[index][None]),
        )
