"""A job in a run's folder continues that run as it was, or is refused."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

import mm
from mm.checkpoint.settings import load_job
from mm.cli import main
from mm.recipes.sora import SoraRecipe
from tests.support import pipelines, released, runs

RELEASED = Path(__file__).parent.parent / "released/b5a4d8d"
ONE = "train.micro_batch_size=1"
CHOSEN = [
    *("lora.rank=2", "ema.decay=0.5", "diffusion.shift=5", "train.seed=3", "data.trigger=zwx"),
    *("text_encoder.max_length=8", "checkpoint.every=1", "train.weight_decay=0.5"),
]


@pytest.mark.parametrize("given", ["the model", "nothing"])
def test_keys_that_are_left_out_keep_the_runs_values(job, wan, unbroken, given):
    run = mm.train(job, CHOSEN, "train.steps=2")
    model = [f"from_pretrained={wan}"] if given == "the model" else []
    mm.train(model, f"train.output_dir={run}", "train.steps=4", "train.device=cpu")
    whole = unbroken(*CHOSEN)
    runs.assert_same_curve(run, whole, 0)
    assert runs.checkpoints(run) == runs.checkpoints(whole)
    name = "ema.predictor.blocks.0.attn1.to_q.lora_B.weight"
    assert torch.equal(runs.stored(run, name), runs.stored(whole, name))


def test_a_presets_value_yields_to_the_runs_and_null_switches_off(clips, tmp_path):
    job = ["demo", f"data.path={clips}", f"train.output_dir={tmp_path}/run", "train.device=cpu"]
    small = [*pipelines.SMALL_JOB[:4], "train.global_batch_size=1", "train.micro_batch_size=1"]
    rate = ["train.lr=0.03", "train.schedule=constant", "train.warmup_steps=0"]
    mm.train(job, small, rate, "ema.decay=0.5", "preview=null", "train.steps=1")
    run = mm.train(job, "ema=null", "train.steps=2")
    assert [line["lr"] for line in runs.metrics(run)] == [0.03, 0.03]
    assert json.loads((run / "config.json").read_text())["ema"] is None
    assert not (run / "previews").exists()


def test_steps_and_epochs_replace_each_other(job):
    job.remove("train.steps=4")
    assert len(runs.metrics(mm.train(job, "train.epochs=0.5"))) == 2
    assert len(runs.metrics(mm.train(job))) == 2
    assert len(runs.metrics(mm.train(job, "train.steps=3"))) == 3


def test_a_new_job_in_a_finished_runs_folder_is_refused(job, held_out, tmp_path):
    job += ["train.steps=1"]
    mm.train(job)
    with pytest.raises(mm.UserError, match="different dataset.*another train.output_dir"):
        mm.train(job, f"data.path={held_out}")
    with pytest.raises(mm.UserError, match="new data would not train. Raise train.steps"):
        mm.train(job, f"data.path={held_out}", "data.on_change=continue")
    other = pipelines.save_wan(tmp_path / "other", seed=1)
    with pytest.raises(mm.UserError, match="changed for predictor"):
        mm.train(job, f"from_pretrained={other}")


def test_features_that_are_encoded_otherwise_are_refused(job):
    mm.train(job, "train.steps=1")
    for setting in ("ae.dtype=bf16", "ae.tiling=true", "text_encoder.dtype=bf16"):
        with pytest.raises(mm.UserError, match="encoded otherwise.*on_change=continue"):
            mm.train(job, setting)
    mm.train(job, "ae.tiling=true", "data.on_change=continue", "train.steps=2")
    run = mm.train(job, "train.steps=3")
    assert json.loads((run / "config.json").read_text())["ae"]["tiling"] is True


def test_a_released_average_goes_on_uncorrected(tmp_path):
    run = shutil.copytree(RELEASED / "ema", tmp_path / "run")
    name, step = "predictor.proj_out.weight", len(runs.metrics(run))
    before = runs.stored(run, f"ema.{name}")
    mm.train(released.wan_job(RELEASED), f"train.output_dir={run}", f"train.steps={step + 1}")
    expected = (before + runs.stored(run, name)) / 2
    torch.testing.assert_close(runs.stored(run, f"ema.{name}"), expected, atol=1e-7, rtol=0)


@pytest.mark.parametrize("name", ["SIGHUP", "SIGUSR1"])
def test_a_signal_saves_the_step(job, tmp_path, name):
    number = getattr(signal, name)

    def progress(task, done, total, note=""):
        if task == "train" and done == 1:
            assert callable(signal.getsignal(number))  # or it would end the tests' own process
            os.kill(os.getpid(), number)

    previous = signal.signal(number, signal.SIG_DFL)
    try:
        with pytest.raises(SystemExit) as stopped:
            mm.train(job, progress=progress)
    finally:
        signal.signal(number, previous)
    assert stopped.value.code == 128 + number
    assert runs.checkpoints(tmp_path / "run") == ["step-000001"]


@pytest.mark.parametrize("key", ["train.output_dir", "data.cache_dir", "data.index_dir"])
def test_a_url_is_not_taken_for_a_folder(job, key, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(mm.UserError, match=f"{key}=s3://x: is a URL"):
        mm.train(job, f"{key}=s3://x")
    assert not any(tmp_path.iterdir())


def test_a_module_that_would_not_train_is_refused(job, monkeypatch):
    heads = {"head": torch.nn.Linear(2, 2)}
    monkeypatch.setattr(SoraRecipe, "setup", lambda self: setattr(self, "heads", heads))
    with pytest.raises(mm.UserError, match="self.heads has weights that would be neither trained"):
        mm.train(job)
    heads["head"].requires_grad_(False)
    assert len(runs.metrics(mm.train(job, "train.steps=1"))) == 1


@pytest.mark.parametrize("given", ["command", "config.json"])
def test_a_released_run_keeps_reading_cp1252(given, tmp_path):
    run = shutil.copytree(RELEASED / "lora", tmp_path / "run")
    clips = shutil.copytree(RELEASED / "clips", tmp_path / "clips")
    min(clips.glob("*.txt")).write_bytes("a café".encode("cp1252"))
    job = [*released.wan_job(RELEASED), f"data.path={clips}", "data.on_change=continue"]
    first = [run / given] if given == "config.json" else []
    mm.train(first, job, f"train.output_dir={run}", "train.steps=3")
    assert json.loads((run / "config.json").read_text())["data"]["encoding"] == "cp1252"
    with pytest.raises(mm.UserError, match="data.encoding"):
        mm.train(job, f"train.output_dir={tmp_path}/new")


def test_one_key_of_the_model_or_of_a_source_is_enough_to_resume(clips, held_out, tmp_path):
    run = f"train.output_dir={tmp_path}/run"
    sources = {"data": {"path": [{"path": own, "weight": 1} for own in (clips, held_out)]}}
    mm.train("demo", sources, pipelines.SMALL_JOB, run, "preview=null", "train.steps=1", ONE)
    config = load_job(run, "predictor.sparsity=0", "data.path.1.weight=3")
    assert config.predictor == mm.load_config("demo").predictor
    assert [(own.path, own.weight) for own in config.data.path] == [
        (str(clips), 1),
        (str(held_out), 3),
    ]


def test_the_device_chooses_the_precision_again_unless_the_user_did(job, unbroken):
    chosen, stated = (
        mm.train(job, "train.steps=1"),
        unbroken("train.steps=1", "train.precision=fp32"),
    )
    assert load_job(f"train.output_dir={chosen}").train.precision is None
    assert load_job(f"train.output_dir={stated}").train.precision == "fp32"


def test_a_run_in_the_default_folder_does_not_decide_a_check(job, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    job = [word for word in job if not word.startswith("train.output_dir=")]
    mm.train(job, "data.trigger=zwx", "train.steps=1")
    for more, has_trigger in (([], False), (["train.output_dir=runs/default"], True)):
        assert main(["check", *job, *more, "--json"]) == 0
        assert ("zwx" in capsys.readouterr().out) == has_trigger
