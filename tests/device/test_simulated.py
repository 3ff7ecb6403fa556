"""Every family, recipe and command, with its tensors on a device that is not the host."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import mm
from mm.cli import main
from tests.support import adapters, families, media, pipelines, recipes, runs

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("simulated")]

FP32 = "train.precision=fp32"
CASES = {str(case): case for case in families.CASES}
CASES["ltx-0.9.5"] = families.Case("ltx-0.9.5", "t2v")
MODELS = [*CASES, "sd"]
OTHERS = ["lora", "online", "parked", "offloaded", "distill", "vae", "own"]
SAMPLE = ["--prompt", "a cat", "--height", 32, "--width", 32, "--steps", 2]


@pytest.fixture(scope="module")
def jobs(saved, clips, held_out, tmp_path_factory):
    root = tmp_path_factory.mktemp("simulated")
    Image.fromarray(media.scene(1, 32, 32)).save(root / "first.png")
    small = [*pipelines.SMALL_JOB, f"data.path={clips}", "data.workers=0", "train.steps=2"]
    small += ["train.micro_batch_size=2", "checkpoint.every=1"]
    watched = [f"validation.path={held_out}", "validation.max_clips=1", "validation.draws=1"]
    watched += ["ema.decay=0.5", "preview.batch=1", "preview.steps=1", "preview.ema=true"]
    settings = {name: [*small, *c.settings(saved(c.model))] for name, c in CASES.items()}
    settings["sd"] = [*small, f"from_pretrained={saved('sd')}", "data.frames=1"]
    wan = [*settings["wan-t2v"], *watched]
    settings |= {
        "lora": [*wan, "lora.rank=2", "preview.prompts=a", "encode_once=true"],
        "online": [*wan, "data.crop=random", "data.window=random", "train.steps=4"],
        "parked": [*settings["wan-i2v"], *watched, "encoder_offload_interval=2"],
        "offloaded": [*wan, "train.offload_activations=true", "train.recompute=full"],
        "distill": [*wan, "recipe=distill", "distill.steps=2", "distill.teacher_steps=2"],
        "vae": [*small, *watched, *pipelines.VAE_JOB, *pipelines.TINY_VAE, "vae.gan_start=2"],
        "own": recipes.job(root),
    }

    def train(name, place, *more):
        return ["train", *settings[name], *more, f"train.output_dir={root}/{place}/{name}"]

    def sample(name, place, *more):
        image = ["--image", root / "first.png"] * name.endswith("i2v")
        frames, output = 1 if name == "sd" else 5, root / place / f"{name}.npy"
        return [
            "sample",
            root / "card" / name,
            *SAMPLE,
            "--frames",
            frames,
            *image,
            *more,
            "--output",
            output,
        ]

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
        "encode": card("encode", *settings["wan-i2v"], f"data.cache_dir={root}/store"),
        "export": card("export", lora, "--merge", "--output", root / "exported"),
        "adapter": card(
            *sample("wan-t2v", "adapter", "--lora", lora, "--lora", foreign, "--step-cache", 2)
        ),
        "check": card("check", *settings["wan-t2v"], "--sheet", root / "sheet.png"),
        "plan": card("plan", *settings["wan-t2v"], "--devices", 1, "--memory-gb", 1),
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
    outcomes = runs.simulate(root / "launch", commands)
    return SimpleNamespace(root=root, outcomes=outcomes, train=train, sample=sample)


def succeeded(jobs, name):
    assert jobs.outcomes[name]["status"] == 0, jobs.outcomes[name]["said"]
    return jobs.outcomes[name]


@pytest.mark.parametrize("name", [*MODELS, *OTHERS])
def test_a_resumed_run_on_the_device_is_the_hosts(jobs, name):
    succeeded(jobs, f"{name}-start")
    outcome, run = succeeded(jobs, name), jobs.root / "card" / name
    assert "Resuming from" in outcome["said"] and outcome["peak"] > 0
    reference = mm.train(jobs.train(name, "host")[1:])
    runs.assert_same_curve(run, reference)
    assert runs.val_losses(run)[-1:] == pytest.approx(runs.val_losses(reference)[-1:], 1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_the_default_precision_follows_fp32(jobs, name):
    succeeded(jobs, f"{name}-bf16")
    half, full = (runs.curve(jobs.root / place / name) for place in ("bf16", "card"))
    np.testing.assert_allclose(half, full, rtol=0.05)
    assert np.abs(half / full - 1).max() > 1e-5


@pytest.mark.parametrize("name", MODELS)
def test_a_video_from_the_device_is_the_hosts(jobs, name):
    succeeded(jobs, f"{name}-sample")
    assert main([*map(str, jobs.sample(name, "host")), "train.device=cpu"]) == 0
    got, expected = (np.load(jobs.root / place / f"{name}.npy") for place in ("card", "host"))
    np.testing.assert_allclose(got, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", ["fp16", "encode", "adapter", "doctor", "demo"])
def test_a_command_computes_on_the_device(jobs, name):
    assert succeeded(jobs, name)["peak"] > 0


@pytest.mark.parametrize("name", ["export", "check", "plan", "search"])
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
