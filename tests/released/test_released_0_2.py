"""What 0.2.0 stored still opens, and its jobs still give their curves and samples."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import mm
from mm.encoders.frozen import Encoders
from tests.support import released_0_2 as released

PACKED = Path(__file__).with_name("4db8ebb")
CURVES = json.loads((PACKED / "curves.json").read_text())
# LTX-2's curves and samples were recorded again, with its authors' timesteps between picture and
# sound. Its stored runs took two steps without them, so they go on to curves of their own.
RESUMED_CURVES = CURVES | json.loads((PACKED / "resumed_curves.json").read_text())
_H3_DEFAULTS = ["diffusion.image_shift=null"]
OLD_DEFAULTS = {"h3": _H3_DEFAULTS, "h3-reference-lora": _H3_DEFAULTS}
every_run = pytest.mark.parametrize("name", CURVES)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return released.unpack(PACKED, tmp_path_factory.mktemp("released"))


@pytest.fixture(autouse=True)
def _released_plugins(tmp_path, monkeypatch):
    """The plug-ins that get imported are the release's copies, and not today's examples."""
    monkeypatch.chdir(shutil.copytree(PACKED / "plugins", tmp_path / "plugins"))
    monkeypatch.setattr(sys, "path", [str(tmp_path / "plugins"), *sys.path])
    names = [path.stem for path in (PACKED / "plugins").glob("*.py")]
    for name in names:
        monkeypatch.delitem(sys.modules, name, raising=False)
    yield
    for name in names:
        sys.modules.pop(name, None)


def assert_curve(run, curve):
    for line, expected in zip(released.losses(run), curve, strict=True):
        assert {key: line.get(key) for key in expected} == pytest.approx(expected, rel=1e-4, abs=0)


@every_run
@pytest.mark.slow
def test_a_run_resumes_to_its_curve(root, name, tmp_path, caplog):
    run = shutil.copytree(root / "runs" / name, tmp_path / "run")
    with caplog.at_level("INFO", "mm"):
        mm.train(released.RUNS[name].job(root), f"train.output_dir={run}")
    assert "Resuming from" in caplog.text and "changed settings" not in caplog.text
    assert_curve(run, RESUMED_CURVES[name])


@pytest.mark.parametrize("name", ["ltx2.3-lora", "small-dit"])
def test_a_run_resumes_from_its_own_config(root, name, tmp_path):
    run = shutil.copytree(root / "runs" / name, tmp_path / "run")
    mm.train(run / "config.json", released.RUNS[name].paths(root), "train.steps=4")
    assert_curve(run, RESUMED_CURVES[name])


@every_run
@pytest.mark.slow
def test_a_new_run_gives_the_curve_from_the_store_without_encoding(
    root, name, tmp_path, monkeypatch
):
    for method in ("encode_clip", "encode_image", "encode_audio", "encode_caption"):
        monkeypatch.delattr(Encoders, method)
    store = shutil.copytree(root / "store", tmp_path / "store")
    stored = [f"data.cache_dir={store}", "load_video_features=true", "load_text_features=true"]
    job = [*released.RUNS[name].job(root), *OLD_DEFAULTS.get(name, ())]
    assert_curve(mm.train(job, stored, f"train.output_dir={tmp_path}/run"), CURVES[name])


@every_run
def test_a_run_gives_its_sample(root, name):
    sample = released.RUNS[name].sample(root, root / "runs" / name)
    with np.load(root / f"samples/{name}.npz") as expected:
        assert set(sample) == set(expected)
        for kind, values in sample.items():
            np.testing.assert_allclose(values, expected[kind], atol=2e-4, rtol=0)


def test_preparing_again_keeps_the_clips_and_the_edit(root, tmp_path):
    for folder in ("footage", "prepared"):
        shutil.copytree(root / folder, tmp_path / folder)
    released.prepare(tmp_path)
    rows = released.prepared_rows(tmp_path)
    assert rows == released.prepared_rows(root)
    assert rows[0]["caption"] == released.EDITED_CAPTION
