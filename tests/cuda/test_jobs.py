"""Every family, recipe and command, tiny, through CUDA's real dispatch and argument checks."""

import json

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mm.cli import main
from mm.demo import run as demo
from mm.device.cuda import Cuda
from tests.cuda import host_integers, null_driver, probe
from tests.cuda.probe import CUDA, EAGER
from tests.support import models, runs
from tests.support.jobs import LESS_WORK, MODELS, OTHERS, Jobs
from tests.support.subsets import in_ci

# How often the host waits in a step. Elsewhere it does so once, at the end, to read the loss.
WAITS = {
    "vae": 3,  # It also updates its discriminator.
    "dmd2": 4,  # It has two more updates, of the critic.
}
COMPILED = ["wan-t2v", "cogvideox-5b-t2v", "hunyuan-t2v", "ltx-t2v", "sd", "streamed", "less-work"]
COMPILED += ["packed", "references", "sources", "loss-mask", "assisted"]


@pytest.fixture(autouse=True)
def _unplanned(monkeypatch):
    """A tiny job's memory plan takes far longer than the job. test_memory.py has plans."""
    monkeypatch.setattr(Cuda, "total_memory", lambda self: None)


@pytest.fixture
def _integers_on_the_host(monkeypatch):
    if null_driver.is_active():
        host_integers.install(monkeypatch, Cuda)


@pytest.fixture
def jobs(saved, clips, held_out, tmp_path):
    return Jobs(saved, clips, held_out, tmp_path)


def succeeds(*words):
    assert main([*map(str, words), CUDA]) == 0


def assert_waits(trained, name):
    if null_driver.is_active() and name != "parked":  # That one moves its encoders in each step.
        assert trained.steps[-1].syncs == WAITS.get(name, 1)


@pytest.mark.usefixtures("_integers_on_the_host")
@pytest.mark.parametrize("name", [*MODELS, *OTHERS])
def test_a_job_trains_and_resumes(jobs, name):
    # Libraries' encoders wait for the card, so features are stored where the case allows it.
    stored = [] if name in ("online", "parked", "vae", "own") else ["encode_once=true"]
    train = jobs.train(name, "card", EAGER, *stored)[1:]
    if name == "vae" and null_driver.is_active():  # Validation divides by a count from the card.
        train.append("validation=null")
    probe.train(*train, "train.steps=1")
    quiet = ["validation=null", "preview=null", "checkpoint.every=0"]
    trained = probe.train(*train, *quiet, "train.steps=4")
    assert len(trained.steps) == 3 and runs.checkpoints(jobs.root / "card" / name)
    assert_waits(trained, name)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_samples(jobs, name):
    succeeds(*jobs.train(name, "card", EAGER, "train.steps=1"))
    succeeds(*jobs.sample(name, "card", EAGER, "--offload"))
    assert (jobs.root / f"card/{name}.npy").exists()


