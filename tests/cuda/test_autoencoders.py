"""The layout and the precision of autoencoders on a card."""

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

import mm
from mm.encoders.autoencoders.published import Vae
from mm.training.encode import encode
from tests.cuda import probe
from tests.support import models

LTX2 = models.every()["ltx2"]
CPU = "train.device=cpu"
CARD = [probe.CUDA, probe.EAGER, "train.precision=bf16"]


class Conversions(TorchDispatchMode):
    """The bytes that convolutions read and write, and those in another layout than cuDNN's."""

    converted = total = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if operator is torch.ops.aten.convolution.default:
            for tensor in (*args[:2], result):
                self.total += tensor.nbytes
                if not tensor.movedim(1, -1).is_contiguous():
                    self.converted += tensor.nbytes
        return result


def test_wans_autoencoder_stays_channels_last(wan):
    probe.start_afresh()
    ae = mm.load_config(f"from_pretrained={wan}").spec.ae.build()
    with Conversions() as counted:
        ae.decode(ae.encode(torch.zeros(3, 17, 64, 64, device="cuda"))["mean"])
    assert counted.converted < 0.1 * counted.total


@pytest.fixture
def encoded_in(monkeypatch):
    """The types in which clips have been encoded."""
    dtypes, original = set(), Vae.encode

    def noted(self, clip):
        if not isinstance(clip, FakeTensor):  # A plan traces it.
            dtypes.add(self.vae.dtype)
        return original(self, clip)

    monkeypatch.setattr(Vae, "encode", noted)
    return dtypes


@pytest.fixture
def ltx2(saved, conditioned, tmp_path):
    job = LTX2.job(saved("ltx2"), conditioned)
    return [*job, "train.steps=1", f"train.output_dir={tmp_path}/run"]


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        pytest.param("ltx", CARD, torch.bfloat16, marks=pytest.mark.exhaustive),
        ("ltx2", CARD, torch.bfloat16),
        ("ltx2", [*CARD, "ae.dtype=fp32"], torch.float32),
        ("ltx2", [*CARD, "train.precision=fp32"], torch.float32),
        ("ltx2", [CPU, "train.precision=bf16"], torch.float32),
        ("wan", CARD, torch.float32),
        pytest.param("minimax_h3", CARD, torch.float32, marks=pytest.mark.exhaustive),
    ],
)
def test_only_those_that_their_authors_run_in_bf16_do(saved, encoded_in, name, settings, expected):
    image = models.pixels(0, 1, 32, 32)[0] / np.float32(255)
    size = {"frames": 1, "height": 32, "width": 32}
    mm.load(saved(name), *settings).generate("a cat", video=image[None], steps=2, **size)
    assert encoded_in == {expected}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "then", "expected"),
    [
        ([CPU], CARD, torch.float32),
        pytest.param(CARD, [CPU], torch.bfloat16, marks=pytest.mark.exhaustive),
    ],
)
class TestOnAnotherDevice:
    def test_a_resumed_run_keeps_its_precision(self, ltx2, encoded_in, first, then, expected):
        mm.train(ltx2, first)
        mm.train(ltx2, then, "train.steps=2")
        assert encoded_in == {expected}

    def test_a_store_keeps_its_precision(self, ltx2, encoded_in, tmp_path, first, then, expected):
        store = tmp_path / "store"
        job = [*ltx2, f"data.cache_dir={store}", "load_video_features=true"]
        encode(job, first)
        entries = set(store.glob("video/*/*"))
        encode(job, then)
        mm.train(job, then)
        assert set(store.glob("video/*/*")) == entries
        encode(job, then, "data.frames=5")
        assert set(store.glob("video/*/*")) > entries and encoded_in == {expected}
