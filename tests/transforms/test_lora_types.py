"""LoKr and DoRA compute what peft's do on diffusers' model, wherever a LoRA works."""

import json
import random
from itertools import product

import numpy as np
import peft
import pytest
import torch
from peft.tuners.lokr.layer import factorization
from PIL import Image
from safetensors.torch import load_file, save_file

import mm
from mm.cli import main
from mm.families.adapter_shapes import factorize
from mm.parallel.experts import build_predictor
from mm.planning.weights import PredictorWeights
from tests.support import families, gradients, media, models, pipelines, runs, turbo
from tests.support.subsets import exhaustive, in_ci

TYPES = {
    "lokr": ["lora.type=lokr", "lora.lokr_factor=4"],
    "dora": ["lora.type=dora", "lora.rank=4", "lora.alpha=8"],
}
PROMPT, WEIGHTS = "a dog runs", "pytorch_lora_weights.safetensors"
slow = pytest.mark.slow


def built(*settings):
    config = mm.load_config("train.precision=fp32", *settings)
    return build_predictor(config, config.spec.predictor.experts()[0])


def trained(model):
    return {name: w for name, w in model.named_weights().items() if w.requires_grad}


@torch.no_grad()
def disturb(model):
    torch.manual_seed(0)
    for weight in trained(model).values():
        weight.add_(0.1 * torch.randn_like(weight))


def train(job, *more):
    return mm.train(job, "train.steps=2", "train.lr=2e-2", *more)


def export(run, output, *flags):
    assert main(["export", str(run), "--output", str(output), *flags]) == 0
    return output


def frames(model, scratch, *flags):
    return families.our_frames(model, "t2v", scratch, PROMPT, *flags)


def assert_same(got, expected):
    np.testing.assert_allclose(got, expected, atol=2e-4, rtol=0)


def test_sizes_factorize_as_in_peft():
    draw = random.Random(0)
    for _ in range(2000):
        size, factor = draw.randint(1, 15_000), draw.choice([None, draw.randint(1, 200)])
        assert factorize(size, factor) == factorization(size, factor or -1)


@pytest.mark.parametrize("kind", TYPES)
def test_each_layer_has_pefts_outputs_and_gradients(job, wan, kind):
    ours = built(job, TYPES[kind])
    disturb(ours)
    names = sorted({name.rsplit(".", 2)[0] for name in trained(ours)})
    theirs = families.open_pipeline(wan, "t2v").transformer
    if kind == "lokr":
        config = peft.LoKrConfig(r=999, alpha=999, decompose_factor=4, target_modules=names)
    else:
        config = peft.LoraConfig(r=4, lora_alpha=8, use_dora=True, target_modules=names)
    peft.inject_adapter_in_model(config, theirs)
    for name in names:
        layer, other = ours.get_submodule(name), theirs.get_submodule(name)
        if kind == "lokr":
            pairs = [
                (layer.lokr_w1.default.weight, other.lokr_w1["default"]),
                (layer.lokr_w2.default.weight, other.lokr_w2["default"]),
            ]
        else:
            magnitude = other.lora_magnitude_vector.default.weight
            pairs = [
                (layer.lora_A.default.weight, other.lora_A.default.weight),
                (layer.lora_B.default.weight, other.lora_B.default.weight),
                (layer.lora_growth.default.weight, magnitude),
            ]
        for own, their in pairs:
            assert own.shape == their.shape
            their.data = own.detach().clone()
        if kind == "dora":
            magnitude.data += other.base_layer.weight.norm(dim=1)
        x = torch.randn(2, 5, layer.in_features, requires_grad=True)
        got, expected = layer(x), other(x)
        torch.testing.assert_close(got, expected)
        grad = torch.randn_like(got)
        torch.testing.assert_close(
            torch.autograd.grad(got, [x, *(own for own, _ in pairs)], grad),
            torch.autograd.grad(expected, [x, *(their for _, their in pairs)], grad),
            atol=1e-4,
            rtol=1e-4,
        )


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("base", ["train.precision=bf16", "predictor.quantize=int8"])
def test_it_starts_as_exactly_the_base_and_is_that_when_off(job, kind, base):
    model = built(job, TYPES[kind], base)
    layer = model.blocks[0].attn1.to_q
    x = torch.randn(2, 64, layer.in_features)
    with torch.autocast("cpu", torch.bfloat16):
        expected = layer.base_layer(x)
        assert torch.equal(layer(x), expected)
    disturb(model)
    with torch.autocast("cpu", torch.bfloat16):
        assert not torch.equal(layer(x), expected)
        model.use_adapter(None)
        assert torch.equal(layer(x), expected)


