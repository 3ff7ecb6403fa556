"""What is asked of a model for one video, checked before any weights load."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mm.common.errors import UserError
from mm.config.values import threshold_or_interval
from mm.families.capabilities import require
from mm.loading.config import Config
from mm.sampling.conditions import Sources, read_sources
from mm.sampling.denoise import Settings
from mm.sampling.stages import Stages

log = logging.getLogger(__name__)

MAX_STEPS = 10_000


class Request(NamedTuple):
    """One video's settings, checked and with the defaults filled in."""

    settings: Settings
    seed: int
    negative_prompt: str
    sources: Sources
    refining_sources: Sources | None = None  # With a second stage, `sources` are the first's.

    @property
    def sources_by_stage(self) -> list[Sources]:
        return [self.sources, self.refining_sources] if self.refining_sources else [self.sources]


def read_settings(
    config: Config,
    size: Sequence[int | None],
    fps: float | None,
    steps: int | None,
    guidance: float | None,
) -> Settings:
    """None takes the model's default. `size` is the frames, the height and the width."""
    asked = zip(size, config.data.shapes[0], strict=True)
    frames, height, width = (default if value is None else value for value, default in asked)
    config.spec.check_shape((frames, height, width), ("frames", "height", "width"))
    usual_steps, usual_guidance = config.spec.sampling_defaults()
    steps = usual_steps if steps is None else steps
    if not 0 < steps <= MAX_STEPS:
        raise UserError(f"steps={steps} must be between 1 and {MAX_STEPS}.")
    if steps != usual_steps and getattr(config.diffusion, "sample_sigmas", None):
        log.info("The %d steps of diffusion.sample_sigmas are spread over %d.", usual_steps, steps)
    if guidance is not None and not 0 <= guidance < math.inf:
        raise UserError(f"guidance={guidance} must be 0 or more; up to 1 turns it off.")
    scale = usual_guidance if guidance is None else guidance
    return Settings((frames, height, width), fps or config.data.rate, steps, scale)


def read_request(
    config: Config,
    stages: Stages,
    settings: Settings,
    negative_prompt: str | None,
    given: Mapping[str, Any],
    seed: int,
    step_cache: float,
    strength: float | None,
) -> Request:
    """`given` has the conditions by their names in `generate`. Their files are read here."""
    spec = config.spec
    if not -(2**63) <= seed < 2**63:
        raise UserError(f"seed={seed} must fit in 64 bits.")
    try:
        threshold_or_interval(step_cache)
    except ValueError as error:
        raise UserError(f"step_cache={step_cache:g} {error}.") from None
    if step_cache != 1:
        require(spec.predictor, "step_cache", f"step_cache={step_cache:g}")
    if negative_prompt and spec.predictor.cfg_scale(math.inf) <= 1:
        log.warning("This model takes guidance as an input, so the negative prompt has no effect.")
    sources = read_sources(spec, given, strength, settings.shape, settings.fps)
    settings = settings._replace(strength=sources.strength or 1.0, step_cache=float(step_cache))
    if settings.skipped == settings.steps:
        raise UserError(
            f"--strength {settings.strength:g} leaves none of the {settings.steps} steps. Raise "
            "either."
        )
    request = Request(settings, seed, spec.negative_prompt(negative_prompt), sources)
    if not stages.is_two:
        return request
    shape = settings.shape
    if stages.uncropped_size(shape) == shape[1:]:
        first = read_sources(spec, given, strength, stages.first_shape(shape), settings.fps)
    else:  # Read again, they would get another crop, and not line up with the second stage.
        media = dict(sources.media)
        for kind, pixels in sources.media.items():
            if pixels.shape[2:] == shape[1:]:
                shrunk = stages.shrink_pixels(pixels, shape)
                media[kind] = shrunk.round() if kind == "mask" else shrunk
        first = sources._replace(media=media)
    second = sources._replace(media=stages.for_refining(sources.media), strength=None)
    return request._replace(sources=first, refining_sources=second)
