"""However many prompts and models there are, sampling loads and encodes each thing once."""

import json

import numpy as np
import pytest

import mm
from mm.encoders.frozen import Encoders
from mm.sampling import encoding, fitting
from tests.support import loads, models, pipelines, turbo

PROMPTS = ["a cat", "a dog", "a red ball", "a cat"]
VIDEO = {"frames": 5, "height": 32, "width": 32, "steps": 2}
LIMIT = "train.memory_gb=1"  # Without one, a CPU's videos are not planned.


@pytest.fixture
def counts(monkeypatch):
    return loads.count(monkeypatch)


@pytest.fixture
def small_host(monkeypatch):
    monkeypatch.setattr(fitting.Fitter, "_lacks_host_memory", lambda _: True)


def test_a_small_host_loads_each_part_once_for_many_prompts(wan, counts, small_host):
    model = mm.load(wan, "train.device=cpu", LIMIT)
    videos = list(model.generate_each(PROMPTS, negative_prompt="blur", seed=3, **VIDEO))
    again = model.generate("a dog", negative_prompt="blur", seed=4, **VIDEO)
    assert (counts["text"], counts["predictor"], counts["video"]) == (1, 1, 1)
    assert loads.captions(counts) == dict.fromkeys([*PROMPTS, "blur"], 1)
    np.testing.assert_array_equal(again, videos[1])
    size = {"num_frames": 5, "height": 32, "width": 32, "num_inference_steps": 2}
    for index in (2, 3):
        expected = pipelines.reference_frames(
            wan, PROMPTS[index], negative_prompt="blur", seed=3 + index, **size
        )
        np.testing.assert_allclose(videos[index], expected, atol=5e-4)


def test_one_prompt_is_no_list_of_prompts(wan):
    with pytest.raises(mm.UserError, match="takes a list of prompts"):
        mm.load(wan, "train.device=cpu").generate_each("a cat")


@pytest.mark.slow
@pytest.mark.parametrize(("room", "turns"), [(2000, 2), (1, 6)])
def test_prompts_that_do_not_all_fit_go_in_groups(
    wan, counts, small_host, monkeypatch, room, turns
):
    """A group fills half of the room, which three of these prompts do."""
    prompts = [f"a {word}" for word in ("cat", "dog", "fox", "cow", "hen", "bee")]
    options = {"guidance": 1, **VIDEO}
    expected = mm.load(wan, "train.device=cpu").generate(prompts[-1], seed=5, **options)
    counts.clear()
    monkeypatch.setattr(encoding, "_MOST_BYTES", room)
    *_, last = mm.load(wan, "train.device=cpu", LIMIT).generate_each(prompts, **options)
    assert counts["text"] == counts["predictor"] == turns
    np.testing.assert_array_equal(last, expected)


@pytest.mark.slow
def test_a_picture_is_encoded_once_and_each_video_written_as_it_is_done(
    saved, tmp_path, counts, small_host, monkeypatch
):
    model, folder = models.every()["minimax_h3"]._replace(flags=("--image",)), saved("minimax_h3")
    (tmp_path / "prompts.txt").write_text("a dog\na fox\na cat")
    words = model.sample(folder, tmp_path, tmp_path / "alone.mp4")
    models.run(*words, "--seed", 2)
    calls = counts["clip"]
    counts.clear()
    written, decode = [], Encoders.decode_audio

    def noting(*args):
        written.append(len(list(tmp_path.glob("out/*.mp4"))))
        return decode(*args)

    monkeypatch.setattr(Encoders, "decode_audio", noting)
    words[2:4] = "--prompts", tmp_path / "prompts.txt"
    models.run(*words[:-1], tmp_path / "out", LIMIT)
    assert (counts["text"], counts["predictor"], counts["video"]) == (1, 1, 1)
    assert counts["clip"] == calls > 0
    assert written == [0, 1, 2]
    assert (tmp_path / "out/0002.mp4").read_bytes() == (tmp_path / "alone.mp4").read_bytes()


@pytest.mark.slow
def test_checkpoints_share_what_is_encoded(
    job, wan, held_out, features, tmp_path, counts, small_host
):
    path = turbo.write(wan, tmp_path / "turbo.safetensors")
    run = mm.train(job, "train.steps=2", "checkpoint.every=1", "lora.rank=2", "train.lr=1e-2")
    checkpoints = sorted(run.glob("checkpoints/step-*"))
    (tmp_path / "prompts.txt").write_text("a dog\na fox")

    def evaluated(name, *chosen):
        counts.clear()
        words = ["--data", held_out, "--features", features, "--steps", 1, "--samples", 1]
        words += ["--prompts", tmp_path / "prompts.txt", "--output", tmp_path / name]
        models.run("eval", *chosen, *words, f"sampling.loras={path}", LIMIT)
        report = json.loads((tmp_path / name / "report.json").read_text())
        entry = report["models"][-1]
        videos = sorted((tmp_path / name / entry["videos"]).iterdir())
        return entry["val_loss"], [video.read_bytes() for video in videos]

    together = evaluated("together", wan, *checkpoints)
    assert (counts["text"], counts["lora"], counts["clip"], counts["predictor"]) == (1, 1, 3, 3)
    assert set(loads.captions(counts).values()) == {1}
    assert together == evaluated("alone", checkpoints[-1])
