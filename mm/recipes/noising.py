"""Noising: from encoded samples to the predictor's inputs and each stream's target."""

import math
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mm.common.errors import UserError
from mm.conditioning.base import NoisedSample
from mm.device import current
from mm.families.spec import ModelSpec
from mm.loading.config import Config
from mm.nn.features import AUDIO, NOTHING, VIDEO, Features, Tensors
from mm.nn.routing import Routing
from mm.nn.states import Inputs, Stream
from mm.objectives.base import Noised, Span
from mm.objectives.stratified import stratified_generator
from mm.transforms.dropout import draw_masks

REDUCED = "mm.reduced"  # marks the nodes of autograd's graph at which a `reduce` ends


class Target(NamedTuple):
    """What the predictor should output for one stream, and how much each value counts.

    Attributes:
        values: The objective's target, shaped like the stream's latents, in fp32. For the video
            that is [B, C, T, H, W].
        weight: Each sample's loss weight, [B], with its dataset's `loss_weight` in it. It is zero
            for a sample that only fills a batch.
        mask: A loss weight for each of the values, or None if they all count equally.
    """

    values: Tensor
    weight: Tensor
    mask: Tensor | None

    def reduce(self, error: Tensor) -> Tensor:
        """Turn an error shaped like `values` into each sample's weighted, masked mean, [B]."""
        if self.mask is None:
            mean = error.flatten(1).mean(1)
        else:
            mask = self.mask.flatten(1)
            mean = (error.flatten(1) * mask).sum(1) / mask.sum(1).clamp(min=1e-12)
        loss = mean * self.weight
        if not torch.compiler.is_compiling() and loss.grad_fn:
            loss.grad_fn.metadata[REDUCED] = True  # type: ignore[index]
        return loss

    def squared_error(self, prediction: Tensor) -> Tensor:
        """The reduced squared error, [B], of a prediction shaped like `values`."""
        return self.reduce((prediction.float() - self.values).square())


class NoisedBatch(NamedTuple):
    """One micro-batch of B samples, as a recipe's `add_noise` makes it and its `loss` gets it.

    It is a named tuple, so `batch._replace(target=...)` gives a changed copy.

    Attributes:
        inputs: What the predictor is called with. Sound is in `inputs.streams["audio"]`.
        target: The video's target. `targets` has those of all streams.
        weight: How many samples the batch counts as.
        extras: Named tensors that `add_noise` leaves for `loss`.
        stream_values: The target values of each stream in `inputs.streams`.
        predictions: In `loss`, the prediction for each stream, shaped like its latents, in fp32.
        hidden_states: In `loss`, the video tokens' states after each of the recipe's
            `hidden_blocks`, by the block's index. Each is [B, L, D], in fp32.
    """

    inputs: Inputs
    target: Target
    weight: float
    extras: Tensors = NOTHING
    stream_values: Tensors = NOTHING
    predictions: Tensors = NOTHING
    hidden_states: Mapping[int, Tensor] = MappingProxyType({})

    @property
    def targets(self) -> dict[str, Target]:
        """Each stream's target by name: `"video"`, and `"audio"` if the clips have sound.

        A sample has the same weight in all of its streams.
        """
        targets = {VIDEO: self.target}
        for name, values in self.stream_values.items():
            targets[name] = Target(values, self.target.weight, None)
        return targets


class _Sample(NamedTuple):
    video: Noised
    conditioned: NoisedSample  # the video's input, after the conditioners
    streams: Mapping[str, Noised]  # all but the video


