"""Every family, recipe and command, with its tensors on a device that is not the host."""

import json

import numpy as np
import pytest
import torch

import mm
from mm.cli import main
from tests.support import adapters, models, runs
from tests.support.jobs import LESS_WORK, MODELS, OTHERS, Jobs
from tests.support.subsets import exhaustive, in_ci

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("simulated")]

FP32 = "train.precision=fp32"
# One model of each family. The streamed job has two experts.
IN_BF16 = ["wan-i2v", "cogvideox-5b-t2v", "hunyuan-t2v", "ltx-i2v", "sd"]
IN_CI = [*IN_BF16, "wan-t2v", "two-stage"]
OTHERS_IN_CI = [name for name in OTHERS if name not in ("online", "distill")]


@pytest.fixture(scope="module")
def jobs(saved, clips, held_out, features, tmp_path_factory):
    root = tmp_path_factory.mktemp("simulated")
    jobs = Jobs(saved, clips, held_out, root)
    settings, train, sample = jobs.settings, jobs.train, jobs.sample
    card, commands = runs.on_card, {}
    for name in (*MODELS, *OTHERS):
        commands[f"{name}-start"] = card(*train(name, "card", FP32, "train.steps=1"))
        commands[name] = card(*train(name, "card", FP32))
    for name in MODELS:
        offload = ["--offload"] * (name != "wan-t2v")
        commands[f"{name}-sample"] = card(*sample(name, "card", FP32, *offload))
        commands[f"{name}-bf16"] = card(*train(name, "bf16"))
    lora = root / "card/lora"
    layer, foreign = "blocks.0.ffn.0", root / "foreign.safetensors"
    shapes = {"lokr_w1": (8, 6), "lokr_w2": (8, 8), "dora_scale": (64, 1), "diff_b": (64,)}
    adapters.save(foreign, {(layer, role): torch.ones(shape) for role, shape in shapes.items()})
    commands |= {
        "fp16": card(*train("lora", "fp16", "train.precision=fp16")),
        "encode": card("encode", *settings("wan-i2v"), f"data.cache_dir={root}/store"),
        "export": card("export", lora, "--merge", "--output", root / "exported"),
        "adapter": card(
            *sample("wan-t2v", "adapter", "--lora", lora, "--lora", foreign, "--step-cache", 2)
        ),
        "eval": card(
            *("eval", lora, root / "card/wan-i2v", "--data", held_out, "--steps", 1, FP32),
            *("--features", features, "--output", root / "eval"),
        ),
        "as-used": card(*jobs.evaluate_as_used(features, root / "as-used")),
        "check": card("check", *settings("wan-t2v"), "--sheet", root / "sheet.png"),
        "plan": card("plan", *settings("wan-t2v"), "--devices", 1, "--memory-gb", 1),
        "search": card("search", "vae-small", "--compression", 48, "--max-parameters", 2e6),
        "doctor": card("doctor"),
        "demo": card(
            *("demo", "--output", root / "demo", "train.steps=1", "diffusion.sample_steps=1"),
            *(f"text_encoder.from_pretrained={saved('ltx')}", "text_encoder.width=16"),
            *("text_encoder.subfolder=text_encoder", "predictor.text_dim=16"),
        ),
        "predict": card(
            "predict", root / "predicted.pt", root / "card/own", root / "held.pt", FP32
        ),
        "stray-table": card(*train("wan-t2v", "table"), plant="table"),
        "stray-mask": card(*train("ltx-t2v", "mask"), plant="mask"),
    }
    needs = {name: [f"{name}-start"] for name in (*MODELS, *OTHERS)}
    needs |= {f"{name}-{use}": [name] for name in MODELS for use in ("sample", "bf16")}
    needs |= {"export": ["lora"], "adapter": ["lora", "wan-t2v"], "eval": ["lora", "wan-i2v"]}
    needs |= {"predict": ["own"], "as-used": ["lora"]}
    jobs.outcomes = runs.Outcomes(runs.on_simulated, commands, needs)
    return jobs


def succeeded(jobs, name):
    assert jobs.outcomes[name]["status"] == 0, jobs.outcomes[name]["said"]
    return jobs.outcomes[name]


