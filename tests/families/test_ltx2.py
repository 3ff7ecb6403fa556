"""LTX-2 against diffusers' pipelines with the authors' timesteps: frames, sound and conditions."""

import json
import shutil

import av
import diffusers
import numpy as np
import pytest
import torch
from diffusers.loaders.lora_conversion_utils import _convert_non_diffusers_ltx2_lora_to_diffusers
from diffusers.pipelines.ltx2.pipeline_ltx2_condition import LTX2VideoCondition
from diffusers.pipelines.ltx2.pipeline_ltx2_ic_lora import LTX2ReferenceCondition
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import mm
from mm.loading.lora.names import original_layers, own_layers
from tests.support import models
from tests.support.models import ltx2

MODEL = models.every()["ltx2"]
FRAMES, HEIGHT, WIDTH = MODEL.shape
SHORT = "text_encoder.max_length=16"
OFF = {"guidance_scale": 1, "stg_scale": 0, "modality_scale": 1, "guidance_rescale": 0}
OFF |= {f"audio_{key}": value for key, value in OFF.items()}


def pipeline_of(folder, kind="LTX2Pipeline"):
    pipeline = getattr(diffusers, kind).from_pretrained(folder)
    pipeline.set_progress_bar_config(disable=True)
    ltx2.follow_the_authors(pipeline.transformer)
    return pipeline


def theirs(pipeline, prompt="a cat", **given):
    usual = {"num_frames": FRAMES, "height": HEIGHT, "width": WIDTH, "frame_rate": MODEL.fps}
    usual |= {"num_inference_steps": 3, "max_sequence_length": 16, "output_type": "np"}
    output = pipeline(prompt=prompt, generator=torch.manual_seed(0), **usual | given)
    return output.frames[0], output.audio[0].numpy()


def ours(folder, tmp_path, flags, *more):
    model = MODEL._replace(flags=flags)
    more += ("conditions.control=1", "conditions.reference=1")  # as if their LoRA were merged
    for name in ("out.npy", "out.wav"):
        models.run(*model.sample(folder, tmp_path, tmp_path / name), *more)
    with av.open(tmp_path / "out.wav") as file:
        sound = np.concatenate([frame.to_ndarray()[0] for frame in file.decode()])
    return np.load(tmp_path / "out.npy"), sound.reshape(-1, 2).T


def assert_matches(got, expected, *others):
    """Frames and sound, which must be much further from each of the others."""
    for index, own in enumerate(got):
        assert own.shape == expected[index].shape
        error = np.abs(own - expected[index]).max()
        assert error < 5e-4
        assert all(np.abs(own - other[index]).max() > 10 * error for other in others)


def as_the_pipeline_takes_them(files, flags):
    def read(flag):
        if files[flag].suffix == ".png":
            return Image.open(files[flag])
        return [Image.fromarray(f) for f in (np.load(files[flag]) * 255).round().astype(np.uint8)]

    if flags == ["--image"]:
        return "LTX2ImageToVideoPipeline", {"image": read("--image")}
    frames = [
        LTX2VideoCondition(read(flag)[-5:] if flag == "--extend" else read(flag), index)
        for flag, index in (("--image", 0), ("--extend", 0), ("--last-image", -1))
        if flag in flags
    ]
    if "--control" not in flags:
        return "LTX2ConditionPipeline", {"conditions": frames}
    videos = [LTX2ReferenceCondition(read("--control"))]
    return "LTX2InContextPipeline", {"conditions": frames, "reference_conditions": videos}


