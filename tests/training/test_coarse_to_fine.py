"""`data.stages`: runs that train at smaller sizes first."""

import json
import logging
import math

import numpy as np
import pytest

import mm
from mm.cli import main
from mm.data.feeds.features import FeatureFeed
from mm.recipes.sora import SoraRecipe
from tests.support import families, media, models, pipelines, runs
from tests.support.subsets import in_ci

pytestmark = pytest.mark.slow

# The run's own size is 5x32x48, which is 2x2x3 tokens. These stages have 1x1x2 and 2x1x2.
STAGES = "data.stages=[{until: 1, frames: 1, height: 16, width: 32}, {until: 3, scale: 0.5}]"
SIZES = {1: (1, 16, 32), 2: (5, 16, 32), 3: (5, 16, 32), 4: (5, 32, 48), 5: (5, 32, 48)}
TOKENS = {(1, 16, 32): 2, (5, 16, 32): 4, (5, 32, 48): 12}
STAGED = [STAGES, "train.steps=5", "diffusion.shift=3"]
FLOW_MODELS = [name for name in models.every() if not name.startswith("cogvideox")]


def at_size(shape):
    return [f"data.{key}={n}" for key, n in zip(("frames", "height", "width"), shape, strict=True)]


def sizes(run):
    return {line["step"]: line["sizes"] for line in runs.metrics(run) if "sizes" in line}


def work(run):
    return [round(line["tflops"] * line["step_seconds"] * 1e12) for line in runs.metrics(run)]


@pytest.fixture
def staged(job, tmp_path):
    return lambda *more: mm.train(job, STAGED, f"train.output_dir={tmp_path}/staged", more)


def test_each_stage_is_a_separate_run_at_its_size_and_shift(
    job, staged, held_out, tmp_path, caplog
):
    """The weights stay, so every step can be compared with the same step of another run."""
    still = ["train.lr=0", "train.steps=5", f"validation.path={held_out}", "validation.every=1"]
    still += ["validation.max_clips=1", "validation.draws=1"]
    with caplog.at_level(logging.INFO):
        run = staged(*still)
    for shape, tokens in TOKENS.items():
        own = [f"diffusion.shift={3 * math.sqrt(tokens / 12)}", f"train.output_dir={run}{tokens}"]
        alone = mm.train(job, still, at_size(shape), own)
        steps = [step - 1 for step, size in SIZES.items() if size == shape]
        np.testing.assert_allclose(runs.curve(run)[steps], runs.curve(alone)[steps], rtol=1e-6)
        np.testing.assert_allclose(np.take(work(run), steps), np.take(work(alone), steps))
    assert runs.val_losses(run) == runs.val_losses(alone)
    assert sizes(run) == {1: [[1, 16, 32]], 2: [[5, 16, 32]], 4: [[5, 32, 48]]}
    assert "From step 4, clips train at 5x32x48." in caplog.text


def test_a_run_resumes_exactly_before_at_and_after_a_boundary(job, staged):
    for steps in (2, 3, 4, 5):
        run = mm.train(job, STAGED if steps == 2 else (), f"train.steps={steps}")
    unbroken = staged()
    runs.assert_same_curve(run, unbroken, 0)
    assert sizes(run) == sizes(unbroken)
    with pytest.raises(
        mm.UserError, match=r"different data: data\.stages was \[\{until: 1, frames"
    ):
        mm.train(job, "data.stages=[{until: 4, scale: 0.5}]", "train.steps=6")


def test_an_extended_run_keeps_the_steps_that_its_shares_gave(job):
    shares = ["data.stages=[{until: 0.5, scale: 0.5}]"]
    mm.train(job, shares, "train.steps=4")
    run = mm.train(mm.load_config(job, shares, "train.steps=10"))
    assert sizes(run) == {1: [[5, 16, 32]], 3: [[5, 32, 48]]}
    assert work(run)[2:] == [work(run)[2]] * 8


