"""The image-to-video models of CogVideoX, HunyuanVideo and Wan against diffusers."""

from functools import cache, partial

import diffusers
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file, save_file

import mm
from mm.config.conditions import Kinds
from tests.support import families, models, runs
from tests.support.models.image_to_video import MODELS, VARIANTS

ALL = MODELS | VARIANTS
every_model = pytest.mark.parametrize("name", ALL)
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(saved, tmp_path_factory):
    @cache
    def of(name):
        if name not in VARIANTS:
            return saved(name)
        torch.manual_seed(0)
        VARIANTS[name].save(path := tmp_path_factory.mktemp(name))
        return path

    return of


def their_frames(folder, files, flags, prompt="a cat", frames=9, **settings):
    pipeline = families.open_pipeline(folder, "i2v")
    images = {flag[2:].replace("-", "_"): Image.open(files[flag]) for flag in flags}
    size = {"num_frames": frames, "height": 32, "width": 48, "num_inference_steps": 3}
    settings = images | size | {"output_type": "np"} | settings
    return pipeline(prompt=prompt, generator=torch.manual_seed(0), **settings).frames[0]


def our_frames(model, source, scratch, *more):
    command = model.sample(source, scratch, scratch / "out.npy")
    models.run(*command, *more)
    return np.load(scratch / "out.npy")


def build(folder, *more):
    size = ("data.frames=9", "data.height=32", "data.width=48", "train.device=cpu")
    return mm.SoRAModel(mm.load_config(f"from_pretrained={folder}", *size, *more))


def clips(count):
    return torch.rand(count, 3, 9, 32, 48, generator=torch.manual_seed(0)) * 2 - 1


TRUE_CFG = {"true_cfg_scale": 3.0, "negative_prompt": "blur"}
NEGATIVE = ("--negative-prompt", "blur")


@slow
@pytest.mark.parametrize(
    ("name", "frames", "ours", "theirs"),
    [
        *((name, 9, (), {}) for name in ALL),
        ("cogvideox-1.5-i2v", 13, (), {}),  # which needs no leading frame
        ("cogvideox-5b-i2v", 17, (), {}),  # which the learned positions are not for
        (
            "hunyuan-i2v",
            9,
            ("--guidance", 6, *NEGATIVE, "predictor.true_cfg_scale=3"),
            {"guidance_scale": 6.0, **TRUE_CFG},
        ),
        ("hunyuan-33ch", 9, ("--guidance", 3, *NEGATIVE), TRUE_CFG),
    ],
)
def test_samples_match_the_pipeline(folder, tmp_path, name, frames, ours, theirs):
    model = ALL[name]._replace(shape=(frames, 32, 48))
    got = our_frames(model, folder(name), tmp_path, *ours)
    files = models.given(tmp_path, model.shape)
    got = got[4:] if name == "hunyuan-33ch" else got  # its pipeline drops these

    def distance(files=files, **more):
        expected = their_frames(folder(name), files, model.flags, frames=frames, **theirs | more)
        return np.abs(got - expected).max()

    assert (error := distance()) < 5e-4
    if frames == 9:
        other = Image.open(files["--reference"]).resize((48, 32))
        change = {"last_image" if "--last-image" in model.flags else "image": other}
        changes = [{"true_cfg_scale": 1.0}] if theirs else [change, {"prompt": "a dog runs far"}]
        assert all(distance(**one) > 10 * error + 1e-4 for one in changes)


@slow
def test_llava_reads_the_whole_picture_and_cuts_a_long_caption_as_the_pipeline_does(folder):
    pipeline = families.open_pipeline(folder("hunyuan-i2v"), "i2v")
    model, picture = build(folder("hunyuan-i2v")), models.pixels(0, 1, 40, 64)[0]
    for words in (0, 2, 251, 252, 254, 300):  # around where the assistant's header is cut off
        caption = " ".join(["cat", "dog"][index % 2] for index in range(words))
        states, _, mask = pipeline.encode_prompt(
            Image.fromarray(picture), caption, image_embed_interleave=4
        )
        ours = model.encoders.encode_caption(caption, torch.tensor(picture).permute(2, 0, 1))[0]
        torch.testing.assert_close(ours, states[mask > 0], atol=1e-5, rtol=0)
        assert len(ours) <= model.spec.text_encoders[0].max_states