@pytest.mark.slow
@pytest.mark.parametrize("version", ["2", "2.3", "2.5"])
def test_a_bare_folder_samples_as_its_pipeline(tmp_path, version):
    ltx2.save(folder := tmp_path / "model", version)
    pipeline, length = pipeline_of(folder), {"max_sequence_length": 1024}
    got = ours(folder, tmp_path, [])
    assert_matches(got, theirs(pipeline, **length), theirs(pipeline, "big dogs", **length))
    assert mm.load_config(f"from_pretrained={folder}").predictor.image_crf == (
        diffusers.pipelines.ltx2.utils.resolve_default_image_crf(pipeline.text_encoder)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("ltx2", "--image"),
        ("ltx2", "--last-image"),
        ("ltx2", "--extend"),
        ("ltx2", "--control"),
        ("ltx2.3", "--image --last-image --control"),
    ],
)
def test_conditions_match_the_pipelines(saved, tmp_path, name, flags):
    folder, flags = saved(name), flags.split()
    got = ours(folder, tmp_path, flags, SHORT)
    kind, given = as_the_pipeline_takes_them(models.given(tmp_path, MODEL.shape), flags)
    pipeline = pipeline_of(folder, kind)
    for path in tmp_path.glob("*.png"):
        Image.fromarray(255 - np.array(Image.open(path))).save(path.with_suffix(".other.png"))
    files = models.given(tmp_path, MODEL.shape)
    others = {flag: path.with_suffix(".other.png") for flag, path in files.items()}
    others |= dict.fromkeys(("--extend", "--control"), files["--video"])
    other = as_the_pipeline_takes_them(others, flags)[1]
    assert_matches(got, theirs(pipeline, **given), theirs(pipeline, **other))


@pytest.mark.slow
@pytest.mark.parametrize("downscale", [1, 2])
def test_a_reference_video_matches_the_pipeline(saved, tmp_path, downscale):
    folder, files = saved("ltx2"), models.given(tmp_path, MODEL.shape)
    more = ("--reference", files["--control"], SHORT, f"predictor.reference_downscale={downscale}")
    small = torch.from_numpy(np.load(files["--control"])[:, ::downscale, ::downscale])
    pipeline = pipeline_of(folder, "LTX2InContextPipeline")
    expected, misplaced = (
        theirs(
            pipeline,
            reference_conditions=[LTX2ReferenceCondition(small.permute(0, 3, 1, 2))],
            reference_downscale_factor=factor,
        )
        for factor in (downscale, 3 - downscale)
    )
    assert_matches(ours(folder, tmp_path, [], *more), expected, misplaced)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "settings"),
    [
        ("--guidance 1", OFF),
        ("--guidance 1 diffusion.audio_guidance=4", OFF | {"audio_guidance_scale": 4}),
        ("diffusion.stg_blocks=[1]", {"spatio_temporal_guidance_blocks": [1]}),
        (
            "--guidance 1 diffusion.modality_scale=2 diffusion.audio_modality_scale=5",
            OFF | {"modality_scale": 2, "audio_modality_scale": 5},
        ),
    ],
)
def test_guidance_matches_the_pipeline(saved, tmp_path, words, settings):
    pipeline = pipeline_of(saved("ltx2.3"))
    got = ours(saved("ltx2.3"), tmp_path, [], *words.split(), SHORT)
    assert_matches(got, theirs(pipeline, **settings), theirs(pipeline))


@pytest.mark.slow
def test_the_step_cache_repeats_what_a_block_added_to_both_streams(saved, tmp_path):
    """A step has three passes, and each has its own cache. Steps 2, 4 and 6 skip the last block."""
    pipeline = pipeline_of(saved("ltx2.3"))
    settings = {"num_inference_steps": 8, "spatio_temporal_guidance_blocks": [0]}
    uncached = theirs(pipeline, **settings)
    added = []

    def cached(block, _, named, outputs):
        inputs = named["hidden_states"], named["audio_hidden_states"]
        if len(added) // 3 in (2, 4, 6):
            outputs = tuple(map(torch.add, inputs, added[-3]))
        added.append(tuple(map(torch.sub, outputs, inputs)))
        return outputs

    pipeline.transformer.transformer_blocks[1].register_forward_hook(cached, with_kwargs=True)
    words = ("--steps", 8, "--step-cache", 2, "diffusion.stg_blocks=[0]", SHORT)
    got = ours(saved("ltx2.3"), tmp_path, [], *words)
    assert_matches(got, theirs(pipeline, **settings), uncached)


