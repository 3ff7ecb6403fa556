"""The step cache with a threshold, against its definition and diffusers' first-block cache."""

import json
import logging
import math
import re

import diffusers
import numpy as np
import pytest
import torch
from diffusers.hooks import FirstBlockCacheConfig, apply_first_block_cache
from PIL import Image

import mm
from mm.cli import main
from mm.planning.live_bytes import LiveBytes
from tests.support import models, pipelines, runs
from tests.support.hooks import after_each_call
from tests.support.models.ltx2 import save_upscaler
from tests.support.subsets import in_ci

STEPS = 14
SIZE = {"frames": 5, "height": 32, "width": 32, "steps": STEPS}
FORCED = (0, 1, 2, STEPS - 1)
WAN = 0.38  # a threshold at which the tiny Wan skips some steps, and runs others


def skipped(text):
    return [int(count) for count in re.findall(r"The step cache skipped (\d+) of", text)]


@pytest.fixture
def reported(caplog):
    """The counts of skipped steps that were logged since the last call."""
    caplog.set_level(logging.INFO, "mm")

    def take():
        counts = skipped(caplog.text)
        caplog.clear()
        return counts

    return take


def request(pipeline, name, folder, step_cache, seed=0):
    given, size = {}, (5, 32, 32)
    if model := models.every().get(name):
        files, size = models.given(folder, model.shape), model.shape
        given = {flag[2:].replace("-", "_"): files[flag] for flag in model.flags}
    return pipeline.request("blur", given, size, 8, STEPS, 3.0, seed, step_cache, as_baseline=True)


class Definition:
    """Every block runs at every step, and hooks replace the last one's output in skipped steps."""

    def __init__(self, predictors):
        self.restart(threshold=0)
        for predictor in predictors:
            first, *_, last = predictor.row_blocks().values()
            predictor.register_forward_pre_hook(self.start_pass)
            predictor.register_forward_hook(self.end_pass)
            after_each_call(first, self.decide)
            after_each_call(last, self.replace)
            embed = predictor.embed
            predictor.embed = lambda inputs, embed=embed: self.note_grid(embed(inputs))

    def restart(self, threshold):
        self.threshold, self.time, self.expert = threshold, None, None
        self.skips, self.changes = [], []

    def note_grid(self, hidden):
        self.tokens = math.prod(hidden.grid)
        return hidden

    def start_pass(self, predictor, arguments):
        if predictor is not self.expert:
            self.expert, self.residuals, self.added = predictor, None, {}
        if (time := arguments[0].timesteps.max().item()) != self.time:
            self.time, self.place = time, 0

    def end_pass(self, *_):
        self.place += 1

    def decide(self, block, arguments, output):
        names = ("video", *block.streams)
        self.first = dict(zip(names, (output[0], *output[2:]), strict=True))
        if self.place:
            return
        before = (arguments[0], *arguments[4:])
        residuals = [a[0] - b[0] for a, b in zip(self.first.values(), before, strict=True)]
        residuals[0] = residuals[0][: self.tokens]
        skips = False
        if self.residuals and len(self.skips) not in FORCED:
            pairs = zip(residuals, self.residuals, strict=True)
            self.changes.append(
                max(((a - b).abs().mean() / b.abs().mean()).item() for a, b in pairs)
            )
            skips = self.changes[-1] < self.threshold
        self.skips.append(skips)
        if not skips:
            self.residuals = residuals

    def replace(self, block, arguments, output):
        states = dict(zip(("video", "text", *block.streams), output, strict=True))
        for name in [name for name in states if name != "text" and states[name] is not None]:
            history = self.added.setdefault((self.place, name), [])
            if not self.skips[-1]:
                history.append((self.time, states[name] - self.first[name]))
                continue
            time, added = history[-1]
            if len(history) > 1:
                earlier_time, earlier = history[-2]
                added = added + (added - earlier) * min(
                    1, (time - self.time) / (earlier_time - time)
                )
            states[name] = self.first[name] + added
        return tuple(states.values())


FAMILIES = ["a14b", "cogvideox-2b", "ltx", "hunyuan", *models.every()]


