"""Each layout of adapter file gives the frames of its update merged into diffusers by hand."""

import re

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import mm
from mm.cli import main
from tests.support import adapters, families

PROMPT = "a dog runs"


def assert_same(got, expected):
    np.testing.assert_allclose(got, expected, atol=5e-4, rtol=0)


def frames(pipeline):
    if type(pipeline).__name__ != "StableDiffusionPipeline":
        return families.their_frames(pipeline, PROMPT)
    generator = torch.Generator().manual_seed(3)
    return pipeline(PROMPT, 32, 32, 3, generator=generator, output_type="np").images


@pytest.fixture
def check(saved, tmp_path):
    """`change` edits a fresh diffusers pipeline. It has to show in the frames."""

    def check(model, change, lora):
        task = "i2v" if model.endswith("i2v") else "t2v"
        pipeline = families.open_pipeline(saved(model), task)
        plain = frames(pipeline)
        change(pipeline)
        expected = frames(pipeline)
        assert np.abs(expected - plain).max() > 5e-3
        if model == "sd":
            ours = mm.load(saved(model), "train.device=cpu", lora=lora)
            assert_same(ours.generate(PROMPT, height=32, width=32, steps=3, seed=3), expected)
        else:
            flags = ("--lora", lora)
            assert_same(families.our_frames(saved(model), task, tmp_path, PROMPT, *flags), expected)

    return check


def comfy_hunyuan(layer):
    """What ComfyUI renames as it loads the authors' weights."""
    for theirs, own in (
        (r"(embedder|_in)\.(mlp\.0|linear_1)", r"\1.in_layer"),
        (r"(embedder|_in)\.(mlp\.2|linear_2)", r"\1.out_layer"),
        (r"(_mod|modulation)\.linear", r"\1.lin"),
        (r"attn_(qkv|proj)", r"attn.\1"),
        (r"mlp\.fc1", "mlp.0"),
        (r"mlp\.fc2", "mlp.2"),
        (r"[._]q_norm", ".norm.query_norm.scale"),
        (r"[._]k_norm", ".norm.key_norm.scale"),
    ):
        layer = re.sub(theirs, own, layer)
    return f"diffusion_model.{layer}"


SPELLINGS = {
    "authors": lambda layer: f"diffusion_model.{layer}",
    "bare": lambda layer: layer,
    "diffsynth": lambda layer: f"pipe.dit.{layer}",
    "kohya": lambda layer: f"lora_unet_{layer.replace('.', '_')}",
    "videox-fun": lambda layer: f"lora_unet__{layer.replace('.', '_')}",
    "comfyui": comfy_hunyuan,
}


@pytest.mark.parametrize(
    ("model", "spelling"),
    [
        *(("wan", name) for name in SPELLINGS if name != "comfyui"),
        *(("hunyuan", name) for name in ("authors", "kohya", "comfyui")),
        *[("wan-i2v", "authors"), ("ltx", "authors")],
    ],
)
@pytest.mark.slow
def test_every_layer_takes_factors_and_differences(check, tmp_path, model, spelling):
    tensors, changes = adapters.random_adapter(adapters.SHAPES[model], differences=True)
    if model == "wan":
        for layer, rows in (("blocks.1", 6), ("head", 2)):
            change = changes[f"{layer}.modulation"] = 0.3 * torch.ones(1, rows, 48).cumsum(1)
            tensors[(layer, "diff_m") if rows == 6 else (f"{layer}.modulation", "diff")] = change
    path = adapters.save(tmp_path / "a.safetensors", tensors, SPELLINGS[spelling])
    changes = adapters.in_diffusers(model, changes)
    check(model, lambda pipeline: adapters.add(pipeline.transformer, changes, 0.7), f"{path}:0.7")


def test_in_bf16_each_change_is_kept_whole(saved, tmp_path):
    tensors, changes = adapters.random_adapter(adapters.SHAPES["wan"], differences=True)
    path = adapters.save(tmp_path / "a.safetensors", tensors)
    plain, adapted = (mm.load(saved("wan"), "train.precision=bf16", lora=own) for own in ((), path))
    assert adapted._predictors[0].blocks[0].ffn.net[2].weight.dtype == torch.bfloat16
    for name, change in adapters.in_diffusers("wan", changes).items():
        before, after = (model._predictors[0].get_parameter(name) for model in (plain, adapted))
        if after.dtype == torch.bfloat16:
            after = adapted._predictors[0].get_submodule(name.removesuffix(".weight")).dense()
        assert (after - before.float() - change).norm() <= 2**-7 * change.norm()


