"""What a release stored still opens, and its jobs still give their curves.

The folders beside this file were written by the commits that they are named after.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import mm
from mm.cli import main
from mm.encoders.frozen import Encoders
from tests.support import released, runs

ROOT = Path(__file__).with_name("b5a4d8d")
CURVES = json.loads((ROOT / "curves.json").read_text())
BASE = f"from_pretrained={ROOT}/models/wan"


def assert_released_curve(run, name):
    np.testing.assert_allclose(runs.curve(run), CURVES[name], rtol=1e-4, atol=0)


def assert_released_video(model, name):
    video = model.generate("a cat", **released.VIDEO)
    np.testing.assert_allclose(video, np.load(ROOT / f"{name}.npy"), atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", [name for name in CURVES if name not in released.RUNS])
@pytest.mark.slow
def test_a_job_gives_its_released_curve(name, tmp_path):
    job = released.jobs(ROOT, tmp_path)[name]
    if name.startswith("ltx"):  # its default was a wrong result
        job = [*job, "diffusion.timesteps=logit_normal"]
    assert_released_curve(mm.train(job, f"train.output_dir={tmp_path}/run"), name)


def test_a_released_run_goes_on_without_the_files_that_its_manifest_names(tmp_path):
    run, clips = (shutil.copytree(ROOT / name, tmp_path / name) for name in ("lora", "clips"))
    rows = [f"{text.stem}.mp4,{text.read_text()},gone.png" for text in sorted(clips.glob("*.txt"))]
    (clips / "m.csv").write_text("\n".join(["video,caption,mask_path", *rows]))
    job = released.wan_job(ROOT, *released.RUNS["lora"], f"data.path={clips}/m.csv")
    for steps in (3, 4):
        mm.train(job, f"train.output_dir={run}", f"train.steps={steps}")
    assert_released_curve(run, "lora")


@pytest.mark.parametrize("name", released.RUNS)
@pytest.mark.parametrize("given", ["command", "config.json"])
def test_a_released_run_resumes(name, given, tmp_path, caplog):
    run = shutil.copytree(ROOT / name, tmp_path / "run")
    job = released.wan_job(ROOT, *released.RUNS[name])
    if given == "config.json":
        job = [run / given, BASE, f"data.path={ROOT}/clips", "train.steps=4"]
    with caplog.at_level("INFO", "mm"):
        mm.train(job, f"train.output_dir={run}")
    assert "Resuming from" in caplog.text and "changed settings" not in caplog.text
    assert_released_curve(run, name)


@pytest.mark.parametrize("name", released.RUNS)
def test_a_released_run_samples_and_exports(name, tmp_path):
    ema = name == "ema"
    assert_released_video(mm.load(ROOT / name, BASE, ema=ema), name)
    flag = "--ema" if ema else "--merge"
    assert main(["export", str(ROOT / name), BASE, flag, "--output", f"{tmp_path}/out"]) == 0
    assert_released_video(mm.load(tmp_path / "out"), name)


@pytest.mark.parametrize("form", ["diffusers", "comfyui"])
def test_a_released_export_loads(form):
    assert_released_video(mm.load(ROOT / "models/wan", lora=ROOT / form), "lora")


def test_a_released_store_trains_without_encoding(tmp_path, monkeypatch):
    for method in ("encode_clip", "encode_caption"):
        monkeypatch.delattr(Encoders, method)
    store = shutil.copytree(ROOT / "store", tmp_path / "store")
    job = released.wan_job(ROOT, *released.STORED, f"data.cache_dir={store}")
    assert main(["encode", *job]) == 0
    assert_released_curve(mm.train(job, f"train.output_dir={tmp_path}/run"), "wan-t2v")
