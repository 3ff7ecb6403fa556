"""EMA, validation, the best checkpoints and previews."""

import json
import shutil

import av
import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mm
from mm.cli import main
from mm.common.seeding import derive
from mm.encoders.frozen import Encoders
from mm.media.writing import as_bytes
from mm.recipes.sora import SoraRecipe
from mm.training import monitor as watch
from tests.support import families, media, runs

WEIGHT = "predictor.proj_out.weight"
PREVIEW = ["preview.every=2", "preview.steps=2", 'preview.prompts=["a cat", "<b>a</b> *dog*"]']
STORED = ["load_video_features=true", "load_text_features=true"]


@pytest.fixture
def validation(held_out):
    return [f"validation.path={held_out}", "validation.every=2"]


@pytest.fixture
def panels(monkeypatch):
    """What was shown, by file name, before it was scaled and compressed."""
    seen, write = {}, watch.write_panel

    def noted(panel, ledger, stem, fps):
        seen[f"{stem.name}-{panel.name}"] = panel
        return write(panel, ledger, stem, fps)

    monkeypatch.setattr(watch, "write_panel", noted)
    return seen


def test_watching_does_not_change_the_losses(job, validation, tmp_path):
    everything = [*PREVIEW, *validation, "ema.decay=0.5", "preview.ema=true", "validation.ema=true"]
    watched = mm.train(job, everything, f"train.output_dir={tmp_path}/watched")
    runs.assert_same_curve(watched, mm.train(job), 0)
    assert ["val_loss" in line for line in runs.metrics(watched)] == [False, True, False, True]


def test_ema_follows_its_closed_form_across_a_resume(job):
    settings = ["ema.decay=0.75", "checkpoint.every=1", "checkpoint.keep=0"]
    mm.train(job, settings, "train.steps=2")
    run = mm.train(job, settings)
    shares = {step: 0.75 ** (4 - step) for step in range(1, 5)}
    total = sum(share * runs.stored(run, WEIGHT, step) for step, share in shares.items())
    expected = total / sum(shares.values())
    torch.testing.assert_close(runs.stored(run, f"ema.{WEIGHT}"), expected, atol=1e-6, rtol=0)


def test_ema_can_start_in_the_middle_of_a_run(job):
    run = mm.train(job, "train.steps=2")
    with pytest.raises(mm.UserError, match="no EMA weights"):
        mm.load(run, ema=True)
    mm.train(job, "ema.decay=0.5", "checkpoint.every=1")
    mean = (runs.stored(run, WEIGHT, 3) + 2 * runs.stored(run, WEIGHT, 4)) / 3
    torch.testing.assert_close(runs.stored(run, f"ema.{WEIGHT}"), mean)


@pytest.mark.parametrize("more", [[], ["lora.rank=2"]], ids=["full", "lora"])
def test_ema_weights_sample_and_export(job, tmp_path, more):
    run = mm.train(job, "ema.decay=0.5", "train.lr=1e-2", more)
    averaged = families.our_frames(run, "t2v", tmp_path, "a", "--ema")
    assert np.abs(averaged - families.our_frames(run, "t2v", tmp_path, "a")).max() > 1e-3
    assert main(["export", str(run), "--ema", "--merge", "--output", f"{tmp_path}/out"]) == 0
    theirs = families.their_frames(families.open_pipeline(tmp_path / "out", "t2v"), "a")
    np.testing.assert_allclose(theirs, averaged, atol=2e-4, rtol=0)


def test_val_loss_is_the_mean_over_fixed_noise(job, validation, held_out):
    run = mm.train(job, validation, "train.lr=0", "train.seed=5")
    model, losses = mm.SoRAModel(mm.load_config(job)), []
    for position, path in enumerate(sorted(held_out.glob("*.mp4"))):
        clip = mm.data.read_clip(path, frames=5, height=32, width=48, fps=8)
        for draw in range(2):
            seed = derive(derive(0, 0, position), draw)
            sample = model.encode(clip, path.with_suffix(".txt").read_text(), seed)
            losses.append(model.compute_loss(model([sample])).item())
    assert runs.val_losses(run) == pytest.approx([np.mean(losses)] * 2, 1e-5)


def test_a_run_under_way_refuses_a_new_overlap(job, validation, held_out, clips, tmp_path):
    mm.train(job, validation, "train.steps=1")
    leaky = shutil.copytree(held_out, tmp_path / "leaky")
    shutil.copy(clips / "clip1.mp4", leaky / "renamed.mp4")
    (leaky / "renamed.txt").write_text("other words")
    with pytest.raises(mm.UserError, match="has trained on 1 clip.*clip1.mp4.*on_overlap=keep"):
        mm.train(job, f"validation.path={leaky}", "train.steps=2")


def test_the_best_checkpoints_stay_beside_the_latest(job, validation, monkeypatch):
    losses = iter([5.0, 2.0, 4.0, float("nan"), 1.0, 3.0, 6.0])
    monkeypatch.setattr(SoraRecipe, "validate", lambda _: {"val_loss": next(losses)})
    settings = [*validation, "validation.every=1", "checkpoint.keep=1", "checkpoint.keep_best=2"]
    mm.train(job, settings, "train.steps=4")
    folder = mm.train(job, settings, "train.steps=7") / "checkpoints"
    names = sorted(path.name for path in folder.iterdir())
    assert names == ["best", "step-000002", "step-000005", "step-000007"]
    assert (folder / "best").resolve().name == "step-000005"
    assert mm.load(folder / "best").generate("a", steps=1).shape == (5, 32, 48, 3)


