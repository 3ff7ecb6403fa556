"""LPIPS with its real heads. VGG-16 has seeded weights here, since the real one is 550 MB."""

import sys
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import mm
from mm.recipes.vae.losses import Perceptual
from tests.support import downloads, pipelines, runs

CONVOLUTIONS = {0: 64, 2: 64, 5: 128, 7: 128, 10: 256, 12: 256, 14: 256}
CONVOLUTIONS |= dict.fromkeys((17, 19, 21, 24, 26, 28), 512)
# The lpips package, 0.1.4, gave these with `seeded_vgg`: one for each frame of `seeded_clips`.
DISTANCES = [[0.00784434, 0.00794377], [0.06768187, 0.06702404]]
GRADIENT_NORM = 0.00310703


def seeded_vgg():
    random, channels, weights = np.random.RandomState(0), 3, {}
    for index, width in CONVOLUTIONS.items():
        weight = random.uniform(-1, 1, (width, channels, 3, 3)) * (6 / (9 * channels)) ** 0.5
        weights[f"features.{index}.weight"] = torch.tensor(weight).float()
        weights[f"features.{index}.bias"] = torch.tensor(random.uniform(-0.1, 0.1, width)).float()
        channels = width
    return weights


def seeded_clips():
    """Two clips [2, 3, 2, 32, 48], and the same with a little and with much noise."""
    values = np.random.RandomState(1).uniform(-1, 1, (2, 2, 3, 2, 32, 48))
    originals, noise = torch.tensor(values).float()
    return originals + noise * torch.tensor([0.2, 1.0]).view(2, 1, 1, 1, 1), originals


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Of the package's code, only an empty file is written, so none of it can run."""
    root = tmp_path_factory.mktemp("lpips")
    with zipfile.ZipFile(downloads.wheel("lpips==0.1.4", root)) as archive:
        archive.extract("lpips/weights/v0.1/vgg.pth", root / "site")
    (root / "site/lpips/__init__.py").touch()
    (root / "vgg").mkdir()
    save_file(seeded_vgg(), root / "vgg/model.safetensors")
    return root


@pytest.fixture
def vgg(folders, monkeypatch):
    monkeypatch.syspath_prepend(folders / "site")
    return folders / "vgg"


@pytest.fixture
def job(clips, tmp_path):
    places = [f"data.path={clips}", f"train.output_dir={tmp_path}/run"]
    small = [*pipelines.SMALL_JOB, *pipelines.VAE_JOB, *pipelines.TINY_VAE, "train.steps=1"]
    return [*small, *places, "vae.perceptual=lpips"]


@pytest.mark.slow
def test_it_equals_the_authors_package(vgg):
    clips, originals = seeded_clips()
    distances = Perceptual("lpips", str(vgg))(clips.requires_grad_(), originals)
    distances.sum().backward()
    np.testing.assert_allclose(distances.detach(), np.mean(DISTANCES, 1), rtol=1e-4)
    assert clips.grad.norm().item() == pytest.approx(GRADIENT_NORM, rel=1e-3)


@pytest.mark.slow
def test_it_joins_the_loss(job, vgg):
    (line,) = runs.metrics(mm.train(job, f"vae.lpips_vgg={vgg}", "vae.perceptual_weight=2"))
    assert line["perceptual"] > 0.01
    assert line["loss"] == pytest.approx(line["l1"] + 2 * line["perceptual"], abs=1e-5)


@pytest.mark.slow
def test_other_weights_are_refused_by_name(vgg, wan):
    with pytest.raises(mm.UserError, match="vae.lpips_vgg: .*vae is not a VGG-16"):
        Perceptual("lpips", f"{wan}/vae")


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "lpips", None)
    with pytest.raises(mm.UserError, match="lpips extra"):
        Perceptual("lpips")


def test_too_small_a_picture_is_refused(job):
    with pytest.raises(mm.UserError, match="data.height and data.width of at least 16"):
        mm.load_config(job, "data.height=8")
