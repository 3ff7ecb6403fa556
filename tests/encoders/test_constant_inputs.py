"""A blank video and silence are encoded once for each size."""

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKLWan
from safetensors.torch import load_file

import mm
from mm.encoders.frozen import Encoders
from tests.support import models

VACE = models.every()["vace"]


def note_inputs(monkeypatch, method):
    """For each call, whether its input was all zeros."""
    blank, encode = [], getattr(Encoders, method)

    def noted(self, values, *rest):
        blank.append(not values.any())
        return encode(self, values, *rest)

    monkeypatch.setattr(Encoders, method, noted)
    return blank


@torch.no_grad()
def test_vaces_store_holds_diffusers_latents_of_a_blank_video_from_one_call(
    saved, conditioned, tmp_path, monkeypatch
):
    blank = note_inputs(monkeypatch, "encode_clip")
    unused = [f"conditions.{kind}=0" for kind in VACE.conditions]
    job = [*VACE.job(saved("vace"), conditioned), *unused, "load_video_features=true"]
    models.run("encode", *job, f"data.cache_dir={tmp_path}")
    assert (blank.count(False), blank.count(True)) == (6, 2)  # five clips, and a still

    vae = AutoencoderKLWan.from_pretrained(saved("vace") / "vae")
    mean, std = (
        torch.tensor(vae.config[f"latents_{key}"]).view(-1, 1, 1, 1) for key in ("mean", "std")
    )
    entries = [load_file(path)["context"] for path in tmp_path.glob("video/*/*")]
    assert len(entries) == 6
    for context in entries:
        zeros = torch.zeros(1, 3, 4 * context.shape[1] - 3, *VACE.shape[1:])
        expected = (vae.encode(zeros).latent_dist.mean[0] - mean) / std
        torch.testing.assert_close(context[: 2 * len(mean)], expected.repeat(2, 1, 1, 1))


@pytest.mark.parametrize(
    ("name", "method", "given"),
    [("vace", "encode_clip", "control"), ("ltx2", "encode_audio", "video")],
)
def test_a_second_video_takes_them_from_the_first(saved, monkeypatch, name, method, given):
    blank = note_inputs(monkeypatch, method)
    model = models.every()[name]
    settings = dict(zip(("frames", "height", "width"), model.shape, strict=True))
    settings[given] = models.pixels(1, *model.shape) / np.float32(255)
    pipeline = mm.load(saved(name), "train.device=cpu")
    first, second = (pipeline.generate("a cat", steps=2, **settings) for _ in range(2))
    assert blank.count(True) == 1
    assert np.array_equal(first, second)
