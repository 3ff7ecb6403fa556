"""What leaves mm computes the same in plain diffusers, and adapters from elsewhere come in."""

import json
from itertools import product

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import mm
from mm.cli import main
from mm.weights.tensors import names as stored_names
from tests.support import families, pipelines, runs
from tests.support.subsets import in_ci

PROMPT, WEIGHTS = "a dog runs", "pytorch_lora_weights.safetensors"
LORA = ["lora.rank=4", "lora.alpha=16"]
WAN = families.Case("wan", "t2v")
# A LoRA's case also exports the merged model, so each family's names are covered by that one.
IN_CI = [
    f"{name}-lora" for name in ("wan-i2v", "a14b-t2v", "cogvideox-5b-t2v", "hunyuan-t2v", "ltx-t2v")
]
IN_CI += [f"{name}-full" for name in ("ti2v-i2v", "a14b-i2v", "cogvideox-1.5-t2v")]


def train(job, saved, case, *more):
    return mm.train(job, case.settings(saved(case.model)), "train.steps=2", "train.lr=5e-3", more)


def export(run, folder, *flags):
    assert main(["export", str(run), "--output", str(folder), *flags]) == 0
    return folder


def assert_same(got, expected):
    np.testing.assert_allclose(got, expected, atol=2e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("case", "kind"), in_ci(product(families.CASES, ["full", "lora"]), IN_CI))
def test_exports_give_our_frames_in_diffusers(job, saved, tmp_path, case, kind):
    base, run = saved(case.model), train(job, saved, case, *(LORA if kind == "lora" else []))
    ours = families.our_frames(run, case.task, tmp_path, PROMPT)
    plain = families.open_pipeline(base, case.task)
    assert np.abs(ours - families.their_frames(plain, PROMPT)).max() > 2e-3
    whole = export(run, tmp_path / "whole", "--merge")
    assert_same(families.their_frames(families.open_pipeline(whole, case.task), PROMPT), ours)
    if kind == "full":
        assert_same(families.our_frames(whole, case.task, tmp_path, PROMPT), ours)
        return
    adapters = export(run, tmp_path / "lora")
    plain.load_lora_weights(adapters, weight_name=WEIGHTS)
    if (second := adapters / "transformer_2").exists():
        plain.load_lora_weights(second, "low", weight_name=WEIGHTS, load_into_transformer_2=True)
    assert_same(families.their_frames(plain, PROMPT), ours)
    comfy = export(run, tmp_path / "comfy", "--format", "comfyui")
    assert_same(families.our_frames(base, case.task, tmp_path, PROMPT, "--lora", comfy), ours)


@pytest.mark.parametrize("name", ["wan", "hunyuan"])
def test_diffusers_own_converter_reads_the_comfyui_names(job, saved, tmp_path, name):
    """ComfyUI multiplies by alpha / rank. diffusers' converters know the authors' layer names."""
    case = families.Case(name, "t2v")
    run = train(job, saved, case, *LORA)
    tensors = load_file(export(run, tmp_path / "comfy", "--format", "comfyui") / WEIGHTS)
    scaled = {}
    for layer in {key.removesuffix(".alpha") for key in tensors if key.endswith(".alpha")}:
        down, up = (tensors[f"{layer}.lora_{side}.weight"] for side in ("down", "up"))
        assert tensors[f"{layer}.alpha"] / len(down) == 4
        scaled |= {f"{layer}.lora_A.weight": down.clone(), f"{layer}.lora_B.weight": 4 * up}
    if name == "hunyuan":  # that converter assumes the real width when it splits linear1
        scaled = {key: tensor for key, tensor in scaled.items() if "double_blocks" in key}
    pipeline = families.open_pipeline(saved(name), "t2v")
    pipeline.load_lora_weights(tensors if name == "wan" else dict(scaled))
    save_file(scaled, tmp_path / "part.safetensors")
    ours = families.our_frames(
        saved(name), "t2v", tmp_path, PROMPT, "--lora", tmp_path / "part.safetensors"
    )
    assert_same(families.their_frames(pipeline, PROMPT), ours)


