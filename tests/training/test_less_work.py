"""Sparsity from training to an export, the work that is counted, and what is refused."""

import json

import numpy as np
import pytest
from safetensors import safe_open

import mm
from mm.cli import main
from mm.distributed.layout import Layout
from mm.parallel.layouts import layout_for
from mm.recipes.sora import SoraRecipe
from tests.support import families, media, pipelines, runs

pytestmark = pytest.mark.slow

SPARSE = ["predictor.sparsity=0.7", "predictor.sparse_tile=[1,1,2]"]
WAN = "wan2.1-t2v-1.3b"


def video(model, *settings, **options):
    return mm.load(model, *settings, **options).generate(
        "a", frames=5, height=32, width=48, steps=2
    )


def work(run):
    return [round(line["tflops"] * line["step_seconds"] * 1e12) for line in runs.metrics(run)]


def test_sparsity_ramps_up_and_the_logged_work_follows(job, unbroken, held_out):
    watched = [f"validation.path={held_out}", "validation.every=1", "train.lr=0"]
    run = mm.train(job, SPARSE, watched, "train.sparsity_warmup_steps=3")
    dense = unbroken(*watched)
    # Of 6 tiles, 5, 4 and then 2 are kept. There are 2 samples, 3 passes and 4 blocks.
    attention = 2 * 3 * 4 * (4 * 12**2 * mm.load_config(job).predictor.width)
    saved = np.subtract(work(dense), work(run))
    np.testing.assert_allclose(saved, attention * np.array([1, 2, 4, 4]) / 6, atol=2)
    assert len(set(runs.val_losses(run))) == 1 and runs.val_losses(run) != runs.val_losses(dense)
    first = mm.train(job, SPARSE, "predictor.sparsity=0.2", f"train.output_dir={run}-first")
    assert runs.curve(run)[0, 1] == runs.curve(first)[0, 1] != runs.curve(dense)[0, 1]


def test_an_export_says_that_it_is_sparse_and_samples_so(job, wan, tmp_path, capsys, caplog):
    run = mm.train(job, SPARSE, "lora.rank=2", "train.steps=1")
    expected, dense = video(run), video(run, "predictor.sparsity=0")
    assert np.abs(expected - dense).max() > 2e-3
    kinds = {"whole": ["--merge"], "lora": []}
    for name, flags in kinds.items():
        assert main(["export", str(run), "--output", str(tmp_path / name), *flags]) == 0
        assert f"needs sparse sampling: {' '.join(SPARSE)}" in capsys.readouterr().err
    np.testing.assert_allclose(video(tmp_path / "whole"), expected, atol=2e-4)
    np.testing.assert_allclose(video(tmp_path / "whole", "predictor.sparsity=0"), dense, atol=2e-4)
    assert families.open_pipeline(tmp_path / "whole", "t2v").transformer.config.num_layers == 4

    with safe_open(adapter := next((tmp_path / "lora").glob("*.safetensors")), "pt") as opened:
        assert opened.metadata()["sparse_attention"].split() == SPARSE
    for lora in (adapter, run):
        np.testing.assert_allclose(video(wan, "data.fps=8", lora=lora), expected, atol=2e-4)


def test_a_teacher_keeps_the_attention_that_it_was_trained_with(job, wan, tmp_path, monkeypatch):
    seen, step = [], SoraRecipe.update

    def update(recipe, *arguments):
        seen.append((recipe.teacher.sparsity.share, recipe.network.sparsity.share))
        return step(recipe, *arguments)

    sparse = mm.train(job, SPARSE, "train.steps=1")
    monkeypatch.setattr(SoraRecipe, "update", update)
    student = [*job[1:], "recipe=distill", "train.steps=1", "train.sparsity_warmup_steps=2"]
    for name, teacher in (("a", wan), ("b", sparse)):
        own = [f"distill.teacher={teacher}", f"train.output_dir={tmp_path / name}"]
        mm.train(student, own, "predictor.sparsity=0.5", "distill.teacher_steps=4")
    assert seen == [(0, 0.25), (0.7, 0.25)]


def test_dpo_starts_at_ln_2_while_sparsity_ramps_up(job, clips, tmp_path):
    pairs = f"data.path={media.write_pairs(tmp_path / 'pairs.csv', clips)}"
    run = mm.train(
        job, pipelines.DPO, SPARSE, pairs, "train.sparsity_warmup_steps=2", "train.steps=1"
    )
    assert runs.curve(run)[0, 1] == pytest.approx(np.log(2), abs=1e-6)


def test_twelve_heads_go_on_eight_cards(capsys):
    assert layout_for(mm.load_config(WAN, "parallel.cp=8"), 8) == Layout(cp_size=8)
    arguments = [WAN, "train.global_batch_size=1", "--devices", "8", "--memory-gb", "80", "--json"]
    assert main(["plan", *arguments]) == 0
    assert json.loads(capsys.readouterr().out)[0]["cp"] == 8


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("recipe=dpo train.pack_tokens=99", "recipe=dpo .* Set train.pack_tokens=null"),
        ("recipe=distill train.token_routing=0.5", "recipe=distill .* Set train.token_routing=0"),
        (
            "predictor.from_pretrained=null predictor.num_layers=1 train.token_routing=0.5",
            "one block",
        ),
        ("train.cuda_graph=true predictor.sparsity=0.5", "cuda_graph does not work with predictor"),
        ("predictor.sparsity=1", "predictor.sparsity=1: should be less than 1"),
        ("predictor.sparse_tile=[0,8,8]", "predictor.sparse_tile"),
        ("train.token_routing=-0.1", "train.token_routing=-0.1: should be greater"),
    ],
)
def test_what_cannot_work_is_refused_by_name(job, settings, message):
    with pytest.raises(mm.UserError, match=message):
        mm.train(job, settings.split())


def test_a_recipe_that_calls_a_network_cannot_be_packed(job, monkeypatch):
    monkeypatch.setattr(SoraRecipe, "loss", lambda recipe, _, batch: recipe.network(batch.inputs))
    with pytest.raises(mm.UserError, match="pack_tokens does not work with a recipe that calls"):
        mm.train(job, "train.pack_tokens=99")
