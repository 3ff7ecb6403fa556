"""Runs that start from other runs."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import mm
from mm.cli import main
from tests.support import pipelines, runs

pytestmark = pytest.mark.slow

STILL = ["train.lr=0", "train.steps=1"]


def exported(run, folder, *flags):
    assert main(["export", str(run), "--output", str(folder), *flags]) == 0
    files = sorted(folder.glob("transformer/*.safetensors"))
    assert files
    return {name: t for file in files for name, t in load_file(file).items()}


def video(run, **options):
    return mm.load(run, **options).generate("a", steps=2, frames=5, height=32, width=32)


@pytest.fixture
def stage(job, tmp_path):
    """The words for a run in the named folder, with no model unless it is given."""
    return lambda name, *more: [*job[1:], f"train.output_dir={tmp_path / name}", *more]


def test_three_stages_of_other_sizes_and_layouts_each_start_where_the_last_ended(
    stage, wan, tmp_path
):
    sizes = {"stills": (1, 16, 16), "small": (5, 16, 32), "large": (9, 32, 48)}
    layouts = {"stills": [], "small": ["parallel.pp=2"], "large": ["parallel.tp=2"]}
    commands, parent = {}, wan
    for name, (frames, height, width) in sizes.items():
        own = [f"data.frames={frames}", f"data.height={height}", f"data.width={width}"]
        own += [f"from_pretrained={parent}", "train.steps=2"]
        commands[name] = ["train", *stage(name, *own, *layouts[name])]
        commands[f"{name}-start"] = ["train", *stage(f"{name}-start", *own, *layouts[name], *STILL)]
        parent = tmp_path / name
    outcomes = runs.launch_many(2, tmp_path / "launch", commands)
    assert {rank["status"] for ranks in outcomes.values() for rank in ranks} == {0}, outcomes

    names = [f"predictor.{name}" for name in pipelines.wan_transformer().state_dict()]
    for before, name in [("stills", "small"), ("small", "large")]:
        ended, began, trained = (
            runs.stored_many(tmp_path / run, names) for run in (before, f"{name}-start", name)
        )
        torch.testing.assert_close(began, ended, rtol=0, atol=0)
        assert not trained[names[0]].equal(ended[names[0]])
        assert runs.curve(tmp_path / name)[0, 1] == runs.curve(tmp_path / f"{name}-start")[0, 1]
        assert runs.stored(tmp_path / name, "optimizer.step") == 2


@pytest.mark.parametrize("key", ["from_pretrained", "predictor.from_pretrained"])
@pytest.mark.parametrize(
    ("suffix", "step", "prefix"),
    [("", 4, ""), ("/checkpoints/step-000002", 2, ""), ("@ema", 4, "ema.")],
)
def test_a_run_starts_from_a_run_a_checkpoint_or_its_ema(
    job, stage, wan, key, suffix, step, prefix
):
    parent, name = mm.train(job, "ema.decay=0.5", "checkpoint.every=2"), "predictor.proj_out.weight"
    child = mm.train(stage("child", f"from_pretrained={wan}", f"{key}={parent}{suffix}", *STILL))
    assert runs.stored(child, name).equal(runs.stored(parent, prefix + name, step))
    recorded = json.loads((child / "config.json").read_text())["predictor"]["from_pretrained"]
    assert recorded == f"{parent}/checkpoints/step-{step:06d}{'@ema' if prefix else ''}"


@pytest.mark.parametrize("more", [[], ["lora.rank=2"]], ids=["full", "lora"])
def test_a_run_outlives_its_parent(job, stage, tmp_path, more):
    parent = mm.train(job, "checkpoint.keep=1")
    base = tmp_path / "base"
    exported(parent, base)
    words = stage("child", f"from_pretrained={parent}", *more)
    mm.train(words, "train.steps=1")
    mm.train(job, "train.steps=5")  # which prunes the checkpoint
    mm.train(words, "train.steps=2")
    shutil.rmtree(parent)
    child = mm.train(words, "train.steps=3").rename(tmp_path / "moved")
    mm.train(child / "config.json", "train.steps=4")
    through_export = mm.train(stage("whole", f"from_pretrained={base}", *more))
    runs.assert_same_curve(child, through_export, 0)
    np.testing.assert_array_equal(video(child), video(through_export))
    torch.testing.assert_close(
        exported(child, tmp_path / "a", "--merge"),
        exported(through_export, tmp_path / "b", "--merge"),
    )


def test_an_exported_lora_names_the_checkpoint_that_it_is_for(job, stage, tmp_path):
    child = mm.train(stage("child", f"from_pretrained={mm.train(job)}", "lora.rank=2", *STILL))
    assert main(["export", str(child), "--output", f"{tmp_path}/out"]) == 0
    with safe_open(tmp_path / "out/pytorch_lora_weights.safetensors", "pt") as file:
        assert file.metadata()["base_model"] == "run/checkpoints/step-000004"


def test_a_lora_run_starts_adapters_or_a_whole_model(job, stage, wan):
    parent = mm.train(job, "lora.rank=2", "train.lr=1e-2", "ema.decay=0.5")
    assert np.abs(video(parent) - video(wan)).max() > 1e-2
    for ema in (False, True):
        name, expected = f"{parent}{'@ema' * ema}", video(parent, ema=ema)
        adapters = stage(f"a{ema}", f"from_pretrained={wan}", f"lora.from_pretrained={name}")
        np.testing.assert_array_equal(video(mm.train(adapters, STILL)), expected)
        merged = mm.train(stage(f"m{ema}", f"from_pretrained={name}"), STILL)
        np.testing.assert_allclose(video(merged), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["from_pretrained={}@ema"], "no EMA weights"),
        (["from_pretrained={}/checkpoints/step-000009"], "step-000009 is gone"),
        (["from_pretrained={}", "predictor.num_layers=2"], r"num_layers=2 \(it has 4\)"),
        (["from_pretrained={}", "lora.from_pretrained={}"], "lora.from_pretrained"),
    ],
)
def test_a_parent_that_cannot_be_used_is_explained(job, stage, words, said):
    parent = mm.train(job, "train.steps=1")
    with pytest.raises(mm.UserError, match=said):
        mm.train(stage("child", *(word.format(parent) for word in words)))


def test_a_damaged_parent_is_not_trained_from(job, stage):
    parent = mm.train(job, "train.steps=1")
    runs.flip_a_bit(parent / "checkpoints/step-000001/__0_0.distcp")
    with pytest.raises(mm.UserError, match="fails its checksum"):
        mm.train(stage("child", f"from_pretrained={parent}"))
