"""What all models of an evaluation share, and making and measuring one model's videos."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mm.common.errors import UserError
from mm.data.order import shuffled
from mm.evaluation import clips, samples
from mm.evaluation.losses import Losses, validation_losses, validation_samples
from mm.evaluation.measuring import Measurer, Measures
from mm.evaluation.metrics import Measured
from mm.evaluation.models import Model, about
from mm.evaluation.options import Options
from mm.evaluation.trained_on import TrainingData
from mm.evaluation.workspace import CACHE, Workspace
from mm.media.base import ClipError, Media
from mm.sampling.denoise import Settings

log = logging.getLogger(__name__)


class Sampled(NamedTuple):
    """A model's videos, each prompt's in turn, and its held-out losses."""

    settings: Settings
    paths: Sequence[Path]
    measures: Sequence[Measures]
    losses: Losses


class Material:
    """The real clips, the training clips and the prompts. Every method is collective."""

    def __init__(self, models: Sequence[Model], options: Options, space: Workspace) -> None:
        self.options = options
        self.space = space
        self._scanner = clips.Scanner(space.folder / CACHE / "index", space.world, space.progress)
        lead = lead_of(models)
        self.held = held = self._scanner.held_out(lead, models)
        self.framing = clips.common_framing(models, held)
        assert lead.config.validation
        most = max(lead.config.validation.max_clips, options.max_prompts or 0)
        lasting = clips.real_clips(held, self.framing, most)
        any_length = shuffled(len(held), "fixed")[:most].tolist()
        self.training = training = TrainingData(models, held, self._scanner, options)
        self.trained = self._trained_clips(models, [*lasting, *any_length])
        self.unseen = self._not_trained(any_length)  # These may be stills.
        self.has_held_out = bool(self.unseen or self._not_trained(lasting))
        if self.has_held_out:
            lasting = self._not_trained(lasting)
        chosen = lasting or self.unseen or any_length
        if not lasting and (len(models) == 1 or clips.needs_whole_clips(models, held)):
            raise UserError(
                f"--data: no held-out clip lasts the {self.framing.frames} frames that the models "
                "make. Set data.frames."
            )
        prompts = clips.prompts_for(held, chosen, options)
        for model in models:
            with about(model.name), suppress(ClipError):  # such a clip is left out below
                samples.request_for(model, held, prompts[0].clip, 0)
        self.measure = Measurer(options, self.framing, space)
        space.world.on_main(space.create)

        media = [held[clip].media for clip in lasting]
        captions = [held[clip].captions[0] for clip in lasting]
        self.real = self._readable("real clips", media, lasting, captions)
        if lasting and not self.real:
            raise UserError("--data: none of the held-out clips can be read.")
        self.prompts = clips.prompts_for(
            held, self.real.groups.tolist() if self.real else chosen, options
        )

        self.trained_on, notes = space.world.on_main(
            lambda: clips.training_clips(training.searched, self.framing, options.train_clips)
        )
        self.train = self._readable("training clips", self.trained_on, range(len(self.trained_on)))
        self.notes = training.notes + notes

    def is_conditioned(self, model: Model) -> bool:
        return bool(model.given_kinds(self.held.condition_counts()))

    def sample(self, model: Model, prompts: Sequence[clips.Prompt], losses: bool = True) -> Sampled:
        """It makes what is missing, and then frees the device."""
        space = self.space
        with about(model.name):
            identity = space.world.on_main(model.identity)
            videos = samples.Videos(model, identity, prompts, self.held, space)
            videos.encode_ahead()
            found = Losses(None, {})
            if losses and self.has_held_out:
                held = self._scanner.held_out(model)
                found = validation_losses(model, identity, held, self.trained, space)
            videos.make()
        model.pipeline.unload()
        texts = [prompt.text for prompt in prompts for _ in prompt.seeds]
        measures = []
        for measured in self.measure("measure", [Media(str(p)) for p in videos.paths], texts):
            if isinstance(measured, ClipError):
                raise UserError(f"{measured} Delete it, and it is made again.")
            measures.append(measured)
        return Sampled(videos.settings, videos.paths, measures, found)

    def _trained_clips(self, models: Sequence[Model], real: Sequence[int]) -> set[str]:
        """The names of those that would be measured against, and that any model trained on."""
        candidates = [(self.held, real)]
        for model in models:
            with about(model.name):
                held = self._scanner.held_out(model)
            candidates.append((held, [sample.clip for sample in validation_samples(model, held)]))
        return self.space.world.on_main(lambda: self.training.among(candidates))

    def _not_trained(self, chosen: Sequence[int]) -> list[int]:
        return [clip for clip in chosen if self.held[clip].media.name not in self.trained]

    def _readable(
        self,
        task: str,
        media: Sequence[Media],
        groups: Sequence[int],
        captions: Sequence[str] = (),
    ) -> Measured | None:
        measured, kept = [], []
        for found, group in zip(self.measure(task, media, captions), groups, strict=True):
            if isinstance(found, ClipError):
                log.warning("Skipping %s", found)
            else:
                measured.append(found)
                kept.append(group)
        return Measured(measured, np.array(kept)) if measured else None


def lead_of(models: Sequence[Model]) -> Model:
    """The one whose settings read the real clips: the first run, unless that is only a base."""
    runs = [model for model in models if model.run]
    return next((model for model in runs if not model.candidate.is_base), (runs or models)[0])
