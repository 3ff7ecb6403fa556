import json
import sys

import av
import numpy as np
import pytest

from tests.support import runs


def test_help_imports_nothing_heavy():
    output = runs.finish([sys.executable, "-X", "importtime", "-m", "mm", "--help"])
    assert "sample" in output
    assert not any(f" {name}\n" in output for name in ("torch", "numpy", "pydantic"))


def test_the_help_of_train_lists_presets_and_keys_without_torch():
    output = runs.finish([sys.executable, "-X", "importtime", "-m", "mm", "train", "--help"])
    assert not any(f" {name}\n" in output for name in ("torch", "numpy"))
    words = " ".join(output.replace(",", " ").split())
    assert all(f" {path.stem} " in words for path in runs.ROOT.glob("model_configs/*.json"))
    assert "train.steps Optimizer steps. (default: 1000)" in words


def test_a_mistake_exits_2_without_a_traceback():
    output = runs.finish([*runs.MM, "train", "demo", "train.stpes=3"], expect=2)
    assert output.endswith("\nmm: error: Unknown key train.stpes. Did you mean train.steps?\n")
    assert "Traceback" not in output


@pytest.mark.slow
def test_the_two_scripts_train_on_real_footage_and_write_a_video(job, footage, tmp_path):
    settings = [f"data.path={footage}", "train.steps=40", "train.lr=3e-3", "ae.sample=false"]
    runs.finish(runs.torchrun(1, "pretrain_sora.py", *job, *settings))
    loss = runs.curve(tmp_path / "run")[:, 1]
    assert loss[-5:].mean() < 0.7 * loss[:5].mean()
    video = tmp_path / "out.mp4"
    script = [sys.executable, "inference_sora.py", tmp_path / "run"]
    runs.finish([*script, "--prompt", "cyclists", "--steps", 3, "--output", video])
    with av.open(str(video)) as container:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    assert frames.shape == (5, 32, 48, 3)


@pytest.mark.slow
@pytest.mark.xdist_group("installed")
def test_the_wheel_works_outside_the_checkout(site, clips, tmp_path):
    def outside(*command):
        return runs.finish(command, cwd=tmp_path, env=runs.importing_from(site))

    where = "from mm.config.sources import presets; print(presets()['demo'])"
    assert str(site) in outside(sys.executable, "-c", where)
    outside(site / "bin/mm", "train", "demo", f"data.path={clips}", "train.steps=2")
    outside(site / "bin/mm", "sample", "runs/default", "--prompt", "a", "--output", "a.npy")
    assert np.load(tmp_path / "a.npy").shape[1:] == (48, 64, 3)  # the clips' own size


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_gpu_script_has_a_dry_run(tmp_path):
    runs.finish(["ci/gpu.sh", "--dry-run", tmp_path], env={"PYTHON": sys.executable})
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["tests"]["tests"] > 0 == report["tests"]["failures"]
    ratios = [c["ratio"] for t in report["benchmark"]["trials"] for c in t["contenders"].values()]
    assert len(ratios) == 6 and min(ratios) > 0
    assert [target["measured"] > 0 for target in report["targets"].values()] == [True] * 5
    assert list(report["ltx2"]) == ["mm-eager", "diffusers-eager"]
    cases = report["one_card"]["cases"].values()
    assert len(cases) == 6 and all(case["peak_gb"] > 0 < case["planned_gb"] for case in cases)
    assert report["one_card"]["14b_slowdown"] > 0
