"""Parts of a clip given as latents without noise: Wan's TI2V, LTX, and others after training."""

from typing import Self

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from mm.conditioning.base import Conditioner, Names, NoisedSample
from mm.conditioning.given import Given
from mm.config.conditions import FRAME_KINDS
from mm.config.keys import free
from mm.encoders.frozen import Encoders
from mm.nn.features import Latents, Tensors

_FIRST = "clean_frames"  # [C, given frames, h, w]
_LAST = "clean_last"  # [C, 1, h, w]
_MASKED = "clean_latents"  # [C, T, h, w]
KEPT = "kept"  # [1, T, h, w]: where a mask keeps those. The predictor sets these tokens' timesteps.


def generate_between(
    sample: NoisedSample, first: int, stop: int, kept: Tensor | None = None
) -> NoisedSample:
    """Put the other frames at timestep zero. They add no loss, and nor does what is `kept`."""
    latents, timesteps, conditions, mask = sample
    frames = latents.shape[1]

    def generated(device: torch.device) -> Tensor:
        index = torch.arange(frames, device=device)
        return (index >= first) & (index < stop)

    if first or stop < frames or kept is not None:
        learned = generated(latents.device).view(-1, 1, 1).float()
        if kept is not None:
            learned = learned * (1 - kept)
        mask = learned if mask is None else mask * learned
    return NoisedSample(latents, timesteps * generated(timesteps.device), conditions, mask)


def _generated_frames(latents: Tensor, conditions: Tensors) -> tuple[int, int]:
    """Their start and stop. A clip does without its last frame if none would be left."""
    first = conditions[_FIRST].shape[1] if _FIRST in conditions else 0
    frames = latents.shape[1]
    if _LAST in conditions and first < frames - 1:
        return first, frames - 1
    return first, frames


class CleanFrames(Conditioner):
    """Gives frames as latents at timestep zero, on which there is no loss.

    A family lists it in `conditioners()` if its predictor takes timesteps of shape [B, T], and has
    one latent frame in a token. `kinds` may include `mask` if the predictor also reads `kept`.
    """

    model_id: str = "clean_frames"
    kinds: Names = FRAME_KINDS
    published: Names = free(())
    draws_latents: bool = free(False, "Whether sampling draws from an image's posterior.")
    # `for_run` sets the rest.
    temporal_factor: int = 1
    prefix_probs: list[float] | None = free(None)
    in_previews: bool = free(False)

    def for_run(
        self, taken: set[str], temporal_factor: int, prefix_probs: list[float] | None, is_i2v: bool
    ) -> Self:
        """Return a copy with a run's settings, and without the kinds that others have `taken`.

        Item k of `prefix_probs` is the share of samples whose first k latent frames are kept.
        """
        probs = prefix_probs or []
        published = self.published
        if any(probs[1:]):
            published += ("first_frame",)
        if any(probs[2:]):
            published += ("extend",)
        update = {
            "kinds": tuple(kind for kind in self.kinds if kind not in taken),
            "temporal_factor": temporal_factor,
            "prefix_probs": prefix_probs,
            "published": published,
            "in_previews": is_i2v and bool(probs) and "first_frame" not in taken,
        }
        return self.model_copy(update=update)

    def encode_given(self, given: Given, encoders: Encoders) -> Tensors:
        media = given.media
        tensors = {}
        if "extend" in media:
            tensors[_FIRST] = encoders.encode_clip(media["extend"])["mean"]
        elif "first_frame" in media:
            latents = encoders.encode_clip(media["first_frame"])
            tensors[_FIRST] = latents["mean"]
            if self.draws_latents and given.generator:
                tensors[_FIRST] = latents.sample(given.generator)
        if "last_frame" in media:  # A later latent stands for several frames, so the frame is held.
            held = media["last_frame"].expand(-1, 1 + self.temporal_factor, -1, -1)
            tensors[_LAST] = encoders.encode_clip(held)["mean"][:, -1:]
        if "mask" in media:
            tensors[_MASKED] = whole = encoders.encode_clip(media["video"])["mean"]
            mask = F.pad(media["mask"], (0, 0, 0, 0, self.temporal_factor - 1, 0))
            cell = [size // n for size, n in zip(mask.shape[1:], whole.shape[1:], strict=True)]
            tensors[KEPT] = (F.max_pool3d(mask, cell) <= 0.5).float()
        return tensors

    def for_training(self, stored: Latents, clean: Tensor, generator: Generator) -> Tensors:
        """Something is always left to learn: a mask that would keep all of the rest is dropped."""
        conditions = {}
        if self.prefix_probs:
            drawn = int(torch.multinomial(torch.tensor(self.prefix_probs), 1, generator=generator))
            conditions[_FIRST] = clean[:, : min(drawn, clean.shape[1] - 1)]
        if _MASKED in stored:
            first, stop = _generated_frames(clean, {**stored, **conditions})
            keeps_all = stored[KEPT][:, first:stop].amin() > 0
            conditions[KEPT] = stored[KEPT].masked_fill(keeps_all, 0)
        return conditions

    def for_preview(self, stored: Latents) -> Tensors:
        mean = stored["mean"]
        return {_FIRST: mean[:, :1]} if self.in_previews and mean.shape[1] > 1 else {}

    def apply(self, sample: NoisedSample) -> NoisedSample:
        conditions = sample.conditions
        others = {n: t for n, t in conditions.items() if n not in (_FIRST, _LAST, _MASKED)}
        if len(others) == len(conditions):
            return sample
        first, stop = _generated_frames(sample.latents, conditions)
        sample = sample._replace(latents=self.finish(sample.latents, conditions), conditions=others)
        return generate_between(sample, first, stop, conditions.get(KEPT))

    def finish(self, latents: Tensor, conditions: Tensors) -> Tensor:
        if _MASKED in conditions:
            latents = torch.where(conditions[KEPT] > 0, conditions[_MASKED], latents)
        if _generated_frames(latents, conditions)[1] < latents.shape[1]:
            latents = torch.cat([latents[:, :-1], conditions[_LAST]], 1)
        if (clean := conditions.get(_FIRST)) is not None:
            latents = torch.cat([clean, latents[:, clean.shape[1] :]], 1)
        return latents