@pytest.mark.parametrize("name", in_ci([*MODELS, *OTHERS], [*IN_CI, *OTHERS_IN_CI]))
def test_a_resumed_run_on_the_device_is_the_hosts(jobs, name):
    succeeded(jobs, f"{name}-start")
    outcome, run = succeeded(jobs, name), jobs.root / "card" / name
    assert "Resuming from" in outcome["said"] and outcome["peak"] > 0
    reference = mm.train(jobs.train(name, "host")[1:])
    runs.assert_same_curve(run, reference)
    assert runs.val_losses(run)[-1:] == pytest.approx(runs.val_losses(reference)[-1:], 1e-4)


@pytest.mark.parametrize("name", in_ci(MODELS, IN_BF16))
def test_the_default_precision_follows_fp32(jobs, name):
    succeeded(jobs, f"{name}-bf16")
    half, full = (runs.curve(jobs.root / place / name) for place in ("bf16", "card"))
    np.testing.assert_allclose(half, full, rtol=0.05)
    assert np.abs(half / full - 1).max() > 1e-5


@pytest.mark.parametrize("name", in_ci(MODELS, IN_CI))
def test_a_video_from_the_device_is_the_hosts(jobs, name):
    succeeded(jobs, f"{name}-sample")
    assert main([*jobs.sample(name, "host"), "train.device=cpu"]) == 0
    got, expected = (np.load(jobs.root / place / f"{name}.npy") for place in ("card", "host"))
    np.testing.assert_allclose(got, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", in_ci(models.OVER_DIFFUSERS, ["ltx2"]))
def test_less_work_on_the_device_is_the_hosts(name, saved, conditioned, tmp_path):
    def on_card(*words):
        outcome = runs.on_simulated(runs.on_card(*words))
        assert outcome["status"] == 0 and outcome["peak"] > 0, outcome["said"]

    model = models.every()[name]
    job = [*model.job(saved(name), conditioned), *LESS_WORK, "train.steps=2"]
    host = mm.train(job, f"train.output_dir={tmp_path}/host")
    on_card("train", *job, FP32, f"train.output_dir={tmp_path}/fp32")
    runs.assert_same_curve(tmp_path / "fp32", host)
    on_card("train", *job, f"train.output_dir={tmp_path}/bf16")
    np.testing.assert_allclose(runs.curve(tmp_path / "bf16"), runs.curve(host), rtol=0.05)

    cached = ["--steps", 6, "--step-cache", 2]
    on_card(*model.sample(host, tmp_path, tmp_path / "card.npy"), *cached, FP32)
    models.run(*model.sample(host, tmp_path, tmp_path / "host.npy"), *cached)
    got, expected = np.load(tmp_path / "card.npy"), np.load(tmp_path / "host.npy")
    np.testing.assert_allclose(got, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", ["fp16", "encode", "adapter", "doctor", exhaustive("demo")])
def test_a_command_computes_on_the_device(jobs, name):
    assert succeeded(jobs, name)["peak"] > 0


@pytest.mark.parametrize("name", ["export", "check", "plan", exhaustive("search")])
def test_a_command_leaves_the_device_alone(jobs, name):
    assert succeeded(jobs, name)["peak"] == 0


def test_predictions_come_back_to_the_host(jobs):
    assert succeeded(jobs, "predict")["peak"] > 0
    expected = mm.predict(jobs.root / "card/own", jobs.root / "held.pt", "train.device=cpu")
    torch.testing.assert_close(torch.load(jobs.root / "predicted.pt")["y"], expected["y"])


@pytest.mark.parametrize("name", ["stray-table", "stray-mask"])
def test_a_planted_host_tensor_fails(jobs, name):
    assert jobs.outcomes[name]["status"] == 1
    assert "on the same device" in jobs.outcomes[name]["said"]


def test_an_evaluation_merges_on_the_device(jobs):
    succeeded(jobs, "as-used")
    base, lora = json.loads((jobs.root / "as-used/report.json").read_text())["models"]
    assert lora["val_loss"] == pytest.approx(base["val_loss"], rel=0.2)
    assert lora["val_loss"] != base["val_loss"]


def test_an_evaluation_on_the_device_finds_trainings_losses(jobs):
    succeeded(jobs, "eval")
    lora, _ = json.loads((jobs.root / "eval/report.json").read_text())["models"]
    assert lora["val_loss"] == pytest.approx(runs.val_losses(jobs.root / "card/lora")[-1], 1e-4)
