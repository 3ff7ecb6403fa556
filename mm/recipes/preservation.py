"""`preserve`: a second loss, which holds a LoRA to its base where the trigger is absent.

In a held step, each micro-batch gets one pass of the base and one more pass that trains. They run
apart from the recipe's own pass, so that no two passes' activations are alive together, and their
number does not depend on the data. A sample may have two things to hold:

- With its class caption: all of its picture and sound.
- With its own caption: the picture outside its loss mask, and the sound if it has none.

One that has both draws one from its seed, which then counts twice.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mm.common.errors import UserError
from mm.common.seeding import derive, uniform
from mm.config.conditions import LOSS_MASK
from mm.data.shares import is_mostly_stills
from mm.data.splits import Clips
from mm.loading.config import Config
from mm.loading.preserve import base_clip_shape, triggers_of
from mm.nn.features import AUDIO, VIDEO, Features, Latents, Tensors, by_name, normal_like
from mm.nn.states import Inputs, Pack
from mm.parallel.network import Network
from mm.recipes.noising import NoisedBatch, Target
from mm.recipes.packing import noise_pack

log = logging.getLogger(__name__)

PRESERVE_LOSS = "preserve_loss"
_STILL_SECONDS = 1.0  # of the sound that a still is given


class _Held(NamedTuple):
    """A sample as both networks see it, and the streams in which they must agree."""

    sample: Features
    streams: frozenset[str]


class _Batch(NamedTuple):
    inputs: Inputs | Pack
    weight: float
    targets: Sequence[Mapping[str, Target]]  # of each of a pack's batches, or of the only one


def holds_samples(config: Config, data: Clips) -> bool:
    """Whether any of the data's own samples may have something to hold."""
    has_masks = data.train.config.use_loss_masks and LOSS_MASK in data.train.condition_counts()
    return bool(triggers_of(config) or has_masks or data.may_have_silent_clips)


def holds_base_clips(config: Config, data: Clips) -> bool:
    """Whether the job has clips that the base generates. It refuses one with nothing to hold."""
    if not config.preserve.weight:
        return False
    mostly_stills = is_mostly_stills(data.train)
    if base_clip_shape(config, mostly_stills):
        return True
    if not holds_samples(config, data):
        raise UserError(
            "preserve.weight has nothing to hold: the data has no trigger, no loss masks, and no "
            "silent clips for a model with sound. Set data.trigger, or preserve.weight=0."
        )
    if mostly_stills and config.preserve.clips and not config.spec.predictor.family.stills_only:
        log.warning(
            "preserve.weight cannot keep the motion here, since the base has conditions of its own "
            "for a clip. Add clips to the data."
        )
    return False


class Preservation:
    def __init__(
        self,
        config: Config,
        add_noise: Callable[[Sequence[Features]], NoisedBatch],
        record: Callable[[str, Tensor, float], None],
    ) -> None:
        self._config = config
        self._spec = config.spec
        self._add_noise = add_noise
        self._record = record

    def forward_backward(
        self, network: Network, batches: Sequence[Sequence[Features]], scale: Tensor
    ) -> None:
        """Add the gradients of a held step. Every rank must give equally many micro-batches.

        `scale` is the factor on the samples' own losses. These steps make up for the others.
        """
        preserve = self._config.preserve
        assert preserve.weight
        prepare = partial(self._prepare, network.with_adapter(None))
        scale = scale * (preserve.weight * preserve.every)
        network.forward_backward(batches, self._losses, prepare=prepare, scale=scale)

    def _prepare(self, base: Network, samples: Sequence[Features]) -> _Batch:
        held = list(map(self._choose, samples))
        chosen = [each.sample for each in held]
        inputs: Inputs | Pack
        if self._config.train.pack_tokens:
            inputs, _, batches = noise_pack(self.noise, self._spec.one_at_a_time, chosen)
            predictions = base(inputs)
        else:
            batches = [self.noise(chosen)]
            inputs = batches[0].inputs
            predictions = [base(inputs)]
        # A model with sound has one sample in a batch. Any other has only the video to hold.
        streams = [each.streams if self._spec.audio_ae else frozenset([VIDEO]) for each in held]
        targets = list(map(self._targets, batches, predictions, streams))
        return _Batch(inputs, sum(sample.weight for sample in samples), targets)

    def _choose(self, sample: Features) -> _Held:
        is_silent = bool(self._spec.audio_ae) and AUDIO not in sample.video
        if is_silent:
            sample = replace(sample, video=Latents(sample.video, audio=self._any_sound(sample)))
        choices = []
        if sample.class_text:
            with_class = replace(sample, text=sample.class_text, mask=None)
            choices.append(_Held(with_class, frozenset([VIDEO, AUDIO])))
        unlearned = {VIDEO: sample.mask is not None, AUDIO: is_silent}
        if streams := frozenset(name for name in unlearned if unlearned[name]):
            outside = None if sample.mask is None else (1 - sample.mask).clamp(min=0)
            choices.append(_Held(replace(sample, mask=outside), streams))
        if not choices:
            return _Held(replace(sample, loss_weight=0.0), frozenset([VIDEO]))
        sample, streams = choices[int(uniform(sample.seed, "preserve") * len(choices))]
        return _Held(replace(sample, loss_weight=sample.loss_weight * len(choices)), streams)

    def _any_sound(self, sample: Features) -> Tensor:
        """Latents are normalised, so noise has their mean and spread at every noise level."""
        spec = self._spec
        assert spec.audio_ae
        frames = spec.ae.clip_shape(sample.video["mean"].shape[1:])[0]
        seconds = frames / spec.fps if frames > 1 else _STILL_SECONDS
        generator = torch.Generator().manual_seed(derive(sample.seed, "sound"))
        like = torch.empty(spec.audio_ae.latent_shape(seconds), device="meta")
        return normal_like(like, generator)

    def noise(self, samples: Sequence[Features]) -> NoisedBatch:
        """The samples' seeds give the noise of their own pass, and both networks the same route."""
        batch = self._add_noise(samples)
        routing = batch.inputs.routing and batch.inputs.routing._replace(in_every_pass=True)
        return batch._replace(inputs=batch.inputs._replace(routing=routing, hidden_blocks=()))

    def _targets(
        self, batch: NoisedBatch, prediction: Tensor | Tensors, streams: frozenset[str]
    ) -> dict[str, Target]:
        """A distilled guidance magnifies a difference, and is divided out as in the plain loss."""
        objective = self._spec.diffusion
        factor = 1 / (objective.distilled_guidance or 1.0) ** 2
        targets = {}
        for name, target in batch.targets.items():
            weight = factor if name in streams else 0.0
            if name != VIDEO:
                weight *= objective.stream_weight(name)
            targets[name] = Target(by_name(prediction)[name], target.weight * weight, target.mask)
        return targets

    def _losses(self, output: Any, batch: _Batch) -> Tensor:
        outputs = output if isinstance(output, Pack) else [output]
        losses = [
            target.squared_error(by_name(prediction)[name])
            for prediction, targets in zip(outputs, batch.targets, strict=True)
            for name, target in targets.items()
        ]
        total = torch.cat(losses).sum()
        self._record(PRESERVE_LOSS, total, batch.weight)
        return total
