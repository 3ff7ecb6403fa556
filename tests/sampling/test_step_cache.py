"""The step cache at a fixed interval against its definition, for every kind of block and stream."""

from collections import Counter

import numpy as np
import pytest
import torch

import mm
from mm.sampling.shared_blocks import SharedBlocks
from tests.support import models, runs
from tests.support.hooks import after_each_call

STEPS = 8


def sample(pipeline, name, folder, step_cache):
    given, size = {}, (5, 32, 32)
    if model := models.every().get(name):
        files, size = models.given(folder, model.shape), model.shape
        given = {flag[2:].replace("-", "_"): files[flag] for flag in model.flags}
    request = pipeline.request("blur", given, size, 8, STEPS, 3.0, 0, step_cache, as_baseline=True)
    return pipeline.latents("a cat", request)[0]


class Definition:
    """Every block runs at every step. On the steps that would be skipped, the last block's output
    becomes the first one's, plus the difference between the two in the same pass of the last step
    that was not skipped."""

    def __init__(self, predictor):
        first, *_, last = predictor.row_blocks().values()
        self.passes, self.added, self.skipped = Counter(), {}, ()
        predictor.register_forward_pre_hook(self.count)
        after_each_call(first, self.keep)
        after_each_call(last, self.replace)

    def count(self, predictor, arguments):
        time = arguments[0].timesteps.max().item()
        self.passes[time] += 1
        self.step, self.place = len(self.passes) - 1, self.passes[time]

    def keep(self, block, arguments, output):
        self.first = dict(zip(("video", "text", *block.streams), output, strict=True))

    def replace(self, block, arguments, output):
        states = dict(zip(("video", "text", *block.streams), output, strict=True))
        for name in [name for name in states if name != "text" and states[name] is not None]:
            if self.step in self.skipped:
                states[name] = self.first[name] + self.added[self.place, name]
            else:
                self.added[self.place, name] = states[name] - self.first[name]
        return tuple(states.values())


@pytest.mark.parametrize("name", ["cogvideox-2b", *models.OVER_DIFFUSERS])
def test_skipped_steps_reuse_what_the_later_blocks_added_to_every_stream(
    saved, tmp_path, monkeypatch, name
):
    """The negative prompt has passes of its own here, as LTX-2's perturbations always have."""
    settings = ["train.device=cpu", "sampling.batch_guidance=false"]
    settings += ["diffusion.stg_blocks=[1]"] if name == "ltx2" else []
    pipeline = mm.load(saved(name), *settings)
    cached = sample(pipeline, name, tmp_path, 2)

    monkeypatch.setattr(SharedBlocks, "_leading", lambda *_: 0)  # Every pass runs every block.
    definition = Definition(pipeline._predictors[0])
    whole = sample(pipeline, name, tmp_path, 1)
    assert set(definition.passes.values()) == {4 if name == "ltx2" else 2}
    definition.skipped = range(2, len(definition.passes) - 1, 2)
    definition.passes.clear()
    expected = sample(pipeline, name, tmp_path, 1)

    assert ("audio" in cached) == (name in ("ltx2", "minimax_h3"))
    torch.testing.assert_close(cached, expected, atol=1e-5, rtol=0)
    for stream, latents in cached.items():
        assert (latents - whole[stream]).abs().max() > 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("layout", [["parallel.cp=2"], []], ids=["tokens", "prompts"])
def test_two_ranks_make_the_cached_video_of_one(saved, tmp_path, layout):
    """With sound, a given frame, and perturbed passes."""
    model = models.every()["ltx2"]._replace(flags=("--image",))
    more = ["--steps", STEPS, "--step-cache", 2, "--guidance", 3, "diffusion.stg_blocks=[1]"]
    alone, shared = tmp_path / "alone.npy", tmp_path / "shared.npy"
    models.run(*model.sample(saved("ltx2"), tmp_path, alone), *more)
    command = [*model.sample(saved("ltx2"), tmp_path, shared), *more, *layout]
    runs.succeed_on_ranks(2, [*command, "train.device=cpu"])
    np.testing.assert_allclose(np.load(shared), np.load(alone), atol=1e-4, rtol=0)