class NoDoubles(TorchDispatchMode):
    """Ascend has neither fp64 nor complex numbers, and its code path is CUDA's but for kernels."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            assert not (tensor.is_cuda and (tensor.dtype == torch.float64 or tensor.is_complex()))
        return result


@pytest.mark.usefixtures("_integers_on_the_host")
@pytest.mark.parametrize("name", models.every())
def test_a_model_with_conditions_or_sound_trains_and_samples(name, saved, conditioned, tmp_path):
    model, run = models.every()[name], tmp_path / "run"
    job = [*model.job(saved(name), conditioned), "lora.rank=2", f"train.output_dir={run}", EAGER]
    with NoDoubles():
        trained = probe.train(*job, "encode_once=true", "train.steps=6")
        succeeds(*model.sample(run, tmp_path, tmp_path / "video.mp4"), EAGER)
    assert_waits(trained, name)
    assert (tmp_path / "video.mp4").exists()


@pytest.mark.usefixtures("_integers_on_the_host")
@pytest.mark.parametrize("name", models.OVER_DIFFUSERS)
def test_such_a_model_does_less_work_without_more_waits(name, saved, conditioned, tmp_path):
    model, run = models.every()[name], tmp_path / "run"
    job = [*model.job(saved(name), conditioned), *LESS_WORK, f"train.output_dir={run}", EAGER]
    assert_waits(probe.train(*job, "encode_once=true", "train.steps=6"), name)
    cached = ["--steps", 6, "--step-cache", 2]
    succeeds(*model.sample(run, tmp_path, tmp_path / "video.mp4"), *cached, EAGER)


@pytest.mark.slow
@pytest.mark.usefixtures("_integers_on_the_host")
@pytest.mark.parametrize("name", in_ci(COMPILED, []))
def test_a_job_compiles(jobs, name):
    trained = probe.train(*jobs.train(name, "card", "validation=null", "preview=null")[1:])
    assert trained.steps[0].compiled > 0


@pytest.mark.slow
@pytest.mark.usefixtures("_integers_on_the_host")
@pytest.mark.parametrize("more", [["lora.rank=2"], LESS_WORK], ids=["lora", "less-work"])
@pytest.mark.parametrize("name", in_ci(models.OVER_DIFFUSERS, []))
def test_such_a_model_compiles(name, more, saved, conditioned, tmp_path):
    job = models.every()[name].job(saved(name), conditioned)
    trained = probe.train(*job, *more, "train.steps=1", f"train.output_dir={tmp_path}/run")
    assert trained.steps[0].compiled > 0


@pytest.mark.null_driver
@pytest.mark.parametrize(
    "lora",
    [[], ["lora.rank=2"], pytest.param(["lora.dropout=0.1"], marks=pytest.mark.exhaustive)],
    ids=["full", "lora", "dropout"],
)
@pytest.mark.parametrize("name", ["wan-t2v", "hunyuan-t2v", "sd"])
def test_graphs_replace_most_launches(jobs, name, lora):
    settings = [EAGER, "train.steps=3", "checkpoint.every=0", "encode_once=true", *lora]
    eager = probe.train(*jobs.train(name, "eager", *settings)[1:]).steps[-1]
    graphed = probe.train(*jobs.train(name, "graphs", *settings, "train.cuda_graph=true")[1:])
    last = graphed.steps[-1]
    assert (graphed.steps[0].captures, last.replays, last.syncs) == (2, 2, 1)
    assert last.launches < eager.launches / 2


def test_a_verdict_merges_into_quantised_streamed_weights(jobs, features, tmp_path):
    pytest.importorskip("cv2")
    two = ["train.steps=2", "checkpoint.every=1", "preview=null"]
    succeeds(*jobs.train("lora", "card", EAGER, *two))
    words = jobs.evaluate_as_used(features, tmp_path / "eval")
    succeeds(*words, "--all-checkpoints", "--samples", 2, "--max-prompts", 2, EAGER)
    verdict = json.loads((tmp_path / "eval/report.json").read_text())["verdict"]
    assert {row["model"] for row in verdict["judged"]} == {0, 1, 2}
    assert json.loads((tmp_path / "card/lora/verdict.json").read_text())["judged"] == [1, 2]


def test_the_other_commands_run(jobs, features, tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "_VARIANTS", 1)
    monkeypatch.setattr(demo.balls, "CASES", demo.balls.CASES[:2])
    succeeds(*jobs.train("lora", "card", EAGER, "train.precision=fp16"))
    lora, wan = tmp_path / "card/lora", jobs.settings("wan-t2v")
    succeeds("encode", *jobs.settings("wan-i2v"), f"data.cache_dir={tmp_path}/store")
    succeeds("export", lora, "--merge", "--output", tmp_path / "exported")
    succeeds("check", *wan, "--sheet", tmp_path / "sheet.png")
    succeeds("plan", *wan, "--devices", 1, "--memory-gb", 1)
    succeeds("search", "vae-small", "--compression", 48, "--max-parameters", 2e6)
    succeeds(
        *("eval", lora, tmp_path / "exported", "--data", jobs.held_out, "--steps", 1),
        *("--features", features, "--output", tmp_path / "eval", EAGER),
    )
    succeeds(
        *(
            "sample",
            jobs.saved("wan"),
            "--lora",
            lora,
            "--step-cache",
            2,
            "--prompt",
            "a",
            "--steps",
            4,
        ),
        *("--frames", 5, "--height", 32, "--width", 32, "--output", tmp_path / "cached.gif", EAGER),
    )
    succeeds(
        *(
            "demo",
            "--output",
            tmp_path / "demo",
            "train.steps=1",
            "diffusion.sample_steps=1",
            EAGER,
        ),
        *(f"text_encoder.from_pretrained={jobs.saved('ltx')}", "text_encoder.width=16"),
        *("text_encoder.subfolder=text_encoder", "predictor.text_dim=16"),
    )
    made = ["store", "exported", "sheet.png", "eval/report.json", "cached.gif", "demo/samples.gif"]
    assert [name for name in made if not (tmp_path / name).exists()] == []


@pytest.mark.null_driver
def test_doctor_finds_that_nothing_is_computed(capsys):
    assert main(["doctor", CUDA]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert sum(line.startswith("FAILED") and " error " in line for line in lines) == 11