def test_the_store_holds_every_stage(job, staged, tmp_path):
    store = [f"data.cache_dir={tmp_path / 'store'}"]
    loading = [*store, "load_video_features=true", "load_text_features=true"]
    models.run("encode", *job, *store)
    with pytest.raises(mm.UserError, match="lacks the latents of 6 clip"):
        mm.train(job, STAGED, loading)
    models.run("encode", *job, *STAGED, *store)
    assert len(list(tmp_path.glob("store/video/*/*"))) == 3 * 6
    online = staged()
    runs.assert_same_curve(mm.train(job, STAGED, loading), online, 1e-6)
    once = mm.train(job, STAGED, "encode_once=true", f"train.output_dir={tmp_path / 'once'}")
    runs.assert_same_curve(once, online, 1e-6)


@pytest.mark.parametrize(
    "layout",
    in_ci(
        [
            "parallel.pp=1",
            "parallel.pp=2 enable_encoder_dp=true",
            "parallel.cp=2",
            "parallel.tp=2 encoder_offload_interval=2",
            "train.pack_tokens=16",
            "train.compile=true",
        ],
        ["parallel.pp=1"],
    ),
)
def test_two_ranks_give_one_curve(job, staged, tmp_path, layout):
    runs.succeed_on_ranks(2, ["train", *job, *STAGED, *layout.split()])
    runs.assert_same_curve(tmp_path / "run", staged())


@pytest.mark.exhaustive
def test_several_sources_keep_their_order_and_captions(job, clips, held_out, tmp_path, monkeypatch):
    seen, encode = [], FeatureFeed._encode

    def spy(feed, loaded):
        seen.append((loaded.name, loaded.caption, loaded.seed))
        return encode(feed, loaded)

    monkeypatch.setattr(FeatureFeed, "_encode", spy)
    sources = [{"path": str(clips), "weight": 1}, {"path": str(held_out), "weight": 2}]
    job += [f"data.path={json.dumps(sources)}", "data.window=all", "train.steps=5"]
    mm.train(job, STAGES)
    mm.train(job, f"train.output_dir={tmp_path / 'plain'}")
    assert len(seen) == 20 and seen[:10] == seen[10:]


def test_every_bucket_shows_the_same_picture_and_caption_in_a_stage(job, tmp_path, monkeypatch):
    folder = tmp_path / "mixed"
    for name, size in (("wide", (64, 128)), ("tall", (128, 64))):
        media.encode(folder / f"{name}.mp4", draw=lambda time, size=size: media.scene(time, *size))
        (folder / f"{name}.txt").write_text(name)
    media.write_stills(folder, 1)
    seen, encode = set(), FeatureFeed._encode

    def spy(feed, loaded):
        media.assert_shows_scene(loaded.video / 127.5 - 1, colour_slack=12)
        seen.add((loaded.caption, *loaded.video.shape[1:]))
        return encode(feed, loaded)

    monkeypatch.setattr(FeatureFeed, "_encode", spy)
    data = [f"data.path={folder}", "data.buckets=[[9,64,128],[9,128,64],[1,64,64]]"]
    data += ["data.caption_dropout=0", "data.stages=[{until: 1, frames: 5, height: 16, width: 32}]"]
    mm.train(job, data, "train.global_batch_size=3", "train.steps=2")
    assert seen == {
        *(("wide", 5, 16, 32), ("tall", 5, 32, 16), ("still 0", 1, 16, 16)),
        *(("wide", 9, 64, 128), ("tall", 9, 128, 64), ("still 0", 1, 64, 64)),
    }


