"""MiniMax H3 against diffusers' modular pipeline, and what is its own in training."""

import json
import shutil
from functools import cache

import av
import diffusers
import numpy as np
import pytest
import torch
from diffusers.loaders.lora_conversion_utils import (
    _convert_non_diffusers_minimax_h3_lora_to_diffusers as their_converter,
)
from diffusers.modular_pipelines.minimax_h3 import MiniMaxH3ImageReference
from PIL import Image
from safetensors.torch import load_file, save_file

import mm
from mm.data import buckets
from mm.nn.features import by_name
from mm.objectives.flow import shifted
from mm.recipes.base import StepResult
from mm.recipes.noising import add_noise
from tests.support import models, runs
from tests.support.models.minimax_h3 import TRANSFORMER, their_pipeline

NAME, REF = "minimax_h3", "predictor.model_id=minimax_h3_ref"
MODEL = models.every()[NAME]
SHORTEST = MODEL._replace(shape=(124, 32, 48), flags=())  # that diffusers makes
SIZE = {"num_frames": 124, "height": 32, "width": 48, "num_inference_steps": 3}
loaded = cache(their_pipeline)


def their_sample(folder, prompt="a cat", **given):
    state = loaded(folder)(
        prompt=prompt, generator=torch.manual_seed(0), output_type="np", **SIZE, **given
    )
    return state.get("videos")[0], state.get("audio")[0].numpy()


def read_sound(path):
    with av.open(str(path)) as file:
        mixer = av.AudioResampler("fltp")
        parts = [out.to_ndarray() for part in file.decode(audio=0) for out in mixer.resample(part)]
        return np.concatenate(parts, axis=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", ["", "--image", "--last-image", "--image --last-image", "--reference"]
)
def test_samples_match_the_pipeline(saved, tmp_path, flags):
    folder, model = saved(NAME), SHORTEST._replace(flags=flags.split())
    for name in ("out.npy", "out.wav"):
        models.run(*model.sample(folder, tmp_path, tmp_path / name), *[REF] * ("ref" in flags))
    files = models.given(tmp_path, model.shape)

    def given(turn):
        named = {f[2:].replace("-", "_"): Image.open(files[f]).rotate(turn) for f in model.flags}
        reference = named.get("reference")
        return {"references": [MiniMaxH3ImageReference(reference)]} if reference else named

    # The same noise with other pictures, or with another prompt.
    others = their_sample(folder, "a cat" if flags else "two dogs", **given(180))
    ours = np.load(tmp_path / "out.npy"), read_sound(tmp_path / "out.wav")
    for got, expected, other in zip(ours, their_sample(folder, **given(0)), others, strict=True):
        error = np.abs(got - expected).max()
        assert error < 5e-4 and np.abs(got - other).max() > 100 * error


@pytest.mark.slow
@pytest.mark.parametrize(("frames", "fps"), [(5, 24), (39, 24), (22, 16)])
def test_an_mp4_has_sound_of_its_own_length(saved, tmp_path, frames, fps):
    model = MODEL._replace(shape=(frames, 32, 48), fps=fps, flags=())
    models.run(*model.sample(saved(NAME), tmp_path, tmp_path / "out.mp4"))
    with av.open(str(tmp_path / "out.mp4")) as file:
        (track,) = file.streams.audio
        assert track.channels == 2 and len(list(file.decode(video=0))) == frames
        assert float(track.duration * track.time_base) == pytest.approx(frames / fps, abs=0.5 / fps)


@pytest.mark.parametrize("frame", [6, 61, 118])
def test_a_click_stays_within_a_frame_of_its_place(saved, frame):
    """Random weights do not rebuild a click, but they answer where it is."""
    config = mm.load_config(f"from_pretrained={saved(NAME)}").audio_ae
    ae, shape, rate = config.build(), config.latent_shape(124 / 24), config.sample_rate
    silence = torch.zeros(2, round(124 / 24 * rate))
    click = silence.clone()
    click[1, round(frame / 24 * rate)] = 1
    with torch.no_grad():
        quiet, heard = (ae.encode(samples, shape) for samples in (silence, click))
        energy = (heard - quiet)[1].square().sum(1)
        place = round(float(energy @ torch.arange(207.0) / energy.sum()))
        changed = quiet.clone()
        changed[1, place] += 1
        (before, _), (after, out_rate) = ae.decode(quiet), ae.decode(changed)
    assert heard.shape == shape == (2, 207, 8) and heard[0].equal(quiet[0])
    assert abs((place + 0.5) / 40 * 24 - frame) <= 1 and after[0].equal(before[0])
    reached = (after - before)[1].nonzero()
    assert abs((reached[0] + reached[-1]) / 2 / out_rate * 24 - frame) <= 1


