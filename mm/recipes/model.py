"""The composite model: clip -> encode -> features -> noise -> predict -> loss."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from mm import device
from mm.config.schema import Config
from mm.device import DTYPES, current
from mm.distributed.packing import pack, unpack
from mm.encoders.frozen import Encoders
from mm.families.base import Expert
from mm.families.spec import ModelSpec
from mm.loading.weights import base_shards, fill, fill_adapters
from mm.nn.features import Features, Text
from mm.nn.lora import inject
from mm.nn.predictor import Hidden, Inputs, Predictor
from mm.objectives.base import Noised
from mm.storage.shards import Shard, named_weights


class Target(NamedTuple):
    """All that the loss needs besides the prediction. Always fp32."""

    target: Tensor  # [B, C, T, H, W]
    weight: Tensor  # [B]
    mask: Tensor | None  # like the target


class NoisedBatch(NamedTuple):
    """A micro-batch with its noise drawn."""

    inputs: Inputs
    goal: Target
    weight: float  # of its samples together


Batch = Sequence[Features] | NoisedBatch


@dataclass
class Prediction:
    output: Tensor
    goal: Target


class SoRAModel(nn.Module):
    """A frozen autoencoder and text encoders, a diffusion objective and a trainable predictor.

    `SoRAModel(config)` loads all of them onto the config's device. The trainer passes in parts
    that it has laid out itself.
    """

    def __init__(
        self,
        config: Config,
        *,
        predictor: Predictor | None = None,
        encoders: Encoders | None = None,
        expert: Expert | None = None,
    ) -> None:
        super().__init__()
        self.spec, self.fps = ModelSpec.of(config), config.data.rate
        self.expert = expert or next(e for e in self.spec.predictor.experts() if e.chosen)
        here = current() if predictor else device.select(config.train.device)
        self.precision = DTYPES[here.with_defaults(config.train).precision or "fp32"]
        if predictor is None:
            predictor = self.expert.config.build()
            if config.lora:
                inject(predictor, config.lora, self.precision)
            predictor.to_empty(device=here.torch_device)
            fill(base_shards(predictor), self.expert, config.train.seed)
            if config.lora:
                fill_adapters(predictor, self.expert, config)
        self.predictor = predictor
        self.diffusion = self.spec.diffusion
        self.encoders = encoders or Encoders.needed(config, self.precision)
        self._fixed_shapes = config.train.cuda_graph
        self._input: Tensor | None = None

    @property
    def ae(self) -> nn.Module | None:
        return self.encoders.ae

    @property
    def text_encoder(self) -> Sequence[nn.Module]:
        return self.encoders.text

    def encode(self, clip: Tensor, caption: str, seed: int, mask: Tensor | None = None) -> Features:
        """One clip, [3, T, H, W] in -1..1. `mask` weighs its loss and broadcasts to its latents."""
        video, text = self.encoders.encode_clip(clip), self.encoders.encode_caption(caption)
        return Features(video, text, seed, mask=mask)

    @property
    def pre_process(self) -> bool:
        """Whether this is the first pipeline stage, which takes the batch."""
        return self.predictor.pre_process

    @property
    def post_process(self) -> bool:
        """Whether this is the last pipeline stage, which returns a prediction."""
        return self.predictor.post_process

    def set_input_tensor(self, packed: Tensor | Sequence[Tensor | None] | None) -> None:
        """Hand a later stage what the one before it returned."""
        self._input = packed[0] if isinstance(packed, Sequence) else packed

    def forward(self, batch: Batch = ()) -> Prediction | Tensor:
        """A prediction for `compute_loss`; or, before the last stage, the next stage's input.

        That is one tensor, because Megatron back-propagates through a stage's first output only.
        The goal rides in it, so later stages need no data.
        """
        inputs: Inputs | Hidden
        if self.pre_process:
            inputs, goal, _ = batch if isinstance(batch, NoisedBatch) else self.pose(batch)
        else:
            inputs, goal = self._receive()
        with current().autocast(self.precision):
            output = self.predictor(inputs)
        return Prediction(output, goal) if self.post_process else pack((output, goal))

    def compute_loss(self, prediction: Prediction) -> Tensor:
        """The mean over samples of each one's masked mean squared error."""
        target, weight, mask = prediction.goal
        error = (prediction.output.float() - target).square().flatten(1)
        if mask is None:
            return (error.mean(1) * weight).mean()
        mask = mask.flatten(1)
        return ((error * mask).sum(1) / mask.sum(1).clamp(min=1e-12) * weight).mean()

    def trainable(self) -> dict[str, nn.Parameter]:
        """By global name. With LoRA, only the adapters."""
        weights = named_weights(self.predictor, self.expert.prefix)
        return {name: weight for name, weight in weights.items() if weight.requires_grad}

    def sharded_state_dict(self) -> dict[str, Shard]:
        """This rank's pieces of the trainable weights: what a checkpoint saves."""
        return {name: Shard.of(weight) for name, weight in self.trainable().items()}

    def _receive(self) -> tuple[Hidden, Target]:
        packed, self._input = self._input, None
        assert packed is not None, "a later stage needs set_input_tensor before each forward"
        hidden, goal = unpack(packed)
        return Hidden(*hidden), Target(*goal)

    @torch.no_grad()
    def pose(self, batch: Sequence[Features]) -> NoisedBatch:
        problems, masks, given = zip(*map(self._problem, batch), strict=True)
        latents, upload = torch.stack([problem.latents for problem in problems]), current().upload
        timesteps = torch.tensor([float(problem.timestep) for problem in problems])
        if self.diffusion.condition_frames:  # given frames are at timestep zero
            noisy = torch.arange(latents.shape[2]) >= torch.tensor(given)[:, None]
            timesteps = timesteps[:, None] * noisy
        conditions = [s.video.condition for s in batch if s.video.condition is not None]
        images = [s.video.image for s in batch if s.video.image is not None]
        inputs = Inputs(
            latents,
            upload(timesteps),
            stack_text(self.spec, [sample.text for sample in batch], self._fixed_shapes),
            torch.stack(conditions) if conditions else None,
            pad_sequence(images, batch_first=True) if images else None,
            cell=self.spec.cell(self.fps),
        )
        mask = None
        if any(one is not None for one in masks):
            mask = torch.stack([torch.ones_like(latents[0]) if m is None else m for m in masks])
        weights = [s.weight * problem.weight for s, problem in zip(batch, problems, strict=True)]
        target = torch.stack([problem.target for problem in problems])
        goal = Target(target, upload(torch.tensor(weights)), mask)
        return NoisedBatch(inputs, goal, sum(sample.weight for sample in batch))

    def _problem(self, sample: Features) -> tuple[Noised, Tensor | None, int]:
        """One sample's noised latents, its loss mask, and how many frames are given clean."""
        generator = torch.Generator().manual_seed(sample.seed)
        clean = sample.video.sample(generator)
        mask = None if sample.mask is None else sample.mask.to(clean).expand_as(clean)
        if lead := self.spec.lead_frames(clean.shape[1]):
            clean = _repeat_first(clean, lead)
            mask = None if mask is None else _repeat_first(mask, lead)
        span, patch = sample.noise or self.expert.noise, math.prod(self.spec.predictor.patch)
        problem = self.diffusion.noise(clean, generator, span, patch)
        if given := self.diffusion.clean_frames(clean.shape[1], generator):
            problem.latents[:, :given] = clean[:, :given]
            mask = torch.ones_like(clean) if mask is None else mask.clone()
            mask[:, :given] = 0
        return problem, mask, given


def _repeat_first(latents: Tensor, times: int) -> Tensor:
    return torch.cat([latents[:, :1]] * times + [latents], dim=1)


def stack_text(
    spec: ModelSpec, captions: Sequence[tuple[Tensor, ...]], fixed: bool = False
) -> tuple[Text, ...]:
    """From each caption's states by encoder, to each encoder's batch."""
    by_encoder = zip(spec.text_encoders, zip(*captions, strict=True), strict=True)
    return tuple(Text.stack(states, encoder.max_length, fixed) for encoder, states in by_encoder)
