"""A dataset's `loss_weight`. A step's loss and gradients are linear in these factors."""

import json

import pytest
import torch

import mm
from mm.recipes.distill.dmd2 import Dmd2Recipe
from mm.recipes.sora import SoraRecipe
from mm.recipes.vae.recipe import VaeRecipe
from tests.support import gradients, media, models, pipelines, plugins, runs
from tests.support.subsets import in_ci

pytestmark = pytest.mark.slow

RECIPES = {
    "sora": ["train.micro_batch_size=2"],
    "packed": ["train.pack_tokens=64"],
    "dpo": pipelines.DPO,
    "distill": ["recipe=distill", "distill.steps=2", "distill.teacher_steps=2"],
    "dmd2": pipelines.DMD2,
    "dmd2-student": [*pipelines.DMD2, "text_encoder.scale=8"],
    "vae": [*pipelines.VAE_JOB, *pipelines.TINY_VAE, "vae.gan_start=1"],
    "sound": [],
}


def paths(first, second, weights=(None, None)):
    sources = zip((first, second), weights, strict=True)
    listed = [{"path": str(path), "loss_weight": weight} for path, weight in sources]
    return f"data.path={json.dumps(listed)}"


def recorded(folder, *settings):
    gradients.record(folder, *settings)
    found = torch.load(folder / "gradients0.pt")
    flat = torch.cat([grad.flatten() for _, _, grad in found["pieces"].values()])
    return found["losses"][0], flat


@pytest.mark.parametrize("name", in_ci(list(RECIPES), ["sora", "dpo"]))
def test_each_samples_gradient_is_scaled_by_its_datasets_factor(
    name, saved, clips, conditioned, tmp_path, monkeypatch
):
    monkeypatch.setattr(VaeRecipe, "publish", lambda config: None)  # There is no checkpoint.
    job = [*pipelines.SMALL_JOB, "data.workers=0", "train.global_batch_size=12"]
    if name != "vae":
        job.append(f"from_pretrained={saved('wan')}")
    if name == "dmd2-student":  # Without the critic's update, which comes first.
        monkeypatch.setattr(Dmd2Recipe, "step", SoraRecipe.step)
    first = second = clips
    if name == "dpo":
        first = second = media.write_pairs(tmp_path / "pairs.csv", clips, [(0, 1), (2, 3)])
        job.append("train.global_batch_size=4")
    if name == "sound":
        first = second = conditioned
        job = [*models.every()["ltx2.3"].job(saved("ltx2.3"), first), "train.global_batch_size=4"]
    job += RECIPES[name]
    plain = recorded(tmp_path / "plain", *job, paths(first, second))
    of_first = recorded(tmp_path / "first", *job, paths(first, second, (1, 0)))
    weighted = recorded(tmp_path / "weighted", *job, paths(first, second, (3, 0.5)))
    for whole, part, got in zip(plain, of_first, weighted, strict=True):
        whole, part, got = map(torch.as_tensor, (whole, part, got))
        assert 0.05 * whole.norm() < (whole - part).norm() and part.norm() > 0.05 * whole.norm()
        assert (got - 3 * part - 0.5 * (whole - part)).norm() < 1e-4 * got.norm()


def test_a_factor_of_zero_hides_that_dataset_and_its_sound(saved, conditioned, tmp_path):
    """A trigger changes every prediction for the second dataset, and nothing else."""
    first = conditioned
    job = [*models.every()["ltx2.3"].job(saved("ltx2.3"), first), "train.global_batch_size=4"]
    found = [
        recorded(tmp_path / word, *job, paths(first, first, (1, 0)), f"data.path.1.trigger={word}")
        for word in ("red", "blue")
    ]
    assert found[0][0] == found[1][0] and found[0][1].any()
    assert torch.equal(found[0][1], found[1][1])


def test_a_large_factor_is_not_taken_for_divergence(job, clips):
    job += [paths(clips, clips, (1, 1000)), "train.global_batch_size=1", "train.max_bad_steps=1"]
    losses = runs.curve(mm.train(job, "train.seed=0"))[:, 1]
    assert len(losses) == 4 and losses.max() > 100 * max(1, losses[0])


def test_a_plug_in_that_would_ignore_the_factor_is_refused(job, clips, monkeypatch):
    def loss(recipe, prediction, batch):
        return (prediction - batch.target.values).abs().flatten(1).mean(1)

    monkeypatch.setattr(plugins.Averaging, "loss", loss)
    job += ["recipe=tests.support.plugins:Averaging", "train.steps=1"]
    with pytest.raises(mm.UserError, match="neither .* would ignore loss_weight"):
        mm.train(job, paths(clips, clips, (1, 2)))
    assert len(runs.metrics(mm.train(job, paths(clips, clips)))) == 1


LAYOUTS = {
    "pp": ["parallel.pp=2"],
    "packed": ["train.pack_tokens=64"],
    "encoder-dp": ["parallel.cp=2", "enable_encoder_dp=true"],
}


@pytest.mark.parametrize("layout", in_ci(list(LAYOUTS), ["pp"]))
def test_a_layout_gives_the_gradients_of_one_process(job, clips, tmp_path, layout):
    more = [paths(clips, clips, (3, 0.5)), "train.global_batch_size=6", "data.workers=0"]
    more += ["data.path.0.repeats=2", "data.path.1.frames=1", "data.path.1.height=64"]
    gradients.record(tmp_path / "alone", *job, *more)
    runs.succeed_on_ranks(2, ["gradients", tmp_path / "ranks", *job, *more, *LAYOUTS[layout]])
    gradients.assert_same(tmp_path / "ranks", tmp_path / "alone")
