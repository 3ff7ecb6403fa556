"""How the keys for sampling go together."""

import logging

from mm.common.errors import UserError
from mm.families.ltx2.vae import Ltx2VaeConfig
from mm.loading.config import Config
from mm.objectives.flow import FlowMatching
from mm.objectives.schedules import resampled

log = logging.getLogger(__name__)

# The keys of `diffusion` that a run with `sampling.loras` sets for those adapters.
FEW_STEP_KEYS = {
    *("sampler", "sample_steps", "sample_guidance"),
    *("sample_schedule", "sample_sigmas", "sample_boundary"),
}
_REPLACED_BY_SIGMAS = ("sample_steps", "sample_shift", "sample_schedule")
_REFINING = ("refine_sigmas", "refine_loras", "refine_sampler", "refine_guidance")


def complete_sampling(config: Config, stated: frozenset[str]) -> None:
    """`stated` are the user's keys, which win over the noise levels of a preset or a run."""
    if not (config.is_diffusion and config.predictor):
        return
    spec = config.spec
    if isinstance(spec.diffusion, FlowMatching):
        _settle_sigmas(spec.diffusion, stated)
    if config.sampling.upscaler:
        if not (isinstance(spec.ae, Ltx2VaeConfig) and isinstance(spec.diffusion, FlowMatching)):
            raise UserError(
                "sampling.upscaler is for LTX-2 with flow matching, and this model is "
                f"{spec.predictor.model_id} with {spec.diffusion.model_id}."
            )
    elif "sampling.upscaler" not in stated:
        for key in _REFINING:
            if f"sampling.{key}" in stated:
                raise UserError(f"sampling.{key} is for a second stage. Set sampling.upscaler too.")


def _settle_sigmas(diffusion: FlowMatching, stated: frozenset[str]) -> None:
    sigmas = diffusion.sample_sigmas
    others = [
        key
        for key in _REPLACED_BY_SIGMAS
        if f"diffusion.{key}" in stated and getattr(diffusion, key)
    ]
    if not (sigmas and others):
        return
    steps = len(sigmas) - 1
    if "sample_steps" in others:
        steps = diffusion.sample_steps or steps
    if "diffusion.sample_sigmas" in stated:
        if steps != len(sigmas) - 1:
            log.warning(
                "diffusion.sample_sigmas has %d steps, and replaces diffusion.sample_steps=%d. "
                "--steps and preview.steps spread its levels over another number.",
                *(len(sigmas) - 1, steps),
            )
    elif others == ["sample_steps"]:
        diffusion.sample_sigmas = resampled(sigmas, steps)
    else:
        diffusion.sample_sigmas = None
        diffusion.sample_steps = steps
