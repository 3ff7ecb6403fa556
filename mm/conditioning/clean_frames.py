"""Parts of a clip given as latents without noise: Wan's TI2V, LTX, and others after training."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from mm.conditioning.base import NoisedSample
from mm.conditioning.given import Given, MediaConditioner
from mm.encoders.frozen import Encoders
from mm.nn.features import Latents, Tensors

_FRAMES, _LAST = "clean_frames", "clean_last"  # [C, given frames, h, w]
_LATENTS = "clean_latents"  # [C, T, h, w]
KEPT = "kept"  # [1, T, h, w]: where those count. The predictor sets these tokens' timesteps


def generate_between(
    sample: NoisedSample, first: int, stop: int, kept: Tensor | None = None
) -> NoisedSample:
    """The other frames are at timestep zero. They add no loss, and nor does what is `kept`."""
    latents, timesteps, conditions, mask = sample
    frames = latents.shape[1]

    def generated(device: torch.device) -> Tensor:
        index = torch.arange(frames, device=device)
        return (index >= first) & (index < stop)

    if first or stop < frames or kept is not None:
        learned = generated(latents.device).view(-1, 1, 1).float()
        learned = learned if kept is None else learned * (1 - kept)
        mask = learned if mask is None else mask * learned
    return NoisedSample(latents, timesteps * generated(timesteps.device), conditions, mask)


def _generated_frames(latents: Tensor, conditions: Tensors) -> tuple[int, int]:
    """Their start and stop. A clip does without its last frame if none would be left."""
    first = conditions[_FRAMES].shape[1] if _FRAMES in conditions else 0
    frames = latents.shape[1]
    if _LAST in conditions and first < frames - 1:
        return first, frames - 1
    return first, frames


class CleanFrames(MediaConditioner):
    """They are at timestep zero, and add no loss."""

    ignored_on_resume: ClassVar = frozenset(
        {"published", "condition_probs", "in_previews", "draws_latents"}
    )

    model_id: str = "clean_frames"
    condition_probs: list[float] | None = None  # item k: the chance of k clean frames in training
    in_previews: bool = False
    draws_latents: bool = False  # from an image's posterior, in place of its mean
    temporal_factor: int = 1

    def encode_given(self, given: Given, encoders: Encoders) -> Tensors:
        media, tensors = given.media, {}
        if "extend" in media:
            tensors[_FRAMES] = encoders.encode_clip(media["extend"])["mean"]
        elif "first_frame" in media:
            latents, generator = encoders.encode_clip(media["first_frame"]), given.generator
            draws = self.draws_latents and generator
            tensors[_FRAMES] = latents.sample(draws) if draws else latents["mean"]
        if "last_frame" in media:  # a later latent stands for several frames, so it is held
            held = media["last_frame"].expand(-1, 1 + self.temporal_factor, -1, -1)
            tensors[_LAST] = encoders.encode_clip(held)["mean"][:, -1:]
        if "mask" in media:
            tensors[_LATENTS] = whole = encoders.encode_clip(media["video"])["mean"]
            mask = F.pad(media["mask"], (0, 0, 0, 0, self.temporal_factor - 1, 0))
            cell = [size // n for size, n in zip(mask.shape[1:], whole.shape[1:], strict=True)]
            tensors[KEPT] = (F.max_pool3d(mask, cell) <= 0.5).float()
        return tensors

    def for_training(self, stored: Latents, clean: Tensor, generator: Generator) -> Tensors:
        """Something is always left to learn: a mask that would keep all of the rest is dropped."""
        conditions = {}
        if self.condition_probs:
            drawn = int(
                torch.multinomial(torch.tensor(self.condition_probs), 1, generator=generator)
            )
            conditions[_FRAMES] = clean[:, : min(drawn, clean.shape[1] - 1)]
        if _LATENTS in stored:
            first, stop = _generated_frames(clean, {**stored, **conditions})
            keeps_all = stored[KEPT][:, first:stop].amin() > 0
            conditions[KEPT] = stored[KEPT].masked_fill(keeps_all, 0)
        return conditions

    def for_preview(self, stored: Latents) -> Tensors:
        mean = stored["mean"]
        return {_FRAMES: mean[:, :1]} if self.in_previews and mean.shape[1] > 1 else {}

    def apply(self, sample: NoisedSample) -> NoisedSample:
        latents, conditions = sample.latents, sample.conditions
        if not conditions.keys() & {_FRAMES, _LAST, _LATENTS}:
            return sample
        first, stop = _generated_frames(latents, conditions)
        others = {n: t for n, t in conditions.items() if n not in (_FRAMES, _LAST, _LATENTS)}
        sample = sample._replace(latents=self.finish(latents, conditions), conditions=others)
        return generate_between(sample, first, stop, conditions.get(KEPT))

    def finish(self, latents: Tensor, conditions: Tensors) -> Tensor:
        if _LATENTS in conditions:
            latents = torch.where(conditions[KEPT] > 0, conditions[_LATENTS], latents)
        if _generated_frames(latents, conditions)[1] < latents.shape[1]:
            latents = torch.cat([latents[:, :-1], conditions[_LAST]], 1)
        if (clean := conditions.get(_FRAMES)) is not None:
            latents = torch.cat([clean, latents[:, clean.shape[1] :]], 1)
        return latents
