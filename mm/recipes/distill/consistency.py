"""Multistep consistency distillation.

The student's few Euler steps cut the path from noise to data into segments. From anywhere in a
segment, it learns the velocity that reaches the segment's end in one step. Its target is one short
step of the teacher, followed by its own answer from there.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch

from mm.common.seeding import derive
from mm.device import current
from mm.loading.config import Config
from mm.loading.recipe import Passes
from mm.nn.features import Features
from mm.recipes.distill.base import DistillRecipe
from mm.recipes.distill.trajectory import Point, per_sample
from mm.recipes.noising import NoisedBatch


class ConsistencyRecipe(DistillRecipe):
    @classmethod
    def passes(cls, config: Config) -> Passes:
        return Passes(1, 1 + cls.teacher_passes(config))

    def _grid(self, batch: Sequence[Features]) -> list[tuple[float, float, float]]:
        """The noise levels where each teacher step starts and ends, and where its segment ends."""
        steps = self.settings.steps
        parts = max(1, round((self.settings.teacher_steps or steps) / steps))
        return [
            (start, stop, low)
            for high, low in pairwise(self.levels(batch))
            for start, stop in pairwise(np.linspace(high, low, parts + 1).tolist())
        ]

    def add_noise(self, batch: Sequence[Features]) -> NoisedBatch:
        grid = self._grid(batch)
        chosen = [grid[derive(sample.seed, "stop") % len(grid)] for sample in batch]
        at_level = [replace(s, noise=(c[0], c[0])) for s, c in zip(batch, chosen, strict=True)]
        noised = super().add_noise(at_level)
        start, stop, end = current().upload(torch.tensor(chosen)).unbind(1)

        ((velocity, later),) = Point.at(noised, start).steps(self.teach, torch.stack([start, stop]))
        taught = per_sample((start - stop) / (start - end))
        target = self.network(later.inputs).lerp(velocity, taught)
        return noised._replace(target=noised.target._replace(values=target))