@pytest.mark.parametrize(("frames", "latents"), [(1, 1), (5, 2), (22, 7), (39, 12)])
def test_the_autoencoder_keeps_its_frame_rule(saved, frames, latents):
    config = mm.load_config(f"from_pretrained={saved(NAME)}").ae
    ae, shape = config.build(), (frames, 16, 16)
    with torch.no_grad():
        mean = ae.encode(torch.zeros(3, *shape))["mean"]
        assert mean.shape[1:] == config.latent_shape(shape) == (latents, 2, 2)
        assert ae.decode(mean).shape[1:] == config.clip_shape(mean.shape[1:]) == shape
    assert config.fitting_frames(frames + 3) == frames


def test_automatic_buckets_keep_the_frame_rule():
    data, sides = mm.load_config("minimax-h3", "data.buckets=auto").data, np.full(5, 256)
    shapes = buckets.automatic(data, sides, sides, np.array([3, 21, 22, 60, 900]) / 24)
    assert [frames for frames, _, _ in shapes] == [124, 56, 22, 5] and data.shortest_clip == 5


@pytest.mark.parametrize(
    ("key", "said"),
    [
        ("data.frames=121", "multiple of 17 plus 5. Use 107 or 124"),
        ("conditions.reference=1", "cannot take the condition reference"),
        ("conditions.extend=1", "cannot take the condition extend"),
        ("predictor.subfolder=transformer_ref", "needs predictor.model_id=minimax_h3_ref"),
        ("diffusion.sampler=unipc", "diffusion.sampler must be euler"),
        ("diffusion.distilled_guidance=0.5", "distilled_guidance"),
    ],
)
def test_what_it_cannot_do_is_refused(key, said):
    with pytest.raises(mm.UserError, match=said):
        mm.load_config("minimax-h3", key)


@pytest.mark.parametrize("preset", ["minimax-h3", "minimax-h3-ref"])
def test_presets_have_the_real_parameters(preset):
    published = {"num_attention_heads": 56, "attention_head_dim": 128, "hidden_size": 5376}
    published |= {"num_layers": 50, "num_refiner_layers": 2, "ffn_dim": 14336, "text_dim": 5120}
    published |= {"in_channels": 24, "audio_in_channels": 32, "freq_dim": 256}
    published |= {"time_embed_hidden_dim": 5376, "time_embed_dim": 2688}
    with torch.device("meta"):
        theirs = diffusers.MiniMaxH3Transformer3DModel(**published)
    ours = mm.load_config(preset).predictor.tensor_shapes()
    assert ours == {name: tuple(weight.shape) for name, weight in theirs.state_dict().items()}
    assert round(sum(map(np.prod, ours.values())) / 1e6) == 33123


def test_the_text_encoder_leaves_out_what_it_never_runs():
    """The published files hold 66,714,780,128 bytes of bf16."""
    layer = 5120 * (2 * 8192 + 2 * 1024 + 3 * 25600 + 2) + 2 * 128
    unread = 14 * layer + 151936 * 5120 + 5120
    (encoder,) = mm.load_config("minimax-h3").text_encoder
    assert encoder.weight_count() == 66_714_780_128 // 2 - unread


def test_a_modular_pipeline_loads_from_the_hub(saved, hub):
    assert not (saved(NAME) / "model_index.json").exists()
    hub("someone/h3", saved(NAME))
    config = mm.load_config("from_pretrained=someone/h3")
    assert (config.predictor.model_id, config.predictor.num_layers) == (NAME, 2)
    assert (config.diffusion.video_shift, config.diffusion.audio_shift) == (8, 2)


def test_another_pipeline_of_the_same_parts_is_refused(saved, tmp_path):
    path = shutil.copytree(saved(NAME), tmp_path / "other") / "modular_model_index.json"
    index = json.loads(path.read_text()) | {"_class_name": "PikaH3FlexModularPipeline"}
    path.write_text(json.dumps(index))
    with pytest.raises(mm.UserError, match="is a PikaH3FlexModularPipeline"):
        mm.load_config(f"from_pretrained={path.parent}")


