"""Sampling a base and its tuned models for the race, and asking why some of them lost."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from mm.common.errors import UserError
from mm.common.triggers import filled_in
from mm.data.dataset import Dataset
from mm.data.order import shuffled
from mm.evaluation.clips import Prompt
from mm.evaluation.material import Material, Sampled
from mm.evaluation.measuring import Row
from mm.evaluation.metrics import Figures, Measured
from mm.evaluation.models import Model, about
from mm.evaluation.statistics import LEVEL, Estimate
from mm.evaluation.verdict import figures
from mm.evaluation.verdict.copies import TrainingClips
from mm.evaluation.verdict.prompts import names_subject, prompts_of_trial
from mm.evaluation.verdict.race import (
    SMALLEST_LEAD,
    Result,
    clearly_leads,
    corrected_level,
    race,
    rounds_up_to,
)
from mm.evaluation.verdict.scores import (
    LEAST_LEARNED,
    LEAST_SURVIVAL,
    LIKENESS,
    LOSS_FALL,
    OVER_PROMPTS,
    score_of,
)

log = logging.getLogger(__name__)

_MOST_REFERENCES = 32
_MOST_SEARCHED = 20_000  # captions, for the trigger
_WEAKER, _STRONGER = 0.7, 1.25
_DIAGNOSING_PROMPTS = 6
_FEWEST_TO_DIAGNOSE = 3  # Fewer prove nothing, and these videos may take all of the base's steps.


@dataclass(eq=False)
class Entrant:
    """A model at one strength, and all that has been found about it so far."""

    number: int  # in the report
    model: Model
    sampled: dict[int, Sampled] = field(default_factory=dict)  # by the number of prompts
    survival: float | None = None
    as_trained: float | None = None  # its likeness there, if it fails only as it will be used

    @property
    def prompts(self) -> int:
        return max(self.sampled)

    @property
    def is_rounded_away(self) -> bool:
        return self.survival is not None and self.survival < LEAST_SURVIVAL


class Outcome(NamedTuple):
    base: Entrant
    result: Result[Entrant]


def can_try(models: Sequence[Model], material: Material) -> bool:
    """Whether the others were tuned from the first to show what the real clips show."""
    base, *tuned = models
    if not tuned or not all(model.is_tuned_from(base) for model in tuned):
        return False
    if any(model.checkpoint and _recipe(model) in ("distill", "dpo") for model in tuned):
        return False
    # A video that starts on a training clip's frame shows the subject whatever the model learned.
    return material.has_held_out or not any(map(material.is_conditioned, models))


def _recipe(model: Model) -> str:
    return model.trained_with.get("recipe", "sora")


class Trial:
    """Creating and running it are collective."""

    def __init__(self, models: Sequence[Model], material: Material) -> None:
        self._material = material
        self.options = material.options
        self.entrants = [Entrant(number, model) for number, model in enumerate(models)]
        self._base, *self._tuned = self.entrants
        lead = self._tuned[0].model
        self.prompts = material.space.world.on_main(lambda: prompts_of_trial(material, lead))
        held = material.held
        rows = _subject_rows(held, lead.config.data.trigger, _MOST_REFERENCES, material.unseen)
        references = material.measure.take_subject(rows)
        if not references:
            raise UserError("--data: none of the subject's clips can be read.")
        self.has_held_out = bool(material.unseen)
        self._references = references
        self._held_out = material.measure.thumbnails_of(rows) if material.unseen else []
        self._training_clips: dict[tuple[int, ...], TrainingClips | None] = {}

    def run(self) -> Outcome:
        count = len(self.prompts.subject)
        rounds = rounds_up_to(count) if self.options.all_checkpoints else [count]
        # The one further comparison in each round covers the base and the other strength.
        level = corrected_level((len(self._tuned) + 1) * len(rounds))
        result = race(self._tuned, self._judge, rounds, LIKENESS, level)
        self._find_failures_in_use(result)
        if self._shows_in_the_loss_alone(result):
            result = race(self._tuned, self._judge, rounds, LOSS_FALL, level)
        if self.options.all_checkpoints:
            self._try_another_strength(result)
        return Outcome(self._base, result)

    def shown(self, prompt: Prompt) -> str:
        trigger = self._tuned[0].model.config.data.trigger
        return filled_in(prompt.text, trigger) if trigger else prompt.text

    def _judge(
        self, entrants: Sequence[Entrant], count: int, base: Entrant | None = None
    ) -> list[Figures]:
        """With a `base` of their own, they are judged by their videos alone."""
        with_losses = base is None
        log.info("Judging %d model(s) against the base on %d prompts.", len(entrants), count)
        start = self._videos(base or self._base, count, with_losses)
        videos = [self._videos(entrant, count, with_losses) for entrant in entrants]
        trained = [self._trained_on(entrant.model) for entrant in entrants]
        found = figures.of_videos(videos, start, self._references, trained)
        if with_losses and _recipe(self._base.model) != "distill":
            falls = {entrant: self._falls(entrant) for entrant in (*self._tuned, *entrants)}
            for own, entrant in zip(found, entrants, strict=True):
                own |= falls[entrant] | figures.fits(falls[entrant], list(falls.values()))
        return found

    def _falls(self, entrant: Entrant) -> Figures:
        base = self._base
        return figures.falls_of_losses(
            entrant.sampled[entrant.prompts].losses, base.sampled[base.prompts].losses
        )

    def _videos(self, entrant: Entrant, count: int, with_losses: bool) -> figures.Videos:
        subject, others = self.prompts.subject[:count], self.prompts.others[:count]
        if not entrant.sampled and with_losses:
            with about(entrant.model.name):
                entrant.survival = self._material.space.world.on_main(entrant.model.survival)
        if count not in entrant.sampled:
            entrant.model.pipeline.triggers.tests.update(prompt.text for prompt in others)
            entrant.sampled[count] = self._material.sample(
                entrant.model, [*subject, *others], with_losses
            )
        measures = entrant.sampled[count].measures
        groups = [group for group, prompt in enumerate(subject) for _ in prompt.seeds]
        return figures.Videos(
            Measured(measures[: len(groups)], np.array(groups)),
            Measured(measures[len(groups) :], np.arange(len(others))) if others else None,
            [subject[group].text for group in groups],
        )

    def _trained_on(self, model: Model) -> TrainingClips | None:
        material = self._material
        datasets = material.training.of(model)
        if (key := tuple(map(id, datasets))) not in self._training_clips:
            most = material.options.train_clips
            trigger = model.config.data.trigger
            rows = [row for dataset in datasets for row in _subject_rows(dataset, trigger, most)]
            rows = list({row.media: row for row in rows}.values())[:most]
            trained = material.measure.thumbnails_of(rows)
            is_enough = len(trained) > 1 or (trained and self._held_out)
            self._training_clips[key] = (
                TrainingClips(trained, self._held_out) if is_enough else None
            )
        return self._training_clips[key]

    def _find_failures_in_use(self, result: Result[Entrant]) -> None:
        """Samples a few models as they trained, where that may be what they lack."""
        count = min(_DIAGNOSING_PROMPTS, len(self.prompts.subject))
        if count < _FEWEST_TO_DIAGNOSE:
            return
        enough = max(result.leading.score.value / 2, LEAST_LEARNED[LIKENESS])
        for entrant in self._suspects(result, enough):
            model = entrant.model.as_trained()
            # Its own base may be on some of the machines only.
            is_everywhere = all(self._material.space.world.everywhere(partial(bool, model)))
            if not (model and is_everywhere):
                continue
            base = Entrant(0, self._base.model.as_trained(entrant.model) or self._base.model)
            (found,) = self._judge([Entrant(entrant.number, model)], count, base)
            there = score_of(found, LIKENESS)
            here = result.standings[entrant].score.value
            if there.value - there.over(None).margin_at(LEVEL) > max(enough, here):
                entrant.as_trained = found[LIKENESS].value

    def _suspects(self, result: Result[Entrant], enough: float) -> list[Entrant]:
        """Of each run that has no good checkpoint, the one that should have been good."""
        runs: dict[object, list[Entrant]] = {}
        for entrant in self._tuned:
            checkpoint = entrant.model.checkpoint
            runs.setdefault(checkpoint.parent if checkpoint else entrant, []).append(entrant)

        def promise(entrant: Entrant) -> float:
            fall = result.standings[entrant].figures.get(LOSS_FALL)
            return fall.value if fall else entrant.model.step or 0

        failed = (
            run
            for run in runs.values()
            if all(result.standings[entrant].score.value < enough for entrant in run)
        )
        suspects = (max(run, key=promise) for run in failed)
        return [entrant for entrant in suspects if not entrant.is_rounded_away]

    def _shows_in_the_loss_alone(self, result: Result[Entrant]) -> bool:
        """A LoRA of a movement or a voice changes no single frame."""
        found = [standing.figures for standing in result.standings.values()]
        merged = [s.figures for e, s in result.standings.items() if not e.is_rounded_away]
        return (
            not any(_has_gained(own[LIKENESS]) for own in found)
            and all(LOSS_FALL in own for own in found)
            and any(own[LOSS_FALL].value >= LEAST_LEARNED[LOSS_FALL] for own in merged)
            and all(entrant.as_trained is None for entrant in self._tuned)
        )

    def _try_another_strength(self, result: Result[Entrant]) -> None:
        """A winner that lost something is tried weaker, and one that lost nothing stronger.

        Where no model beats the base, the one that learned most is tried weaker.
        """
        if result.beats_base and len(result.left) > 1:
            return
        learned = {e: s.figures[result.learned].value for e, s in result.standings.items()}
        entrant = result.left[0] if result.beats_base else max(learned, key=learned.__getitem__)
        if not entrant.model.has_adapter or learned[entrant] < LEAST_LEARNED[result.learned]:
            return
        standing = result.standings[entrant]
        has_lost = any(standing.score.factors.get(name, 1) < 0.95 for name in OVER_PROMPTS)
        strength = entrant.model.strength * (_WEAKER if has_lost else _STRONGER)
        other = Entrant(entrant.number, entrant.model.at_strength(round(strength, 2)))
        for count in rounds_up_to(standing.prompts):
            both = race([entrant, other], self._judge, [count], result.learned, result.level)
            result.standings[other] = both.standings[other]
            before, after = both.standings[entrant].score, both.standings[other].score
            if after.value < (1 + SMALLEST_LEAD) * before.value:
                return
        if both.beats_base and clearly_leads(after, before, result.level):
            result.standings[entrant] = both.standings[entrant]
            result.left = [other]


def _has_gained(likeness: Estimate) -> bool:
    """One prompt says nothing of the noise, so its value is taken as it is."""
    return likeness.value >= max(LEAST_LEARNED[LIKENESS], likeness.margin or 0)


def _subject_rows(
    dataset: Dataset, trigger: str | None, most: int, among: Sequence[int] = ()
) -> list[Row]:
    """Those with the trigger, if any has it. The others are there to keep what the base knew."""
    clips = among or shuffled(len(dataset), "fixed")[:_MOST_SEARCHED].tolist()
    named = (clip for clip in clips if names_subject(dataset[clip].captions[0], trigger))
    return [Row(dataset, clip) for clip in list(islice(named, most)) or clips[:most]]