@pytest.mark.slow
def test_the_first_version_can_skip_attention(saved, tmp_path):
    pipeline = pipeline_of(saved("ltx2"), "LTX2ImageToVideoPipeline")
    plain = pipeline.transformer
    pipeline.transformer = type(plain).from_config(plain.config, perturbed_attn=True)
    pipeline.transformer.load_state_dict(plain.state_dict())
    ltx2.follow_the_authors(pipeline.transformer)
    got = ours(saved("ltx2"), tmp_path, ["--image"], "diffusion.stg_blocks=[0]", SHORT)
    image = Image.open(tmp_path / "image.png")
    outputs = [
        theirs(pipeline, image=image, spatio_temporal_guidance_blocks=[block]) for block in (0, 1)
    ]
    assert_matches(got, *outputs)


@pytest.mark.slow
def test_the_newest_version_can_mark_the_first_frame(tmp_path):
    ltx2.save(folder := tmp_path / "model", "2.5")
    pipeline, marks = pipeline_of(folder), (torch.arange(3 * 32) < 32).view(1, -1, 1)
    unmarked = theirs(pipeline)
    pipeline.transformer.register_forward_pre_hook(
        lambda model, inputs, named: (inputs, named | {"video_keyframes_mask": marks}),
        with_kwargs=True,
    )
    got = ours(folder, tmp_path, [], "predictor.marks_first_frame=true", SHORT)
    assert_matches(got, theirs(pipeline), unmarked)
    by_tokens = ["diffusion.sample_shift=null", "diffusion.shift_by_tokens=true"]
    config = mm.load_config("ltx-2.5", "diffusion.from_pretrained=null", by_tokens)
    assert as_json(config.diffusion.scheduler()) == as_json(pipeline.scheduler)


def encoded(pipeline, frames):
    vae, clip = pipeline.vae, torch.from_numpy(frames).permute(3, 0, 1, 2)[None] * 2 - 1
    mean, std = (table.view(-1, 1, 1, 1) for table in (vae.latents_mean, vae.latents_std))
    return (vae.encode(clip).latent_dist.mean - mean) / std, mean, std


@pytest.mark.slow
@torch.no_grad()
def test_a_mask_keeps_clean_tokens_at_timestep_zero(saved, tmp_path):
    pipeline, files = pipeline_of(saved("ltx2")), models.given(tmp_path, MODEL.shape)
    clean = encoded(pipeline, np.load(files["--video"]))[0].flatten(2).mT
    kept = torch.ones(3, 4, 8, dtype=torch.bool)
    kept[:, 2:, 4:] = False
    kept, unmasked = kept.view(1, -1, 1), theirs(pipeline, **OFF)

    def restored(pipeline, step, time, tensors):
        return {"latents": torch.where(kept, clean, tensors["latents"])}

    def given(model, inputs, named):
        named["hidden_states"] = torch.where(kept, clean, named["hidden_states"])
        return inputs, named | {
            "audio_timestep": named["sigma"],
            "timestep": named["sigma"] * ~kept,
        }

    pipeline.transformer.register_forward_pre_hook(given, with_kwargs=True)
    got = ours(saved("ltx2"), tmp_path, ["--video", "--mask"], "--guidance", 1, SHORT)
    assert_matches(got, theirs(pipeline, **OFF, callback_on_step_end=restored), unmasked)