@pytest.mark.parametrize("base", [pytest.param("int8", id="int8"), exhaustive("files")])
def test_a_quantised_dora_has_the_lengths_of_the_decoded_rows(job, wan, tmp_path, base):
    """The files mix ComfyUI's formats, with rotations and column scales."""
    from tests.support.comfy_formats import every_part

    more = every_part(wan, tmp_path)[0] if base == "files" else ["predictor.quantize=int8"]
    model = built(job, TYPES["dora"], more)
    disturb(model)
    layers = [m for m in model.modules() if hasattr(getattr(m, "base_layer", None), "format")]
    assert layers
    for layer in layers:
        weight = layer.base_layer.dense()
        changed = weight + 2 * layer.lora_B.default.weight @ layer.lora_A.default.weight
        lengths = weight.norm(dim=1) + layer.lora_growth.default.weight
        changed = torch.nn.functional.normalize(changed) * lengths[:, None]
        x = torch.randn(3, layer.in_features)
        torch.testing.assert_close(layer(x), x @ changed.T + layer.bias, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", TYPES)
def test_the_plan_counts_what_trains(job, saved, kind):
    """HunyuanVideo's fused layers share a LoKr's second factor."""
    job += [f"from_pretrained={saved('hunyuan')}", *TYPES[kind]]
    planned = PredictorWeights(mm.load_config(job), torch.float32).by_name.values()
    count = sum(weight.numel() for weight in built(job).parameters() if weight.requires_grad)
    assert sum(weights.adapters for weights in planned) == count


def test_keys_that_do_not_go_with_the_type(job, caplog):
    with pytest.raises(mm.UserError, match="lora.lokr_factor is for lora.type=lokr"):
        mm.load_config(job, "lora.lokr_factor=4")
    lora = mm.load_config(job, "lora.type=LoKr", "lora.rank=8", "lora.lokr_factor=-1").lora
    assert (lora.type, lora.rank, lora.lokr_factor) == ("lokr", None, None)
    assert "lora.rank and lora.alpha have no effect" in caplog.text


@slow
@pytest.mark.parametrize("kind", TYPES)
def test_a_run_resumes_exactly(job, tmp_path, kind):
    job += [*TYPES[kind], "ema.decay=0.5"]
    mm.train(job, "train.steps=2")
    runs.assert_same_curve(mm.train(job), mm.train(job, f"train.output_dir={tmp_path}/whole"), 0)


@slow
@pytest.mark.parametrize(
    ("name", "kind"), in_ci(product(["wan", "hunyuan"], TYPES), ["wan-lokr", "hunyuan-dora"])
)
def test_every_way_to_use_a_run_gives_its_frames(job, saved, tmp_path, capsys, name, kind):
    base = saved(name)
    job += families.Case(name, "t2v").settings(base)
    run = train(job, TYPES[kind])
    ours = frames(run, tmp_path)
    assert np.abs(ours - frames(base, tmp_path)).max() > 2e-3
    whole = families.open_pipeline(export(run, tmp_path / "whole", "--merge"), "t2v")
    assert_same(families.their_frames(whole, PROMPT), ours)
    comfy = export(run, tmp_path / "comfy.safetensors")
    assert_same(frames(base, tmp_path, "--lora", comfy), ours)
    sources = [comfy, run]
    if (name, kind) == ("hunyuan", "lokr"):
        assert main(["export", str(run), "--output", str(tmp_path / "lora")]) == 2
        assert "diffusers cannot load this LoKr" in capsys.readouterr().err
    else:
        sources.append(path := export(run, tmp_path / "lora") / WEIGHTS)
        pipeline = families.open_pipeline(base, "t2v")
        if kind == "lokr":  # No video pipeline's `load_lora_weights` takes one.
            pipeline.transformer.load_lora_adapter(load_file(path))
        else:
            pipeline.load_lora_weights(load_file(path))
        assert_same(families.their_frames(pipeline, PROMPT), ours)
    for number, source in enumerate(sources):
        more = [f"lora.from_pretrained={source}", f"train.output_dir={tmp_path}/{number}"]
        further = train(job, more, "train.lr=0", "train.steps=1")
        assert json.loads((further / "config.json").read_text())["lora"]["type"] == kind
        assert_same(frames(further, tmp_path), ours)


@slow
@pytest.mark.parametrize("kind", [exhaustive("dora"), "lokr"])
def test_a_run_has_a_strength_and_keeps_its_adapter_beside_another(job, wan, tmp_path, kind):
    run = train(job, TYPES[kind])
    pipeline = families.open_pipeline(export(run, tmp_path / "whole", "--merge"), "t2v")
    other = turbo.write(wan, tmp_path / "other.safetensors")
    assert_same(
        frames(run, tmp_path, "--lora", other),
        frames(tmp_path / "whole", tmp_path, "--lora", other),
    )
    base = families.open_pipeline(wan, "t2v").transformer.state_dict()
    for name, weight in pipeline.transformer.state_dict().items():
        weight.lerp_(base[name], 0.5)
    half = families.their_frames(pipeline, PROMPT)
    assert_same(frames(run, tmp_path, "--lora", f"{run}:0.5"), half)
    save_file(load_file(export(run, tmp_path / "a.safetensors")), tmp_path / "unnamed.safetensors")
    if kind == "lokr":  # A DoRA for ComfyUI needs its metadata.
        assert_same(frames(run, tmp_path, "--lora", f"{tmp_path}/unnamed.safetensors:0.5"), half)


@pytest.mark.exhaustive
def test_a_dora_starts_from_a_lora_but_no_other_type_from_another(job, tmp_path):
    run = train(job, "lora.rank=2")
    start = [f"lora.from_pretrained={run}", f"train.output_dir={tmp_path}/dora"]
    with pytest.raises(mm.UserError, match="lora.type=lokr cannot start from"):
        mm.load_config(job, start, "lora.type=lokr")
    dora = train(job, start, "lora.type=dora", "train.lr=0")
    assert_same(frames(dora, tmp_path), frames(run, tmp_path))
    with pytest.raises(mm.UserError, match="lora.type=lora cannot start from"):
        mm.load_config(job, f"lora.from_pretrained={dora}", "lora.type=lora")


@slow
def test_another_trainers_lokr_of_a_fused_layer_trains_further_if_it_splits(job, saved, tmp_path):
    path, key = tmp_path / "a.safetensors", "diffusion_model.double_blocks.0.img_attn_"
    job += [f"from_pretrained={saved('hunyuan')}", f"lora.from_pretrained={path}"]
    first, second = torch.randn(4, 4), torch.randn(18, 6)
    save_file({f"{key}qkv.lokr_w1": first, f"{key}qkv.lokr_w2": second}, path)
    with pytest.raises(mm.UserError, match="to_q is no Kronecker product"):
        mm.load_config(job)
    path, second = tmp_path / "b.safetensors", torch.randn(6, 6)
    save_file({f"{key}k.lokr_w1": first, f"{key}k.lokr_w2": second}, path)
    model = built(job, f"lora.from_pretrained={path}", "lora.target_modules=to_q,to_k")
    attention, x = model.transformer_blocks[0].attn, torch.randn(3, 24)
    assert torch.equal(attention.to_q(x), attention.to_q.base_layer(x))
    expected = attention.to_k.base_layer(x) + x @ torch.kron(first, second).T
    torch.testing.assert_close(attention.to_k(x), expected)


def as_comfyui_patches(weight, tensors, key):
    """What ComfyUI's weight adapters make of one layer of a file."""
    if f"{key}.lokr_w1" in tensors:
        return weight + torch.kron(tensors[f"{key}.lokr_w1"], tensors[f"{key}.lokr_w2"])
    down, up = tensors[f"{key}.lora_down.weight"], tensors[f"{key}.lora_up.weight"]
    changed = weight + tensors[f"{key}.alpha"] / len(down) * up @ down
    return changed * tensors[f"{key}.dora_scale"] / weight.norm(dim=1, keepdim=True)


@slow
@pytest.mark.parametrize("kind", TYPES)
def test_comfyuis_fused_and_swapped_layers_get_the_trained_weights(
    saved, conditioned, tmp_path, kind
):
    """Its MiniMax H3 has one layer for q, k and v, and the gates before the values."""
    job = models.every()["minimax_h3"].job(saved("minimax_h3"), conditioned)
    job += [*TYPES[kind], "lora.target_modules=to_q,to_v,ff.net.0.proj"]
    run = train(job, f"train.output_dir={tmp_path}/run", "data.frames=5", "data.fps=8")
    tensors = load_file(export(run, tmp_path / "comfy.safetensors"))
    model = built(job)
    weights = {f"predictor.{name}": weight for name, weight in trained(model).items()}
    for name, stored in runs.stored_many(run, weights).items():
        weights[name].data = stored
    block = model.transformer_blocks[0]

    def matrices(*layers):
        """Before and after training, as the layers compute them."""
        eye = torch.eye(layers[0].in_features)
        sides = ([getattr(layer, "base_layer", layer) for layer in layers], layers)
        return [torch.cat([(m(eye) - m(0 * eye)).T for m in side]) for side in sides]

    fused = {"attn.qkv_proj": matrices(block.attn.to_q, block.attn.to_k, block.attn.to_v)}
    fused["mlp.fc1"] = [m.roll(len(m) // 2, 0) for m in matrices(block.ff.net[0].proj)]
    for name, (before, after) in fused.items():
        assert (after - before).abs().max() > 1e-3
        patched = as_comfyui_patches(before, tensors, f"diffusion_model.blocks.0.{name}")
        torch.testing.assert_close(patched, after)


LAYOUTS = {"shard": [], **{name: [f"parallel.{name}=2"] for name in ("tp", "cp", "pp")}}
LAYOUTS["compiled-tp"] = [*LAYOUTS["tp"], "train.compile=true", "train.recompute=selective"]
ON_LAYOUTS = list(product(["minimax_h3"], TYPES, LAYOUTS))
ON_LAYOUTS += product(["wan", "hunyuan", "ltx2"], TYPES, ["tp"])


@slow
@pytest.mark.xdist_group("every-family")
@pytest.mark.parametrize(
    ("name", "kind", "layout"), in_ci(ON_LAYOUTS, ["minimax_h3-lokr-shard", "minimax_h3-dora-tp"])
)
def test_every_gradient_matches_one_process(
    saved, clips, conditioned, tmp_path, name, kind, layout
):
    if name in models.every():
        job = models.every()[name].job(saved(name), conditioned)
    else:
        job = [*pipelines.SMALL_JOB, *families.Case(name, "t2v").settings(saved(name))]
        job += [f"data.path={clips}", "data.workers=0"]
    job += [*TYPES[kind], "train.micro_batch_size=1", "train.global_batch_size=2"]
    gradients.record(tmp_path / "alone", *job)
    runs.succeed_on_ranks(2, ["gradients", tmp_path / "split", *job, *LAYOUTS[layout]])
    gradients.assert_same(tmp_path / "split", tmp_path / "alone")


@pytest.mark.exhaustive
@pytest.mark.xdist_group("every-family")
@pytest.mark.parametrize("kind", TYPES)
def test_previews_and_a_further_run_have_the_adapter_on_any_layout(job, wan, tmp_path, kind):
    """A further run on the merged weights starts with the loss of the same adapter unmerged."""
    run = train(job, TYPES[kind])
    other = turbo.write(wan, tmp_path / "other.safetensors")
    job += ["train.steps=1", "train.lr=0", f"sampling.loras={other}", "preview.prompts=a"]
    job += ["preview.steps=1", "preview.batch=0", "parallel.tp=2"]
    starts = {"adapter": f"lora.from_pretrained={run}", "merged": f"from_pretrained={run}"}
    for name, start in starts.items():
        runs.succeed_on_ranks(2, ["train", *job, start, f"train.output_dir={tmp_path}/{name}"])
    losses = [runs.metrics(tmp_path / name)[0]["loss"] for name in starts]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    sheets = (tmp_path / name / "previews/step-000001-prompts.png" for name in starts)
    got, expected = (np.array(Image.open(path), int) for path in sheets)
    np.testing.assert_allclose(got, expected, atol=1)


@pytest.mark.exhaustive
@pytest.mark.xdist_group("every-family")
@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("recipe", ["dmd2", "dpo", "muon", "adamw8bit"])
def test_recipes_and_optimizers_match_one_process(job, saved, clips, tmp_path, kind, recipe):
    more = {
        "dmd2": [*pipelines.DMD2, "text_encoder.scale=8"],
        "dpo": [*pipelines.DPO, f"data.path={media.write_pairs(tmp_path / 'pairs.csv', clips)}"],
    }
    job += more.get(recipe, [f"train.optimizer={recipe}", f"from_pretrained={saved('hunyuan')}"])
    job += [*TYPES[kind], "train.steps=3", "train.lr=1e-3", "train.micro_batch_size=1"]
    runs.succeed_on_ranks(2, ["train", *job, f"train.output_dir={tmp_path}/split"])
    runs.assert_same_curve(tmp_path / "split", mm.train(job))
