import errno
import pickle
import shutil
import signal

import pytest
import torch
import torch.distributed.checkpoint as dcp

import mm
from mm.weights import tensors
from tests.support import media, pipelines, runs


def test_an_extended_run_equals_an_unbroken_one(job, unbroken):
    mm.train(job, "train.steps=2")
    runs.assert_same_curve(mm.train(job), unbroken(), 0)
    runs.assert_same_curve(mm.train(job), unbroken(), 0)  # and a finished one is left alone


def test_torch_reads_the_checkpoint_without_us(job):
    run = mm.train(job, "train.lr=0")
    state = {"predictor.proj_out.bias": torch.zeros(16), "optimizer.step": torch.zeros(())}
    dcp.load(state, checkpoint_id=run / "checkpoints/step-000004")
    assert torch.equal(state["predictor.proj_out.bias"], pipelines.wan_transformer().proj_out.bias)
    assert state["optimizer.step"] == 4


@pytest.mark.slow
def test_sigkill_at_any_moment_resumes_to_the_same_losses(job, unbroken, tmp_path):
    run, longer = tmp_path / "run", ["train.steps=40", "checkpoint.every=3", "checkpoint.keep=1"]

    def saving():
        return any((run / "checkpoints").glob(".*.partial/*"))

    moments = [
        lambda: runs.lines_written(run) >= 1,  # before the first checkpoint
        lambda: runs.lines_written(run) >= 8 and saving(),
        lambda: runs.lines_written(run) >= 17 and not saving(),
    ]
    for moment in moments:
        process = runs.start([*runs.MM, "train", *job, *longer], tmp_path / "log")
        try:
            runs.wait_until(moment, process)
        finally:
            process.kill()
        assert process.wait() == -signal.SIGKILL
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 99, "lo')
    runs.assert_same_curve(mm.train(job, longer), unbroken(*longer), 0)
    assert runs.checkpoints(run) == ["step-000040"]


@pytest.mark.slow
def test_sigterm_saves_and_a_second_job_is_refused_meanwhile(job, unbroken, tmp_path):
    run = tmp_path / "run"
    process = runs.start([*runs.MM, "train", *job, "train.steps=100000"], tmp_path / "log")
    try:
        runs.wait_until(lambda: runs.lines_written(run) >= 2, process)
        with pytest.raises(mm.UserError, match="Another job is training"):
            mm.train(job)
    finally:
        process.terminate()
    assert process.wait(120) == 128 + signal.SIGTERM
    done = runs.lines_written(run)
    assert runs.checkpoints(run) == [f"step-{done:06d}"]
    more = f"train.steps={done + 2}"
    runs.assert_same_curve(mm.train(job, more), unbroken(more), 0)


@pytest.mark.parametrize("every", [0, 1], ids=["final", "background"])
def test_a_full_disk_keeps_the_last_good_checkpoint(job, unbroken, monkeypatch, every):
    run = mm.train(job, "train.steps=2")

    def full(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", full)
        with pytest.raises(mm.UserError, match="No space left.*step-000002 is intact"):
            mm.train(job, f"checkpoint.every={every}", "checkpoint.keep=1")
    assert runs.checkpoints(run) == ["step-000002"]
    runs.assert_same_curve(mm.train(job), unbroken(), 0)


def test_another_model_is_refused(job, tmp_path):
    mm.train(job, "train.steps=1")
    with pytest.raises(mm.UserError, match="different model: diffusion.shift was 3.0 and is now 5"):
        mm.train(job, "diffusion.shift=5")
    other = pipelines.save_wan(tmp_path / "other", seed=1)
    with pytest.raises(mm.UserError, match="different model.*changed for predictor"):
        mm.train(job, f"from_pretrained={other}")


@pytest.mark.parametrize(
    "change",
    [
        lambda folder: (folder / "clip1.txt").write_text("edited"),
        lambda folder: (folder / "clip1.mp4").unlink(),
        lambda folder: media.write_clip(folder / "clip1.mp4", 77, caption="clip 1 drifts"),
    ],
)
def test_a_moved_dataset_resumes_and_a_changed_one_is_refused(job, wan, clips, tmp_path, change):
    mm.train(job, "train.steps=1")
    moved = shutil.copytree(clips, tmp_path / "moved")
    job += [f"data.path={moved}", f"from_pretrained={shutil.copytree(wan, tmp_path / 'wan')}"]
    assert len(runs.metrics(mm.train(job, "train.steps=2"))) == 2
    change(moved)
    with pytest.raises(mm.UserError, match="different dataset"):
        mm.train(job)


def test_somebody_elses_config_is_not_overwritten(job, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(mm.UserError, match="is not a run"):
        mm.train(job, f"train.output_dir={tmp_path}")
    assert (tmp_path / "config.json").read_text() == "{}"


def test_no_code_runs_from_a_checkpoints_index(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (tmp_path / ".metadata").write_bytes(pickle.dumps(Touch()))
    with pytest.raises(mm.UserError, match="not allowed"):
        tensors.read(tmp_path, {})
    assert not (tmp_path / "ran").exists()