def test_image_attention_is_skipped_with_a_warning_where_there_is_none(check, tmp_path, caplog):
    tensors, changes = adapters.random_adapter(adapters.SHAPES["wan-i2v"], differences=True)
    kept = adapters.in_diffusers("wan", {k: v for k, v in changes.items() if "img" not in k})
    path = adapters.save(tmp_path / "a.safetensors", tensors)
    check("a14b-i2v", lambda pipeline: adapters.add(pipeline.transformer_2, kept), f"{path}@low")
    assert f"skipping {sum('img' in layer for layer, _ in tensors)} tensor(s)" in caplog.text


def kohya_sd(pipeline, dora=None):
    """Every linear layer and convolution, merged as it goes. `dora` is the magnitudes' axis."""
    generator, tensors = torch.Generator().manual_seed(0), {}
    parts = {"lora_unet": pipeline.unet, "lora_te_text_model": pipeline.text_encoder}
    for prefix, model in parts.items():
        for name, layer in model.named_modules():
            if not isinstance(layer, torch.nn.Linear | torch.nn.Conv2d):
                continue
            weight, ones = layer.weight.data, [1] * (layer.weight.ndim - 2)
            down = 0.1 * torch.randn(2, *weight.shape[1:], generator=generator)
            up = 0.3 * torch.randn(len(weight), 2, *ones, generator=generator)
            key = f"{prefix}_{name.removeprefix('text_model.').replace('.', '_')}"
            tensors |= {f"{key}.lora_down.weight": down, f"{key}.lora_up.weight": up}
            tensors[f"{key}.alpha"] = torch.tensor(1.0)
            weight += 0.5 * (up.flatten(1) @ down.flatten(1)).view_as(weight)
            if dora is not None:
                norms = torch.stack([part.norm() for part in weight.unbind(dora)])
                gains = 0.8 + 0.4 * torch.rand(len(norms), generator=generator)
                shape = ((-1, 1), (1, -1))[dora]
                tensors[f"{key}.dora_scale"] = (norms * gains).view(*shape, *ones)
                weight *= gains.view(*shape, *ones)
    return tensors


@pytest.mark.parametrize("dora", [None, 0, 1])
@pytest.mark.slow
def test_kohyas_stable_diffusion_files_adapt_text_and_convolutions(check, tmp_path, dora):
    path = tmp_path / "a.safetensors"
    check("sd", lambda pipeline: save_file(kohya_sd(pipeline, dora), path), path)


def test_a_kernel_between_two_factors_and_diffusers_oldest_names(check, tmp_path):
    generator, path = torch.Generator().manual_seed(0), tmp_path / "a.safetensors"
    shapes = ((2, 8, 1, 1), (2, 2, 3, 3), (8, 2, 1, 1), (2, 8), (8, 2))
    down, mid, up, first, second = (0.4 * torch.randn(s, generator=generator) for s in shapes)
    conv, attn = (
        "down_blocks.0.resnets.0.conv1",
        "down_blocks.0.attentions.0.transformer_blocks.0.attn1",
    )
    tensors = {(conv, f"lora_{n}.weight"): t for n, t in (("down", down), ("mid", mid), ("up", up))}
    old = f"{attn}.processor.to_out_lora"
    tensors |= {(old, "down.weight"): first, (old, "up.weight"): second}
    adapters.save(path, tensors, lambda layer: f"unet.{layer}")
    kernel = torch.einsum("oa,abhw,bi->oihw", up.squeeze(), mid, down.squeeze())
    changes = {f"{conv}.weight": kernel, f"{attn}.to_out.0.weight": second @ first}
    check("sd", lambda pipeline: adapters.add(pipeline.unet, changes), path)


LINEAR, CONVOLUTIONS = ["to_q", "to_v", "ffn.net.2"], ["conv1", "proj_in", "to_k"]
PEFT = {
    "dora": lambda **own: peft.LoraConfig(r=2, lora_alpha=5, use_dora=True, **own),
    "rslora-bias": lambda **own: peft.LoraConfig(r=4, use_rslora=True, lora_bias=True, **own),
    "lokr": lambda **own: peft.LoKrConfig(r=1, alpha=3, **own),
    "lokr-both": lambda **own: peft.LoKrConfig(r=1, alpha=3, decompose_both=True, **own),
    "lokr-whole": lambda **own: peft.LoKrConfig(r=64, alpha=128, **own),
    "lokr-tucker": lambda **own: peft.LoKrConfig(r=1, alpha=3, use_effective_conv2d=True, **own),
    "loha": lambda **own: peft.LoHaConfig(r=2, alpha=9, use_effective_conv2d=True, **own),
}