@pytest.mark.slow
@pytest.mark.parametrize("name", in_ci(FAMILIES, ["a14b", "ltx2", "vace"]))
def test_it_follows_its_definition_in_every_pass_and_stream(saved, tmp_path, reported, name):
    settings = ["train.device=cpu", "train.precision=fp32"]
    settings += ["diffusion.stg_blocks=[1]"] if name == "ltx2" else []
    apart = mm.load(saved(name), *settings, "sampling.batch_guidance=false")
    experts = range(len(apart.spec.predictor.experts()))
    definition = Definition([apart._predictors[index] for index in experts])
    whole, _ = apart.latents("a cat", request(apart, name, tmp_path, 1))
    threshold = min(1.1 * np.median(definition.changes), 0.99)
    definition.restart(threshold)
    expected, _ = apart.latents("a cat", request(apart, name, tmp_path, 1))
    assert 1 < sum(definition.skips) < len(definition.changes)

    pipeline = mm.load(saved(name), *settings)
    cached, _ = pipeline.latents("a cat", request(pipeline, name, tmp_path, threshold))
    assert reported() == [sum(definition.skips)]
    torch.testing.assert_close(cached, expected, atol=1e-4, rtol=0)
    for stream, latents in cached.items():
        assert (latents - whole[stream]).abs().max() > 3e-4


def test_it_skips_the_steps_that_diffusers_first_block_cache_skips(wan):
    """That cache gets our passes' inputs, and no threshold in the steps that always run whole."""
    pipeline, inputs, ours = mm.load(wan, "train.device=cpu"), [], []
    predictor = pipeline._predictors[0]
    predictor.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    predictor.blocks[-1].register_forward_hook(lambda *_: ours.append(len(inputs) - 1))
    pipeline.generate("a cat", **SIZE, guidance=1, step_cache=WAN)

    model = diffusers.WanTransformer3DModel.from_pretrained(wan, subfolder="transformer")
    apply_first_block_cache(model, FirstBlockCacheConfig(WAN))
    hook = model.blocks[0]._diffusers_hook.get_hook("fbc_leader_block_hook")
    theirs = []
    model.blocks[-1].ffn.register_forward_hook(lambda *_: theirs.append(step))
    for step, given in enumerate(inputs):
        hook.threshold = -1 if step in FORCED else WAN
        with torch.no_grad(), model.cache_context("cond"):
            pipelines.velocity(model, given)
    assert ours == theirs and len(FORCED) < len(ours) < STEPS


def test_each_sample_of_a_batch_skips_its_own_steps(wan, tmp_path, reported):
    pipeline = mm.load(wan, "train.device=cpu")
    jobs = [("a cat", request(pipeline, "wan", tmp_path, WAN, seed)) for seed in range(3)]
    together = pipeline.batch_latents(jobs)
    counts = reported()
    for job, (latents, _) in zip(jobs, together, strict=True):
        torch.testing.assert_close(latents, pipeline.latents(*job)[0], atol=0, rtol=0)
    assert counts == reported() and min(counts) > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting", in_ci(["train.stream_blocks=3", "train.compile=true"], ["train.stream_blocks=3"])
)
def test_streamed_or_compiled_blocks_give_the_same_video(wan, reported, setting):
    plain, other = (
        mm.load(wan, "train.device=cpu", *more).generate("a cat", **SIZE, step_cache=WAN)
        for more in ([], [setting])
    )
    first, second = reported()
    assert first == second > 0
    np.testing.assert_allclose(other, plain, atol=2e-4, rtol=0)


@pytest.mark.slow
def test_each_of_two_stages_has_its_own_cache(saved, tmp_path, reported):
    """The second stage's levels are close together, but for the last."""
    settings = [f"sampling.upscaler={save_upscaler(tmp_path / 'upscaler.safetensors')}"]
    settings += ["sampling.refine_sigmas=[0.9,0.8999,0.8998,0.8997,0]", "train.device=cpu"]
    pipeline = mm.load(saved("ltx2.3"), *settings)
    video = pipeline.generate("a cat", frames=5, height=64, width=64, steps=2, step_cache=0.2)
    assert reported() == [0, 2]
    whole = pipeline.generate("a cat", frames=5, height=64, width=64, steps=2)
    assert 0 < np.abs(video - whole).max() < 0.01


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "more", "layout"),
    [
        ("minimax_h3", ["--step-cache", 0.2], ["parallel.cp=2"]),  # One rank has the given frames.
        ("ltx2", ["--step-cache", 0.4, "--guidance", 3, "diffusion.stg_blocks=[1]"], []),
    ],
    ids=["tokens", "prompts"],
)
def test_two_ranks_decide_as_one_process(saved, tmp_path, capsys, name, more, layout):
    model = models.every()[name]._replace(flags=("--image",))
    more = ["--steps", STEPS, *more]
    alone, shared = tmp_path / "alone.npy", tmp_path / "shared.npy"
    models.run(*model.sample(saved(name), tmp_path, alone), *more)
    (count,) = skipped(capsys.readouterr().err)
    assert 0 < count < STEPS - len(FORCED)
    command = [*model.sample(saved(name), tmp_path, shared), *more, *layout]
    main_rank, _ = runs.succeed_on_ranks(2, [*command, "train.device=cpu"])
    assert skipped(main_rank["said"]) == [count]
    np.testing.assert_allclose(np.load(shared), np.load(alone), atol=1e-4, rtol=0)


