"""The `distill` recipe: multistep consistency distillation, with the teacher's guidance built in.

The student's few Euler steps cut the path from noise to data into segments. From anywhere in a
segment, it learns the velocity that reaches the segment's end in one step. Its target is one short
step of the teacher, followed by its own answer from there.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mm.common.memo import digest_of
from mm.common.runs import EMA_MARK
from mm.common.seeding import derive
from mm.config.schema import Config
from mm.data.splits import Clips
from mm.device import current
from mm.families.base import Expert
from mm.nn.features import Features
from mm.nn.predictor import Inputs
from mm.recipes.base import Job, Panel
from mm.recipes.model import Batch, stack_text
from mm.recipes.sora import SoraRecipe
from mm.sampling.previews import Variant, caption_states
from mm.storage.format import read_manifest
from mm.storage.shards import Shard


class DistillRecipe(SoraRecipe):
    @staticmethod
    def digests(config: Config, resuming: bool) -> dict[str, str]:
        digests = SoraRecipe.digests(config, resuming=False)
        if config.distill and (run := config.distill.teacher):
            digests["distill.teacher"] = digest_of(read_manifest(Path(run)).files)
        return digests

    def __init__(self, job: Job, data: Clips) -> None:
        assert job.config.distill
        self.settings = settings = job.config.distill
        run = settings.teacher
        self._source = f"{run}{EMA_MARK * settings.teacher_ema}" if run else None
        super().__init__(job, data)
        (self.student,) = self.engines
        self.teacher = self.engine_for(self.student.expert, frozen=True)
        self._guided = (
            settings.guidance or 0
        ) > 1 and not self.spec.predictor.family.embedded_guidance
        self._stops = cache(self._grid)
        if job.mesh.pp_rank == 0:
            negative = [self.spec.negative_prompt()]
            (self._negative,) = caption_states(job, self.reader, self.encoders, negative)

    def fill_base(self, shards: Mapping[str, Shard], expert: Expert) -> None:
        if self._source:
            taught = expert.config.model_copy(update={"from_pretrained": self._source})
            expert = expert._replace(config=taught)
        super().fill_base(shards, expert)

    @property
    def passes(self) -> int:
        return super().passes + 2 + self._guided

    def _grid(self, tokens: int) -> list[tuple[float, float, float]]:
        """The noise levels where each teacher step starts and ends, and where its segment ends."""
        diffusion, steps = self.spec.diffusion, self.settings.steps
        times = diffusion.start_sampling(steps, tokens, torch.Generator()).timesteps
        edges = [*(times / diffusion.num_train_timesteps).tolist(), 0.0]
        parts = max(1, round((self.settings.teacher_steps or steps) / steps))
        return [
            (start, stop, low)
            for high, low in pairwise(edges)
            for start, stop in pairwise(np.linspace(high, low, parts + 1).tolist())
        ]

    def problems(self, micro_batches: list[list[Features]]) -> Sequence[Batch]:
        return [self._problem(batch) for batch in micro_batches]

    @torch.no_grad()
    def _problem(self, batch: list[Features]) -> Batch:
        if not batch:  # a later stage only passes states along
            for engine in (self.teacher,) * (1 + self._guided) + (self.student,):
                engine.predict(None)
            return batch
        grid = self._stops(self.spec.latent_tokens(batch[0].video.mean.shape[1:]))
        chosen = [grid[derive(sample.seed, "stop") % len(grid)] for sample in batch]
        at_level = [replace(s, noise=(c[0], c[0])) for s, c in zip(batch, chosen, strict=True)]
        posed = self.student.models[0].pose(at_level)
        inputs, (start, stop, end) = posed.inputs, current().upload(torch.tensor(chosen)).unbind(1)

        velocity = self._teach(inputs)
        # Frames that are given clean have timestep zero, and so do not move.
        before = inputs.timesteps.reshape(len(batch), -1)
        after = before * (stop / start)[:, None]
        moved = ((after - before) / self.spec.diffusion.num_train_timesteps)[:, None, :, None, None]
        later = inputs._replace(
            latents=inputs.latents + moved * velocity, timesteps=after.view_as(inputs.timesteps)
        )
        taught = ((start - stop) / (start - end)).view(-1, 1, 1, 1, 1)
        target = self.student.predict(later).lerp(velocity, taught)
        return posed._replace(goal=posed.goal._replace(target=target))

    def _teach(self, inputs: Inputs) -> Tensor:
        guidance = self.settings.guidance or 0
        wanted = self.teacher.predict(inputs._replace(guidance=guidance))
        if not self._guided:
            return wanted
        negative = stack_text(self.spec, [self._negative] * len(wanted))
        return self.teacher.predict(inputs._replace(text=negative)).lerp(wanted, guidance)

    def preview(self, step: int) -> list[Panel]:
        assert self.previewer and self.settings.teacher_steps
        few, full = self.settings.steps, self.settings.teacher_steps
        variants = [
            Variant(f"student, {few} steps", [self.student], few, 1.0),
            Variant(f"teacher, {few} steps", [self.teacher], few, 1.0),
            Variant(f"teacher, {full} steps", [self.teacher], full, self.settings.guidance or 0),
        ]
        panels = self.previewer.panels(step, variants)
        errors = [np.mean((r[0][1] / 255 - r[2][1] / 255) ** 2) for p in panels for r in p.rows]
        if errors:
            panels[0].figures["student_teacher_mse"] = float(np.mean(errors))
        return panels
