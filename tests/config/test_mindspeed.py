import json

import pytest
import torch
from safetensors.torch import load_file

import mm
from mm.cli import main
from mm.objectives.flow import FlowMatching
from tests.support import families


def model_json(**predictor):
    """With the keys that MindSpeed-MM's Wan 2.1 examples use."""
    sizes = {"hidden_size": 1536, "ffn_dim": 8960, "num_heads": 12, "num_layers": 30}
    inputs = {"in_dim": 16, "out_dim": 16, "text_dim": 4096, "text_len": 512, "img_dim": 1280}
    layers = {"qk_norm": True, "qk_norm_type": "rmsnorm", "cross_attn_norm": True, "eps": 1e-6}
    runtime = {"max_seq_len": 1024, "use_fused_rmsnorm": True, "attention_async_offload": False}
    return {
        "load_video_features": True,
        "load_text_features": True,
        "task": predictor.get("model_type", "t2v"),
        "diffusion": {
            "model_id": "wan_flow_match_scheduler",
            "num_train_timesteps": 1000,
            "shift": 5,
            "sigma_min": 0,
            "extra_one_step": True,
        },
        "predictor": {"model_id": "wandit", "dtype": "bf16", "patch_size": [1, 2, 2]}
        | {"pipeline_num_layers": [7, 8, 8, 7], **sizes, **inputs, **layers, **runtime}
        | predictor,
    }


@pytest.fixture
def load(tmp_path):
    def load(tree, *more):
        (tmp_path / "model.json").write_text(json.dumps(tree))
        return mm.load_config(tmp_path / "model.json", *more)

    return load


def shapes(config):
    return {name: weight.shape for name, weight in config.predictor.build().named_parameters()}


def test_it_reads_as_the_same_model_with_one_warning(load, caplog):
    config = load(model_json())
    assert shapes(config) == shapes(mm.load_config("wan2.1-t2v-1.3b"))
    assert (config.diffusion.shift, config.train.precision) == (5, "bf16")
    assert config.parallel.layers_per_stage == [7, 8, 8, 7]
    (warning,) = caplog.messages
    assert "predictor.use_fused_rmsnorm" in warning and "diffusion.extra_one_step" in warning


def test_image_to_video_gets_its_image_layers(load):
    sizes = {"hidden_size": 5120, "ffn_dim": 13824, "num_heads": 40, "num_layers": 40}
    config = load(model_json(model_type="i2v", in_dim=36, **sizes))
    assert shapes(config) == shapes(mm.load_config("wan2.1-i2v-14b"))


def test_it_trains_with_its_own_names_for_the_encoders(load, job, wan):
    sizes = {"hidden_size": 48, "ffn_dim": 64, "num_heads": 4, "num_layers": 4, "freq_dim": 32}
    tree = model_json(in_dim=4, out_dim=4, text_dim=16, **sizes) | {
        "load_video_features": False,
        "load_text_features": False,
        "ae": {
            "model_id": "wan_video_vae",
            "from_pretrained": f"{wan}/vae",
            "enable_tiling": False,
        },
        "text_encoder": {
            "model_id": "UMT5",
            "from_pretrained": f"{wan}/text_encoder",
            "hub_backend": "hf",
        },
    }
    run = mm.train(load(tree, *job, "train.steps=1"))
    assert mm.load(run).generate("a", steps=1).shape == (5, 32, 48, 3)


@pytest.mark.parametrize(
    ("change", "message"), [({"qk_norm": False}, "qk_norm=False"), ({"num_layer": 3}, "num_layers")]
)
def test_what_would_change_the_model_is_never_ignored(load, change, message):
    with pytest.raises(mm.UserError, match=message):
        load(model_json(**change))


