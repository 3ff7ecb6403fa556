"""What every model with conditions or sound must do in one process."""

import json
import math
from functools import partial

import diffusers
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.utils.flop_counter import FlopCounterMode

import mm
from mm.cli import main
from mm.families.flops import Flops
from tests.support import models, runs
from tests.support.subsets import in_ci

pytestmark = pytest.mark.slow
MODELS = models.every()
OVER_DIFFUSERS = [name for name, model in MODELS.items() if model.over_diffusers]
ONE_OF_EACH = [name for name in MODELS if name not in models.SECOND_VERSIONS]
one_of_each = pytest.mark.parametrize("name", in_ci(MODELS, ONE_OF_EACH))
over_diffusers = pytest.mark.parametrize("name", OVER_DIFFUSERS)
LORA = ["lora.rank=2", "lora.alpha=8"]


@pytest.fixture
def job(name, saved, conditioned, tmp_path):
    return [*MODELS[name].job(saved(name), conditioned), f"train.output_dir={tmp_path}/run"]


def noised_sample(model, shape):
    spec, generator = model.spec, torch.manual_seed(0)
    clip, control = torch.rand(2, 3, *shape, generator=generator) * 2 - 1
    reference = control if spec.conditioning.reference_videos else control[:, :1]
    files = {"control": control, "reference": reference, "mask": control.sign()}
    if ae := spec.audio_ae:
        count = round(shape[0] / spec.fps * ae.sample_rate)
        files["audio"] = torch.rand(ae.channels, count, generator=generator) - 0.5
    choices = sorted(spec.conditioning.choices(shape[0]), key=sorted)
    kinds = max(
        choices, key=lambda kinds: sum(map(torch.numel, spec.outline(shape, kinds).values()))
    )
    video = spec.conditioning.select(spec.encode(clip, model.encoders, [kinds], files), kinds)
    sample = model.encode(clip, "a cat", 1)
    sample.video, sample.text = video, model.encoders.encode_caption("a cat", video.get("pictures"))
    return model.add_noise([sample])


def their_transformer(config, folder):
    return getattr(diffusers, config.published_as[0]).from_pretrained(folder / "transformer")


@pytest.mark.parametrize("name", ["hunyuan15_t2v", "minimax_h3"])
def test_a_model_without_padding_refuses_captions_of_two_lengths_in_a_pass(name, job):
    model = mm.SoRAModel(mm.load_config(job, "diffusion.distilled_guidance=1"))
    clip = torch.zeros(3, 1, *MODELS[name].shape[1:])
    samples = [model.encode(clip, caption, 0) for caption in ("a", "a cat drifts")]
    with pytest.raises(mm.UserError, match="cannot share a pass"):
        model.predictor(model.add_noise(samples).inputs)
    alone = [model.compute_loss(model([sample])) for sample in samples]
    torch.testing.assert_close(model.compute_loss(model(samples)), torch.stack(alone).mean())


@over_diffusers
def test_the_flop_count_is_near_torchs(name, job):
    model, shape = mm.SoRAModel(mm.load_config(job)), MODELS[name].shape
    inputs = noised_sample(model, shape).inputs
    full = [
        text._replace(
            states=torch.ones(1, text.max_length, text.states.shape[2]), lengths=(text.max_length,)
        )
        for text in inputs.text
    ]
    math_only = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
    with math_only, FlopCounterMode(display=False) as counter:
        model.predictor(inputs._replace(text=tuple(full)))
    assert Flops(model.spec)(shape) == pytest.approx(counter.get_total_flops(), 0.01)


@one_of_each
def test_the_store_previews_and_validation_change_no_step(name, job, conditioned, tmp_path):
    plain = mm.train(job, "encode_once=false", f"train.output_dir={tmp_path}/plain")
    watched = [f"validation.path={conditioned}", "validation.draws=1", "validation.max_clips=3"]
    watched += ["preview.prompts=a", "preview.batch=1", "preview.steps=2", "data.on_overlap=keep"]
    job = [*job, *watched, f"data.cache_dir={tmp_path}/store"]
    models.run("encode", *job)
    run = mm.train(job, "load_video_features=true", "load_text_features=true")
    runs.assert_same_curve(run, plain, 1e-6)
    assert math.isfinite(runs.val_losses(run)[-1]) and list(run.glob("previews/*-prompts.*"))
    lines = runs.metrics(run)
    assert any("audio_loss" in line for line in lines) == MODELS[name].sound
    assert bool(list(run.glob("previews/*-prompts-0.mp4"))) == MODELS[name].sound


@one_of_each
def test_a_lora_samples_alike_from_its_run_and_its_exports(name, job, saved, tmp_path):
    model, run = MODELS[name], mm.train(job, LORA, "train.lr=1e-2")

    def frames(source, *more):
        models.run(*model.sample(source, tmp_path, tmp_path / "out.npy"), *more)
        return np.load(tmp_path / "out.npy")

    trained = frames(run)
    assert np.abs(trained - frames(saved(name), "--lora", f"{run}:0")).max() > 1e-3
    for form in ("diffusers", "comfyui"):
        models.run("export", run, "--format", form, "--output", tmp_path / form)
        (file,) = (tmp_path / form).glob("*.safetensors")
        prefix = "transformer." if form == "diffusers" else ("diffusion_model.", "lora_unet_")
        assert all(key.startswith(prefix) for key in load_file(file))
        np.testing.assert_allclose(frames(saved(name), "--lora", file), trained, atol=1e-4)


@pytest.mark.parametrize("name", in_ci(OVER_DIFFUSERS, ["minimax_h3"]))
def test_its_blocks_compile_whole_in_bf16(job, tmp_path, monkeypatch):
    job = [*job, *LORA, "train.steps=1", "train.global_batch_size=1", "train.precision=bf16"]
    plain = mm.train(job, f"train.output_dir={tmp_path}/plain")
    torch.compiler.reset()
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend="aot_eager", fullgraph=True)
    )
    runs.assert_same_curve(mm.train(job, "train.compile=true", "train.recompute=full"), plain, 0.02)


@over_diffusers
def test_the_plan_counts_every_weight(name, job, saved, capsys):
    assert main(["plan", *job, "--devices", "2", "--memory-gb", "4", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    rows = plan["layouts"] if isinstance(plan, dict) else plan
    theirs = their_transformer(mm.load_config(job).predictor, saved(name))
    whole = 4 * sum(weight.numel() for weight in theirs.parameters()) / 2**30
    assert max(row["breakdown"]["weights"] for row in rows) == pytest.approx(whole, 1e-3)
