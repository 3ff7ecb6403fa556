"""Where LTX-2 follows its authors and not diffusers."""

import math
import shutil

import pytest
import torch

import mm
from tests.support.models import ltx2

OFFLINE = "diffusion.from_pretrained=null"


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
