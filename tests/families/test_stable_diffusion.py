import json

import diffusers
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import mm
from mm.cli import main
from mm.optim import adamw as optimizer
from tests.support import families, runs

PROMPT = "a dog runs"


@pytest.fixture
def sd(job, saved):
    return [*job, f"from_pretrained={saved('sd')}", "data.frames=1", "data.width=32"]


def theirs(pipeline):
    generator = torch.Generator("cpu").manual_seed(3)
    return pipeline(PROMPT, num_inference_steps=4, generator=generator, output_type="np").images


def ours(model, **options):
    return mm.load(model, "train.device=cpu", **options).generate(PROMPT, steps=4, seed=3)


@pytest.mark.parametrize("name", ["sd", "sd-euler", "sd-ddim-v", "sd-dpm", "sd-ddpm"])
def test_samples_match_diffusers(saved, name):
    expected = theirs(families.open_pipeline(saved(name), "t2v"))
    np.testing.assert_allclose(ours(saved(name)), expected, atol=2e-4, rtol=0)


def test_the_loss_is_diffusers_own_recipe(sd, saved):
    model, pipeline = mm.SoRAModel(mm.load_config(sd)), families.open_pipeline(saved("sd"), "t2v")
    image, generator = torch.rand(1, 3, 32, 32) * 2 - 1, torch.Generator().manual_seed(7)
    latents = pipeline.vae.encode(image).latent_dist.sample(generator) * 0.18215
    timestep = torch.randint(0, 1000, (), generator=generator)
    noise = torch.randn(latents.shape, generator=generator)
    text = pipeline.encode_prompt(PROMPT, "cpu", 1, False)[0]
    output = pipeline.unet(pipeline.scheduler.add_noise(latents, noise, timestep), timestep, text)
    got = model.compute_loss(model([model.encode(image.transpose(0, 1), PROMPT, 7)]))
    torch.testing.assert_close(got, F.mse_loss(output.sample, noise))


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.slow
def test_exports_load_in_diffusers(sd, saved, tmp_path, lora):
    run = mm.train(sd, "train.lr=5e-3", ["lora.rank=4", "lora.alpha=16"] if lora else [])
    expected = ours(run)
    assert np.abs(expected - ours(saved("sd"))).max() > 2e-3
    for style in ("diffusers", "comfyui") if lora else ("diffusers",):
        assert main(["export", str(run), "--format", style, "--output", f"{tmp_path}/{style}"]) == 0
        pipeline = families.open_pipeline(saved("sd") if lora else tmp_path / style, "t2v")
        if lora:
            pipeline.load_lora_weights(
                tmp_path / style, weight_name="pytorch_lora_weights.safetensors"
            )
            np.testing.assert_allclose(
                ours(saved("sd"), lora=tmp_path / style), expected, atol=2e-4
            )
        np.testing.assert_allclose(theirs(pipeline), expected, atol=2e-4, rtol=0)


@pytest.mark.slow
def test_bf16_with_recompute_follows_fp32(sd, tmp_path):
    mixed = ["train.precision=bf16", "train.recompute=selective", f"train.output_dir={tmp_path}/b"]
    runs.assert_same_curve(mm.train(sd, mixed), mm.train(sd), 0.05)


@pytest.mark.slow
def test_fp16_finds_its_loss_scale_and_resumes_with_it(sd, tmp_path, monkeypatch):
    monkeypatch.setattr(optimizer, "_FIRST_LOSS_SCALE", 2.0**24)
    monkeypatch.setattr(optimizer, "_GROWTH_STEPS", 2)
    sd += ["train.steps=12", "train.lr=0", "data.height=16", "data.width=16"]
    mm.train(sd, "train.precision=fp16", "train.steps=3")
    run = mm.train(sd, "train.precision=fp16")
    exact = mm.train(sd, f"train.output_dir={tmp_path}/b")
    scale, applied = 2.0**24, 0
    for line, reference in zip(runs.metrics(run), runs.metrics(exact), strict=True):
        if line["grad_norm"] is None:
            scale /= 2
        else:
            applied += 1
            scale *= 2 if applied % 2 == 0 else 1
            assert line["grad_norm"] == pytest.approx(reference["grad_norm"], 0.02)
    assert 2 <= applied <= 8  # more overflows in a row than train.max_bad_steps did not stop it
    assert runs.stored(run, "optimizer.loss_scale") == scale


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        *((f"parallel.{n}=2", "model_id=unet: it is a UNet") for n in ("pp", "tp", "cp")),
        ("data.frames=5", "image model"),
    ],
)
def test_other_layouts_and_videos_are_refused(sd, setting, message):
    with pytest.raises(mm.UserError, match=message):
        mm.train(sd, setting)


def test_the_preset_has_the_real_parameters():
    config = mm.load_config("stable-diffusion-1.5").predictor
    with torch.device("meta"):
        real = diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768)
    config.check_published("predictor", json.loads(real.to_json_string()))
    assert list(config.build().state_dict()) == list(real.state_dict())
    assert sum(weight.numel() for weight in config.build().parameters()) == 859_520_964
