"""What every method of distillation shares: the teacher, the student's steps and previews."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from mm.common.errors import UserError
from mm.common.memo import digest_of
from mm.common.runs import EMA_MARK, split_ema
from mm.config.data import DataConfig
from mm.config.datasets import FOLDER_KEYS
from mm.config.registry import DISTILLATIONS
from mm.config.sources import Tree, merge
from mm.config.validation import validate
from mm.families.capabilities import require
from mm.loading import parent
from mm.loading.config import NO_TEACHER, Config
from mm.loading.exported import trained_sparsity
from mm.loading.recipe import MODEL_SECTIONS, RecipeSchema, Roles
from mm.loading.recipe_sections import DistillConfig
from mm.nn.features import Features
from mm.nn.states import Inputs
from mm.nn.tiles import Sparsity
from mm.objectives.flow import FlowMatching
from mm.objectives.schedules import resampled
from mm.parallel.experts import census
from mm.recipes.sora import SoraRecipe
from mm.sampling.previews import Panel, Variant
from mm.weights.checkpoint import read_manifest
from mm.weights.location import PIPELINE_INDEX, Location


class DistillRecipe(SoraRecipe):
    sections: ClassVar = (*MODEL_SECTIONS, "distill")
    fine_tuning_lr: ClassVar = 2e-6
    lora_lr: ClassVar = 2e-5
    needs_negative_prompt: ClassVar = True
    model_keys: ClassVar = ("distill.teacher",)

    @classmethod
    def with_defaults(cls, tree: Tree) -> Tree:
        """Put a teacher run's model and data beneath the user's own keys."""
        section = tree.get("distill")
        if not isinstance(section, dict) or not section.get("teacher"):
            return tree
        folder, ema = split_ema(section["teacher"], follow=False)
        if not (found := parent.find(tree, folder, "distill.teacher", "distill.teacher")):
            location = Location.parse(section["teacher"], "distill.teacher")
            if location.is_local and not location.file(PIPELINE_INDEX):
                raise UserError(f"distill.teacher: {location} holds no trained diffusion model.")
            return tree | {"from_pretrained": location.root, "distill": section | {"teacher": None}}
        other = isinstance(data := tree.get("data"), dict) and data.get("path")
        saved = found.handed_on(found.manifest.config, same_data=not other)
        teacher, chosen_ema = split_ema(found.name)  # A verdict may have chosen the EMA.
        found = found._replace(name=teacher.as_posix())
        section = section | ({"teacher_ema": True} if ema or chosen_ema else {})
        if (earlier := saved.get("distill") or {}).get("teacher") == found.name:
            # This is the student's own checkpoint, whose sampling settings are not the teacher's.
            section = {key: earlier[key] for key in ("teacher_steps", "guidance")} | section
        base: Tree = {key: saved.get(key) for key in ("task", "data", *parent.PARTS)}
        base["predictor"] |= {"from_pretrained": None}
        base["data"] |= {"caption_dropout": 0}  # the student never runs without its prompt
        base["data"] |= {"stages": [], "stages_total": None}
        base["data"].pop("on_change", None)  # consent to that is for one run
        if other:  # Its clips may have the same names as the teacher's.
            base["data"] |= dict.fromkeys((*FOLDER_KEYS, "masklabel"))
        if base["data"].pop("pairs", None):
            base["data"]["path_column"] = None if other else "chosen"
        if other and "data" not in validate(DataConfig, saved["data"], "data").sizings:
            # Each of the teacher's datasets had its own sizes, so those of `data` never trained.
            base["data"] |= dict(
                zip(("frames", "height", "width"), found.manifest.shape, strict=True)
            )
            base["data"]["buckets"] = None
        given = data if isinstance(data := tree.get("data"), dict) else {}
        listed = isinstance(base["data"].get("buckets"), list)  # automatic ones yield by themselves
        if listed and {"frames", "height", "width"} & set(given):
            base["data"]["buckets"] = None
        return merge(base, tree | {"distill": section | {"teacher": found.name}})

    @classmethod
    def complete(cls, config: Config, read_published: bool) -> None:
        """The student is set up to sample in a few Euler steps."""
        if not config.predictor:
            return
        config.distill = distill = config.distill or DistillConfig()
        spec, diffusion = config.spec, config.spec.diffusion
        if not distill.teacher and not spec.predictor.from_pretrained:
            raise UserError(NO_TEACHER)
        if not isinstance(diffusion, FlowMatching) or census(config).total > 1:
            raise UserError("recipe=distill needs a flow-matching model with a single expert.")
        require(spec.predictor, "distill")
        if config.data.stages:
            raise UserError(
                "recipe=distill does not work with data.stages, since the student learns the "
                "noise levels that it samples with at one size. Set data.stages=null."
            )
        steps, guidance = spec.sampling_defaults()
        assert not isinstance(guidance, tuple), "a pair needs two networks"
        distill.teacher_steps = distill.teacher_steps or steps
        distill.guidance = guidance if distill.guidance is None else distill.guidance
        if distill.method == "dmd2":
            distill.critic_steps = distill.critic_steps or 5
            distill.critic_shift = distill.critic_shift or diffusion.shift
        elif distill.critic_steps or distill.critic_lr or distill.critic_shift:
            raise UserError("The critic's keys in distill need distill.method=dmd2.")
        diffusion.sampler = "euler"
        diffusion.sample_steps = distill.steps
        if diffusion.sample_sigmas:
            diffusion.sample_sigmas = resampled(diffusion.sample_sigmas, distill.steps)
        diffusion.sample_guidance = 1
        # The recipe picks each sample's noise level itself.
        diffusion.timesteps = "uniform"
        diffusion.stratified = False
        diffusion.weighting = "none"
        diffusion.noise_range = (0.0, 1.0)

    @classmethod
    def variant(cls, config: Config) -> type[RecipeSchema]:
        return DISTILLATIONS[(config.distill or DistillConfig()).method]

    @classmethod
    def parent_key(cls, config: Config) -> str:
        if config.distill and config.distill.teacher:
            return "distill.teacher"
        return super().parent_key(config)

    @classmethod
    def roles(cls, config: Config) -> Roles:
        return Roles(frozen=("teacher",))

    @classmethod
    def teacher_passes(cls, config: Config) -> int:
        """Two if its guidance needs the negative prompt."""
        assert config.distill
        guided = (config.distill.guidance or 0) > 1
        return 2 if guided and not config.spec.predictor.embeds_guidance else 1

    @classmethod
    def _keeps_guidance(cls, config: Config) -> bool:
        return False  # the targets come from the teacher

    @classmethod
    def digests(cls, config: Config, resuming: bool) -> dict[str, str]:
        digests = super().digests(config, resuming)
        if config.distill and (run := config.distill.teacher):
            digests["distill.teacher"] = digest_of(read_manifest(Path(run)).files)
        return digests

    @classmethod
    def missing_weights(cls, config: Config) -> str | None:
        return None  # a teacher is required

    @property
    def settings(self) -> DistillConfig:
        assert self.config.distill
        return self.config.distill

    def setup(self) -> None:
        self.teacher = self.networks["teacher"]
        self._levels = cache(self._schedule)
        (self._negative,) = self.feed.encode_captions([self.spec.negative_prompt()])
        # The teacher attends as it was trained to, whatever the student does.
        self.teacher.sparsity = trained_sparsity(self.network.first_weights)

    def _set_sparsity(self, sparsity: Sparsity) -> None:
        teachers = self.teacher.sparsity
        super()._set_sparsity(sparsity)
        self.teacher.sparsity = teachers

    def _first_checkpoint(self) -> str | None:
        run = self.settings.teacher
        return run + EMA_MARK if run and self.settings.teacher_ema else run

    def levels(self, batch: Sequence[Features]) -> list[float]:
        """The noise level before each of the student's steps on these clips, and then zero."""
        return self._levels(self.spec.latent_tokens(batch[0].video["mean"].shape[1:]))

    def _schedule(self, tokens: int) -> list[float]:
        diffusion = self.spec.diffusion
        times = diffusion.start_sampling(self.settings.steps, tokens, torch.Generator()).timesteps
        return [*(times / diffusion.num_train_timesteps).tolist(), 0.0]

    def teach(self, inputs: Inputs) -> Tensor:
        """The teacher's guided velocity."""
        guidance = self.settings.guidance or 0
        positive = self.teacher(inputs._replace(guidance=guidance))
        if self.teacher_passes(self.config) == 1:
            return positive
        negative = self.spec.stack_text([self._negative] * len(positive))
        return self.teacher(inputs._replace(text=negative)).lerp(positive, guidance)

    def preview(self, step: int) -> list[Panel]:
        assert self._previewer and self.settings.teacher_steps
        few, full = self.settings.steps, self.settings.teacher_steps
        variants = [
            Variant(f"student, {few} steps", self.network, few, 1.0),
            Variant(f"teacher, {few} steps", self.teacher, few, 1.0),
            Variant(f"teacher, {full} steps", self.teacher, full, self.settings.guidance or 0),
        ]
        panels = self._previewer.panels(step, variants)
        errors = [np.mean((r[0][1] / 255 - r[2][1] / 255) ** 2) for p in panels for r in p.rows]
        if errors:
            panels[0].figures["student_teacher_mse"] = float(np.mean(errors))
        return panels