@pytest.fixture
def foreign(saved, tmp_path):
    """A pipeline with an adapter that peft made, and that adapter as diffusers saves it."""
    pipeline = families.open_pipeline(saved("wan"), "t2v")
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["to_q", "ffn.net.2"])
    config.init_lora_weights = False
    torch.manual_seed(0)
    pipeline.transformer.add_adapter(config)
    pipeline.save_lora_weights(
        tmp_path / "foreign",
        peft.get_peft_model_state_dict(pipeline.transformer),
        transformer_lora_adapter_metadata=config.to_dict(),
    )
    return pipeline, tmp_path / "foreign" / WEIGHTS


@pytest.mark.parametrize("style", ["diffusers", "comfyui", "kohya"])
def test_every_key_style_gives_pefts_frames_at_any_strength(saved, foreign, tmp_path, style):
    pipeline, path = foreign
    if style != "diffusers":
        renamed = {}
        for key, tensor in load_file(path).items():
            layer, _, side = key.removeprefix("transformer.").partition(".lora_")
            for ours, theirs in (("attn1.to_", "self_attn."), ("attn2.to_", "cross_attn.")):
                layer = layer.replace(ours, theirs).replace("ffn.net.", "ffn.")
            layer = (
                f"lora_unet_{layer.replace('.', '_')}"
                if style == "kohya"
                else f"diffusion_model.{layer}"
            )
            renamed[f"{layer}.lora_{'down' if side[0] == 'A' else 'up'}.weight"] = tensor
            renamed[f"{layer}.alpha"] = torch.tensor(6.0)
        save_file(renamed, path := tmp_path / "renamed.safetensors")
    got = families.our_frames(saved("wan"), "t2v", tmp_path, PROMPT, "--lora", f"{path}:0.5")
    assert_same(got, families.their_frames(pipeline, PROMPT, attention_kwargs={"scale": 0.5}))


def test_a_key_that_matches_nothing_is_an_error(saved, foreign):
    stray = {"transformer.blocks.9.attn1.to_q.lora_A.weight": torch.zeros(2, 48)}
    save_file(load_file(foreign[1]) | stray, path := foreign[1].with_name("stray.safetensors"))
    with pytest.raises(mm.UserError, match="stray.safetensors.*blocks.9"):
        mm.load(saved("wan"), lora=path)


@pytest.mark.parametrize("more", [[], ["lora.rank=4", "lora.alpha=1"]])
def test_training_starts_from_an_existing_adapter(job, saved, foreign, tmp_path, more):
    run = train(job, saved, WAN, f"lora.from_pretrained={foreign[1]}", "train.lr=0", *more)
    got = families.our_frames(run, "t2v", tmp_path, PROMPT)
    assert_same(got, families.their_frames(foreign[0], PROMPT))


def test_a_lora_checkpoint_holds_only_adapters_and_resumes(job, tmp_path):
    mm.train(job, LORA, "train.steps=2")
    run = mm.train(job, LORA)
    runs.assert_same_curve(run, mm.train(job, LORA, f"train.output_dir={tmp_path}/whole"), 1e-6)
    names = stored_names(run / "checkpoints/step-000004")
    assert {name for name in names if ".lora_" not in name} == {
        "optimizer.step",
        "optimizer.first_loss",
    }
    assert len(names) == 2 + 3 * 2 * 10 * pipelines.WAN["num_layers"]


def test_the_frozen_base_is_kept_in_bf16(job):
    model = mm.SoRAModel(mm.load_config(job, LORA, "train.precision=bf16"))
    assert model.predictor.blocks[0].attn1.to_q.base_layer.weight.dtype == torch.bfloat16
    model.compute_loss(model([model.encode(torch.zeros(3, 1, 16, 16), "a", 0)])).backward()
    assert {w.grad.dtype for w in model.parameters() if w.requires_grad} == {torch.float32}


def test_export_refuses_to_overwrite(job, tmp_path, capsys):
    run = mm.train(job, "train.steps=1")
    assert main(["export", str(run), "--output", str(run)]) == 2
    assert "not empty" in capsys.readouterr().err
    assert json.loads((run / "config.json").read_text())["train"]["steps"] == 1
