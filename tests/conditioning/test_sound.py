"""Sound beside the picture: from a file, through the store, to the mp4 that is written."""

import json

import pytest
import torch
import torch.nn.functional as F
from einops import rearrange
from safetensors.torch import load_file, save_file

import mm
from mm.encoders.autoencoders.audio import AudioAutoencoder
from mm.encoders.autoencoders.base import Autoencoder
from mm.nn.features import Latents
from tests.support import models, plugins, runs, sound

LTX2 = models.every()["ltx2"]


class Brightness(Autoencoder):
    """Random weights lose a flash. This keeps it, with a latent's four frames as its channels."""

    def encode(self, clip):
        grey = F.avg_pool2d(clip.mean(0), 8)
        grey = torch.cat([grey[:1].expand(3, -1, -1), grey])
        return Latents(mean=rearrange(grey, "(t c) h w -> c t h w", c=4))

    def decode(self, latents, tiled=False, noise=None):
        grey = rearrange(latents, "c t h w -> 1 (t c) h w")[:, 3:]
        return F.interpolate(grey, scale_factor=8).expand(3, -1, -1, -1)


class Loudness(AudioAutoencoder):
    """The same for a click: each latent is the loudest of its 40 ms."""

    def encode(self, samples, shape):
        samples = F.pad(samples.abs(), (0, 640 * shape[1] - samples.shape[1]))
        return F.max_pool1d(samples, 640)[0].view(1, -1, 1).expand(shape).clone()

    def decode(self, latents):
        return F.pad(latents[0, :, :1], (320, 319)).flatten().expand(2, -1), 16_000


@pytest.mark.parametrize(
    ("name", "rate", "channels", "starts"),
    [("a.mp4", 44_100, 1, (0, 0)), ("a.mkv", 48_000, 6, (0.5, 0.1))],
)
def test_a_flash_and_a_click_stay_together(
    saved, tmp_path, monkeypatch, name, rate, channels, starts
):
    sound.write_flash_and_click(tmp_path / name, 4, 2.5, 30, 32, 64, rate, channels, starts=starts)
    row = {"video": name, "caption": "a flash", "start": 1.5, "end": 3.5}
    (tmp_path / "m.jsonl").write_text(json.dumps(row))
    job = [
        *LTX2._replace(conditions={}, shape=(41, 32, 64), fps=24).job(
            saved("ltx2"), tmp_path / "m.jsonl"
        )
    ]
    spec = mm.load_config(job).spec
    monkeypatch.setattr(type(spec.ae), "build", lambda _: Brightness())
    monkeypatch.setattr(type(spec.audio_ae), "build", lambda _: Loudness())
    models.run("encode", *job, f"data.cache_dir={tmp_path}/store")

    (entry,) = map(load_file, tmp_path.glob("store/video/*/*"))
    save_file({"latents": entry["mean"], "audio": entry["audio"]}, kept := tmp_path / "kept")
    models.run("sample", saved("ltx2"), "--latents", kept, "--output", tmp_path / "out.mp4")
    frames, fps, samples, rate = sound.read_mp4(tmp_path / "out.mp4")
    assert sound.flash_time(frames, fps) == 1
    assert sound.click_time(samples, rate) == pytest.approx(1, abs=1 / 24)


def test_the_loss_is_the_videos_and_that_of_the_clips_with_sound(saved, conditioned, tmp_path):
    job = [*LTX2._replace(conditions={}).job(saved("ltx2"), conditioned), "train.steps=1"]
    job += ["train.global_batch_size=6", "diffusion.audio_weight=0.25"]
    (line,) = runs.metrics(mm.train(job, f"train.output_dir={tmp_path}/run"))
    with_sound = 3 / 6
    assert line["loss"] == pytest.approx(
        line["video_loss"] + 0.25 * with_sound * line["audio_loss"]
    )
    assert line["audio_loss"] > 0.1


def test_a_plugins_loss_sees_each_stream_and_the_rest_get_the_squared_error(
    saved, conditioned, tmp_path, monkeypatch
):
    job = [*LTX2._replace(conditions={}).job(saved("ltx2"), conditioned), "train.steps=1"]
    job += ["train.global_batch_size=6", "diffusion.audio_weight=0.25"]
    seen = []
    loss = plugins.AbsoluteSound.loss
    monkeypatch.setattr(
        plugins.AbsoluteSound, "loss", lambda s, p, b: seen.append(b) or loss(s, p, b)
    )
    job += ["recipe=tests.support.plugins:AbsoluteSound", f"train.output_dir={tmp_path}/run"]
    (line,) = runs.metrics(mm.train(job))
    video = [F.mse_loss(b.predictions["video"], b.target.values) for b in seen]
    heard = [b for b in seen if "audio" in b.inputs.streams]
    audio = [F.l1_loss(b.predictions["audio"], b.targets["audio"].values) for b in heard]
    assert len(audio) == 3 and not any(batch.inputs.conditions for batch in seen)
    assert line["loss"] == pytest.approx((sum(video) + 0.25 * sum(audio)).item() / 6, 1e-5)


def test_python_gets_the_sound_too(saved):
    model = mm.load(saved("ltx2"), "train.device=cpu", "text_encoder.max_length=16")
    size = {"frames": 9, "height": 32, "width": 32, "fps": 8, "steps": 2}
    frames, (samples, rate) = model.generate("a cat", return_sound=True, **size)
    assert (frames == model.generate("a cat", **size)).all()
    assert samples.shape == (2, pytest.approx(9 / 8 * rate, abs=rate / 8))