@pytest.mark.slow
@torch.no_grad()
def test_a_video_is_noised_to_its_strength(saved, tmp_path):
    folder, files = saved("ltx2"), models.given(tmp_path, MODEL.shape)
    pipeline, generator = pipeline_of(folder), torch.Generator().manual_seed(0)
    theirs(pipeline, **OFF)
    sigma, audio_vae = pipeline.scheduler.sigmas[1], pipeline.audio_vae
    clean, mean, std = encoded(pipeline, np.load(files["--video"]))
    video = clean.lerp(torch.randn(clean.shape, generator=generator), sigma) * std + mean
    silence = audio_vae.encode(torch.full((1, 2, 109, 8), 1e-5).log()).latent_dist.mean
    noise = torch.randn(silence.shape, generator=generator)
    noise = noise * audio_vae.latents_std.view(2, 1, 2) + audio_vae.latents_mean.view(2, 1, 2)
    start = {
        "latents": video,
        "audio_latents": silence.lerp(noise, sigma),
        "sigmas": [2 / 3, 1 / 3],
    }
    got = ours(folder, tmp_path, ["--video"], "--strength", 0.7, SHORT)
    assert_matches(got, theirs(pipeline, **start), theirs(pipeline))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "settings", "billions", "steps", "block"),
    [
        ("ltx-2", {}, 18.9, 40, 29),
        ("ltx-2.3", ltx2.LATER, 19.0, 30, 28),
        ("ltx-2.5", ltx2.NEWEST, 19.0, 30, 28),
    ],
)
def test_presets_have_the_real_parameters_and_names(preset, settings, billions, steps, block):
    with torch.device("meta"):
        model = diffusers.LTX2VideoTransformer3DModel(**settings, rope_type="split")
    spec = mm.load_config(preset).spec
    shapes = spec.predictor.tensor_shapes()
    assert shapes == {name: tuple(weight.shape) for name, weight in model.state_dict().items()}
    assert round(sum(map(np.prod, shapes.values())) / 1e9, 1) == billions
    spec.predictor.check_published(
        "predictor", {"_class_name": type(model).__name__, **as_json(model)}
    )
    assert spec.sampling_defaults() == (steps, 3) and spec.diffusion.stg_blocks == (block,)
    assert spec.audio_ae.latent_shape(121 / 24) == (8, 126, 16)

    layers = original_layers(own_layers(model), spec.predictor.file_spec)
    named = {f"diffusion_model.{name}.w": layer["weight"][0].name for name, layer in layers.items()}
    for name, own in _convert_non_diffusers_ltx2_lora_to_diffusers(named).items():
        assert name == f"transformer.{own.removesuffix('.weight')}.w"
    for name in (
        "audio_patchify_proj",
        "audio_adaln_single.linear",
        "av_ca_v2a_gate_adaln_single.linear",
    ):
        assert name in layers
    assert not any(part in name for name in layers for part in ("cross_attn", "norm_q", "proj_in"))


def as_json(model):
    return json.loads(model.to_json_string())


@pytest.mark.slow
def test_exports_are_read_by_diffusers(saved, conditioned, tmp_path):
    job = [*MODEL.job(saved("ltx2"), conditioned), "train.steps=1", "train.lr=1e-2", "lora.rank=2"]
    job += [SHORT, "predictor.reference_downscale=2"]
    run = mm.train(job, f"train.output_dir={tmp_path}/run")
    for name, more in (("merged", ["--merge"]), ("adapter", [])):
        models.run("export", run, "--output", tmp_path / name, *more)
    got, base = ours(run, tmp_path, []), pipeline_of(saved("ltx2"))
    assert_matches(got, theirs(pipeline_of(tmp_path / "merged")), theirs(base))
    (file,) = (tmp_path / "adapter").glob("*.safetensors")
    base.load_lora_weights(file)
    assert_matches(got, theirs(base))
    with safe_open(file, "pt") as opened:
        assert opened.metadata()["reference_downscale_factor"] == "2"


