"""The rule that picks a model, on made-up figures whose true means are known."""

import numpy as np
import pytest

from mm.evaluation.statistics import mean
from mm.evaluation.verdict.race import corrected_level, race, rounds_up_to
from mm.evaluation.verdict.scores import LIKENESS, score_of


def run(means, seed, noise=0.1, prompts=32):
    """The result, and how many prompts all models took together."""
    random = np.random.default_rng(seed)
    values = np.array(means)[:, None] + random.normal(0, noise, (len(means), prompts))

    def judge(models, count):
        return [{LIKENESS: mean(values[model, :count], np.arange(count))} for model in models]

    rounds = rounds_up_to(prompts)
    level = corrected_level((len(means) + 1) * len(rounds))
    result = race(range(len(means)), judge, rounds, LIKENESS, level)
    return result, sum(standing.prompts for standing in result.standings.values())


@pytest.mark.parametrize("models", [2, 8])
def test_equal_models_seldom_get_a_winner(models):
    winners = [seed for seed in range(100) if len(run([0.5] * models, seed)[0].left) == 1]
    assert len(winners) <= 5


def test_models_that_learned_nothing_seldom_beat_the_base():
    assert len([seed for seed in range(100) if run([0] * 8, seed, 0.3)[0].beats_base]) <= 5


def test_the_best_of_eight_takes_under_half_of_the_prompts():
    outcomes = [run([0.05, 0.2, 0.4, 0.55, 0.7, 0.55, 0.4, 0.3], seed) for seed in range(20)]
    assert all(result.left[0] == 4 and result.beats_base for result, _ in outcomes)
    assert np.mean([spent for _, spent in outcomes]) < 8 * 32 / 2


def test_a_tie_asks_for_about_as_many_prompts_as_settle_it():
    results = (run([0.5, 0.54], seed)[0] for seed in range(40))
    asked = np.median([32 + result.more_prompts() for result in results if len(result.left) > 1])
    # The lead is 0.04, with a deviation of 0.1 * sqrt(2). The normal's quantile is 2.64.
    needed = (2.64 * 0.1 * 2**0.5 / 0.04) ** 2
    assert needed / 2 < asked < needed * 2


def test_a_certain_but_tiny_lead_is_no_win_and_ends_the_rounds():
    result, spent = run([0.5, 0.51], 0, noise=1e-4)
    assert (result.left, result.more_prompts(), spent) == ([1, 0], 0, 24)


def test_one_prompt_decides_nothing():
    result, _ = run([0.1, 0.9], 0, prompts=1)
    assert len(result.left) == 2 and not result.beats_base and result.more_prompts() is None


def test_rounds_grow_and_end_on_every_prompt():
    for prompts in range(1, 300):
        rounds = rounds_up_to(prompts)
        assert rounds == sorted(set(rounds)) and rounds[-1] == prompts


def test_a_score_is_the_likeness_times_each_factor_and_has_both_errors():
    def figure(value, count, noise=0.0):
        return mean(value + noise * np.resize([1, -1], count), np.arange(count))

    figures = {LIKENESS: figure(0.8, 10), "motion": figure(0.5, 10), "drift": figure(0.1, 10)}
    score = score_of(figures | {"sound_fit": figure(0.4, 8, 0.1)}, LIKENESS)
    assert score.value == pytest.approx(0.8 * 0.5 * 0.75)
    # Only the eight clips vary, and the factor's slope is 0.5 / 0.8. Student's t for 7 is 2.365.
    error = 0.8 * 0.5 * 0.625 * 0.1 / 7**0.5
    assert score.over(None).margin_at(0.95) == pytest.approx(2.365 * error, rel=1e-3)


def test_a_score_takes_sound_from_only_some_of_the_clips():
    sound = mean(0.4 + 0.1 * np.resize([1, -1], 8), np.arange(8))
    figures = {LIKENESS: mean(np.ones(6), np.arange(6)), "sound_fit": sound}
    score = score_of(figures | {"picture_fit": mean(np.ones(10), np.arange(10))}, LIKENESS)
    assert score.value == pytest.approx(0.75)
    error = 0.625 * 0.1 / 7**0.5
    assert score.over(None).margin_at(0.95) == pytest.approx(2.365 * error, rel=0.02)