TINY = {"hidden_size": 48, "ffn_dim": 64, "num_heads": 4, "num_layers": 2, "freq_dim": 32}
TINY |= {"in_dim": 4, "out_dim": 4, "text_dim": 16, "img_dim": 8, "pipeline_num_layers": [1, 1]}
SEPARATE = {"seperated_timestep": True}
I2V_22 = {"model_type": "wan2.2-i2v", "in_dim": 12}
# Its examples: our tiny model, its task, the predictor's own keys and the timestep boundaries.
EXAMPLES = {
    "2.1-t2v": ("wan", "t2v", {}, (0, 1)),
    "2.1-i2v": ("wan-i2v", "i2v", {"model_type": "i2v", "in_dim": 12}, (0, 1)),
    "5B-t2v": ("ti2v", "t2v", SEPARATE, (0, 1)),
    "5B-ti2v": ("ti2v", "i2v", SEPARATE | {"model_type": "ti2v"}, (0, 1)),
    "A14B-t2v_high": ("a14b", "t2v", {}, (0, 0.417)),
    "A14B-t2v_low": ("a14b", "t2v", {}, (0.417, 1)),
    "A14B-i2v_high": ("a14b-i2v", "i2v", I2V_22, (0, 0.358)),
    "A14B-i2v_low": ("a14b-i2v", "i2v", I2V_22, (0.358, 1)),
}
BOUNDARIES = {"a14b": 0.875, "a14b-i2v": 0.9}


def example(name):
    _, task, predictor, (least, most) = EXAMPLES[name]
    tree = model_json(**TINY | predictor)
    tree |= {"task": task, "load_video_features": False, "load_text_features": False}
    tree["diffusion"] |= {"min_timestep_boundary": least, "max_timestep_boundary": most}
    if not name.startswith("2.1"):
        home = "Wan2.2-T2V-A14B-Diffusers"
        tree["ae"] = {"model_id": "wan_video_vae", "from_pretrained": f"{home}/vae"}
        tree["text_encoder"] = {"model_id": "UMT5", "from_pretrained": f"{home}/text_encoder/"}
    return tree


@pytest.mark.parametrize("by", ["hub id", "folder"])
@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.slow
def test_each_example_trains_the_weights_that_it_means(
    load, job, saved, hub, tmp_path, monkeypatch, name, by
):
    model, task = EXAMPLES[name][:2]
    base = families.edited(saved(model), tmp_path / "base", boundary_ratio=BOUNDARIES.get(model))
    source = hub("Wan-AI/Tiny-Diffusers", base) if by == "hub id" else base
    sigmas, noise = [], FlowMatching.noise

    def recorded(*arguments):
        sigmas.append((noised := noise(*arguments)).timestep / 1000)
        return noised

    monkeypatch.setattr(FlowMatching, "noise", recorded)
    small = [f"from_pretrained={source}", "data.width=32", "train.precision=fp32", "train.steps=2"]
    config = load(example(name), *job, *small)
    assert config.task == task
    assert main(["export", str(mm.train(config)), "--output", f"{tmp_path}/out"]) == 0

    def change(folder):
        before, after = (
            load_file(root / folder / "diffusion_pytorch_model.safetensors")["proj_out.weight"]
            for root in (base, tmp_path / "out")
        )
        torch.testing.assert_close(after, before, atol=5e-3, rtol=0)  # it started from these
        return not torch.equal(after, before)

    assert change("transformer") == (not name.endswith("_low"))
    if model in BOUNDARIES:
        assert change("transformer_2") == name.endswith("_low")
        assert {sigma < BOUNDARIES[model] for sigma in sigmas} == {name.endswith("_low")}


@pytest.mark.parametrize("by", ["hub id", "folder"])
def test_image_to_video_on_text_to_video_weights_says_what_is_missing(load, saved, hub, by):
    source = hub("Wan-AI/Tiny-Diffusers", saved("wan")) if by == "hub id" else saved("wan")
    with pytest.raises(mm.UserError, match="lack 8 input channels .* image attention"):
        load(example("2.1-i2v"), f"from_pretrained={source}")
    with pytest.raises(mm.UserError, match="has no image_encoder. Set image_encoder.from_pre"):
        load(example("2.1-i2v"), f"from_pretrained={source}", "predictor.from_pretrained=null")
