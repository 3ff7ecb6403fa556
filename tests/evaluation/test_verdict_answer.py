"""The verdict's prompts and words, on made-up captions and figures."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from mm.evaluation.options import Options
from mm.evaluation.statistics import mean
from mm.evaluation.verdict.answer import how_to_get
from mm.evaluation.verdict.faults import faults_of
from mm.evaluation.verdict.prompts import in_new_scenes
from mm.evaluation.verdict.race import race
from mm.evaluation.verdict.scores import LIKENESS, LOSS_FALL
from mm.evaluation.verdict.trial import Entrant, Trial


def raced(*checkpoints, noise=0.0):
    """The entrants and the result, for a run's checkpoints that have these figures."""
    entrants = [
        Entrant(step, SimpleNamespace(name=str(step), checkpoint=Path("run", str(step)), step=step))
        for step in range(1, len(checkpoints) + 1)
    ]

    def judge(left, count):
        def figures(number):
            errors = np.resize([noise, -noise], count) * (-1) ** number
            values = checkpoints[number - 1].items()
            return {name: mean(value + errors, np.arange(count)) for name, value in values}

        return [figures(entrant.number) for entrant in left]

    return entrants, race(entrants, judge, [12], LIKENESS, 0.95)


def test_without_a_trigger_new_prompts_still_name_the_subject():
    captions = ["Anna sits on a bench.", "A photo of Anna", "The video shows Anna"]
    prompts = in_new_scenes(captions, None)
    assert all("Anna" in prompt and prompt not in captions for prompt in prompts)
    assert len(set(prompts)) == 12


def test_a_poor_fit_is_overtraining_only_after_the_best_fit():
    entrants, result = raced(*({LIKENESS: 0.8, "picture_fit": fit} for fit in (0.4, 1, -0.5)))
    assert [[fault.text for fault in faults_of(entrant, result)] for entrant in entrants] == [
        ["is undertrained: on held-out clips it gains 40% of what the best does."],
        [],
        ["is overtrained: its held-out loss for picture is above the base's."],
    ]


def test_a_tie_advises_only_flags_that_are_missing_and_allowed():
    plain, rounds = Options(None, Path()), Options(None, Path(), all_checkpoints=True, samples=10)
    assert how_to_get(50, plain).endswith("with --all-checkpoints --max-prompts 50.")
    assert how_to_get(1000, rounds).endswith("with --max-prompts 1000.")
    assert "--" not in how_to_get(2001, plain) + how_to_get(1001, rounds)


def test_an_early_checkpoint_that_is_rounded_away_leaves_the_others_their_loss():
    (early, late), result = raced(*({LIKENESS: 0, LOSS_FALL: fall} for fall in (0, 0.2)))
    trial = SimpleNamespace(_tuned=[early, late])
    early.survival, late.survival = 0.5, 0.99
    assert Trial._shows_in_the_loss_alone(trial, result)
    late.survival = 0.5
    assert not Trial._shows_in_the_loss_alone(trial, result)


def test_a_failure_in_use_names_what_was_lost():
    (frozen, unlike), result = raced({LIKENESS: 0.8, "motion": 0}, {LIKENESS: 0.01, "motion": 1})
    frozen.as_trained = unlike.as_trained = 0.8
    in_use, motion = faults_of(frozen, result)
    assert (in_use.name, motion.name) == ("deployment", "motion") and "likeness" not in in_use.text
    assert faults_of(unlike, result)[0].text.endswith("80% there and 1% here.")


@pytest.mark.parametrize(("noise", "by_loss"), [(0.05, False), (0.3, True)])
def test_a_likeness_within_noise_leaves_the_verdict_to_the_loss(noise, by_loss):
    # On twelve prompts, the margin is 2.2 / sqrt(11) of the noise: 0.03 and 0.2.
    entrants, result = raced({LIKENESS: 0.1, LOSS_FALL: 0.2}, noise=noise)
    assert Trial._shows_in_the_loss_alone(SimpleNamespace(_tuned=entrants), result) == by_loss
