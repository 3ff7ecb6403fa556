"""The `sampling` section, and the kinds of value that it shares with `diffusion`."""

import os
import re
from itertools import pairwise
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from mm.common.paths import expanded, full_path
from mm.config.keys import Resume, free, names_with, per_job
from mm.config.values import Amount, PathOrHubId, Section, Share

FlowSampler = Literal[
    "euler", "unipc", "euler_ancestral", "res_multistep", "gradient_estimation", "lcm", "uni_pc"
]
_LORA_ENDING = re.compile(r"(:[^:@/\\]+|@(high|low)){1,2}\Z", re.IGNORECASE)
_LEAST_SIGMA = 1e-6


def _split_at_commas(value: Any) -> Any:
    """ComfyUI's ManualSigmas has them as one text."""
    return [item.strip() for item in value.split(",")] if isinstance(value, str) else value


def _falling_to_zero(sigmas: list[float]) -> list[float]:
    if sigmas[-1] != 0:
        raise ValueError("should end in 0")
    if any(higher - lower < _LEAST_SIGMA for higher, lower in pairwise(sigmas)):
        raise ValueError(f"should fall at each step, by {_LEAST_SIGMA:f} or more")
    return sigmas


def _absolute_if_local(name: str) -> str:
    return full_path(name) if os.path.exists(expanded(name)) else name  # noqa: PTH110


def _absolute_lora(text: str) -> str:
    """The path is made absolute, and keeps the strength and the expert that follow it."""
    ending = _LORA_ENDING.search(text)
    if not ending or os.path.exists(expanded(text)):  # noqa: PTH110
        return _absolute_if_local(text)
    return _absolute_if_local(text[: ending.start()]) + ending[0]


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | os.PathLike) else value


Sigmas = Annotated[
    list[Share],
    Field(min_length=2, max_length=1001),
    BeforeValidator(_split_at_commas),
    AfterValidator(_falling_to_zero),
]
Loras = Annotated[
    list[Annotated[PathOrHubId, AfterValidator(_absolute_lora)]],
    Field(max_length=64),
    BeforeValidator(_as_list),
]
_Weights = Annotated[PathOrHubId, AfterValidator(_absolute_if_local)]


class SamplingConfig(Section):
    """For `mm sample`, previews and `mm eval`. The first two keys are chosen to fit
    `train.memory_gb` when left out."""

    batch_guidance: bool | None = per_job(None, "Run the prompt and its negative as one batch.")
    tiled_decoding: bool | None = per_job(None, "Decode in tiles, which alters pictures a bit.")
    sage_attention: bool = per_job(False, "Use SageAttention, which is faster and approximate.")
    loras: Loras = free([], "Adapters that are on only while sampling, each as in `--lora`.")
    upscaler: _Weights | None = free(
        None, "LTX-2's latent upscaler, for a first stage at a smaller size and a second one."
    )
    refine_sigmas: Sigmas = free(
        [0.909375, 0.725, 0.421875, 0.0], "The second stage's noise levels, ending in 0."
    )
    refine_loras: Loras | None = free(None, "The second stage's adapters, if they differ.")
    refine_sampler: FlowSampler | None = free(None, "The second stage's sampler, if it differs.")
    refine_guidance: Amount = free(1.0, "The second stage's guidance.")

    def handed_on(self) -> dict[str, Any]:
        """What goes with a run's model, since its few steps may need these. The rest is for one
        machine."""
        return self.model_dump(mode="json", include=names_with(SamplingConfig, Resume.FREE))