@pytest.mark.parametrize(
    ("model", "kind"),
    [
        *(("wan", kind) for kind in PEFT if kind != "lokr-tucker"),
        *(("sd", kind) for kind in PEFT if kind != "rslora-bias"),
    ],
)
@pytest.mark.slow
def test_pefts_own_folders_give_pefts_frames(check, tmp_path, model, kind):
    def change(pipeline):
        torch.manual_seed(0)
        config = PEFT[kind](target_modules=CONVOLUTIONS if model == "sd" else LINEAR)
        wrapped = peft.get_peft_model(
            pipeline.unet if model == "sd" else pipeline.transformer, config
        )
        for weight in (weight for weight in wrapped.parameters() if weight.requires_grad):
            weight.data += 0.2 * torch.randn_like(weight)
        wrapped.eval().save_pretrained(tmp_path / "peft")

    check(model, change, tmp_path / "peft")


@pytest.mark.parametrize("whole", [True, False])
def test_lycoris_scales_lokr_only_where_a_factor_is_a_product(check, tmp_path, whole):
    generator = torch.Generator().manual_seed(0)
    first, up, down = (0.4 * torch.randn(s, generator=generator) for s in ((4, 6), (12, 2), (2, 8)))
    second = {"lokr_w2": up @ down} if whole else {"lokr_w2_a": up, "lokr_w2_b": down}
    own = {"lokr_w1": first, "alpha": torch.tensor(3.0), **second}
    tensors = {("blocks_0_attn1_to_v", ending): tensor for ending, tensor in own.items()}
    path = adapters.save(tmp_path / "a.safetensors", tensors, lambda layer: f"lycoris_{layer}")
    change = torch.einsum("ab,cd->acbd", first, up @ down).reshape(48, 48) * (1 if whole else 1.5)
    check(
        "wan", lambda p: adapters.add(p.transformer, {"blocks.0.attn1.to_v.weight": change}), path
    )


@pytest.mark.parametrize(
    ("overflowed", "dtype"), [(9999999999.0, torch.float16), (torch.nan, torch.float8_e4m3fn)]
)
def test_an_alpha_that_overflowed_matters_only_where_it_scales(saved, tmp_path, overflowed, dtype):
    """ai-toolkit states a whole LoKr's alpha as 9999999999."""
    layer = "blocks.0.self_attn.v"
    first, up, down = (torch.randn(shape) for shape in ((4, 4), (12, 2), (2, 12)))
    alpha = torch.tensor(overflowed).to(dtype)
    shared = {(layer, "lokr_w1"): first, (layer, "alpha"): alpha}
    whole = adapters.save(tmp_path / "a.safetensors", shared | {(layer, "lokr_w2"): up @ down})
    before, after = (
        mm.load(saved("wan"), "train.device=cpu", lora=lora)._predictors[0].blocks[0].attn1.to_v
        for lora in ((), whole)
    )
    torch.testing.assert_close(after.weight - before.weight, torch.kron(first, up @ down))
    product = shared | {(layer, "lokr_w2_a"): up, (layer, "lokr_w2_b"): down}
    with pytest.raises(mm.UserError, match=f"{layer} has an alpha that is not finite"):
        mm.load(saved("wan"), lora=adapters.save(tmp_path / "b.safetensors", product))


def test_dora_at_strength_zero_is_the_base_model(saved, tmp_path):
    save_file(
        kohya_sd(families.open_pipeline(saved("sd"), "t2v"), 0), path := tmp_path / "a.safetensors"
    )
    plain, faded = (
        mm.load(saved("sd"), lora=lora).generate("a", height=16, width=16, steps=1)
        for lora in ((), f"{path}:0")
    )
    np.testing.assert_array_equal(faded, plain)


