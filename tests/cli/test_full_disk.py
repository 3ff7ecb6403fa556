"""Every command under `ulimit -f`: one true error, and nothing lost."""

import resource
from contextlib import contextmanager

import numpy as np
import pytest

import mm
from mm.cli import main
from mm.training.logs import boards
from tests.support import runs

pytestmark = pytest.mark.slow

SAMPLE = ["--prompt", "a", "--steps", "1", "--frames", "5", "--height", "32", "--width", "32"]


@contextmanager
def files_up_to(size):
    """Python ignores the signal, so writes fail as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def limited(size, *words):
    with files_up_to(size):
        return main([str(word) for word in words])


@pytest.mark.parametrize("size", [0, 1500])
@pytest.mark.parametrize("name", ["train", "encode", "sample", "export", "demo", "check"])
def test_a_command_gives_one_error_and_leaves_no_half_file(job, wan, tmp_path, capsys, name, size):
    out = tmp_path / "out"
    words = {
        "train": lambda: [*job, f"train.output_dir={out}"],
        "encode": lambda: [*job, f"data.cache_dir={out}"],
        "sample": lambda: [wan, *SAMPLE, "--output", out / "a.mp4"],
        "export": lambda: [mm.train(job, "train.steps=1"), "--output", out],
        "demo": lambda: ["--output", out],
        "check": lambda: [*job, "--sheet", out / "sheet.png"],
    }[name]()
    status, said = limited(size, name, *words), capsys.readouterr().err
    assert said.count("File too large") == 1 and said.count("mm: error") == (status == 2), said
    assert status == 2 or name == "check"  # its report is of use without the sheet
    assert not any(tmp_path.rglob("*.partial"))


def test_the_latents_outlive_a_video_that_finds_no_room(wan, tmp_path, capsys):
    words, path = ["sample", wan, *SAMPLE, "--output"], tmp_path / "a.npy"
    assert limited(4000, *words, path) == 2
    assert f"--latents {(kept := tmp_path / 'a.latents.safetensors')}" in capsys.readouterr().err
    assert main(["sample", str(wan), "--latents", str(kept), "--output", str(path)]) == 0
    assert main([*map(str, words), str(tmp_path / "b.npy")]) == 0
    np.testing.assert_array_equal(np.load(path), np.load(tmp_path / "b.npy"))


def test_the_profiler_claims_no_trace_that_it_did_not_write(job, capsys):
    words = ["train", *job, "lora.rank=1", "train.steps=1", "logging.profile_step=1"]
    assert limited(900_000, *words) == 0
    said = capsys.readouterr().err
    assert "trace is not saved" in said and "Wrote the trace" not in said


@pytest.mark.parametrize("method", ["__init__", "scalars", "preview", "close"])
def test_a_failing_dashboard_never_stops_training(job, monkeypatch, caplog, method):
    def fail(*arguments):
        raise RuntimeError("it broke")

    monkeypatch.setattr(boards.TensorBoard, method, fail)
    more = ["logging.tensorboard=true", "preview.batch=1", "preview.steps=1", "train.steps=2"]
    assert len(runs.metrics(mm.train(job, more))) == 2
    assert caplog.text.count("TensorBoard failed") == 1
