"""A plug-in family over diffusers' modules gets what the built-in ones have."""

import diffusers
import numpy as np
import pytest
import torch

import mm
from mm.cli import main
from tests.support import gradients, pipelines, runs
from tests.support.subsets import in_ci

pytestmark = pytest.mark.slow

MODEL = "predictor.model_id=tests.support.diffusers_family:Config"


@pytest.fixture
def job(wan, clips):
    return [*pipelines.SMALL_JOB, f"from_pretrained={wan}", f"data.path={clips}", "data.workers=0"]


def test_it_loads_the_published_weights_and_is_diffusers_model(job, wan):
    model = mm.SoRAModel(mm.load_config(job, MODEL))
    clip = torch.rand(3, 5, 32, 48, generator=torch.manual_seed(0))
    inputs = model.add_noise([model.encode(clip, "a cat", 0)]).inputs
    (caption,) = inputs.text
    text = torch.zeros(1, caption.max_length, caption.states.shape[2])
    text[:, : caption.lengths[0]] = caption.states
    theirs = diffusers.WanTransformer3DModel.from_pretrained(wan, subfolder="transformer")
    expected = theirs(inputs.latents, inputs.timesteps, text).sample
    torch.testing.assert_close(model.predictor(inputs), expected)


@pytest.mark.parametrize("more", [[], ["lora.rank=2"]], ids=["full", "lora"])
def test_it_trains_samples_and_exports_as_the_built_in_family(job, more, tmp_path):
    built_in = mm.train(job, more, f"train.output_dir={tmp_path}/built-in")
    run = mm.train(job, more, MODEL, f"train.output_dir={tmp_path}/plug-in")
    runs.assert_same_curve(run, built_in)
    request = {"prompt": "a cat", "steps": 6, "step_cache": 2}
    video = mm.load(run, MODEL).generate(**request)
    np.testing.assert_allclose(video, mm.load(built_in).generate(**request), atol=1e-3)
    assert main(["export", str(run), MODEL, "--output", f"{tmp_path}/export"]) == 0
    assert main(["plan", *job, *more, MODEL, "--devices", "2", "--memory-gb", "16"]) == 0


@pytest.mark.parametrize("layout", in_ci(["pp", "tp", "cp"], ["tp"]))
def test_a_layout_changes_no_gradient(job, layout, tmp_path):
    gradients.record(tmp_path / "alone", *job, MODEL)
    runs.succeed_on_ranks(2, ["gradients", tmp_path, *job, MODEL, f"parallel.{layout}=2"])
    gradients.assert_same(tmp_path, tmp_path / "alone")
