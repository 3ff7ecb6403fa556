import math
from statistics import NormalDist

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mm.evaluation.clips import Prompt
from mm.evaluation.features import pixel_changes
from mm.evaluation.samples import vbench_names
from mm.evaluation.statistics import energy_distance, mean, t_quantile


def distance(x, y, of_x, of_y):
    def apart(a, b):
        return np.abs(a[:, None] - b)

    return energy_distance(apart(x, y), (apart(x, x), apart(y, y)), (of_x, of_y))


@pytest.mark.parametrize(
    ("freedom", "table"), [(1, 12.706), (4, 2.776), (30, 2.042), (1000, 1.962)]
)
def test_students_quantiles_are_the_tables(freedom, table):
    assert t_quantile(freedom) == pytest.approx(table, abs=1e-3)


def test_a_means_interval_is_the_textbook_one_over_groups():
    values = np.random.default_rng(0).normal(size=(5, 3))
    found = mean(values.flatten(), np.arange(15) // 3)
    assert found.value == pytest.approx(values.mean())
    assert found.margin == pytest.approx(2.776 * values.mean(1).std(ddof=1) / 5**0.5, 1e-3)
    assert mean(np.ones(3), np.zeros(3)).interval is None


def test_pairing_finds_what_the_intervals_hide():
    random, groups = np.random.default_rng(0), np.arange(20)
    hard = 10 * random.normal(size=20)
    base, better, same = (mean(hard + random.normal(d, 0.1, 20), groups) for d in (0, -0.3, 0))
    assert base.margin > 3 and not better.minus(base).within_noise
    assert same.minus(base).within_noise
    assert base.minus(base._replace(basis="other latents")) is None


@pytest.mark.parametrize("shift", [0, 1])
def test_the_distance_is_unbiased_and_its_interval_covers_on_a_dozen_prompts(shift):
    """Each prompt moves its real clip and its two samples alike. All are N(0 or shift, 1)."""
    random, groups = np.random.default_rng(0), np.arange(12)

    def mean_size(centre):  # of N(centre, 2)
        tail = 1 - 2 * NormalDist(centre, 2**0.5).cdf(0)
        return 2 / math.pi**0.5 * math.exp(-(centre**2) / 4) + centre * tail

    truth, found = 2 * mean_size(shift) - 2 * mean_size(0), []
    for _ in range(600):
        prompts = 0.8 * random.normal(size=12)
        x, y = (np.repeat(prompts, n) + 0.6 * random.normal(size=12 * n) for n in (2, 1))
        found.append(distance(x + shift, y, np.repeat(groups, 2), groups))
    values = np.array([own.value for own in found])
    assert abs(values.mean() - truth) < 3 * values.std() / len(values) ** 0.5
    assert np.mean([abs(own.value - truth) <= own.margin for own in found]) > 0.9


def test_leaving_a_group_out_is_computing_without_it():
    x, y = np.random.default_rng(1).normal(size=(2, 8))
    of_x, of_y = np.arange(8) // 2, np.arange(8) + 1
    without = [
        distance(x[of_x != g], y[of_y != g], of_x[of_x != g], of_y[of_y != g]) for g in range(9)
    ]
    np.testing.assert_allclose(distance(x, y, of_x, of_y).left_out, [own.value for own in without])


def test_a_fade_is_motion_and_a_blink_is_flicker():
    def grey(*levels):
        return pixel_changes(np.tile(np.uint8(levels)[:, None, None, None], (1, 2, 2, 3)))

    assert grey(0, 51, 102, 153) == pytest.approx({"motion": 0.2, "flicker": 0}, abs=1e-6)
    assert grey(0, 51, 0, 51) == pytest.approx({"motion": 0, "flicker": 0.2}, abs=1e-6)


@given(st.lists(st.text(min_size=1) | st.sampled_from(["a", "A", "../a", "é" * 300]), max_size=6))
def test_any_prompts_get_distinct_plain_file_names(texts):
    names = vbench_names([Prompt(text, [0, 1], 0, 0) for text in texts])
    assert list(names.values()) == [text for text in texts for _ in range(2)]
    assert len({name.casefold() for name in names}) == len(names)
    for name in names:
        assert len(name.encode()) <= 255 and name[0] not in ".-" and not {*name} & {*"/\\\0\n"}