Q = "blocks.0.self_attn.q"
FACTORS = {(Q, "lora_A.weight"): torch.ones(2, 48), (Q, "lora_B.weight"): torch.ones(48, 2)}


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({(Q, "lora_B.weight"): torch.ones(48, 3)}, r"up \[48, 3\].*weight of \[48, 48\]"),
        ({(Q, "lora_B.weight"): torch.ones(96)}, "blocks.0.self_attn.q"),
        ({(Q, "diff_b"): torch.ones(47)}, r"diff_b \[47\]"),
        ({(Q, "dora_scale"): torch.ones(5, 1)}, "DoRA magnitude"),
        ({(Q, "alpha"): torch.tensor(float("nan"))}, "not finite"),
        ({(Q, "lora_down.weight"): torch.ones(2, 48)}, "two adapters"),
        ({("blocks.0.attn1.to_q", "diff"): torch.ones(48, 48)}, "two adapters"),
        ({(Q, "oft_blocks"): torch.ones(2)}, "match no LoRA layer.*oft_blocks"),
        ({("blocks.0.ffn.0", "lora_A.weight"): torch.ones(2, 48)}, "ffn.0 has down"),
        ({("blocks.0.ffn.0", "lokr_w1"): torch.ones(2, 2)}, "only one of its two"),
        ({("blocks.0.self_attn.norm_q", "diff_b"): torch.ones(48)}, "norm_q has diff_b"),
        ({("patch_embedding", "diff"): torch.ones(48, 12, 1, 2, 2)}, r"\[48, 4, 1, 2, 2\]"),
    ],
)
def test_a_file_that_would_half_apply_is_refused(saved, tmp_path, more, message):
    with pytest.raises(mm.UserError, match=f"bad.safetensors.*{message}"):
        mm.load(saved("wan"), lora=adapters.save(tmp_path / "bad.safetensors", FACTORS | more))


def test_a_change_to_a_bias_cannot_be_trained_further(job, tmp_path):
    path = adapters.save(tmp_path / "a.safetensors", FACTORS | {(Q, "diff_b"): torch.ones(48)})
    with pytest.raises(mm.UserError, match="only a LoRA, .*to_q.bias.*--lora"):
        mm.load_config(job, f"lora.from_pretrained={path}")


def comfy_cogvideox():
    inner = {"q": "attn1.to_q", "k": "attn1.to_k", "v": "attn1.to_v", "attn_out": "attn1.to_out.0"}
    inner |= {"ff_proj": "ff.net.0.proj", "ff_out": "ff.net.2"}
    inner |= {name: name for name in ("norm1.linear", "norm2.linear")}
    names = {
        f"blocks.{i}.{a}": f"transformer_blocks.{i}.{b}" for i in (0, 1) for a, b in inner.items()
    }
    names |= {f"time_embedding_linear_{i}": f"time_embedding.linear_{i}" for i in (1, 2)}
    return names | {name: name for name in ("patch_embed.text_proj", "norm_out.linear", "proj_out")}


@pytest.mark.parametrize("model", ["wan-i2v", "hunyuan", "ltx", "cogvideox-2b"])
@pytest.mark.slow
def test_comfyui_has_a_weight_for_every_layer_that_we_export(job, saved, tmp_path, model):
    """Every linear layer trains from an adapter of the authors' names, and leaves as it came."""
    if model == "cogvideox-2b":
        theirs = families.open_pipeline(saved(model), "t2v").transformer
        shapes = {a: theirs.get_submodule(b).weight.shape for a, b in comfy_cogvideox().items()}
    else:
        shapes = adapters.SHAPES[model]
    tensors, changes = adapters.random_adapter(shapes)
    start = adapters.save(tmp_path / "start.safetensors", tensors)
    more = [f"from_pretrained={saved(model)}", "data.frames=9", "train.lr=0", "train.steps=1"]
    run = mm.train(job, more, f"lora.from_pretrained={start}")
    assert main(["export", str(run), "--format", "comfyui", "--output", f"{tmp_path}/out"]) == 0
    written = load_file(tmp_path / "out/pytorch_lora_weights.safetensors")
    for name, change in changes.items():
        known = [f"diffusion_model.{name.removesuffix('.weight')}"]
        if model == "hunyuan":  # its own names, and in the blocks also the authors'
            known = [comfy_hunyuan(name.removesuffix(".weight")), *known * ("blocks." in name)]
            known += [known[0].replace("mlp.0", "mlp.fc1").replace("mlp.2", "mlp.fc2")]
        key = next(key for key in known if f"{key}.alpha" in written)
        down, up, alpha = (
            written.pop(f"{key}.{e}") for e in ("lora_down.weight", "lora_up.weight", "alpha")
        )
        torch.testing.assert_close(alpha / len(down) * up @ down, change)
    assert written == {}
    if model == "cogvideox-2b":
        pipeline = families.open_pipeline(saved(model), "t2v")
        own = {f"{b}.weight": changes[f"{a}.weight"] for a, b in comfy_cogvideox().items()}
        adapters.add(pipeline.transformer, own)
        assert_same(families.our_frames(run, "t2v", tmp_path, PROMPT), frames(pipeline))
