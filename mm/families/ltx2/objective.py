"""Flow matching as LTX-2 has it: its training noise, and guidance for video and sound."""

import math
from statistics import NormalDist
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from mm.config.values import Amount, Count, Share
from mm.nn.features import AUDIO, VIDEO, Tensors
from mm.objectives.base import Step
from mm.objectives.flow import FlowMatching

# Conditions that say what a pass leaves out. Only their names count, so no value is read back.
ISOLATED = "isolated"  # the attention between video and sound
PERTURBED = "perturbed."  # the self-attention of the block whose number follows
DENOISED = "denoised"  # a prediction: the clean values of all video tokens, given ones included

_STRETCHED = (-2.5758, 3.0902)  # the 0.5th and 99.9th percentile, in standard deviations
_BISECTIONS = 40
# Each key's value where guidance is on, and where it is off.
_SCALES = {"stg_scale": (1.0, 0.0), "modality_scale": (3.0, 1.0), "guidance_rescale": (0.7, 0.0)}
_AUDIO_GUIDANCE = 7.0
_SHIFT_BY_TOKENS = {
    "use_dynamic_shifting": True,
    "base_image_seq_len": 1024,
    "base_shift": 0.95,
    "max_image_seq_len": 4096,
    "max_shift": 2.05,
    "shift_terminal": 0.1,
}


class Ltx2Flow(FlowMatching):
    """Guidance keys that are left out take the authors' values, unless the guidance is 1 or less.
    The sound's then follow the video's, but for `audio_guidance`."""

    ignored_on_resume: ClassVar = FlowMatching.ignored_on_resume | {
        *(f"{prefix}{key}" for key in _SCALES for prefix in ("", "audio_")),
        *("audio_guidance", "stg_blocks", "shift_by_tokens", "shift_terminal"),
    }

    uniform_share: Share = 0.1  # of the draws, with timesteps=shifted_logit_normal
    shift_by_tokens: bool = False  # more tokens shift more, unless `sample_shift` is set
    shift_terminal: Annotated[Share, Field(lt=1)] | None = None  # sampling's last noise level
    audio_guidance: Amount | None = None
    stg_blocks: tuple[Count, ...] = ()
    stg_scale: Amount | None = None
    audio_stg_scale: Amount | None = None
    modality_scale: Amount | None = None
    audio_modality_scale: Amount | None = None
    guidance_rescale: Share | None = None
    audio_guidance_rescale: Share | None = None

    @classmethod
    def read_published(cls, published: dict[str, Any]) -> dict[str, Any]:
        """The scheduler's shift is for sampling. The training noise has a shift of its own."""
        return super().read_published(published) | {"shift": 1.0}

    def _quantile(self, level: float, logits: NormalDist) -> float:
        """The logit-normal's bulk is stretched over 0..1, so that low noise is trained too."""
        if self.timesteps != "shifted_logit_normal":
            return super()._quantile(level, logits)
        low, high = ((1 + math.tanh((logits.mean + z * logits.stdev) / 2)) / 2 for z in _STRETCHED)
        first, last = map(NormalDist().cdf, _STRETCHED)
        stretched = (super()._quantile(low + level * (high - low), logits) - first) / (last - first)
        return stretched + self.uniform_share * (level - stretched)

    def _level(self, quantile: float, logits: NormalDist) -> float:
        if self.timesteps != "shifted_logit_normal":
            return super()._level(quantile, logits)
        level = 0.5
        for depth in range(2, _BISECTIONS):
            level += math.copysign(0.5**depth, quantile - self._quantile(level, logits))
        return level

    def scheduler(self) -> Any:
        scheduler = super().scheduler()
        changes = dict[str, Any]()
        if self.shift_by_tokens and not self.sample_shift:
            changes |= _SHIFT_BY_TOKENS
        if self.shift_terminal is not None:
            changes["shift_terminal"] = self.shift_terminal
        return type(scheduler).from_config(scheduler.config, **changes) if changes else scheduler

    @property
    def needs_negative_prompt(self) -> bool:
        return (self.audio_guidance or 1) > 1

    def _scales(self, key: str, step: Step) -> dict[str, float]:
        video, audio = getattr(self, key), getattr(self, f"audio_{key}")
        video = _SCALES[key][step.guidance <= 1] if video is None else video
        return {VIDEO: video, AUDIO: video if audio is None else audio, DENOISED: video}

    def guide(self, predictions: Tensors, step: Step) -> Tensors:
        """Each kind of guidance leads away from a worse prediction, and they add up."""
        wanted = {name: own[:1] for name, own in predictions.items()}
        guided, flag = dict(wanted), torch.zeros_like(step.timesteps[VIDEO])

        def avoid(worse: Tensors, scales: dict[str, float], neutral: float) -> None:
            for name, own in wanted.items():
                guided[name] = guided[name] + (scales[name] - neutral) * (own - worse[name][-1:])

        audio = _AUDIO_GUIDANCE if step.guidance > 1 else 1.0
        audio = audio if self.audio_guidance is None else self.audio_guidance
        avoid(predictions, {VIDEO: step.guidance, DENOISED: step.guidance, AUDIO: audio}, 1)
        if self.stg_blocks and max((scales := self._scales("stg_scale", step)).values()) > 0:
            avoid(step.predict({f"{PERTURBED}{n}": flag for n in self.stg_blocks}), scales, 0)
        # Also for a still, which it leaves as it is: ranks that share weights need equal passes.
        if max((scales := self._scales("modality_scale", step)).values()) > 1:
            avoid(step.predict({ISOLATED: flag}), scales, 1)
        shares = self._scales("guidance_rescale", step)
        return {n: self._rescaled(n, guided, wanted, step, shares[n]) for n in step.latents}

    def _rescaled(
        self, name: str, guided: Tensors, wanted: Tensors, step: Step, share: float
    ) -> Tensor:
        """Guidance widens the spread of the clean values. That share of it is taken back."""
        if not share:
            return guided[name]
        latents, sigma = step.latents[name], step.timesteps[name] / self.num_train_timesteps
        before, after = (latents - sigma * own[name] for own in (wanted, guided))
        whole = (wanted[DENOISED], guided[DENOISED]) if name == VIDEO else (before, after)
        factor = 1 + share * (whole[0].std() / whole[1].std() - 1)
        return (latents - factor * after) / sigma
