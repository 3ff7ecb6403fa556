"""LTX-2's sound: its front end, its timing, silent clips, and the noise that it trains at."""

import av
import diffusers
import numpy as np
import pytest
import torch
from transformers import audio_utils

import mm
from mm.families.ltx2.audio_vae import log_mel, mel_filters
from tests.support import models, sound

MODEL = models.every()["ltx2"]
SHORT = "text_encoder.max_length=16"
RATE, HOP, SECONDS = 16_000, 160, 9 / 8


def test_the_front_end_is_slaneys_log_mel():
    bank = audio_utils.mel_filter_bank(513, 64, 0, RATE / 2, RATE, "slaney", "slaney")
    np.testing.assert_allclose(mel_filters(RATE, 64).T, bank, atol=1e-8)
    samples = torch.rand(1, 4000, generator=torch.manual_seed(0)) - 0.5
    window, options = audio_utils.window_function(1024), {"mel_floor": 1e-5, "log_mel": "log"}
    expected = audio_utils.spectrogram(
        samples[0].numpy(), window, 1024, HOP, mel_filters=bank, **options
    )
    np.testing.assert_allclose(log_mel(samples, RATE, 64, HOP)[0].T, expected, atol=1e-4)


@pytest.mark.parametrize("at", [0.0, 0.25, 0.875])
@torch.no_grad()
def test_a_click_stays_within_a_frame_of_its_place(saved, at):
    """The autoencoder is causal, so the first value that changes marks the place."""
    config, frame = mm.load_config(f"from_pretrained={saved('ltx2')}").spec.audio_ae, 1 / 24
    ae, shape = config.build(), config.latent_shape(SECONDS)
    click, hum = (torch.from_numpy(sound.click(SECONDS, time, RATE)) for time in (at, 9))
    louder = (log_mel(click, RATE, 64, HOP).exp() - log_mel(hum, RATE, 64, HOP).exp()).sum((0, 2))
    assert abs(int(louder.argmax()) - at * RATE / HOP) <= 0.5

    clicked, plain = ae.encode(click, shape), ae.encode(hum, shape)
    first = int(((clicked - plain).abs().amax((0, 2)) > 1e-3).nonzero()[0])
    rope = diffusers.LTX2VideoTransformer3DModel.from_pretrained(
        saved("ltx2") / "transformer"
    ).audio_rope
    start, end = rope.prepare_audio_coords(1, shape[1], "cpu")[0, 0, first]
    assert start - frame < at < end + frame

    (wave, rate), (other, _) = ae.decode(clicked), ae.decode(plain)
    heard = int(((wave - other).abs().amax(0) > 1e-6).nonzero()[0]) / rate
    assert abs(heard - start) < frame and abs(wave.shape[1] / rate - SECONDS) < frame


@pytest.mark.slow
def test_a_sampled_mp4_has_a_track_of_its_length(saved, tmp_path):
    models.run(*MODEL._replace(flags=()).sample(saved("ltx2"), tmp_path, tmp_path / "a.mp4"), SHORT)
    with av.open(tmp_path / "a.mp4") as file:
        for stream in (file.streams.video[0], file.streams.audio[0]):
            assert float(stream.duration * stream.time_base) == pytest.approx(SECONDS, abs=1e-3)
        assert max(np.abs(frame.to_ndarray()).max() for frame in file.decode(audio=0)) > 1e-3


@pytest.mark.parametrize("frames", [1, 9])
def test_a_clip_without_sound_trains_no_layer_of_sound(saved, conditioned, frames):
    model = mm.SoRAModel(mm.load_config(MODEL.job(saved("ltx2"), conditioned), SHORT))
    batch = model.add_noise([model.encode(torch.rand(3, frames, 32, 32) * 2 - 1, "a cat", 1)])
    output = model.predictor(batch.inputs)
    assert output.keys() == batch.targets.keys() == {"video"}
    batch.target.squared_error(output["video"]).backward()
    for name, weight in model.predictor.named_parameters():
        of_sound = any(word in name for word in ("audio", "a2v", "av_cross"))
        assert (weight.grad is None) == of_sound, name


def test_training_noise_is_the_authors_stretched_logit_normal():
    """Theirs, restated for 2,560 tokens: one draw in ten is uniform."""
    generator, objective = torch.manual_seed(0), mm.load_config("ltx-2").spec.diffusion
    low, high = torch.tensor([1.5 - 2.5758, 1.5 + 3.0902]).sigmoid()
    levels = ((torch.randn(90_000, generator=generator) + 1.5).sigmoid() - low) / (high - low)
    levels = torch.cat([levels.abs().clamp(max=1), torch.rand(10_000, generator=generator)])
    clean = torch.zeros(1, 10, 16, 16)
    drawn = torch.tensor([objective.noise(clean, generator).timestep / 1000 for _ in range(2000)])
    for level in (0.1, 0.3, 0.5, 0.7, 0.9):
        assert abs((drawn < level).float().mean() - (levels < level).float().mean()) < 0.025