@pytest.mark.parametrize("name", in_ci(FLOW_MODELS, ["minimax_h3"]))
def test_conditions_and_sound_are_as_in_a_run_at_that_size(name, saved, conditioned, tmp_path):
    model = models.every()[name]
    job = [*model.job(saved(name), conditioned), "data.skip_stills=true", "train.steps=2"]
    frames, height, width = model.shape
    large = (frames, 2 * height, 2 * width)
    diffusion = mm.load_config(job).diffusion
    # LTX's shift follows the tokens by itself.
    shift = (
        diffusion.shift if diffusion.timesteps == "shifted_logit_normal" else diffusion.shift / 2
    )
    alone = mm.train(job, f"diffusion.shift={shift}", f"train.output_dir={tmp_path / 'alone'}")
    stages = ["data.stages=[{until: 2, scale: 0.5}]", "train.steps=3", "encode_once=true"]
    run = mm.train(job, at_size(large), stages, f"train.output_dir={tmp_path / 'run'}")
    np.testing.assert_allclose(runs.curve(run)[:2], runs.curve(alone), rtol=1e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", families.CASES, ids=str)
def test_every_family_trains_and_previews(case, job, saved):
    settings = [*job, *case.settings(saved(case.model)), "preview.batch=1", "preview.steps=1"]
    settings += ["preview.every=1", "train.steps=2", "data.stages=[{until: 1, scale: 0.5}]"]
    run = mm.train(settings)
    assert np.isfinite(runs.curve(run)).all() and list(sizes(run)) == [1, 2]


def test_both_clips_of_a_pair_have_the_stages_size_and_noise(job, clips, tmp_path, monkeypatch):
    seen, add_noise = [], SoraRecipe.add_noise

    def spy(recipe, samples):
        batch = add_noise(recipe, samples)
        seen.append((len(batch.inputs.timesteps.unique()), *batch.inputs.latents.shape))
        return batch

    monkeypatch.setattr(SoraRecipe, "add_noise", spy)
    pairs = [f"data.path={media.write_pairs(tmp_path / 'pairs.csv', clips)}", *pipelines.DPO]
    stages = ["data.stages=[{until: 1, scale: 0.5}]", "train.global_batch_size=1", "train.steps=2"]
    mm.train(job, pairs, stages)
    assert seen == [(1, 2, 4, 2, 2, 4), (1, 2, 4, 2, 4, 6)]


def test_previews_have_the_runs_own_size(job, monkeypatch):
    shapes, preview = set(), SoraRecipe.preview

    def spy(recipe, step):
        panels = preview(recipe, step)
        shapes.update(clip.shape for panel in panels for row in panel.rows for _, clip in row)
        return panels

    monkeypatch.setattr(SoraRecipe, "preview", spy)
    mm.train(
        job, STAGES, "train.steps=1", "preview.prompts=a", "preview.batch=1", "preview.steps=1"
    )
    assert shapes == {(5, 32, 48, 3)}


def test_check_and_plan_name_the_stages(job, capsys):
    assert main(["check", *job, *STAGED]) == 0
    assert "Stage 2: steps 2 to 3 at 5x16x32.\nStage 3: steps 4 to 5" in capsys.readouterr().out

    def plan(*settings):
        assert main(["plan", *job, *settings, "--memory-gb", "8", "--devices", "1", "--json"]) == 0
        return json.loads(capsys.readouterr().out)[0]

    planned, small, whole = plan(*STAGED), plan(*at_size((5, 16, 32))), plan()
    assert planned["phases"]["step"] == whole["phases"]["step"]
    seconds = {stage["last_step"]: stage["step_seconds"] for stage in planned["stages"]}
    assert seconds[1] < seconds[3] == small["step_seconds"] < seconds[5] == whole["step_seconds"]


def test_a_student_does_not_take_its_teachers_stages(job, staged):
    student = [*job[1:], "recipe=distill", f"distill.teacher={staged('train.steps=1')}"]
    assert not mm.load_config(student).data.stages
    with pytest.raises(mm.UserError, match=r"recipe=distill does not work with data\.stages"):
        mm.load_config(student, STAGES)


def test_a_config_with_stages_samples_below_their_size(wan, tmp_path):
    config = {"from_pretrained": str(wan), "data": {"stages": [{"until": 9, "height": 64}]}}
    (path := tmp_path / "job.json").write_text(json.dumps(config))
    assert mm.load(path, *at_size((1, 16, 16))).config.data.shapes == [(1, 16, 16)]
