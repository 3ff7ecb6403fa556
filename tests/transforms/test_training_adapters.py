"""`lora.training_adapters` train as a base with them merged in does, and leave no other trace."""

from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch._dynamo.testing import CompileCounterWithBackend

import mm
from mm.cli import main
from mm.planning.weights import PredictorWeights
from tests.support import adapters, lora_options, models, pipelines, runs, turbo
from tests.support.subsets import in_ci

KEY = "lora.training_adapters"
LORA = ["lora.rank=2", "train.lr=1e-2", "train.steps=2", "train.eps=1e-6"]
PREVIEWS = ["preview.prompts=a cat", "preview.steps=2", "preview.batch=0"]


@pytest.fixture
def adapter(wan, tmp_path):
    return turbo.write(wan, tmp_path / "assistant.safetensors")


def test_a_pass_is_pefts_on_the_merged_base(wan, adapter, tmp_path):
    other = turbo.write(wan, tmp_path / "other.safetensors", seed=1, rank=2)
    _, ours = lora_options.network(wan, f'{KEY}=["{adapter}", "{other}:-0.5"]')
    changes = (adapter, 1, "transformer"), (other, -0.5, "transformer")
    theirs = lora_options.with_peft(turbo.merged(wan, tmp_path / "merged", *changes), ours)
    inputs = lora_options.inputs()
    lora_options.assert_same_pass(ours, ours(inputs), theirs, pipelines.velocity(theirs, inputs))
    theirs.disable_adapters()
    with torch.no_grad():
        base = ours.with_adapter(None)(inputs)
        torch.testing.assert_close(base, pipelines.velocity(theirs, inputs), atol=2e-5, rtol=1e-4)


def test_a_lokr_a_loha_and_a_dora_apply_as_they_are_defined(wan, tmp_path):
    generator = torch.Generator().manual_seed(0)
    shapes = [(6, 6), (8, 8), (48, 2), (2, 48), (48, 2), (2, 48), (48,)]
    w1, w2, up, down, up2, down2, lengths = (torch.randn(s, generator=generator) for s in shapes)
    q, k, v = (f"blocks.1.attn1.to_{letter}" for letter in "qkv")
    tensors = {f"{q}.lokr_w1": w1, f"{q}.lokr_w2": w2}
    tensors |= {f"{k}.hada_w1_a": up, f"{k}.hada_w1_b": down}
    tensors |= {f"{k}.hada_w2_a": up2, f"{k}.hada_w2_b": down2}
    tensors |= {f"{v}.lora_A.weight": down.clone(), f"{v}.lora_B.weight": up.clone()}
    tensors[f"{v}.lora_magnitude_vector"] = lengths
    save_file(tensors, tmp_path / "mixed.safetensors")

    _, ours = lora_options.network(wan, f"{KEY}={tmp_path}/mixed.safetensors:0.25")
    theirs = lora_options.with_peft(wan, ours)
    weight = theirs.get_parameter(f"{v}.base_layer.weight")
    dora = lengths[:, None] * torch.nn.functional.normalize(weight + up @ down) - weight
    changes = {q: torch.kron(w1, w2), k: (up @ down) * (up2 @ down2), v: dora}
    adapters.add(theirs, {f"{name}.base_layer.weight": c for name, c in changes.items()}, 0.25)
    inputs = lora_options.inputs()
    lora_options.assert_same_pass(ours, ours(inputs), theirs, pipelines.velocity(theirs, inputs))


def test_the_plan_counts_their_factors(wan, tmp_path):
    shapes = {"blocks.0.self_attn.q": (48, 48), "blocks.0.ffn.0": (64, 48)}
    path = adapters.save(tmp_path / "small.safetensors", adapters.random_adapter(shapes)[0])

    def frozen(*settings):
        config = mm.load_config(f"from_pretrained={wan}", "lora.rank=2", settings)
        return np.array([b.frozen for b in PredictorWeights(config, torch.bfloat16).blocks(1)])

    assert (frozen(f"{KEY}={path}") - frozen()).tolist() == [2 * 2 * (96 + 112), 0, 0, 0]


def test_an_unusable_one_is_refused_before_the_data_is_read(wan, job, tmp_path):
    text = turbo.write(wan, tmp_path / "text.safetensors", text=True)
    unfitting = adapters.random_adapter({"blocks.9.self_attn.q": (48, 48)})[0]
    for name, message in {
        tmp_path / "absent.safetensors": f"{KEY}: .*absent.safetensors does not exist",
        f"{text}:strong": "strong is not a strength",
        f"{text}@high": "this model has no experts",
        text: "also changes a text encoder",
        adapters.save(tmp_path / "deep.safetensors", unfitting): "blocks.9",
    }.items():
        with pytest.raises(mm.UserError, match=message):
            mm.train(job, f"{KEY}={name}", f"data.path={tmp_path}/nothing")


