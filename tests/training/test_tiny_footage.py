"""The tiny-footage preset on its real encoders, at a size that takes seconds."""

import av
import diffusers
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import mm
from mm.cli import main
from mm.encoders.frozen import Encoders
from tests.support import preparing, runs

pytestmark = pytest.mark.slow

SIDE = 24
SMALL = [f"data.height={SIDE}", f"data.width={SIDE}", "train.device=cpu"]
SHORT = ["train.steps=3", "train.global_batch_size=4", "train.micro_batch_size=4"]


def write_greys(path, levels):
    """Each level is on screen for a quarter of a second, which is one frame of the preset's."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264rgb", 8, {"crf": "0"})
        stream.height, stream.width, stream.pix_fmt = 32, 48, "rgb24"
        for level in np.repeat(levels, 2):
            frame = av.VideoFrame.from_ndarray(np.full((32, 48, 3), level, np.uint8), "rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


@pytest.fixture
def encoded(monkeypatch):
    """The arguments of every call to the encoders."""
    calls = {"encode_clip": [], "encode_caption": []}

    def record(name):
        method = getattr(Encoders, name)

        def recording(self, first, *more):
            calls[name].append(first)
            return method(self, first, *more)

        monkeypatch.setattr(Encoders, name, recording)

    for name in calls:
        record(name)
    return calls


def test_every_window_of_raw_footage_is_encoded_once_and_the_run_samples(tmp_path, encoded):
    (footage := tmp_path / "footage").mkdir()
    levels = np.arange(16) * 15 + 10
    write_greys(footage / "bare.mkv", levels[:12])
    write_greys(footage / "captioned.mkv", levels[12:])
    (footage / "captioned.txt").write_text("a white wall")
    job = [
        "tiny-footage",
        *SMALL,
        *SHORT,
        f"data.path={footage}",
        f"train.output_dir={tmp_path}/run",
    ]
    mm.train(job, "train.steps=2")
    run = mm.train(job)
    assert len(runs.metrics(run)) == 3 and len(encoded["encode_clip"]) == 4
    assert sorted(encoded["encode_caption"]) == ["", "a video", "a white wall"]

    vae = diffusers.AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse")
    frames = torch.tensor(levels / 127.5 - 1).float().view(-1, 1, 1, 1).expand(-1, 3, SIDE, SIDE)
    with torch.no_grad():
        expected = vae.encode(frames).latent_dist.mean * 0.18215
    stored = [load_file(path)["mean"] for path in run.glob("features/video/*/*")]
    for window in expected.split(4):
        assert min((own.transpose(0, 1) - window).abs().max() for own in stored) < 1e-3

    output = tmp_path / "out.npy"
    assert main(["sample", str(run), "--prompt", "a video", "--output", str(output)]) == 0
    assert np.load(output).shape == (4, SIDE, SIDE, 3) and np.load(output).std() > 0


def test_a_dataset_that_was_prepared_for_longer_clips_trains_on_their_windows(tmp_path, encoded):
    (footage := tmp_path / "footage").mkdir()
    for seed in (0, 1):
        preparing.write_shots(footage / f"{seed}.mp4", [54], seed)
    dataset = preparing.prepare(footage, tmp_path / "dataset", "data.frames=17", "--held-out", 0.5)
    places = [f"data.path={dataset}", f"train.output_dir={tmp_path}/run"]
    run = mm.train("tiny-footage", SMALL, SHORT, places)
    assert len(encoded["encode_clip"]) == 4 and np.isfinite(runs.val_losses(run)[-1])
    assert sorted(encoded["encode_caption"]) == ["", "x"]
