"""HunyuanVideo 1.5 against diffusers' pipelines, and its LoRAs under other trainers' names."""

import json
import shutil

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import mm
from mm.nn.features import Text
from mm.nn.states import Inputs, hidden_name
from tests.support import models

T2V, I2V = "hunyuan15_t2v", "hunyuan15_i2v"
MODELS = models.every()
QUOTING = 'a sign reads "OPEN", then “好”, then "OPEN"'
PICTURE = Image.fromarray(models.pixels(4, 1, 32, 48)[0])
Transformer = diffusers.HunyuanVideo15Transformer3DModel


def pipeline_of(folder):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def their_frames(pipeline, prompt, image=None):
    """With an image, the pipeline chooses the size."""
    given = {"image": image} if image else {"height": 32, "width": 48}
    given |= {"num_frames": 9, "num_inference_steps": 3, "generator": torch.manual_seed(0)}
    return pipeline(prompt=prompt, **given).frames[0]


def edited(folder, target, file, **changes):
    shutil.copytree(folder, target)
    (target / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
    return target


@pytest.mark.slow
@pytest.mark.parametrize("prompt", ["a cat", QUOTING])
@pytest.mark.parametrize("name", [T2V, I2V])
def test_samples_match_the_pipeline(saved, tmp_path, name, prompt):
    image = PICTURE if name == I2V else None
    words = MODELS[name].sample(saved(name), tmp_path, tmp_path / "out.npy")
    models.run(*(prompt if word == "a cat" else word for word in words))
    got, pipeline = np.load(tmp_path / "out.npy"), pipeline_of(saved(name))
    error = np.abs(got - their_frames(pipeline, prompt, image)).max()
    assert error < 5e-4
    if prompt == QUOTING:  # only the encoder of the quotes changes
        pipeline.text_encoder_2.encoder.final_layer_norm.weight.data.neg_()
    else:
        prompt = "a dog"
    assert np.abs(got - their_frames(pipeline, prompt, image)).max() > 100 * error


@pytest.mark.slow
def test_the_image_counts_through_both_of_its_encoders(saved):
    got = mm.load(saved(I2V), "train.device=cpu").generate(
        "a cat", image=PICTURE, frames=9, height=32, width=48, steps=3
    )
    for layer in ("vae.encoder.conv_in.conv", "image_encoder.embeddings.patch_embedding"):
        pipeline, (part, _, inner) = pipeline_of(saved(I2V)), layer.partition(".")
        getattr(pipeline, part).get_submodule(inner).weight.data.neg_()
        assert np.abs(got - their_frames(pipeline, "a cat", PICTURE)).max() > 5e-3


@pytest.mark.parametrize("name", [T2V, I2V])
def test_output_hidden_states_and_gradients_match_diffusers(saved, name):
    generator = torch.manual_seed(0)
    latents, weights = torch.randn(2, 1, 4, 3, 4, 6, generator=generator)
    caption, quotes = torch.randn(1, 5, 16), torch.randn(1, 3, 8)
    first, image, timesteps = (
        torch.randn(1, 4, 1, 4, 6),
        torch.randn(1, 7, 12),
        torch.tensor([640.0]),
    )

    given = torch.zeros(1, 5, 3, 4, 6)
    if name == I2V:
        given[:, :4, :1], given[:, 4, 0] = first, 1
    theirs, states = Transformer.from_pretrained(saved(name), subfolder="transformer"), []
    theirs.transformer_blocks[0].register_forward_hook(lambda _, __, out: states.append(out[0]))
    expected = theirs(
        torch.cat([latents, given], dim=1),
        timesteps,
        encoder_hidden_states=torch.cat([caption, torch.randn(1, 4, 16)], dim=1),
        encoder_attention_mask=(torch.arange(9) < 5).float()[None],
        encoder_hidden_states_2=torch.cat([quotes, torch.randn(1, 2, 8)], dim=1),
        encoder_attention_mask_2=(torch.arange(5) < 3).float()[None],
        image_embeds=image if name == I2V else torch.zeros_like(image),
    ).sample
    ((expected * weights).sum() + states[0].square().mean()).backward()

    ours = mm.SoRAModel(mm.load_config(f"from_pretrained={saved(name)}")).predictor
    text = Text.stack(list(caption), 1000), Text.stack(list(quotes), 256)
    conditions = {"first": first, "image": image} if name == I2V else {}
    got = ours(Inputs(latents, timesteps, text, conditions, hidden_blocks=(0,)))
    ((got["video"] * weights).sum() + got[hidden_name(0)].square().mean()).backward()

    torch.testing.assert_close(got["video"], expected, atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(got[hidden_name(0)], states[0], atol=1e-5, rtol=1e-5)
    gradients = {key: weight.grad for key, weight in ours.named_parameters()}
    for key, weight in theirs.named_parameters():
        if weight.grad is None or not weight.grad.any():
            assert gradients[key] is None or not gradients[key].any(), key
        else:
            assert (gradients[key] - weight.grad).abs().max() < 1e-5 * weight.grad.norm() + 1e-6, (
                key
            )


def test_a_bare_folder_has_the_pipelines_size(saved):
    predictor = mm.load_config(f"from_pretrained={saved(T2V)}").predictor
    theirs = pipeline_of(saved(T2V)).video_processor.calculate_default_height_width
    for size in range(16, 1000, 16):
        shape, _ = predictor.model_copy(update={"target_size": size}).usual_clip(8)
        assert shape == (121, *theirs(9, 16, size))


def test_no_tensor_is_as_large_as_the_attention_scores(saved):
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            sizes.extend(own.shape for own in tree_leaves(result) if torch.is_tensor(own))
            return result

    predictor = mm.SoRAModel(mm.load_config(f"from_pretrained={saved(T2V)}")).predictor
    text = Text.stack([torch.ones(5, 16)], 1000, fixed=True), Text.stack([torch.ones(0, 8)], 256)
    with Watch():
        predictor(Inputs(torch.ones(1, 4, 3, 10, 10), torch.ones(1), text))
    assert any(305 in size for size in sizes)  # the video and the caption, and no padding
    assert not any(size.count(305) > 1 for size in sizes)


@pytest.mark.parametrize(
    ("preset", "task", "size", "shape", "shift"),
    [
        ("hunyuan-video-1.5", "t2v", 640, (121, 480, 848), 5),
        ("hunyuan-video-1.5-i2v", "i2v", 640, (121, 480, 848), 5),
        ("hunyuan-video-1.5-720p", "t2v", 960, (121, 720, 1280), 9),
        ("hunyuan-video-1.5-720p-i2v", "i2v", 960, (121, 720, 1280), 7),
    ],
)
def test_presets_are_the_published_models(preset, task, size, shape, shift):
    published = {
        **{"num_layers": 54, "num_refiner_layers": 2, "mlp_ratio": 4.0, "qk_norm": "rms_norm"},
        **{"num_attention_heads": 16, "attention_head_dim": 128, "use_meanflow": False},
        **{"in_channels": 65, "out_channels": 32, "patch_size": 1, "patch_size_t": 1},
        **{"text_embed_dim": 3584, "text_embed_2_dim": 1472, "image_embed_dim": 1152},
        **{"rope_axes_dim": [16, 56, 56], "rope_theta": 256.0},
        **{"target_size": size, "task_type": task, "_class_name": Transformer.__name__},
    }
    config = mm.load_config(preset)
    config.predictor.check_published("predictor", published)
    with torch.device("meta"):
        theirs = Transformer.from_config(published)
    ours = config.predictor.tensor_shapes()
    assert ours == {name: tuple(weight.shape) for name, weight in theirs.state_dict().items()}
    assert round(sum(map(np.prod, ours.values())) / 1e8) == 83
    assert config.predictor.usual_clip(16) == (shape, 24) and config.data.shapes == [shape]
    assert (config.task, config.spec.sampling_defaults()) == (task, (50, 6))
    assert (config.diffusion.shift, config.diffusion.sample_shift) == (3, shift)


@pytest.mark.parametrize(
    ("file", "changes", "said"),
    [
        ("transformer/config.json", {"use_meanflow": True}, "step-distilled"),
        ("transformer/config.json", {"in_channels": 14}, "super-resolution"),
        ("guider/guider_config.json", {"guidance_rescale": 0.7}, "guidance_rescale=0.7"),
    ],
)
def test_other_kinds_of_checkpoint_are_refused_by_name(saved, tmp_path, file, changes, said):
    with pytest.raises(mm.UserError, match=said):
        mm.load_config(f"from_pretrained={edited(saved(T2V), tmp_path / 'm', file, **changes)}")


@pytest.mark.parametrize(
    ("name", "key", "said"),
    [
        (T2V, "task=i2v", "not supported for hunyuan_video15"),
        (T2V, "conditions.first_frame=0.3", "cannot take the condition first_frame"),
        (I2V, "conditions.last_frame=1", "cannot take the condition last_frame"),
        (I2V, "task=t2v", "need a first frame"),
    ],
)
def test_conditions_that_the_weights_lack_are_refused(saved, name, key, said):
    with pytest.raises(mm.UserError, match=said):
        mm.load_config(f"from_pretrained={saved(name)}", key)


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{"guidance_scale": 1.0}, {"enabled": False}])
def test_a_distilled_model_samples_unguided_and_keeps_its_guidance(
    saved, conditioned, tmp_path, changes
):
    """It answers u + 6 (v - u), so the loss is the plain error of (prediction + 5 u) / 6."""
    folder = edited(saved(T2V), tmp_path / "m", "guider/guider_config.json", **changes)
    job = mm.load_config(MODELS[T2V].job(folder, conditioned))
    assert job.spec.sampling_defaults() == (50, 1)
    models_of = (job, mm.load_config(MODELS[T2V].job(saved(T2V), conditioned)))
    distilled, plain = map(mm.SoRAModel, models_of)
    features = plain.encode(torch.rand(3, 5, 32, 32) * 2 - 1, "a cat", 1)
    batch, empty = plain.add_noise([features]), plain.encoders.encode_caption("")
    prompted = plain.predictor(batch.inputs)
    unprompted = plain.predictor(batch.inputs._replace(text=plain.spec.stack_text([empty])))
    expected = ((prompted + 5 * unprompted) / 6 - batch.target.values).square().mean()
    loss = distilled.add_noise([features]).target.squared_error(prompted)
    assert loss.item() == pytest.approx(expected.item(), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", [T2V, I2V])
def test_exports_are_read_by_diffusers(saved, conditioned, tmp_path, name):
    job = [*MODELS[name].job(saved(name), conditioned), "train.steps=1", "train.lr=1e-2"]
    job += ["lora.rank=2", "diffusion.sample_guidance=2.5"]
    run, image = mm.train(job, f"train.output_dir={tmp_path}/run"), {I2V: PICTURE}.get(name)
    models.run("export", run, "--merge", "--output", tmp_path / "merged")
    models.run("export", run, "--output", tmp_path / "lora")
    ours = mm.load(run, "train.device=cpu").generate(QUOTING, image=image, steps=3)
    adapted = pipeline_of(saved(name))
    adapted.guider = adapted.guider.new(guidance_scale=2.5)
    (file,) = (tmp_path / "lora").glob("*.safetensors")
    adapted.transformer.load_lora_adapter(load_file(file))
    for pipeline in (pipeline_of(tmp_path / "merged"), adapted):
        np.testing.assert_allclose(ours, their_frames(pipeline, QUOTING, image), atol=5e-4, rtol=0)


@pytest.mark.slow
def test_text_encoders_can_be_single_files_and_quantised(saved):
    def states(*keys):
        spec = mm.load_config(f"from_pretrained={saved(T2V)}", "train.device=cpu", *keys).spec
        return spec.build_encoders(torch.float32, video=False, text=True).encode_caption(QUOTING)

    files = [
        f"text_encoder.{index}.from_pretrained={saved(T2V)}/{folder}/model.safetensors"
        for index, folder in enumerate(("text_encoder", "text_encoder_2"))
    ]
    torch.testing.assert_close(states(*files), states())
    for small, whole in zip(states("text_encoder.quantize=int8"), states(), strict=True):
        assert 0 < (small - whole).norm() < 0.1 * whole.norm()


# Every linear layer, as the authors' trainer adapts them: their names, and diffusers'.
BLOCK = {
    **{f"img_attn_{x}": f"attn.to_{x}" for x in "qkv"},
    **{f"txt_attn_{x}": f"attn.add_{x}_proj" for x in "qkv"},
    **{"img_attn_proj": "attn.to_out.0", "txt_attn_proj": "attn.to_add_out"},
    **{"img_mlp.fc1": "ff.net.0.proj", "img_mlp.fc2": "ff.net.2"},
    **{"txt_mlp.fc1": "ff_context.net.0.proj", "txt_mlp.fc2": "ff_context.net.2"},
    **{"img_mod.linear": "norm1.linear", "txt_mod.linear": "norm1_context.linear"},
}
REFINER = {
    **{"self_attn_qkv": "attn.to_{}", "self_attn_proj": "attn.to_out.0"},
    **{"mlp.fc1": "ff.net.0.proj", "mlp.fc2": "ff.net.2", "adaLN_modulation.1": "norm_out.linear"},
}
TEXT = "context_embedder.time_text_embed"
AUTHORS = {
    **{
        f"double_blocks.{i}.{theirs}": f"transformer_blocks.{i}.{ours}"
        for i in (0, 1)
        for theirs, ours in BLOCK.items()
    },
    **{
        f"txt_in.individual_token_refiner.blocks.0.{theirs}": (
            f"context_embedder.token_refiner.refiner_blocks.0.{ours}"
        )
        for theirs, ours in REFINER.items()
    },
    **{f"time_in.mlp.{2 * n - 2}": f"time_embed.timestep_embedder.linear_{n}" for n in (1, 2)},
    **{
        f"txt_in.t_embedder.mlp.{2 * n - 2}": f"{TEXT}.timestep_embedder.linear_{n}" for n in (1, 2)
    },
    **{f"txt_in.c_embedder.linear_{n}": f"{TEXT}.text_embedder.linear_{n}" for n in (1, 2)},
    **{f"vision_in.proj.{2 * n - 1}": f"image_embedder.linear_{n}" for n in (1, 2)},
    **{f"byt5_in.fc{n}": f"context_embedder_2.linear_{n}" for n in (1, 2, 3)},
    "txt_in.input_embedder": "context_embedder.proj_in",
    "final_layer.adaLN_modulation.1": "norm_out.linear",
    "final_layer.linear": "proj_out",
}
BLOCKS = {theirs: ours for theirs, ours in AUTHORS.items() if theirs.startswith("double")}
MUSUBI = {f"lora_unet_{theirs.replace('.', '_')}": ours for theirs, ours in BLOCKS.items()}
COMFYUI = {  # which diffusion-pipe writes too
    f"diffusion_model.double_blocks.0.{theirs}": f"transformer_blocks.0.{ours}"
    for theirs, ours in {
        **{"img_attn.qkv": "attn.to_{}", "txt_attn.qkv": "attn.add_{}_proj"},
        **{"img_attn.proj": "attn.to_out.0", "txt_mlp.0": "ff_context.net.0.proj"},
        **{"img_mlp.2": "ff.net.2", "txt_mod.lin": "norm1_context.linear"},
    }.items()
}


@pytest.mark.parametrize("names", [AUTHORS, MUSUBI, COMFYUI], ids=["authors", "musubi", "comfyui"])
def test_other_trainers_loras_load(saved, tmp_path, names):
    model, tensors = Transformer.from_pretrained(saved(T2V) / "transformer"), {}
    expected = model.state_dict()
    for theirs, ours in names.items():
        weights = [expected[f"{name}.weight"] for name in dict.fromkeys(map(ours.format, "qkv"))]
        down, up = torch.randn(2, weights[0].shape[1]), torch.randn(sum(map(len, weights)), 2)
        tensors |= {f"{theirs}.lora_A.weight": down, f"{theirs}.lora_B.weight": up}
        if ours == "norm_out.linear":  # their shift comes before their scale
            up = up.roll(len(up) // 2, 0)
        for weight, change in zip(weights, (up @ down).chunk(len(weights)), strict=True):
            weight += change
    save_file(tensors, tmp_path / "lora.safetensors")
    loaded = mm.load(saved(T2V), "train.device=cpu", lora=[f"{tmp_path}/lora.safetensors"])
    torch.testing.assert_close(loaded._predictors[0].state_dict(), expected)


@pytest.mark.slow
def test_a_lora_is_exported_under_names_that_comfyui_maps(saved, conditioned, tmp_path):
    job = [*MODELS[T2V].job(saved(T2V), conditioned), "train.steps=1", "lora.rank=2"]
    run = mm.train(job, f"train.output_dir={tmp_path}/run")
    models.run("export", run, "--format", "comfyui", "--output", tmp_path / "out")
    (file,) = (tmp_path / "out").glob("*.safetensors")
    assert {key for key in load_file(file) if key.endswith(".alpha")} == {
        f"diffusion_model.double_blocks.{index}.{stream}_{layer}.alpha"
        for index in (0, 1)
        for stream in ("img", "txt")
        for layer in ("attn_qkv", "attn_proj", "mlp.fc1", "mlp.fc2")
    }
