"""Flow matching as LTX-2 has it: its training noise, and guidance for video and sound."""

import math
from statistics import NormalDist
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field
from torch import Tensor

from mm.config.keys import fixed, free
from mm.config.sampling import SamplingConfig
from mm.config.values import Amount, Count, Share
from mm.families.ltx2.predictor import DENOISED
from mm.nn.features import AUDIO, VIDEO, Tensors
from mm.nn.states import Perturbation
from mm.objectives.base import Step
from mm.objectives.flow import FlowMatching

_STRETCHED = (-2.5758, 3.0902)  # the 0.5th and 99.9th percentile, in standard deviations
_BISECTIONS = 40
# These are the defaults where guidance is on, and where it is off.
_GUIDED = {"stg_scale": 1.0, "modality_scale": 3.0, "guidance_rescale": 0.7}
_UNGUIDED = {"stg_scale": 0.0, "modality_scale": 1.0, "guidance_rescale": 0.0}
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

    comfyui_levels: ClassVar[int] = 10_000

    uniform_share: Share = fixed(
        0.1, "With `timesteps=shifted_logit_normal`, this share of the noise levels is uniform."
    )
    shift_by_tokens: bool = free(False, "Shift more for more tokens, unless `sample_shift` is set.")
    shift_terminal: Annotated[Share, Field(lt=1)] | None = free(
        None, "The last noise level of sampling."
    )
    audio_guidance: Amount | None = free(None, "The sound's guidance; 7 if the video is guided.")
    stg_blocks: tuple[Count, ...] = free((), "The blocks whose self-attention STG skips.")
    stg_scale: Amount | None = free(None, "The strength of STG; 1 if guided, and 0 for off.")
    audio_stg_scale: Amount | None = free(None, "The sound's `stg_scale`, if it differs.")
    modality_scale: Amount | None = free(
        None, "Guidance away from a pass in which the streams are apart; 3 if guided, 1 for off."
    )
    audio_modality_scale: Amount | None = free(None, "The sound's `modality_scale`, if it differs.")
    guidance_rescale: Share | None = free(
        None, "The share of the spread that guidance adds which is taken back; 0.7 if guided."
    )
    audio_guidance_rescale: Share | None = free(
        None, "The sound's `guidance_rescale`, if it differs."
    )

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

    def for_refining(self, sampling: SamplingConfig) -> Self:
        """The second stage has classifier-free guidance alone, and the same for both streams."""
        plain = _UNGUIDED | {f"audio_{key}": value for key, value in _UNGUIDED.items()}
        plain["audio_guidance"] = max(sampling.refine_guidance, 1.0)
        return super().for_refining(sampling).model_copy(update=plain)

    @property
    def needs_negative_prompt(self) -> bool:
        return (self.audio_guidance or 1) > 1

    @property
    def perturbed_passes(self) -> int:
        return 2 if self.stg_blocks else 1

    def _scales(self, key: str, step: Step) -> dict[str, float]:
        """The value of that key for each name in a prediction."""
        video = getattr(self, key)
        if video is None:
            video = _GUIDED[key] if step.guidance > 1 else _UNGUIDED[key]
        audio = getattr(self, f"audio_{key}")
        return {VIDEO: video, DENOISED: video, AUDIO: video if audio is None else audio}

    def guide(self, predictions: Tensors, step: Step) -> Tensors:
        """Each kind of guidance leads away from a worse prediction, and they add up."""
        wanted = {name: both[:1] for name, both in predictions.items()}
        guided = dict(wanted)

        def avoid(worse: Tensors, scales: dict[str, float], neutral: float) -> None:
            for name, better in wanted.items():
                guided[name] = guided[name] + (scales[name] - neutral) * (better - worse[name][-1:])

        audio = self.audio_guidance
        if audio is None:
            audio = _AUDIO_GUIDANCE if step.guidance > 1 else 1.0
        avoid(predictions, {VIDEO: step.guidance, DENOISED: step.guidance, AUDIO: audio}, 1)
        scales = self._scales("stg_scale", step)
        if self.stg_blocks and max(scales.values()) > 0:
            avoid(step.predict(Perturbation(blocks=self.stg_blocks)), scales, 0)
        # This changes nothing for a still, but ranks that share weights must run as many passes.
        scales = self._scales("modality_scale", step)
        if max(scales.values()) > 1:
            avoid(step.predict(Perturbation(isolated=True)), scales, 1)
        shares = self._scales("guidance_rescale", step)
        return {
            name: self._rescaled(name, guided, wanted, step, shares[name]) for name in step.latents
        }

    def _rescaled(
        self, name: str, guided: Tensors, wanted: Tensors, step: Step, share: float
    ) -> Tensor:
        """Guidance widens the spread of the clean values, and this takes a share of that back."""
        if not share:
            return guided[name]
        latents = step.latents[name]
        sigma = step.timesteps[name] / self.num_train_timesteps
        clean = latents - sigma * guided[name]
        if name == VIDEO:  # The pipelines count the given tokens too.
            ratio = wanted[DENOISED].std() / guided[DENOISED].std()
        else:
            ratio = (latents - sigma * wanted[name]).std() / clean.std()
        return (latents - (1 + share * (ratio - 1)) * clean) / sigma