def run_theirs(pipeline, inputs):
    """Each transformer as its pipeline calls it."""
    model, (latents, timesteps, (text, *pooled), given, *_) = pipeline.transformer, inputs
    states = F.pad(text.states, (0, 0, 0, text.max_length - text.states.shape[1]))
    if "Wan" in type(model).__name__:
        mask = given["given_frames"].expand_as(latents)
        image = given["image"].flatten(0, 1).view(-1, 5, 8) if "image" in given else None
        joined = torch.cat([latents, mask, given["condition"]], 1)
        return model(joined, timesteps, states, image).sample
    frame, first = torch.zeros_like(latents), torch.zeros_like(latents[:, :1])
    frame[:, :, :1], first[:, :, :1] = given["frame"], 1
    if "CogVideoX" in type(model).__name__:
        rotary = pipeline._prepare_rotary_positional_embeddings(32, 48, latents.shape[2], "cpu")
        joined, ofs = torch.cat([latents, frame], 1).transpose(1, 2), torch.tensor([2.0])
        output = model(joined, states, timesteps, ofs=ofs, image_rotary_emb=rotary)
        return output.sample.transpose(1, 2)
    if model.config.image_condition_type == "latent_concat":
        latents = torch.cat([latents, frame, first], 1)
    else:
        latents, timesteps = torch.where(first > 0, frame, latents), timesteps[:, 1]
    mask = (torch.arange(text.max_length) < torch.tensor(text.lengths)[:, None]).float()
    guidance = torch.full_like(timesteps, 1000)
    return model(latents, timesteps, states, mask, pooled[0].states[:, 0], guidance).sample


@every_model
def test_output_and_gradients_match_diffusers(folder, name):
    chances = [f"conditions.{kind}={chance}" for kind, chance in ALL[name].conditions.items()]
    model, pipeline = build(folder(name), *chances), families.open_pipeline(folder(name), "i2v")
    first, second = clips(2)
    samples = [model.encode(first, "a cat", 1), model.encode(second, "a dog runs far " * 3, 2)]
    batch = model.add_noise(samples)
    ours, expected = model.predictor(batch.inputs), run_theirs(pipeline, batch.inputs)
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)
    for output in (ours, expected):
        batch.target.squared_error(output).sum().backward()
    for key, weight in pipeline.transformer.state_dict(keep_vars=True).items():
        got, theirs = (
            torch.zeros_like(w) if w.grad is None else w.grad
            for w in (model.predictor.get_parameter(key), weight)
        )
        assert (got - theirs).abs().max() <= 1e-4 * min(1, theirs.abs().max()) + 1e-7, key


@pytest.mark.parametrize(("name", "learned"), [("hunyuan-i2v", False), ("hunyuan-33ch", True)])
def test_the_given_frame_adds_loss_only_where_it_is_generated(folder, name, learned):
    model = build(folder(name))
    target = model.add_noise([model.encode(clips(1)[0], "a cat", 1)]).target
    wrong = [target.values + (torch.arange(3) == frame).view(3, 1, 1) for frame in (0, 1)]
    assert [bool(target.squared_error(one)) for one in wrong] == [learned, True]


def test_cogvideox_trains_on_noised_copies_of_its_frame_at_the_scale_that_it_samples_with(folder):
    model, (clip,) = build(folder("cogvideox-1.5-i2v"), "ae.sample=false"), clips(1)
    vae = families.open_pipeline(folder("cogvideox-1.5-i2v"), "i2v").vae
    clean = vae.encode(clip[None, :, :1]).latent_dist.mean / 0.7
    sample, distances = model.encode(clip, "a cat", 0), set()
    torch.testing.assert_close(model.spec.conditioning.for_preview(sample.video)["frame"], clean[0])
    for sample.seed in range(24):
        frame = model.add_noise([sample]).inputs.conditions["frame"]
        distances.add(((frame - clean).norm() / clean.norm()).item())
    noised = clip[None, :, :1] + 0.05 * torch.randn(3, 1, 32, 48)  # the authors' median level
    usual = (vae.encode(noised).latent_dist.mean / 0.7 - clean).norm() / clean.norm()
    assert len(distances) == 4 and 0 < min(distances) < usual < max(distances) < 4 * usual