@pytest.mark.parametrize("ema", [False, True])
def test_previews_are_what_mm_sample_gives(job, clips, panels, ema):
    settings = ["ema.decay=0.5", f"preview.ema={ema}", "train.lr=1e-2", "data.caption_dropout=1"]
    pipeline = mm.load(mm.train(job, PREVIEW, settings), ema=ema)
    for name in ("prompts", "batch"):
        panel = panels[f"step-000004-{name}"]
        for seed, (row, caption) in enumerate(zip(panel.rows, panel.captions, strict=True)):
            expected = as_bytes(pipeline.generate(caption, steps=2, seed=seed))
            np.testing.assert_allclose(row[0][1], expected.astype(int), atol=1)
    path = clips / f"clip{caption.split()[1]}.mp4"
    truth = mm.data.read_clip(path, frames=5, height=32, width=48, fps=8).permute(1, 2, 3, 0)
    np.testing.assert_allclose(dict(row)["ground truth"], (truth + 1) * 127.5, atol=0.01)


@pytest.mark.slow
def test_previews_reach_the_folder_and_tensorboard_with_prompts_encoded_once(job, monkeypatch):
    encode, seen = Encoders.encode_caption, []
    monkeypatch.setattr(
        Encoders, "encode_caption", lambda s, c, p: seen.append(c) or encode(s, c, p)
    )
    run = mm.train(job, PREVIEW, "logging.tensorboard=true")
    assert seen.count("a cat") == 1
    assert {path.name for path in (run / "previews").iterdir()} == {
        f"step-00000{step}-{name}.{suffix}"
        for step in (0, 2, 4)
        for name in ("prompts", "batch")
        for suffix in ("mp4", "png", "json")
    }
    stem = run / "previews/step-000002-prompts"
    assert json.loads(stem.with_suffix(".json").read_text())["captions"][1] == "<b>a</b> *dog*"
    with (
        av.open(str(stem.with_suffix(".mp4"))) as video,
        Image.open(stem.with_suffix(".png")) as sheet,
    ):
        assert len(list(video.decode(video=0))) == 5 and sheet.n_frames == 1
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [image.step for image in events.Images("batch/video")] == [0, 2, 4]
    text = events.Tensors("prompts/captions/text_summary")[0].tensor_proto.string_val[0]
    assert text == b"<pre>a cat\n&lt;b&gt;a&lt;/b&gt; *dog*</pre>"


@pytest.mark.parametrize("prompts_stored", [True, False])
@pytest.mark.slow
def test_a_run_from_the_store_previews_and_validates(
    job, validation, tmp_path, panels, prompts_stored
):
    online = mm.train(job, validation, PREVIEW, f"train.output_dir={tmp_path}/online")
    expected, store = panels["step-000004-prompts"].rows, f"data.cache_dir={tmp_path}/store"
    assert main(["encode", *job, *validation, store, *(PREVIEW if prompts_stored else [])]) == 0
    run = mm.train(job, validation, PREVIEW, STORED, store)
    assert runs.val_losses(run) == pytest.approx(runs.val_losses(online), 1e-5)
    np.testing.assert_allclose(
        panels["step-000004-prompts"].rows[1][0][1], expected[1][0][1].astype(int), atol=1
    )


@pytest.mark.parametrize(
    ("case", "more"),
    [
        ("wan-i2v i2v", []),
        ("ltx i2v", []),
        ("a14b t2v", ["predictor.expert=low", "lora.rank=2"]),
        ("cogvideox-1.5 t2v", []),
        ("hunyuan t2v", []),
    ],
)
@pytest.mark.slow
def test_other_families_preview_and_validate(job, saved, validation, panels, case, more):
    case = families.Case(*case.split())
    run = mm.train(
        job, case.settings(saved(case.model)), PREVIEW, validation, "train.steps=1", more
    )
    (_, sample), (_, truth) = panels["step-000001-batch"].rows[0]
    assert sample.shape == truth.shape and np.isfinite(runs.val_losses(run)).all()
    if case.task == "t2v":
        expected = as_bytes(mm.load(run).generate("a cat", steps=2)).astype(int)
        np.testing.assert_allclose(panels["step-000001-prompts"].rows[0][0][1], expected, atol=1)


def test_a_damaged_validation_clip_is_named_and_left_out(job, held_out, tmp_path, caplog):
    folder = shutil.copytree(held_out, tmp_path / "held")
    media.damage(folder / "held2.mp4")
    first = mm.train(job, f"validation.path={folder}", "train.steps=1")
    assert "held2.mp4" in caplog.text
    (folder / "held2.mp4").unlink()
    second = mm.train(
        job, f"validation.path={folder}", "train.steps=1", f"train.output_dir={tmp_path}/b"
    )
    assert runs.val_losses(first) == runs.val_losses(second)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("checkpoint.keep_best=true", "needs validation.path"),
        ("validation.every=5", "validation.path is missing"),
        ("preview.ema=true", "needs ema.decay"),
        ("validation.path=/no/such/folder", "validation.path"),
        ("logging.mirror=nosuch://bucket", "logging.mirror"),
        ("vae.kl_weight=1", "no effect with recipe=sora"),
        ("recipe=gan", "package.module:Class"),
    ],
)
def test_mistakes_are_named(job, setting, message):
    with pytest.raises(mm.UserError, match=message):
        mm.train(job, setting)
