"""Stratified timesteps keep each objective's distribution, and cover it evenly."""

import numpy as np
import pytest
import torch

import mm
from mm.objectives.stratified import stratified_generator
from mm.recipes.sora import SoraRecipe
from tests.support import runs

STRATIFIED = "diffusion.stratified=true"


def normal_cdf(values):
    return torch.special.ndtr(torch.tensor(values)).numpy()


def distance_from_uniform(quantiles):
    """Kolmogorov's. For n independent draws it is about 0.87 / sqrt(n)."""
    middles = (np.arange(len(quantiles)) + 0.5) / len(quantiles)
    return np.abs(np.sort(quantiles) - middles).max() + 0.5 / len(quantiles)


@pytest.mark.parametrize(
    ("settings", "cdf"),
    [
        (
            "wan2.1-t2v-1.3b diffusion.timesteps=uniform diffusion.shift=3",
            lambda s: s / (3 - 2 * s),
        ),
        (
            "wan2.1-t2v-1.3b diffusion.timesteps=logit_normal diffusion.shift=1",
            lambda s: normal_cdf(np.log(s / (1 - s))),
        ),
        ("cogvideox-2b", lambda s: s + 0.0005),
    ],
)
def test_the_distribution_stays_and_is_covered_evenly(settings, cdf):
    objective = mm.load_config(*settings.split()).diffusion

    def levels(places):
        generators = (stratified_generator(*place) for place in places)
        return np.array([objective.noise(torch.zeros(1), g).timestep / 1000 for g in generators])

    for first in (0, 10**12):
        assert distance_from_uniform(cdf(levels((7, first + n) for n in range(400)))) < 3 / 400
    # Over the runs' seeds, any one sample has the whole distribution. This is the test at 1%.
    assert distance_from_uniform(cdf(levels((seed, 5) for seed in range(400)))) < 1.63 / 20


@pytest.mark.slow
def test_a_batch_of_one_is_stratified_across_steps_and_a_resume(job, held_out, monkeypatch):
    seen, loss = [], SoraRecipe.loss

    def spy(recipe, prediction, batch):
        seen.extend(batch.inputs.timesteps.tolist())
        return loss(recipe, prediction, batch)

    monkeypatch.setattr(SoraRecipe, "loss", spy)
    plain = ["diffusion.timesteps=uniform", "diffusion.shift=1", "train.global_batch_size=1"]
    for steps in (3, 6):
        mm.train(job, STRATIFIED, plain, f"train.steps={steps}")
    np.testing.assert_allclose(np.diff(seen) / 1000 % 1, [(5**0.5 - 1) / 2] * 5, atol=1e-6)


@pytest.mark.slow
def test_validation_is_as_without_it(job, unbroken, held_out):
    still = [f"validation.path={held_out}", "train.lr=0", "train.steps=1"]
    run, plain = mm.train(job, still, STRATIFIED), unbroken(*still)
    assert runs.val_losses(run) == runs.val_losses(plain)
    assert runs.curve(run)[0, 1] != runs.curve(plain)[0, 1]


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("layout", ["parallel.pp=1", "parallel.pp=2"])
def test_two_ranks_give_one_curve(job, unbroken, tmp_path, layout):
    runs.succeed_on_ranks(2, ["train", *job, STRATIFIED, layout])
    runs.assert_same_curve(tmp_path / "run", unbroken(STRATIFIED))
