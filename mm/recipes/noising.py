"""From encoded samples to what the predictor is asked, and how far its answer is off."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mm.common.errors import UserError
from mm.conditioning.base import NoisedSample
from mm.device import current
from mm.families.spec import ModelSpec
from mm.loading.config import Config
from mm.nn.features import AUDIO, AUDIO_TIMESTEPS, NOTHING, VIDEO, Features, Tensors
from mm.nn.predictor import Inputs
from mm.nn.routing import Routing
from mm.objectives.base import Noised, Span

_AUDIO_TARGET = "audio_target"


class Target(NamedTuple):
    """All that a loss needs besides the prediction. Always fp32."""

    values: Tensor  # [B, C, T, H, W]
    weight: Tensor  # [B]
    mask: Tensor | None  # like the values

    def reduce(self, error: Tensor) -> Tensor:
        """From an error for each value to each sample's weighted, masked mean, [B]."""
        if self.mask is None:
            return error.flatten(1).mean(1) * self.weight
        error, mask = error.flatten(1), self.mask.flatten(1)
        return (error * mask).sum(1) / mask.sum(1).clamp(min=1e-12) * self.weight

    def squared_error(self, prediction: Tensor) -> Tensor:
        return self.reduce((prediction.float() - self.values).square())


class NoisedBatch(NamedTuple):
    inputs: Inputs
    target: Target
    weight: float  # of its samples together
    extras: Tensors = NOTHING  # whatever else a recipe's loss needs

    @property
    def audio_target(self) -> Target | None:
        """None unless its clips have sound."""
        values = self.inputs.conditions.get(_AUDIO_TARGET)
        return None if values is None else Target(values, self.target.weight, None)

    def with_targets(self, values: Tensors, weight: Tensor) -> "NoisedBatch":
        """Other values for the video, and for the sound if they name it."""
        audio = {_AUDIO_TARGET: values[AUDIO]} if AUDIO in values else {}
        inputs = self.inputs._replace(conditions={**self.inputs.conditions, **audio})
        return self._replace(inputs=inputs, target=Target(values[VIDEO], weight, self.target.mask))


@torch.no_grad()
def add_noise(
    samples: Sequence[Features], config: Config, spec: ModelSpec, span: Span
) -> NoisedBatch:
    """`span` holds the noise levels of the expert that is asked."""
    noised, given = zip(*(_noise_one(sample, spec, span) for sample in samples), strict=True)
    latents, upload = torch.stack([one.latents for one in given]), current().upload
    share = config.train.token_routing
    inputs = Inputs(
        latents,
        upload(torch.stack(torch.broadcast_tensors(*(one.timesteps for one in given)))),
        spec.stack_text([sample.text for sample in samples], config.train.cuda_graph),
        _stack_conditions([one.conditions for one in given]),
        latent_stride=spec.latent_stride(config.data.rate),
        fps=config.data.rate,
        routing=Routing(share, tuple(sample.seed for sample in samples)) if share else None,
    )
    mask = None
    if any(one.mask is not None for one in given):
        masks = (latents.new_ones(()) if one.mask is None else one.mask for one in given)
        mask = torch.stack([own.to(latents).expand_as(latents[0]) for own in masks])
    weights = [sample.weight * one.weight for sample, one in zip(samples, noised, strict=True)]
    values = torch.stack([one.target for one in noised])
    target = Target(values, upload(torch.tensor(weights)), mask)
    return NoisedBatch(inputs, target, sum(sample.weight for sample in samples))


def _noise_one(sample: Features, spec: ModelSpec, span: Span) -> tuple[Noised, NoisedSample]:
    generator, conditioning = torch.Generator().manual_seed(sample.seed), spec.conditioning
    clean = sample.video.sample(generator)
    mask = None if sample.mask is None else sample.mask.to(clean).expand_as(clean)
    if lead := spec.lead_frames(clean.shape[1]):
        clean = _repeat_first(clean, lead)
        mask = None if mask is None else _repeat_first(mask, lead)
    if leading := conditioning.leading(sample.video):
        clean = torch.cat([*leading, clean], dim=1)
        mask = None if mask is None else torch.cat([*map(torch.ones_like, leading), mask], dim=1)
    patch = math.prod(spec.predictor.patch)
    noised = spec.diffusion.noise(clean, generator, sample.noise or span, patch)
    conditions = dict(conditioning.for_training(sample.video, clean, generator))
    if spec.audio_ae and AUDIO in sample.video:
        audio = spec.diffusion.noise_audio(sample.video[AUDIO], generator, noised.timestep)
        time = current().upload(torch.tensor(float(audio.timestep)))
        conditions |= {AUDIO: audio.latents, AUDIO_TIMESTEPS: time, _AUDIO_TARGET: audio.target}
    timestep = torch.tensor(float(noised.timestep))
    return noised, conditioning.apply(NoisedSample(noised.latents, timestep, conditions, mask))


def _repeat_first(latents: Tensor, times: int) -> Tensor:
    return torch.cat([latents[:, :1]] * times + [latents], dim=1)


def _stack_conditions(samples: Sequence[Tensors]) -> Tensors:
    """Batch each named condition. Shorter ones are padded with zeros."""
    if any(own.keys() != samples[0].keys() for own in samples):
        raise UserError("A conditioner must give every sample the same names. Drop one as zeros.")
    return {
        name: pad_sequence([torch.atleast_1d(own[name]) for own in samples], batch_first=True)
        for name in samples[0]
    }