LAYOUTS = {"shard": [], "pp": ["parallel.pp=2"], "tp": ["parallel.tp=2"], "cp": ["parallel.cp=2"]}
PREVIEW = [f"preview.steps={STEPS}", "preview.batch=0", 'preview.prompts=["a cat", "snow"]']


def sheet(run):
    return np.array(Image.open(run / "previews/step-000001-prompts.png"), int)


@pytest.mark.slow
@pytest.mark.parametrize("layout", in_ci(list(LAYOUTS), ["shard", "pp"]))
def test_previews_on_a_layout_are_those_of_one_process(job, tmp_path, reported, layout):
    """The two prompts skip different steps, so ranks that share weights must help each other."""
    job = [*job, *PREVIEW, "train.steps=1", f"preview.step_cache={WAN}"]
    alone = mm.train(job, f"train.output_dir={tmp_path}/alone")
    counts = reported()
    assert counts[::2] != counts[1::2]
    words = ["train", *job, *LAYOUTS[layout], f"train.output_dir={tmp_path}/run"]
    main_rank, _ = runs.succeed_on_ranks(2, words)
    assert skipped(main_rank["said"]) == (counts[::2] if layout == "shard" else counts)
    np.testing.assert_allclose(sheet(tmp_path / "run"), sheet(alone), atol=1)


@pytest.mark.slow
def test_eval_uses_it_and_keeps_its_videos_apart(wan, held_out, features, tmp_path, capsys):
    words = ["eval", wan, "--data", held_out, "--features", features, "--output", tmp_path]
    words += ["--steps", STEPS, "--samples", 1, "--max-prompts", 1, "--train-clips", 0]
    words += [*pipelines.SMALL_JOB[:4], "validation.draws=1", "train.device=cpu"]
    assert main(list(map(str, words))) == 0
    assert not skipped(capsys.readouterr().err)
    assert main([*map(str, words), "--step-cache", str(WAN)]) == 0
    (count,) = skipped(capsys.readouterr().err)
    (model,) = json.loads((tmp_path / "report.json").read_text())["models"]
    assert count > 0 and model["sampling"]["step_cache"] == WAN
    assert f"step cache {WAN}" in (tmp_path / "index.html").read_text()


@pytest.mark.parametrize("value", [0, -1, 1.5, math.nan, math.inf])
def test_other_numbers_are_refused(wan, job, value):
    with pytest.raises(mm.UserError, match="step_cache=.* should be a threshold between 0 and 1"):
        mm.load(wan).generate("a cat", step_cache=value)
    with pytest.raises(mm.UserError, match="preview.step_cache"):
        mm.load_config(job, {"preview": {"step_cache": value}})


def test_a_unet_refuses_it_before_it_trains(job, saved):
    with pytest.raises(mm.UserError, match="preview.step_cache=0.1 does not work with .*unet"):
        mm.train(job, f"from_pretrained={saved('sd')}", "data.frames=1", "preview.step_cache=0.1")


@pytest.mark.slow
@pytest.mark.parametrize("step_cache", [2, 0.99])
def test_the_plan_counts_what_it_keeps(wan, step_cache):
    pipeline = mm.load(wan, "train.device=cpu")
    pipeline.generate("a cat", frames=1, height=16, width=16, steps=1)  # The weights load.
    peaks, estimates = [], []
    for setting in (1, step_cache):
        asked = pipeline.request("blur", {}, (5, 128, 128), 8, 6, 3.0, 0, setting)
        fitter = pipeline._fitter
        pipeline.latents("a cat", asked)  # The plan's own traces are not to be counted.
        with LiveBytes() as live:
            pipeline.latents("a cat", asked)
        peaks.append(live.peak)
        estimates.append(fitter._memory._denoising(fitter.video, fitter.settings))
    assert estimates[1] - estimates[0] == pytest.approx(peaks[1] - peaks[0], rel=0.1)