def test_wan_samples_that_are_given_different_frames_share_a_batch(folder):
    model = build(
        folder("wan-last-frame"), "conditions.first_and_last=0.4", "conditions.extend=0.3"
    )
    (clip,), spec, samples = clips(1), model.spec, []
    choices = [Kinds({"first_frame", *more}) for more in ((), ("last_frame",), ("extend",))]
    stored = spec.encode(clip, model.encoders, choices)
    for kinds in choices:
        samples.append(model.encode(clip, "a cat", 1))
        samples[-1].video = spec.conditioning.select(stored, kinds)
    assert set(samples[0].video) == {"mean", "logvar", "condition"}  # as released
    inputs = model.add_noise(samples).inputs
    masks = inputs.conditions["given_frames"].transpose(1, 2).flatten(1).int().tolist()
    assert ["".join(map(str, mask)) for mask in masks] == [
        "111100000000",
        "111100000001",
        "111111110000",
    ]
    apart = torch.cat([model([sample]).output for sample in samples])
    torch.testing.assert_close(model(samples).output, apart, atol=2e-5, rtol=0)


def test_wan_stores_keep_their_released_key_unless_they_hold_more(folder, saved):
    def key(source, *more):
        return mm.load_config(f"from_pretrained={source}", *more).spec.conditioning.store_key()

    assert key(saved("wan-i2v")) == key(folder("wan-last-frame")) == [True]
    both = key(saved("wan-i2v"), "conditions.first_and_last=1")
    assert [True] != key(folder("wan-flf2v")) != both != [True]


@slow
def test_wan_2_1_takes_a_last_frame_or_a_video_once_it_has_learned_to(saved, tmp_path):
    pipeline = mm.load(saved("wan-i2v"), "train.device=cpu")
    first, last = (Image.fromarray(models.pixels(seed, 1, 32, 48)[0]) for seed in (0, 1))
    size = {"frames": 9, "height": 32, "width": 48, "steps": 1}
    video = models.pixels(0, 5, 32, 48)
    plain = pipeline.generate("a cat", image=first, **size)
    for chance, given in (
        ("first_and_last", {"image": first, "last_image": last}),
        ("extend", {"extend": video}),
    ):
        with pytest.raises(mm.UserError, match="not trained to follow"):
            pipeline.generate("a cat", **given, **size)
        taught = mm.load(saved("wan-i2v"), "train.device=cpu", f"conditions.{chance}=1")
        assert np.abs(taught.generate("a cat", **given, **size) - plain).max() > 1e-3


@pytest.mark.parametrize(
    ("name", "setting", "message"),
    [
        ("cogvideox-5b", "task=i2v", "not supported"),
        ("cogvideox-5b", "diffusion.condition_frames=[0,1]", "not supported"),
        ("cogvideox-5b", "conditions.first_frame=1", "cannot take"),
        ("hunyuan", "task=i2v", "not supported"),
        ("hunyuan", "predictor.image_condition_type=token_replace", "the weights at .* have None"),
        ("cogvideox-5b-i2v", "data.width=64", "data.width=64.* one size. Use 48"),
        ("cogvideox-1.5-i2v", "conditions.first_and_last=1", "cannot take the condition last"),
        ("cogvideox-1.5-i2v", "diffusion.condition_frames=[0,1]", "not supported"),
        ("hunyuan-i2v", "task=t2v", "need a first frame"),
        ("hunyuan-i2v", "data.frames=1", "nothing to generate"),
        ("hunyuan-i2v", "conditions.extend=1", "cannot take the condition extend"),
        ("hunyuan-i2v", "text_encoder.0.from_pretrained={t2v}", "is llama, but"),
    ],
)
def test_what_a_model_cannot_do_is_refused(folder, name, setting, message):
    with pytest.raises(mm.UserError, match=message):
        mm.load_config(f"from_pretrained={folder(name)}", setting.format(t2v=folder("hunyuan")))


def test_flf2v_needs_its_last_frame(folder):
    pipeline = mm.load(folder("wan-flf2v"), "train.device=cpu")
    with pytest.raises(mm.UserError, match="Give --last-image"):
        pipeline.generate("a cat", image=Image.new("RGB", (48, 32)))


COGVIDEOX = {"num_layers": 42, "num_attention_heads": 48, "in_channels": 32}
COGVIDEOX |= {"use_rotary_positional_embeddings": True}
VERSION_1_5 = {"patch_size_t": 2, "patch_bias": False, "ofs_embed_dim": 512}
FLF2V = {"in_channels": 36, "image_dim": 1280, "added_kv_proj_dim": 5120, "pos_embed_seq_len": 514}


