"""Recipes, objectives, conditioners and families from outside the package, on one process."""

import ast
import json
import re
import shutil
import sys

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

import mm
from mm.cli import main
from tests.support import plugins, runs

EXAMPLES = runs.ROOT / "examples/plugins"
HUBER, OWN = "recipe=huber:HuberRecipe", "tests.support.plugins"
HINT = f"conditioner.model_id={OWN}:Hint"
SMALL = {"steps": 2, "frames": 5, "height": 32, "width": 32}


@pytest.fixture
def forget(tmp_path, monkeypatch):
    """The examples lie in the working folder. Calling this unloads them, as a new process would."""

    def unload():
        for name in ("huber", "small_dit"):
            sys.modules.pop(name, None)

    monkeypatch.chdir(shutil.copytree(EXAMPLES, tmp_path / "work"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield unload
    unload()


def seen_by_the_loss(monkeypatch, kind):
    seen, loss = [], kind.loss
    monkeypatch.setattr(kind, "loss", lambda s, p, b: seen.append((p.detach(), b)) or loss(s, p, b))
    return seen


def test_the_examples_are_short_and_use_documented_names_only():
    assert len((EXAMPLES / "huber.py").read_text().splitlines()) < 40
    for path in EXAMPLES.glob("*.py"):
        imports = (
            n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.ImportFrom)
        )
        assert {n.module for n in imports if n.module.startswith("mm")} <= {"mm", "mm.plugins"}
    manual = (runs.ROOT / "docs/python.md").read_text()
    assert [name for name in mm.plugins.__all__ if f"`{name}`" not in manual] == []


def test_the_huber_loss_is_its_closed_form(job, forget, monkeypatch):
    config = mm.load_config(job, HUBER, "options.delta=0.5", "train.steps=1")
    seen = seen_by_the_loss(monkeypatch, sys.modules["huber"].HuberRecipe)
    (line,) = runs.metrics(mm.train(config))
    error = torch.cat([(p - batch.target.values).abs() for p, batch in seen])
    assert error.min() < 0.5 < error.max()
    expected = torch.where(error < 0.5, error**2 / 2, 0.5 * (error - 0.25)).mean()
    assert line["loss"] == pytest.approx(expected.item(), 1e-5)


def test_a_wide_huber_loss_is_half_of_the_squared_error(job, forget, unbroken):
    more = ("train.steps=1", "train.max_grad_norm=0")
    huber, plain = mm.train(job, HUBER, "options.delta=1e6", more), unbroken(*more)
    np.testing.assert_allclose(2 * runs.curve(huber)[:, 1:], runs.curve(plain)[:, 1:], rtol=1e-5)


def test_a_plugin_recipes_run_samples_and_exports_without_it(job, forget, tmp_path):
    run = mm.train(job, HUBER, "train.steps=2", "ema.decay=0.5")
    expected = mm.load(run).generate("a cat", **SMALL)
    forget()
    np.testing.assert_array_equal(mm.load(run).generate("a cat", **SMALL), expected)
    assert main(["export", str(run), "--output", f"{tmp_path}/out"]) == 0
    theirs = diffusers.WanTransformer3DModel.from_pretrained(tmp_path / "out/transformer")
    assert torch.equal(theirs.proj_out.weight, runs.stored(run, "predictor.proj_out.weight"))
    mm.train(job, f"from_pretrained={run}", f"train.output_dir={tmp_path}/next", "train.steps=1")
    assert "huber" not in sys.modules


def test_options_and_defaults_belong_to_the_recipe(job, monkeypatch):
    config = mm.load_config(job, f"recipe={OWN}:Anchored")
    assert (config.options, config.train.weight_decay) == ({"share": 0.5}, 0.25)
    assert mm.load_config(config, "train.weight_decay=0").train.weight_decay == 0
    mm.train(config, "train.steps=1")
    with pytest.raises(mm.UserError, match="options.share was 0.5 and is now 0.1"):
        mm.train(config, "options.share=0.1")

    class Later(plugins.Anchored.Options):
        added: int = 1

    monkeypatch.setattr(plugins.Anchored, "Options", Later)
    assert len(runs.metrics(mm.train(job, f"recipe={OWN}:Anchored", "train.steps=2"))) == 2


def test_a_frozen_network_stays_the_base(job, unbroken):
    """At first it is the predictor, so moving the target half-way halves the error."""
    anchored, plain = (runs.curve(r) for r in (mm.train(job, f"recipe={OWN}:Anchored"), unbroken()))
    assert anchored[0, 1] == pytest.approx(plain[0, 1] / 4, 1e-5)


@pytest.mark.slow
def test_one_loss_trains_two_networks_and_both_resume(job, unbroken):
    pair = f"recipe={OWN}:Pair"
    (line,) = runs.metrics(run := mm.train(job, pair, "train.steps=1", "train.max_grad_norm=0"))
    ours, theirs = (
        f"optimizer.exp_avg.{role}.proj_out.weight" for role in ("predictor", "partner")
    )
    torch.testing.assert_close(runs.stored(run, ours), 3 * runs.stored(run, theirs))
    whole = unbroken(pair, "train.max_grad_norm=0")
    runs.assert_same_curve(mm.train(job, pair, "train.max_grad_norm=0"), whole, 0)
    (plain,) = runs.metrics(mm.train(job, "train.steps=1", f"train.output_dir={run}-plain"))
    assert line["grad_norm"] == pytest.approx(plain["grad_norm"] * (0.75**2 + 0.25**2) ** 0.5, 1e-5)


def test_an_objective_has_its_own_keys(job, monkeypatch, tmp_path):
    seen = seen_by_the_loss(monkeypatch, mm.plugins.SoraRecipe)
    run = mm.train(
        job, f"diffusion.model_id={OWN}:OneLevel", "diffusion.level=0.25", "train.steps=1"
    )
    assert torch.cat([b.inputs.timesteps for _, b in seen]).tolist() == pytest.approx([250] * 2)
    assert main(["export", str(run), "--output", f"{tmp_path}/out"]) == 0


def test_an_objective_keeps_the_presets_settings(hub):
    usual = mm.load_config("wan2.1-t2v-14b").diffusion.model_dump(exclude={"model_id"})
    own = mm.load_config("wan2.1-t2v-14b", f"diffusion.model_id={OWN}:OneLevel").diffusion
    assert own.model_dump(exclude={"model_id", "level"}) == usual and own.sample_negative_prompt


def test_each_of_several_conditioners_is_named_by_its_place(job, monkeypatch):
    both = [f"conditioner.0.model_id={OWN}:Plain", f"conditioner.1.model_id={OWN}:Hint"]
    run = mm.train(job, both, "conditioner.1.strength=3", "train.steps=1")
    with monkeypatch.context() as patch, pytest.raises(mm.UserError, match=f"add {both[0]}"):
        patch.delitem(sys.modules, OWN)
        mm.load(run)
    first, second = mm.load(run, *both).config.conditioner
    assert (type(first), type(second), second.strength) == (plugins.Plain, plugins.Hint, 3)


def test_a_conditioner_enters_the_batch_and_the_mask(job):
    clip = torch.rand(3, 5, 32, 48, generator=torch.manual_seed(0)) * 2 - 1
    plain = mm.SoRAModel(mm.load_config(job))
    hinted = mm.SoRAModel(mm.load_config(job, HINT, "conditioner.strength=2"))
    (before, *_), (after, target, *_) = (
        model.add_noise([model.encode(clip, "a", seed) for seed in range(8)])
        for model in (plain, hinted)
    )
    hint, added = plain.ae.encode(clip[:, :1])["mean"], after.latents - before.latents
    given = added.flatten(1).any(1)
    assert 0 < given.sum() < 8
    torch.testing.assert_close(added[given], 2 * hint.expand_as(added[given]), atol=1e-5, rtol=0)
    assert not target.mask[:, :, :, 0].any() and target.mask[:, :, :, 1:].all()


@pytest.mark.slow
def test_the_store_previews_and_sampling_share_a_conditioner(job, unbroken, tmp_path, capsys):
    stored = [f"data.cache_dir={tmp_path}/store", "load_video_features=true", "train.steps=2"]
    assert main(["encode", *job, *stored]) == 0
    with pytest.raises(mm.UserError, match="lacks the latents"):
        mm.train(job, stored, HINT)
    assert main(["encode", *job, *stored, HINT]) == 0
    run = mm.train(job, stored, HINT, "preview.prompts=a", "preview.steps=1")
    runs.assert_same_curve(run, unbroken(HINT, "train.steps=2"))
    assert list(run.glob("previews/step-000002-prompts*"))

    image, model = Image.new("RGB", (32, 32), "red"), mm.load(run)
    without = model.generate("a", **SMALL)
    assert np.abs(model.generate("a", image=image, **SMALL) - without).max() > 1e-2
    unheeded = mm.load(run, "conditioner.strength=0").generate("a", image=image, **SMALL)
    np.testing.assert_array_equal(unheeded, without)
    assert main(["export", str(run), "--output", f"{tmp_path}/out"]) == 2
    assert "Hint does not exist in diffusers" in capsys.readouterr().err


def test_a_family_is_imported_only_where_the_user_names_it(job, forget, tmp_path, capsys):
    run = mm.train(job, plugins.SMALL_DIT, "train.steps=2")
    expected, named = mm.load(run).generate("a", **SMALL), plugins.SMALL_DIT[0]
    forget()
    elsewhere = f"train.output_dir={tmp_path}/next"
    for command in (
        ["sample", run, "--prompt", "a", "--output", tmp_path / "a.mp4"],
        ["export", run, "--output", tmp_path / "out"],
        ["train", *job, f"from_pretrained={run}", elsewhere],
        ["train", *job, f"predictor.from_pretrained={run}", elsewhere],
        ["train", *job, "recipe=distill", f"distill.teacher={run}", elsewhere],
    ):
        assert main(list(map(str, command))) == 2
        assert f"add {named}" in capsys.readouterr().err and "small_dit" not in sys.modules
    np.testing.assert_array_equal(mm.load(run, named).generate("a", **SMALL), expected)
    child = mm.train(job, f"from_pretrained={run}", named, elsewhere, "train.lr=0", "train.steps=1")
    np.testing.assert_array_equal(mm.load(child).generate("a", **SMALL), expected)


@pytest.mark.parametrize(
    "file", ["model_index", "transformer/config", "scheduler/scheduler_config"]
)
def test_a_pipelines_files_import_nothing(wan, forget, tmp_path, file):
    path = shutil.copytree(wan, tmp_path / "copy") / f"{file}.json"
    names = dict.fromkeys(("_class_name", "model_id", "recipe"), "small_dit:SmallDitConfig")
    path.write_text(json.dumps(json.loads(path.read_text()) | names))
    main(["sample", f"{tmp_path}/copy", "--prompt", "a", "--steps", "0", "--output", "a.mp4"])
    assert "small_dit" not in sys.modules


@pytest.mark.slow
def test_a_family_is_planned_and_takes_lora(job, forget, capsys):
    assert (
        main(["plan", *job, *plugins.SMALL_DIT, "--devices", "2", "--memory-gb", "1", "--json"])
        == 0
    )
    assert {row["tp"] for row in json.loads(capsys.readouterr().out) if row["fits"]} == {1, 2}
    run = mm.train(job, plugins.SMALL_DIT, "lora.rank=2", "train.steps=1")
    assert runs.stored(run, "predictor.transformer_blocks.0.attn1.to_q.lora_B.weight").any()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (f"{HUBER} options.delt=1", "Did you mean options.delta?"),
        (f"{HUBER} options.delta=0", "options.delta=0: should be greater than 0"),
        (f"recipe={OWN}:Pair options.a=1", "options has no effect"),
        (f"recipe={OWN}:Averaging", "one value a sample"),
        (f"recipe={OWN}:Hint", "has no SoraRecipe or TrainableModule named Hint"),
        ("recipe=nowhere:Recipe", "No module named 'nowhere'"),
        ("recipe=tests.support.recipes:Regression", "from_pretrained has no effect"),
        (f"diffusion.model_id={OWN}:Pair", "has no Objective named Pair"),
        ("diffusion.model_id=mm.plugins:Objective", "lacks noise, scheduler, start_sampling"),
        ("predictor.model_id=small_dit", "unet, package.module:Class"),
        ("conditioner.strength=1", "conditioner needs a model_id"),
        (f"{HINT} conditioner.strenght=1", "Did you mean conditioner.strength?"),
        (
            f"conditioner.model_id={OWN}:Undeclared",
            "encodes ['brightness'], and its shapes name []",
        ),
    ],
)
def test_mistakes_are_named(job, forget, settings, words):
    with pytest.raises(mm.UserError, match=re.escape(words)):
        mm.train(job, settings.split())
