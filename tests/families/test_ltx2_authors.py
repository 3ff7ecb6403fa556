"""Where LTX-2 follows its authors and not diffusers."""

import math
import shutil

import diffusers
import pytest
import torch

import mm
from mm.nn.features import AUDIO, AUDIO_TIMESTEPS, VIDEO, Text
from mm.nn.predictor import Inputs
from tests.support.models import ltx2

OFFLINE = "diffusion.from_pretrained=null"


@pytest.mark.parametrize("stored", [[], ["predictor.cross_timestep=false"]])
def test_a_token_is_modulated_by_its_own_timestep_and_gated_by_the_other_streams(saved, stored):
    config = mm.load_config(f"from_pretrained={saved('ltx2')}", stored).predictor
    ours, theirs = (
        diffusers.LTX2VideoTransformer3DModel.from_pretrained(saved("ltx2") / "transformer")
        for _ in range(2)
    )
    ltx2.follow_the_authors(theirs)
    torch.manual_seed(0)
    video, audio, text = torch.randn(1, 4, 3, 2, 2), torch.randn(1, 2, 5, 2), torch.randn(1, 4, 32)
    by_frame, audio_time = torch.tensor([[0.0, 700, 700]]), torch.tensor([300.0])
    sound = {AUDIO: audio, AUDIO_TIMESTEPS: audio_time[None]}
    got = config.predict(ours, Inputs(video, by_frame, (Text.stack(list(text), 4),), sound, fps=8))
    expected = theirs(
        video.flatten(2).mT,
        audio.transpose(1, 2).flatten(2),
        *text.chunk(2, dim=2),
        timestep=by_frame.repeat_interleave(4, dim=1),
        audio_timestep=audio_time,
        sigma=torch.tensor([700.0]),
        audio_sigma=audio_time,
        **{"num_frames": 3, "height": 2, "width": 2, "fps": 8, "audio_num_frames": 5},
    )
    torch.testing.assert_close(got[VIDEO].flatten(2).mT, expected.sample)
    torch.testing.assert_close(got[AUDIO].transpose(1, 2).flatten(2), expected.audio_sample)


@pytest.mark.parametrize("preset", ["ltx-2", "ltx-2.3", "ltx-2.5"])
def test_presets_sample_at_one_shift_whatever_the_size(preset):
    """Even levels have their logits raised by 2.05, and are stretched to end at 0.1."""
    levels = (torch.linspace(1, 1 / 8, 8).logit() + 2.05).sigmoid()
    expected = 1 - (1 - levels) * 0.9 / (1 - levels[-1])
    diffusion = mm.load_config(preset, OFFLINE).diffusion
    for tokens in (100, 20_000):
        sampler = diffusion.start_sampling(8, tokens, torch.Generator())
        torch.testing.assert_close(sampler.timesteps / 1000, expected)


def test_an_exported_scheduler_shifts_sampling_and_not_training(saved, tmp_path):
    folder = shutil.copytree(saved("ltx2"), tmp_path / "model")
    mm.load_config("ltx-2", OFFLINE).diffusion.scheduler().save_pretrained(folder / "scheduler")
    diffusion = mm.load_config(f"from_pretrained={folder}").diffusion
    assert diffusion.shift == 1
    assert diffusion.scheduler().config.shift == pytest.approx(math.exp(2.05))


def test_the_distilled_weights_of_a_bare_pipeline_do_not_train(conditioned, tmp_path):
    ltx2.save(folder := tmp_path / "model", "2.5")
    shutil.copytree(folder / "transformer", folder / "transformer_full")
    job = ltx2.MODELS["ltx2"].job(folder, conditioned)
    with pytest.raises(mm.UserError, match=r"distilled.*predictor\.step_distilled=false"):
        mm.train(job, f"train.output_dir={tmp_path}/run")
    assert mm.load_config(f"from_pretrained={folder}").spec.sampling_defaults() == (8, 1)
    for key in ("predictor.subfolder=transformer_full", "predictor.step_distilled=false"):
        mm.load_config(job, key).predictor.check_training()
