"""DMD2: distribution matching distillation, without its adversarial term.

A critic learns to denoise the student's samples, as the teacher denoises real clips. Where the two
disagree about a noised sample, the student is moved from the critic's answer towards the teacher's.
The student only ever sees its own trajectory, so a clip supplies just its caption and conditions.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from mm.common.seeding import derive
from mm.device import current
from mm.loading.config import Config
from mm.loading.recipe import Passes, Roles
from mm.nn.features import Features, normal_like
from mm.objectives.flow import shifted
from mm.optim.adamw import Update
from mm.recipes.distill.base import DistillRecipe
from mm.recipes.distill.trajectory import Point, per_sample
from mm.recipes.noising import NoisedBatch

_EDGE = 0.02  # of the noise levels, where neither network's answer is reliable


class Trajectory(NamedTuple):
    """The student's steps on one micro-batch."""

    points: list[Point]  # before each
    clips: list[Tensor]  # what each one takes the clean latents to be
    seeds: list[int]

    def pick(self, turn: int) -> tuple[Point, Tensor]:
        """One step for each sample. Later turns go round the others."""
        steps = [(derive(seed, "step") + turn) % len(self.points) for seed in self.seeds]

        def each(options: Sequence[Tensor]) -> Tensor:
            return torch.stack([options[step][index] for index, step in enumerate(steps)])

        point = self.points[0]._replace(
            latents=each([before.latents for before in self.points]),
            level=each([before.level for before in self.points]),
        )
        return point, each(self.clips)


class Dmd2Recipe(DistillRecipe):
    figures: ClassVar = ("critic_loss",)

    @classmethod
    def roles(cls, config: Config) -> Roles:
        return Roles(frozen=("teacher",), trained=("critic",))

    @classmethod
    def passes(cls, config: Config) -> Passes:
        assert config.distill and config.distill.critic_steps
        judging = 1 + cls.teacher_passes(config)
        return Passes(1 + config.distill.critic_steps, 2 * config.distill.steps + judging)

    def step(self, batches: Sequence[Sequence[Features]], lr: float) -> Update:
        # The critic gets other samples than the student, or it would judge what it has just seen.
        trajectories = [self._sample(batch, "critic") for batch in batches]
        peak = self.config.train.lr
        critic_lr = lr / peak * self.settings.critic_lr if peak and self.settings.critic_lr else lr
        for turn in range(self.settings.critic_steps or 0):
            noised = partial(self._for_critic, turn)
            update = self.update("critic", trajectories, noised, self._critic_loss, critic_lr)
            if not (update.applied or update.overflow):
                return update
        return super().step(batches, lr)

    def add_noise(self, batch: Sequence[Features]) -> NoisedBatch:
        """The target's values are the gradient for the student's clip."""
        trajectory = self._sample(batch, "student")
        point, clip = trajectory.pick(0)
        noised, _ = self._noised(point, clip, trajectory.seeds, 0)
        real = noised.clean(self.teach(noised.inputs))
        fake = noised.clean(self.networks["critic"](noised.inputs))
        target = point.start.target
        # So that every noise level pushes about equally hard.
        unweighted = target._replace(weight=torch.ones_like(target.weight))
        size = per_sample(unweighted.reduce((clip - real).abs())).clamp(min=1e-8)
        return point.start._replace(
            inputs=point.inputs,
            target=target._replace(values=(fake - real) / size),
            extras={"level": point.level},
        )

    def loss(self, prediction: Tensor, batch: NoisedBatch) -> Tensor:
        """Half the squared distance from the student's clip to itself less the gradient."""
        moved = per_sample(batch.extras["level"]) * (prediction.detach() - prediction)
        return batch.target.reduce((moved + batch.target.values).square() / 2)

    def _critic_loss(self, prediction: Tensor, batch: NoisedBatch) -> Tensor:
        losses = batch.target.squared_error(prediction)
        self.record("critic_loss", losses.sum(), batch.weight)
        return losses

    def _for_critic(self, turn: int, trajectory: Trajectory) -> NoisedBatch:
        point, clip = trajectory.pick(turn)
        noised, noise = self._noised(point, clip, trajectory.seeds, turn)
        target = point.start.target._replace(values=noise - clip)
        return point.start._replace(inputs=noised.inputs, target=target)

    @torch.no_grad()
    def _sample(self, batch: Sequence[Features], purpose: str) -> Trajectory:
        levels = self.levels(batch)
        seeds = [derive(sample.seed, purpose) for sample in batch]
        noise = (levels[0], levels[0])
        start = super().add_noise(
            [
                replace(sample, seed=seed, noise=noise)
                for sample, seed in zip(batch, seeds, strict=True)
            ]
        )
        by_sample = current().upload(torch.tensor(levels))[:, None].expand(-1, len(batch))
        point = Point.at(start, by_sample[0])
        trajectory = Trajectory([], [], seeds)
        for velocity, reached in point.steps(self.network, by_sample):
            trajectory.points.append(point)
            trajectory.clips.append(point.clean(velocity))
            point = reached
        return trajectory

    def _noised(
        self, point: Point, clips: Tensor, seeds: Sequence[int], turn: int
    ) -> tuple[Point, Tensor]:
        """The clips with fresh noise, and that noise."""
        shift = self.settings.critic_shift or 1
        levels, noises = [], []
        for clip, seed in zip(clips, seeds, strict=True):
            generator = torch.Generator().manual_seed(derive(seed, "noise", turn))
            share = torch.rand((), generator=generator).item() * (1 - _EDGE)
            levels.append(max(_EDGE, shifted(share, shift)))
            noises.append(normal_like(clip, generator))
        level, noise = current().upload(torch.tensor(levels)), torch.stack(noises)
        return point._replace(latents=clips.lerp(noise, per_sample(level)), level=level), noise
