"""Wan VACE against diffusers' pipeline, with each kind of condition."""

import diffusers
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers
from PIL import Image
from safetensors.torch import load_file

import mm
from mm.nn.features import Text
from mm.nn.states import Inputs
from tests.support import models
from tests.support.oracles import assert_same_outputs_and_gradients, predictor_like
from tests.support.pipelines import WAN, randomise

MODEL = models.every()["vace"]
FRAMES, HEIGHT, WIDTH = MODEL.shape


def as_the_pipeline_takes_them(files, flags):
    """One video that is grey where nothing is given, and a mask that is 1 where it is generated."""

    def read(flag):
        path = files[flag]
        return np.load(path) if path.suffix == ".npy" else np.array(Image.open(path)) / 255

    video, mask = (
        np.full((*MODEL.shape, 3), 0.5, np.float32),
        np.ones((*MODEL.shape, 3), np.float32),
    )
    if "--control" in flags:
        video = read("--control")
    if "--mask" in flags:
        mask = read("--mask")
        video = np.where(mask > 0.5, video, read("--video")) if "--video" in flags else video
    for flag, place in (("--image", 0), ("--last-image", -1), ("--extend", slice(5))):
        if flag in flags:
            video[place], mask[place] = read(flag)[-5:] if flag == "--extend" else read(flag), 0
    reference = [Image.open(files["--reference"])] if "--reference" in flags else None
    return {"video": video[None], "mask": mask[None], "reference_images": reference}


def their_frames(folder, **given):
    pipeline = diffusers.WanVACEPipeline.from_pretrained(folder)
    pipeline.set_progress_bar_config(disable=True)
    size = {"num_frames": FRAMES, "height": HEIGHT, "width": WIDTH, "num_inference_steps": 3}
    return pipeline("a cat", generator=torch.manual_seed(0), **size, **given).frames[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--image",
        "--last-image",
        "--image --last-image",
        "--extend",
        "--control",
        "--video --mask",
        "--control --mask",
        "--reference",
        "--image --control --reference",
    ],
)
def test_samples_match_the_pipeline(saved, tmp_path, flags):
    folder, model = saved("vace"), MODEL._replace(flags=flags.split())
    models.run(*model.sample(folder, tmp_path, tmp_path / "out.npy"))
    given = as_the_pipeline_takes_them(models.given(tmp_path, MODEL.shape), model.flags)
    got = np.load(tmp_path / "out.npy")
    error = np.abs(got - their_frames(folder, **given)).max()
    assert error < 5e-4
    assert not flags or np.abs(got - their_frames(folder)).max() > 10 * error


@pytest.mark.parametrize(
    ("settings", "references"),
    [
        ({"vace_layers": [0, 1, 3]}, 0),
        ({"vace_layers": [2, 0], "cross_attn_norm": False, "eps": 1e-2, "rope_max_seq_len": 9}, 1),
    ],
)
def test_outputs_and_gradients_are_those_of_diffusers(saved, tmp_path, settings, references):
    theirs = diffusers.WanVACETransformer3DModel(**WAN, vace_in_channels=72, **settings)
    randomise(theirs, 0).save_pretrained(tmp_path)
    folders = [f"from_pretrained={saved('vace')}", f"predictor.from_pretrained={tmp_path}"]
    ours = predictor_like(theirs, folders)
    latents = torch.randn(2, 4, 3 + references, 4, 6)
    timesteps = torch.tensor([870.0, 35.0])
    text = Text.stack([torch.randn(3, 16), torch.randn(7, 16)], 40)
    control = torch.randn(2, 72, 3 + references, 4, 6)
    control[:, 4:, :references] = 0
    conditions = {"context": control[:, :, references:]}
    if references:
        conditions["reference"] = control[:, :4, :1]
    expected = theirs(latents, timesteps, F.pad(text.states, (0, 0, 0, 33)), None, control).sample
    output = ours(Inputs(latents, timesteps, (text,), conditions))
    assert_same_outputs_and_gradients(ours, [output], theirs, [expected])


@pytest.mark.parametrize(
    ("key", "said"),
    [
        ("vace_layers=[1,2]", "must name block 0"),
        ("vace_layers=[0,2,2]", "no block twice"),
        ("vace_layers=[0,30]", "none beyond the 30"),
        ("settings.absolute_positions=true", "settings.absolute_positions is not a setting"),
        ("settings.eps=small", "predictor.settings.eps"),
    ],
)
def test_unusable_settings_are_refused(key, said):
    with pytest.raises(mm.UserError, match=said):
        mm.load_config("wan2.1-vace-1.3b", f"predictor.{key}").predictor.build()


SMALL = {"num_layers": 30, "num_attention_heads": 12, "ffn_dim": 8960}


@pytest.mark.parametrize(
    ("preset", "settings", "millions"),
    [
        ("wan2.1-vace-1.3b", SMALL | {"vace_layers": list(range(0, 30, 2))}, 2154),
        ("wan2.1-vace-14b", {}, 17338),
    ],
)
def test_presets_have_the_real_parameters(preset, settings, millions):
    with torch.device("meta"):
        theirs = diffusers.WanVACETransformer3DModel(**settings)
    ours = mm.load_config(preset).predictor.tensor_shapes()
    assert ours == {name: tuple(weight.shape) for name, weight in theirs.state_dict().items()}
    assert round(sum(map(np.prod, ours.values())) / 1e6) == millions


@pytest.mark.slow
def test_exports_are_read_by_diffusers(saved, conditioned, tmp_path):
    job = [*MODEL.job(saved("vace"), conditioned), "train.steps=1", "train.lr=1e-2", "lora.rank=2"]
    job.append("lora.target_modules=to_q,to_out.0,proj_in,proj_out,net.2")
    run = mm.train(job, f"train.output_dir={tmp_path}/run")
    for name, more in (("merged", ["--merge"]), ("comfyui", ["--format", "comfyui"])):
        models.run("export", run, "--output", tmp_path / name, *more)
    ours = mm.load(run, "train.device=cpu").generate("a cat", steps=3)
    np.testing.assert_allclose(ours, their_frames(tmp_path / "merged"), atol=5e-4, rtol=0)

    file = load_file(next((tmp_path / "comfyui").glob("*.safetensors")))
    stems = {key.removesuffix(".alpha") for key in file if key.endswith(".alpha")}
    assert "diffusion_model.vace_blocks.0.before_proj" in stems
    changes = convert_wan_transformer_to_diffusers(
        {
            f"model.{stem}.weight": file[f"{stem}.lora_up.weight"]
            @ file[f"{stem}.lora_down.weight"]
            for stem in stems
        }
    )
    before, after = (
        diffusers.WanVACETransformer3DModel.from_pretrained(folder / "transformer").state_dict()
        for folder in (saved("vace"), tmp_path / "merged")
    )
    assert changes.keys() == {name for name in before if not before[name].equal(after[name])}
    for name, change in changes.items():
        torch.testing.assert_close(before[name] + change, after[name])