@torch.no_grad()
def add_noise(
    samples: Sequence[Features], config: Config, spec: ModelSpec, span: Span
) -> NoisedBatch:
    """Noise samples of one shape, at levels within `span` unless a sample has its own."""
    upload = current().upload
    noised = [_noise_sample(sample, spec, span, config.train.seed) for sample in samples]
    conditioned = [sample.conditioned for sample in noised]

    streams = {}
    stream_values = {}
    for name in noised[0].streams:
        parts = [sample.streams[name] for sample in noised]
        timesteps = upload(torch.tensor([float(part.timestep) for part in parts]))
        streams[name] = Stream(torch.stack([part.latents for part in parts]), timesteps)
        stream_values[name] = torch.stack([part.target for part in parts])

    routing = None
    if share := config.train.token_routing:
        routing = Routing(share, tuple(sample.seed for sample in samples))
    inputs = Inputs(
        torch.stack([sample.latents for sample in conditioned]),
        upload(torch.stack(torch.broadcast_tensors(*(sample.timesteps for sample in conditioned)))),
        spec.stack_text([sample.text for sample in samples], config.train.cuda_graph),
        _stack_conditions([sample.conditions for sample in conditioned]),
        latent_stride=spec.latent_stride(config.data.rate),
        fps=config.data.rate,
        routing=routing,
        streams=streams,
        lora_masks=draw_masks(config, [sample.seed for sample in samples]),
    )
    videos = [sample.video for sample in noised]
    weights = [
        sample.weight * sample.loss_weight * video.weight
        for sample, video in zip(samples, videos, strict=True)
    ]
    target = Target(
        torch.stack([video.target for video in videos]),
        upload(torch.tensor(weights)),
        _stack_masks(conditioned),
    )
    weight = sum(sample.weight for sample in samples)
    return NoisedBatch(inputs, target, weight, stream_values=stream_values)


def _noise_sample(sample: Features, spec: ModelSpec, span: Span, run_seed: int) -> _Sample:
    """Everything is drawn from the sample's own seed. Runs depend on the order of the draws."""
    generator = torch.Generator()
    if spec.diffusion.stratified and sample.index is not None:
        generator = stratified_generator(run_seed, sample.index)
    generator.manual_seed(sample.seed)
    conditioning = spec.conditioning
    clean = sample.video.sample(generator)
    mask = None if sample.mask is None else sample.mask.to(clean).expand_as(clean)
    if lead := spec.lead_frames(clean.shape[1]):
        clean = _repeat_first(clean, lead)
        mask = None if mask is None else _repeat_first(mask, lead)
    if leading := conditioning.leading(sample.video):
        clean = torch.cat([*leading, clean], dim=1)
        if mask is not None:  # They keep the share of the loss that they have without a mask.
            mask = torch.cat([*(mask.mean().expand_as(frames) for frames in leading), mask], dim=1)
    patch = math.prod(spec.predictor.patch)
    objective = spec.diffusion.for_stage(*sample.shrunk) if sample.shrunk else spec.diffusion
    video = objective.noise(clean, generator, sample.noise or span, patch)
    conditions = conditioning.for_training(sample.video, clean, generator)
    streams = {
        name: spec.diffusion.for_stream(name).noise(sample.video[name], generator, video.timestep)
        for name in stream_names(spec)
        if name in sample.video
    }
    timestep = torch.tensor(float(video.timestep))
    conditioned = conditioning.apply(NoisedSample(video.latents, timestep, conditions))
    if mask is not None:  # It comes last, so that a conditioner's own mask cannot replace it.
        mask = mask if conditioned.mask is None else mask * conditioned.mask.to(mask)
        conditioned = conditioned._replace(mask=mask)
    return _Sample(video, conditioned, streams)


def stream_names(spec: ModelSpec) -> tuple[str, ...]:
    """What the model denoises besides the video."""
    return (AUDIO,) if spec.audio_ae else ()


def _repeat_first(latents: Tensor, times: int) -> Tensor:
    return torch.cat([latents[:, :1]] * times + [latents], dim=1)


def _stack_masks(samples: Sequence[NoisedSample]) -> Tensor | None:
    if all(sample.mask is None for sample in samples):
        return None
    masks = []
    for sample in samples:
        mask = sample.latents.new_ones(()) if sample.mask is None else sample.mask
        masks.append(mask.to(sample.latents).expand_as(sample.latents))
    return torch.stack(masks)


def _stack_conditions(samples: Sequence[Tensors]) -> Tensors:
    """Batch each named condition. Shorter ones are padded with zeros."""
    if any(sample.keys() != samples[0].keys() for sample in samples):
        raise UserError("A conditioner must give every sample the same names. Drop one as zeros.")
    return {
        name: pad_sequence([torch.atleast_1d(sample[name]) for sample in samples], batch_first=True)
        for name in samples[0]
    }
