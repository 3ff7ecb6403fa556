import json
import math
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mm
from mm.common.seeding import derive
from mm.config.schema import TrainConfig
from mm.data.order import order_of
from mm.data.scanning import scan
from mm.encoders.frozen import Encoders
from mm.optim.schedule import learning_rate
from mm.recipes.sora import SoraRecipe
from mm.weights import tensors
from tests.support import media, runs


def saved_weights(run, job):
    model = mm.SoRAModel(mm.load_config(job))
    tensors.read(max((run / "checkpoints").glob("step-*")), model.sharded_state_dict())
    return model.state_dict()


def test_the_loop_equals_a_plain_torch_loop(job):
    job += ["train.warmup_steps=2", "train.max_grad_norm=0.5", "data.caption_dropout=0"]
    run, config = mm.train(job), mm.load_config(job)
    model, dataset = mm.SoRAModel(config), scan(config.data)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.01)
    for line in runs.metrics(run):
        batch = []
        for sample in order_of(dataset, 2, seed=0).samples(line["step"]):
            file, (caption,) = dataset[sample.clip]
            clip = mm.data.read_clip(file.path, frames=5, height=32, width=48, fps=8)
            batch.append(model.encode(clip, caption, derive(0, sample.step, sample.position)))
        loss = model.compute_loss(model(batch))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.param_groups[0]["lr"] = 1e-3 * min(1, line["step"] / 2)
        optimizer.step()
        optimizer.zero_grad()
        assert norm > 0.5
        assert [line["loss"], line["grad_norm"]] == pytest.approx([loss.item(), norm.item()], 1e-5)
    torch.testing.assert_close(saved_weights(run, job), model.state_dict(), atol=2e-5, rtol=0)


def test_the_run_folder_has_its_documented_contents(job):
    run = mm.train(job, "checkpoint.every=1", "checkpoint.keep=2", "logging.tensorboard=true")
    lines = runs.metrics(run)
    assert [line["step"] for line in lines] == [1, 2, 3, 4]
    keys = {"step", "loss", "grad_norm", "lr", "step_seconds", "samples_per_second", "tflops"}
    assert all(set(line) == keys and min(line.values()) > 0 for line in lines)
    assert sorted(p.name for p in (run / "checkpoints").iterdir()) == ["step-000003", "step-000004"]
    assert json.loads((run / "config.json").read_text())["train"]["precision"] == "fp32"
    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx([line["loss"] for line in lines])


@pytest.mark.parametrize(
    "change", ["train.micro_batch_size=2", "train.recompute=full", "data.workers=0"]
)
@pytest.mark.slow
def test_speed_settings_do_not_change_the_curve(job, tmp_path, change):
    other = mm.train(job, change, f"train.output_dir={tmp_path}/other")
    runs.assert_same_curve(other, mm.train(job), 1e-5)


def test_schedules_follow_their_closed_forms():
    def rates(**settings):
        config = TrainConfig(lr=1, warmup_steps=2, **{"steps": 6} | settings)
        return [learning_rate(config, step) for step in range(1, 7)]

    assert rates() == rates(steps=1000) == [0.5, 1, 1, 1, 1, 1]
    assert rates(schedule="linear") == [0.5, 1, 1, 0.75, 0.5, 0.25]
    cosine = rates(schedule="cosine", decay_steps=4, min_lr=0.2)
    assert cosine == pytest.approx([0.5, 1, 1, 0.6, 0.2, 0.2])


def poison(monkeypatch, which, steps):
    """Make the loss, or only one gradient, non-finite in these steps of two micro-batches."""
    compute, calls = SoraRecipe.loss, iter(range(2, 1000))

    def poisoned(self, prediction, batch):
        loss = compute(self, prediction, batch)
        if next(calls) // 2 not in steps:
            return loss
        weight = self.network.stages[0].proj_out.bias[0]
        return loss + (math.inf if which == "loss" else (weight - weight.detach()).sqrt())

    monkeypatch.setattr(SoraRecipe, "loss", poisoned)


@pytest.mark.parametrize("which", ["loss", "gradient"])
def test_a_non_finite_step_never_reaches_the_weights(job, monkeypatch, which):
    run = mm.train(job, "train.steps=2")
    poison(monkeypatch, which, {1})
    mm.train(job, "checkpoint.every=1")
    stored = saved_weights(run, job).keys()
    before, after = (runs.stored_many(run, stored, step) for step in (2, 3))
    torch.testing.assert_close(after, before, atol=0, rtol=0)
    assert runs.metrics(run)[2]["loss" if which == "loss" else "grad_norm"] is None
    assert math.isfinite(runs.metrics(run)[3]["loss"])


def test_several_non_finite_steps_stop_the_run_with_the_clips(job, monkeypatch):
    poison(monkeypatch, "loss", {1, 3, 4, 5})
    with pytest.raises(mm.UserError, match=r"3 steps in a row, up to step 5.*clip\d.mp4"):
        mm.train(job, "train.steps=8")


@pytest.mark.parametrize(("share", "low", "high"), [(0, 0, 0), (0.5, 10, 22), (1, 32, 32)])
@pytest.mark.slow
def test_caption_dropout_encodes_the_empty_caption(job, monkeypatch, share, low, high):
    encode, seen = Encoders.encode_caption, []
    monkeypatch.setattr(
        Encoders, "encode_caption", lambda s, c, p: seen.append(c) or encode(s, c, p)
    )
    mm.train(job, f"data.caption_dropout={share}", "train.global_batch_size=16", "train.steps=2")
    assert len(seen) == 32 and low <= seen.count("") <= high


def test_images_and_videos_train_together(job, clips, tmp_path, caplog):
    folder = shutil.copytree(clips, tmp_path / "mixed")
    Image.fromarray(media.scene(0)).save(folder / "still.png")
    (folder / "still.txt").write_text("a still")
    with caplog.at_level("INFO", "mm"):
        run = mm.train(job, f"data.path={folder}", "train.micro_batch_size=2")
    assert "6 at 5x32x48, 1 at 1x32x48" in caplog.text
    assert np.isfinite(runs.curve(run)).all()


def test_a_clip_that_fails_late_is_replaced_and_named(job, clips, tmp_path, caplog):
    folder = shutil.copytree(clips, tmp_path / "clips")
    media.damage(folder / "clip2.mp4")
    with caplog.at_level("INFO", "mm"):
        run = mm.train(job, f"data.path={folder}")
    assert "6 usable" in caplog.text and "1 clip(s) skipped" in caplog.text
    assert f"Skipping {folder}/clip2.mp4" in caplog.text
    assert np.isfinite(runs.curve(run)).all()
    strict = [f"data.path={folder}", "data.on_error=fail", f"train.output_dir={tmp_path}/strict"]
    with pytest.raises(mm.UserError, match="clip2.mp4"):
        mm.train(job, strict)


def test_training_stops_when_most_clips_turn_out_unreadable(job, clips, tmp_path):
    folder = shutil.copytree(clips, tmp_path / "clips")
    for index in range(4):
        media.damage(folder / f"clip{index}.mp4")
    with pytest.raises(mm.UserError, match="Most of the data is unusable: 4 of 6"):
        mm.train(job, f"data.path={folder}")