def test_sound_is_noised_where_sampling_would_have_it():
    diffusion = mm.load_config("minimax-h3", "diffusion.shift=5").diffusion
    noise = diffusion.for_stream("audio").noise
    noised = noise(torch.ones(2, 3, 4), torch.Generator(), 1000 * shifted(0.3, 12))
    assert noised.timestep == pytest.approx(1000 * shifted(0.3, 3))
    torch.testing.assert_close(noised.latents, 1 + noised.timestep / 1000 * noised.target)


@pytest.mark.parametrize(
    ("keys", "frames", "shift"), [([], 1, 1), ([], 7, 12), (["diffusion.shift=5"], 1, 5)]
)
def test_stills_train_without_the_videos_shift(keys, frames, shift):
    diffusion, clean = mm.load_config("minimax-h3", keys).diffusion, torch.zeros(1, frames, 2, 2)
    level = torch.rand((), generator=torch.Generator().manual_seed(3)).item()
    timestep = diffusion.noise(clean, torch.Generator().manual_seed(3)).timestep
    assert timestep == pytest.approx(1000 * shift * level / (1 + (shift - 1) * level))


@pytest.mark.slow
def test_the_loss_keeps_guidance(saved, conditioned, tmp_path, monkeypatch):
    """It is the plain error of (prediction + (s - 1) unprompted) / s, for sound too."""
    seen, work = [], []

    def recorded(samples, *rest):
        seen.append(add_noise(samples, *rest))
        return seen[-1]

    def counted(update, flops, figures):
        work.append(flops)
        return StepResult(update, flops, figures)

    monkeypatch.setattr("mm.recipes.sora.add_noise", recorded)
    monkeypatch.setattr("mm.recipes.sora.StepResult", counted)
    job = [*MODEL.job(saved(NAME), conditioned), "train.steps=1", "train.global_batch_size=6"]
    (line,) = runs.metrics(mm.train(job, f"train.output_dir={tmp_path}/run"))
    model, errors = mm.SoRAModel(mm.load_config(job)), {"video": [], "audio": []}
    empty = model.spec.stack_text([model.encoders.encode_caption(" ")])
    for batch in seen:
        prompted, unprompted = map(
            model.predictor, (batch.inputs, batch.inputs._replace(text=empty))
        )
        for name, target in batch.targets.items():
            implied = (by_name(prompted)[name] + 3 * by_name(unprompted)[name]) / 4
            errors[name].append((implied - target.values).square().mean())
    assert (len(errors["video"]), len(errors["audio"])) == (6, 3)  # two are silent, one is a still
    for name, values in errors.items():
        assert line[f"{name}_loss"] == pytest.approx(sum(values).item() / len(values), 1e-5)
    plain = mm.train(job, "diffusion.distilled_guidance=1", f"train.output_dir={tmp_path}/plain")
    assert runs.metrics(plain)[0]["video_loss"] != pytest.approx(line["video_loss"], 1e-3)
    assert 3 * work[0] == 4 * work[1]


@pytest.mark.slow
def test_exports_are_read_by_diffusers(saved, conditioned, tmp_path):
    job = [*MODEL.job(saved(NAME), conditioned), "train.steps=1", "train.lr=1e-2", "lora.rank=2"]
    layers = "to_q,to_k,to_v,to_out.0,net.0.proj,net.2,linear,linear_1,linear_2,context_embedder"
    job.append(f"lora.target_modules={layers},proj_in,proj_out,audio_proj_in,audio_proj_out")
    run = mm.train(job, "train.global_batch_size=6", f"train.output_dir={tmp_path}/run")
    for name, more in (("merged", ["--merge"]), ("comfyui", ["--format", "comfyui"])):
        models.run("export", run, "--output", tmp_path / name, *more)
    ours = mm.load(run, "train.device=cpu").generate("a cat", frames=124, steps=3)
    np.testing.assert_allclose(ours, their_sample(tmp_path / "merged")[0], atol=5e-4, rtol=0)
    assert np.abs(ours - their_sample(saved(NAME))[0]).max() > 5e-3

    file = their_converter(load_file(next((tmp_path / "comfyui").glob("*.safetensors"))))
    before, after = (loaded(f).transformer.state_dict() for f in (saved(NAME), tmp_path / "merged"))
    changed = [name for name in before if not before[name].equal(after[name])]
    assert len(file) == 2 * len(changed)
    for name in changed:
        up, down = (file[f"transformer.{name[:-7]}.lora_{side}.weight"] for side in "BA")
        torch.testing.assert_close(before[name] + up @ down, after[name])


