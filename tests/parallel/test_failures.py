import os
import signal
import sys
from pathlib import Path

import pytest

import mm
from tests.support import runs

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]


@pytest.fixture
def running(job, tmp_path):
    """A pipeline job in full flight, and the ids of the two workers that it started."""
    command = runs.torchrun(2, "pretrain_sora.py", *job, "parallel.pp=2", "train.steps=100000")
    process = runs.start(command, tmp_path / "log")
    try:
        runs.wait_until(lambda: runs.lines_written(tmp_path / "run") >= 2, process)
        lists = Path(f"/proc/{process.pid}/task").glob("*/children")
        yield process, [int(pid) for file in lists for pid in file.read_text().split()]
    finally:
        process.terminate()
        process.wait()


@pytest.mark.exhaustive
def test_a_dead_rank_ends_the_job(running, tmp_path):
    process, workers = running
    os.kill(workers[-1], signal.SIGKILL)
    assert process.wait(timeout=120) != 0
    assert "SIGKILL" in (tmp_path / "log").read_text()


def test_one_ranks_error_is_not_buried_by_the_others(job, tmp_path):
    job += ["encode_once=true", "data.caption_dropout=0", "data.workers=0"]
    run = mm.train(job, "train.steps=1")
    runs.flip_a_bit(next(run.glob("features/video/*/*")), -1)
    said = runs.finish(runs.torchrun(2, "pretrain_sora.py", *job, "train.steps=9"), expect=1)
    assert said.count("are damaged. Delete that file") == 1 and "by peer" not in said


def test_sigterm_to_one_rank_saves_on_all(running, job, tmp_path):
    process, workers = running
    os.kill(workers[-1], signal.SIGTERM)
    process.wait(timeout=120)
    done = runs.lines_written(tmp_path / "run")
    assert (tmp_path / f"run/checkpoints/step-{done:06d}").is_dir()
    more = f"train.steps={done + 1}"
    unbroken = mm.train(job, more, f"train.output_dir={tmp_path}/unbroken")
    runs.assert_same_curve(mm.train(job, more), unbroken)
