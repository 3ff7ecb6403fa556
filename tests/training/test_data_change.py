"""A run whose dataset changes between two jobs."""

import os
import shutil

import numpy as np
import pytest

import mm
from tests.support import media, pipelines, runs

pytestmark = pytest.mark.slow

CHANGES = {
    "with another caption": ("clip1.mp4", lambda d: (d / "clip1.txt").write_text("edited")),
    "removed": ("clip1.mp4", lambda d: (d / "clip1.mp4").unlink()),
    "added": ("new/a.mp4", lambda d: media.write_clip(d / "new/a.mp4", 50)),
    "replaced": (
        "clip1.mp4",
        lambda d: media.write_clip(d / "clip1.mp4", 77, caption="clip 1 drifts"),
    ),
}


@pytest.fixture
def data(job, clips, tmp_path):
    job.append(f"data.path={tmp_path}/data")
    return shutil.copytree(clips, tmp_path / "data")


@pytest.mark.parametrize("kind", CHANGES)
def test_a_change_is_named_and_can_be_accepted(job, data, kind):
    run, (name, change) = mm.train(job, "train.steps=2"), CHANGES[kind]
    before = runs.curve(run)
    change(data)
    with pytest.raises(mm.UserError, match=rf"1 {kind} \({name}\)\..*data.on_change=continue"):
        mm.train(job)
    mm.train(job, "data.on_change=continue", "train.steps=3", "train.lr=0")
    np.testing.assert_array_equal(runs.curve(run)[:2], before)
    assert runs.stored(run, "optimizer.step") == 3
    weights = [runs.stored(run, "predictor.proj_out.weight", step) for step in (2, 3)]
    assert weights[0].equal(weights[1])
    notes = [line.get("data_change") for line in runs.metrics(mm.train(job))]  # with no more asking
    assert notes == [None, None, {kind: {"count": 1, "clips": [name]}}, None]


def test_an_edit_that_keeps_the_size_and_the_time_is_noticed(job, data):
    mm.train(job, "train.steps=1")
    stat = (path := data / "clip0.txt").stat()
    path.write_text(path.read_text().upper())
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    with pytest.raises(mm.UserError, match="another caption"):
        mm.train(job)


@pytest.mark.parametrize("stored", ["false", "true"])
@pytest.mark.parametrize("harm", [media.damage, lambda path: path.write_bytes(b"")])
def test_a_clip_that_became_unreadable_is_skipped(job, data, caplog, harm, stored):
    job += [f"encode_once={stored}"]
    mm.train(job, "train.steps=1")
    harm(data / "clip1.mp4")
    mm.train(job, "train.steps=3")
    assert len(runs.metrics(mm.train(job, "train.steps=7"))) == 7
    assert "clip1.mp4" in caplog.text and "stand-in" in caplog.text
    with pytest.raises(mm.UserError, match="clip1.mp4"):
        mm.train(job, "train.steps=14", "data.on_error=fail")


@pytest.mark.parametrize("place", ["runs/a", "."])
@pytest.mark.parametrize("recipe", ["sora", "vae"])
def test_a_run_folder_inside_the_dataset_is_not_data(job, data, caplog, place, recipe):
    if recipe == "vae":  # it takes clips that have no caption
        job[:] = [*job[1:], *pipelines.VAE_JOB, *pipelines.TINY_VAE]
    job += [f"train.output_dir={data / place}", "preview.batch=1"]
    job += ["preview.steps=1"] * (recipe == "sora")
    mm.train(job, "train.steps=1")
    with caplog.at_level("INFO"):
        mm.train(job, "train.steps=2")
    assert "6 usable clips" in caplog.text and "0 skipped" in caplog.text


def test_the_new_order_is_the_same_on_every_layout(job, data, tmp_path):
    job += ["train.global_batch_size=4", "train.steps=6", "data.on_change=continue"]
    run = mm.train(job, "train.steps=2")
    layouts = {"sharded": [], "pipeline": ["parallel.pp=2"]}
    commands = {
        name: ["train", *job, *more, f"train.output_dir={shutil.copytree(run, tmp_path / name)}"]
        for name, more in layouts.items()
    }
    CHANGES["added"][1](data)
    (data / "clip2.mp4").write_bytes(b"")
    runs.launch_many(2, tmp_path / "launch", commands)
    mm.train(job)
    for name in layouts:
        runs.assert_same_curve(tmp_path / name, run)