@pytest.mark.slow
def test_the_reference_weights_train_and_export(saved, conditioned, tmp_path):
    model = MODEL._replace(conditions={"reference": 1}, flags=("--reference",), more=(REF,))
    job = [*model.job(saved(NAME), conditioned), "train.lr=1e-2", "lora.rank=2"]
    run = mm.train(job, "encode_once=true", f"train.output_dir={tmp_path}/run")
    models.run("export", run, "--output", tmp_path / "lora")
    (file,) = (tmp_path / "lora").glob("*.safetensors")
    assert all(key.startswith("transformer_ref.") for key in load_file(file))

    def frames(source, *more):
        models.run(*model.sample(source, tmp_path, tmp_path / "out.npy"), *more)
        return np.load(tmp_path / "out.npy")

    trained = frames(run)
    np.testing.assert_allclose(frames(saved(NAME), REF, "--lora", file), trained, atol=1e-4)
    assert np.abs(trained - frames(saved(NAME), REF)).max() > 1e-3
    models.run("export", run, "--merge", "--output", tmp_path / "merged")
    np.testing.assert_allclose(frames(tmp_path / "merged"), trained, atol=1e-4)


@pytest.mark.parametrize(
    "spelling",
    [
        ("diffusion_model.{}.lora_A.weight", "diffusion_model.{}.lora_B.weight"),  # ai-toolkit
        ("lora_unet_{}.lora_down.weight", "lora_unet_{}.lora_up.weight"),  # musubi-tuner
        ("{}.lora_A.default.weight", "{}.lora_B.default.weight"),  # DiffSynth-Studio
    ],
)
def test_other_trainers_adapters_load_as_in_diffusers(saved, tmp_path, spelling):
    folder = shutil.copytree(saved(NAME), tmp_path / "model")
    wide = diffusers.MiniMaxH3Transformer3DModel(**TRANSFORMER | {"attention_head_dim": 128})
    wide.save_pretrained(folder / "transformer")  # diffusers' converter assumes such heads
    tensors, before = {}, wide.state_dict()
    for layer, rows in (("blocks.1.attn.qkv_proj", 768), ("token_refiner.blocks.0.mlp.fc1", 64)):
        name = layer.replace(".", "_") if "unet" in spelling[0] else layer
        tensors[spelling[0].format(name)] = torch.randn(2, 24)
        tensors[spelling[1].format(name)] = torch.randn(rows, 2)
    save_file(tensors, path := tmp_path / "lora.safetensors")
    (ours,) = mm.load(folder, "train.device=cpu", lora=path)._predictors
    theirs = their_converter(tensors)
    for key in (key for key in theirs if "lora_B" in key):
        name = key.removeprefix("transformer.").replace(".lora_B", "")
        change = theirs[key] @ theirs[key.replace("lora_B", "lora_A")]
        torch.testing.assert_close(ours.get_parameter(name), before[name] + change)


def test_an_alpha_in_the_metadata_scales_an_adapter(saved, tmp_path):
    up, layer = torch.randn(24, 2), "transformer_blocks.0.ff.net.2"
    (base,) = mm.load(saved(NAME), "train.device=cpu")._predictors
    down = torch.randn(2, base.get_submodule(layer).in_features)
    tensors = {f"transformer.{layer}.lora_A.weight": down, f"transformer.{layer}.lora_B.weight": up}
    save_file(tensors, path := tmp_path / "lora.safetensors", {"alpha": "8"})
    (ours,) = mm.load(saved(NAME), "train.device=cpu", lora=path)._predictors
    change = ours.get_submodule(layer).weight - base.get_submodule(layer).weight
    torch.testing.assert_close(change, 4 * up @ down)
    save_file(tensors, path, {"alpha": "high"})
    with pytest.raises(mm.UserError, match="alpha in its metadata is not a number"):
        mm.load(saved(NAME), lora=path)
