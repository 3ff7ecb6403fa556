"""`preserve` for data that is mostly stills: a loss on clips that the base has generated.

The base sees a noised clip with its class caption, and the LoRA sees it with the trigger. Their
predictions cannot be held equal, since the LoRA would learn that its subject appears in stills
alone. So the loss compares only how far each place changes from one latent frame to the next, in
the clean clip that a prediction implies. What is at that place is left to the stills.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from mm.common.seeding import derive
from mm.device import current
from mm.job import Job
from mm.loading.preserve import clips_per_step
from mm.nn.features import VIDEO, Features, Tensors, by_name
from mm.nn.states import Inputs
from mm.parallel.network import Network
from mm.recipes.noising import NoisedBatch
from mm.sampling.base_clips import BaseClip

MOTION_LOSS = "motion_loss"
_WEIGHT = 30.0  # against the loss on class captions, as tuned on the two models of the benchmark
_FLOOR = 1e-3  # keeps the root's gradient finite where nothing changes


class _Batch(NamedTuple):
    inputs: Inputs
    weight: float
    noised: NoisedBatch
    clean: Tensor
    base_prediction: Tensor


class MotionLoss:
    def __init__(
        self,
        job: Job,
        clips: Sequence[BaseClip],
        add_noise: Callable[[Sequence[Features]], NoisedBatch],
        record: Callable[[str, Tensor, float], None],
    ) -> None:
        self._config = job.config
        self._mesh = job.mesh
        self._clips = clips
        self._add_noise = add_noise
        self._record = record

    def forward_backward(self, network: Network, step: int, scale: Tensor) -> None:
        """Add this loss's gradients. `scale` is the factor on the samples' own losses."""
        preserve, layout = self._config.preserve, self._mesh.layout
        assert preserve.weight
        turns = layout.forward_count(-(-clips_per_step(self._config) // layout.dp_size))
        positions = range(self._mesh.dp_rank, turns * layout.dp_size, layout.dp_size)
        prepare = partial(self._prepare, network.with_adapter(None), step)
        scale = scale * (_WEIGHT * preserve.weight * preserve.every)
        network.forward_backward(positions, self._loss, prepare=prepare, scale=scale)

    def _prepare(self, base: Network, step: int, position: int) -> _Batch:
        """A step's clips together count as much as its samples. Any beyond them are fillers."""
        config = self._config
        count = clips_per_step(config)
        weight = config.train.global_batch_size / count if position < count else 0.0
        seed = derive(config.train.seed, "motion", step, position)
        clip = self._clips[derive(seed, "clip") % len(self._clips)]
        sample = Features(clip.latents, clip.text, seed, weight, class_text=clip.class_text)
        sample = sample.each(current().upload)
        noised = self._add_noise([sample])
        class_text = config.spec.stack_text([sample.class_text])
        prediction = by_name(base(noised.inputs._replace(text=class_text)))[VIDEO]
        return _Batch(noised.inputs, weight, noised, sample.video["mean"][None], prediction)

    def _loss(self, output: Tensor | Tensors, batch: _Batch) -> Tensor:
        predictions = dict(by_name(output))
        changes = self._changes(predictions.pop(VIDEO), batch)
        error = (changes - self._changes(batch.base_prediction, batch)).square().mean()
        guidance = self._config.spec.diffusion.distilled_guidance or 1.0
        loss = error * batch.noised.target.weight.sum() / guidance**2
        self._record(MOTION_LOSS, loss, batch.weight)
        # The sound is free. Sharded weights and pipelines still need a gradient through it.
        return loss + 0 * sum(prediction.sum() for prediction in predictions.values())

    def _changes(self, prediction: Tensor, batch: _Batch) -> Tensor:
        """The root mean square over the channels of each latent's change, [1, T - 1, H, W].

        For flow matching the clean clip is exactly the one that the prediction implies. Other
        objectives get it with the timestep's share in place of their own noise level.
        """
        objective = self._config.spec.diffusion
        levels = batch.inputs.timesteps.view(1, 1, -1, 1, 1) / objective.num_train_timesteps
        shortfall = levels * (batch.noised.target.values - prediction)
        clean = batch.clean + shortfall[:, :, -batch.clean.shape[2] :]  # without leading frames
        return torch.sqrt(clean.diff(dim=2).square().mean(1) + _FLOOR)