def test_the_authors_lora_loads_only_at_its_own_scale(saved, tmp_path):
    stem, file = (
        "diffusion_model.transformer_blocks.1.audio_to_video_attn.to_q",
        tmp_path / "ic.safetensors",
    )
    tensors = {
        f"{stem}.lora_A.weight": torch.ones(2, 16),
        f"{stem}.lora_B.weight": torch.ones(8, 2),
    }
    save_file(tensors, file, {"reference_downscale_factor": "2"})
    with pytest.raises(mm.UserError, match=r"Set predictor\.reference_downscale=2"):
        mm.load(saved("ltx2"), lora=file)
    pipeline = mm.load(
        saved("ltx2"), "predictor.reference_downscale=2", "train.device=cpu", lora=file
    )
    with pytest.raises(mm.UserError, match="multiples of 16"):
        pipeline.generate(
            "a", control=np.zeros((5, 24, 24, 3), np.float32), frames=5, height=24, width=24
        )
    save_file(
        load_file(file), tmp_path / "slow.safetensors", {"reference_temporal_scale_factor": "2"}
    )
    with pytest.raises(mm.UserError, match="reference_temporal_scale_factor=2"):
        mm.load(saved("ltx2"), lora=tmp_path / "slow.safetensors")


def test_gemma_is_read_past_other_shards_and_can_be_quantised(saved, tmp_path):
    """The published folder also has weights under diffusers' file name, which are not Gemma's."""
    folder = shutil.copytree(saved("ltx2"), tmp_path / "model")
    save_file({"other": torch.ones(1)}, folder / "text_encoder/diffusion_pytorch_model.safetensors")

    def states(source, *more):
        (encoder,) = mm.load_config(f"from_pretrained={source}", SHORT, *more).spec.text_encoders
        return encoder.build(torch.float32).encode("a cat")

    exact = states(saved("ltx2"))
    assert exact.shape == (16, 32) and states(folder).equal(exact)
    assert 0 < (states(folder, "text_encoder.quantize=int8") - exact).abs().max() < 0.1
    shutil.rmtree(folder / "connectors")
    with pytest.raises(mm.UserError, match="whole pipeline, with its connectors"):
        states(folder)


def test_a_control_needs_a_lora_or_its_key_and_one_step_works(saved, tmp_path):
    given = {"frames": 5, "height": 16, "width": 16, "steps": 1, "guidance": 1}
    video, words = models.pixels(0, 5, 16, 16), (saved("ltx2"), SHORT, "train.device=cpu")
    for kind in ("control", "reference"):
        with pytest.raises(
            mm.UserError, match=rf"--{kind}: .* only with a LoRA.*conditions.{kind}=1"
        ):
            mm.load(*words).generate("a", **{kind: video}, **given)
    stem = "diffusion_model.transformer_blocks.0.attn1.to_q"
    factors = {f"{stem}.lora_A.weight": torch.eye(2, 16), f"{stem}.lora_B.weight": torch.eye(16, 2)}
    save_file(factors, file := tmp_path / "ic.safetensors")
    for model in (mm.load(*words, lora=file), mm.load(*words, "conditions.control=1")):
        assert model.generate("a", control=video, **given).std() > 0.01


@pytest.mark.parametrize(
    "key",
    [
        "diffusion_model.transformer_blocks.1.audio_attn2.to_out.0.lora_{}.weight",
        "transformer_blocks.1.audio_attn2.to_out.0.lora_{}.default.weight",
        "lora_unet_model_transformer_blocks_1_audio_attn2_to_out_0.lora_{}.weight",
    ],
)
def test_other_trainers_keys_reach_their_layer(saved, tmp_path, key):
    down, up = ("down", "up") if key.startswith("lora_unet") else "AB"
    tensors = {key.format(down): torch.ones(2, 8), key.format(up): torch.ones(8, 2)}
    save_file(tensors, file := tmp_path / "lora.safetensors")
    config = mm.load_config(f"from_pretrained={saved('ltx2')}", f"lora.from_pretrained={file}")
    assert config.lora.target_modules == ["transformer_blocks.1.audio_attn2.to_out.0"]