@slow
@pytest.mark.parametrize(
    ("preset", "settings", "guidance", "shift"),
    [
        ("cogvideox-5b-i2v", COGVIDEOX | {"use_learned_positional_embeddings": True}, 6, None),
        ("cogvideox1.5-5b-i2v", COGVIDEOX | VERSION_1_5, 6, None),
        ("hunyuan-video-i2v", {"image_condition_type": "token_replace"}, 6, 7),
        ("wan2.1-flf2v-14b", FLF2V, 5, 16),
    ],
)
def test_presets_have_the_real_parameters_and_their_authors_sampling(
    preset, settings, guidance, shift
):
    config = mm.load_config(preset)
    with torch.device("meta"):
        theirs = getattr(diffusers, config.predictor.published_as[0])(**settings).state_dict()
    assert config.predictor.tensor_shapes() == {n: tuple(w.shape) for n, w in theirs.items()}
    assert config.task == "i2v" and config.spec.sampling_defaults() == (50, guidance)
    assert getattr(config.diffusion, "sample_shift", None) == shift


@slow
@pytest.mark.parametrize(
    "name", ["cogvideox-5b-i2v", "cogvideox-1.5-i2v", "hunyuan-i2v", "wan-flf2v"]
)
def test_a_resumed_run_exports_to_diffusers_and_to_a_single_file(
    folder, conditioned, tmp_path, name
):
    model = ALL[name]
    job = [*model.job(folder(name), conditioned), "train.lr=1e-2", "train.steps=2"]
    mm.train(job, f"train.output_dir={tmp_path}/run", "train.steps=1")
    run = mm.train(job, f"train.output_dir={tmp_path}/run")
    assert len(runs.curve(run)) == 2
    for form in ("diffusers", "comfyui"):
        models.run("export", run, "--format", form, "--output", tmp_path / form)
    ours, files = our_frames(model, run, tmp_path), models.given(tmp_path, model.shape)
    expected = their_frames(tmp_path / "diffusers", files, model.flags)
    np.testing.assert_allclose(ours, expected, atol=5e-4, rtol=0)

    (file,) = (tmp_path / "comfyui").glob("*.safetensors")
    own = {"cogvideox-1.5-i2v": "ofs_embedding_linear_1.weight", "wan-flf2v": "img_emb.emb_pos"}
    assert name not in own or own[name] in load_file(file)
    base = f"from_pretrained={folder(name)}"
    read = mm.load_config(base, f"predictor.from_pretrained={file}").predictor
    assert read.identity() == mm.load_config(base).predictor.identity()


@slow
@pytest.mark.exhaustive
def test_token_replace_compiles_whole_in_bf16(folder, conditioned, tmp_path, monkeypatch):
    job = [*ALL["hunyuan-i2v"].job(folder("hunyuan-i2v"), conditioned), "train.precision=bf16"]
    job += ["train.steps=1", "train.global_batch_size=1"]
    plain = mm.train(job, f"train.output_dir={tmp_path}/plain")
    torch.compiler.reset()
    whole = partial(torch.compile, backend="aot_eager", fullgraph=True)
    monkeypatch.setattr(torch, "compile", whole)
    run = mm.train(job, "train.compile=true", f"train.output_dir={tmp_path}/run")
    runs.assert_same_curve(run, plain, 0.02)


@slow
def test_a_lora_from_hunyuans_own_trainer_loads(folder, tmp_path):
    shapes = {
        "double_blocks_0_img_attn_qkv": (72, 24),
        "single_blocks_0_modulation_linear": (72, 24),
    }
    shapes["txt_in_individual_token_refiner_blocks_0_mlp_fc1"] = (96, 24)
    generator, frames = torch.manual_seed(0), []
    tensors = {}
    for layer, (rows, columns) in shapes.items():
        tensors[f"{layer}.lora_down.weight"] = torch.randn(2, columns, generator=generator)
        tensors[f"{layer}.lora_up.weight"] = torch.randn(rows, 2, generator=generator) / 10
        tensors[f"{layer}.alpha"] = torch.tensor(2.0)
    for prefix in ("Hunyuan_video_I2V_lora_", "lora_unet_"):
        save_file({prefix + k: t for k, t in tensors.items()}, file := tmp_path / "a.safetensors")
        frames.append(
            our_frames(ALL["hunyuan-i2v"], folder("hunyuan-i2v"), tmp_path, "--lora", file)
        )
    np.testing.assert_array_equal(*frames)


def test_llava_can_be_quantised(folder):
    picture = torch.tensor(models.pixels(0, 1, 32, 48)[0]).permute(2, 0, 1)
    exact, small = (
        build(folder("hunyuan-i2v"), *more).encoders.encode_caption("a cat", picture)[0]
        for more in ([], ["text_encoder.0.quantize=int8"])
    )
    assert 0 < (small - exact).norm() / exact.norm() < 0.05