def sheet(run):
    return np.array(Image.open(max(run.glob("previews/*-prompts.png"))), int)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", in_ci(["wan", "a14b", "hunyuan", "sd", "ltx2", "minimax_h3", "vace"], ["wan"])
)
def test_they_are_on_for_the_losses_and_off_in_previews(
    saved, clips, conditioned, held_out, tmp_path, name
):
    folder = saved(name)
    job = [*pipelines.SMALL_JOB, f"from_pretrained={folder}", f"data.path={clips}"]
    if name in models.every():
        job = models.every()[name].job(folder, conditioned)
    else:
        job += [f"validation.path={held_out}", "validation.max_clips=1", "validation.draws=1"]
    job += [*LORA, *PREVIEWS, "data.workers=0", "preview.every=1"]
    if name == "sd":
        job.append("data.frames=1")
    part = {"sd": "unet", "a14b": "transformer_2"}.get(name, "transformer")
    path = turbo.write(folder, tmp_path / "assistant.safetensors")
    given = f"{KEY}={path}:-0.7{'@low' if name == 'a14b' else ''}"
    run = mm.train(job, given, f"train.output_dir={tmp_path}/run")

    merged = turbo.merged(folder, tmp_path / "merged", (path, -0.7, part))
    expected = mm.train(job, f"from_pretrained={merged}", f"train.output_dir={tmp_path}/expected")
    runs.assert_same_curve(run, expected)
    assert runs.val_losses(run) == pytest.approx(runs.val_losses(expected), rel=1e-4)

    # A child has the run's own adapter alone, and does not move it at this rate.
    path.unlink()
    job += [f"lora.from_pretrained={run}", "train.lr=1e-30", "train.steps=1"]
    child = mm.train(job, f"train.output_dir={tmp_path}/child")
    np.testing.assert_allclose(sheet(run), sheet(child), atol=1)
    assert np.abs(sheet(run) - sheet(expected)).max() > 4


@pytest.mark.slow
def test_a_run_pins_them_and_samples_and_exports_without(wan, job, unbroken, adapter, tmp_path):
    job += LORA
    reference = unbroken(f"{KEY}={adapter}")
    run = mm.train(job, f"{KEY}={adapter}", "train.steps=1")
    other = turbo.write(wan, tmp_path / "other.safetensors", seed=1)
    for changed in (other, f"{adapter}:0.5", "[]", "null"):
        with pytest.raises(mm.UserError, match=f"different model.*{KEY}"):
            mm.train(job, f"{KEY}={changed}")
    moved = adapter.rename(tmp_path / "moved.safetensors")
    mm.train(job, f"{KEY}={moved}")
    runs.assert_same_curve(run, reference, 0)
    moved.unlink()

    for place, flags in {"lora": [], "whole": ["--merge"]}.items():
        assert main(["export", str(run), "--output", str(tmp_path / place), *flags]) == 0
    factors = load_file(tmp_path / "lora/pytorch_lora_weights.safetensors")
    assert len(factors) == 80 and all(2 in factor.shape for factor in factors.values())
    from diffusers import WanPipeline

    pipeline = WanPipeline.from_pretrained(wan)
    pipeline.load_lora_weights(factors)
    pipeline.fuse_lora()
    pipeline.unload_lora_weights()
    exported = WanPipeline.from_pretrained(tmp_path / "whole").transformer
    torch.testing.assert_close(exported.state_dict(), pipeline.transformer.state_dict())
    size = {"num_frames": 5, "height": 32, "width": 48, "num_inference_steps": 2}
    expected = pipelines.reference_frames(tmp_path / "whole", "a cat", guidance_scale=1, **size)
    words = ["--prompt", "a cat", "--steps", 2, "--guidance", 1, "--output", tmp_path / "out.npy"]
    models.run("sample", run, *words)
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected, atol=5e-4)


@pytest.mark.exhaustive
def test_compiled_blocks_share_a_graph_only_if_they_have_the_same_branches(
    job, unbroken, held_out, tmp_path, monkeypatch
):
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for index in (0, 2, 3):  # each with another rank
        layer = f"blocks.{index}.attn1.to_v"
        tensors[f"{layer}.lora_A.weight"] = torch.randn(index + 1, 48, generator=generator)
        tensors[f"{layer}.lora_B.weight"] = torch.randn(48, index + 1, generator=generator)
    save_file(tensors, tmp_path / "resized.safetensors")
    job += [*LORA, f"{KEY}={tmp_path}/resized.safetensors:0.1", "train.recompute=none"]
    counter = CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter, fullgraph=True))
    run = mm.train(job, "train.compile=true", "train.steps=1")
    assert counter.frame_count == 2
    job += [*PREVIEWS, "preview.every=1", "train.steps=3", "validation.draws=1"]
    job += [f"validation.path={held_out}", "validation.max_clips=1", "validation.every=1"]
    mm.train(job, "train.compile=true")
    reference = unbroken()
    runs.assert_same_curve(run, reference)
    assert runs.val_losses(run) == pytest.approx(runs.val_losses(reference)[1:], rel=1e-4)
    np.testing.assert_allclose(sheet(run), sheet(reference), atol=1)


@pytest.mark.exhaustive
def test_a_run_can_be_one_but_none_can_be_added_on_a_resume(job, tmp_path):
    job += LORA
    first = mm.train(job)
    with pytest.raises(mm.UserError, match=f"different model.*{KEY}"):
        mm.train(job, f"{KEY}={first}", "train.steps=3")
    run = mm.train(job, f"{KEY}={first}", f"train.output_dir={tmp_path}/beside")
    merged = mm.train(job, f"from_pretrained={first}", f"train.output_dir={tmp_path}/merged")
    runs.assert_same_curve(run, merged)
