"""examples/plugins/actions.py: a conditioner that reads its manifest row and its own input."""

import json
import os
import random
import shutil
import sys
from itertools import product

import numpy as np
import pytest
import torch

import mm
from mm.cli import main
from mm.demo import balls
from mm.media.writing import write_video
from tests.support import runs

EXAMPLES = runs.ROOT / "examples/plugins"
MODEL = "predictor.model_id=actions:Config"
STEP = 0.1  # of the picture, in one move
WAYS = np.array(list(balls.DIRECTIONS.values()))


@pytest.fixture(autouse=True)
def _example(monkeypatch):
    monkeypatch.setattr(sys, "path", [str(EXAMPLES), *sys.path])
    yield
    sys.modules.pop("actions", None)


def write_clips(folder, sequences, side=64):
    """A ball that starts near the middle and makes these moves. Its caption is only its colour."""
    folder.mkdir()
    rows = ["video,caption,actions"]
    for number, moves in enumerate(sequences):
        colour = list(balls.COLOURS)[number % 4]
        first = 0.5 + np.random.default_rng(number).uniform(-0.02, 0.02, 2)
        centres = first + STEP * np.cumsum([[0, 0], *moves], axis=0)
        write_video(folder / f"{number}.mp4", balls.draw_along(colour, centres, side, side), 6)
        (folder / f"{number}.json").write_text(json.dumps(moves))
        rows.append(f"{number}.mp4,a {colour} ball,{number}.json")
    (folder / "moves.csv").write_text("\n".join(rows))
    return folder / "moves.csv"


def moves_seen(video):
    """From the pixels alone: each move of the ball, or None unless all of them are clear."""
    lit = video.max(axis=-1) > 0.45
    shares = lit.mean(axis=(1, 2))
    if shares.min() < 0.045 or shares.max() > 0.14:  # A ball covers 0.09.
        return None
    centres = np.array([np.argwhere(frame).mean(axis=0) / frame.shape for frame in lit])
    misses = np.linalg.norm(np.diff(centres, axis=0)[:, None] / STEP - WAYS, axis=-1)
    return WAYS[misses.argmin(axis=1)].tolist() if misses.min(axis=1).max() < 0.5 else None


def every_sequence():
    """All five moves that keep the ball in the picture, in a fixed random order."""
    sequences = [list(moves) for moves in product(WAYS.tolist(), repeat=5)]
    sequences = [moves for moves in sequences if np.abs(np.cumsum(moves, axis=0)).max() <= 3]
    random.Random(0).shuffle(sequences)
    return sequences


@pytest.fixture
def manifest(tmp_path):
    return write_clips(tmp_path / "clips", every_sequence()[:4], side=32)


@pytest.fixture
def job(wan, manifest, tmp_path):
    return [
        *("demo", MODEL, "predictor.num_layers=2", "predictor.text_dim=16"),
        *("text_encoder.model_id=umt5", f"text_encoder.from_pretrained={wan}"),
        *(f"data.path={manifest}", "data.height=32", "data.width=32", "data.workers=0"),
        *("train.steps=2", "train.global_batch_size=4", "train.micro_batch_size=2"),
        *("train.device=cpu", "logging.tensorboard=false", "diffusion.sample_steps=2"),
        f"train.output_dir={tmp_path}/run",
    ]


def test_it_is_short():
    assert len((EXAMPLES / "actions.py").read_text().splitlines()) < 60


def test_it_trains_stores_previews_and_samples(job, manifest, tmp_path):
    online = mm.train(job, "preview.every=2", "preview.prompts=a red ball", "preview.batch=1")
    assert list(online.glob("previews/*"))
    stored = [*job, f"data.cache_dir={tmp_path}/store", "load_video_features=true"]
    assert main(["encode", *stored]) == 0
    moved = shutil.move(manifest.parent, tmp_path / "moved")
    stored += [f"data.path={moved}/moves.csv", f"train.output_dir={tmp_path}/stored"]
    runs.assert_same_curve(mm.train(stored), online, 1e-6)

    model = mm.load(online)
    first, second, *_ = every_sequence()
    video = model.generate("a red ball", actions=first)
    assert np.abs(video - model.generate("a red ball", actions=second)).max() > 1e-3
    words = ["--prompt", "a red ball", "--input", f"actions={moved}/0.json"]
    assert main(["sample", str(online), *words, "--output", f"{tmp_path}/a.npy"]) == 0
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), video)
    for inputs, message in [
        ({}, "needs actions.*--input actions=FILE"),
        ({"action": first}, r"no input action\..*Did you mean actions"),
        ({"actions": "absent.json"}, "absent.json: there is no such file"),
        ({"actions": first[:3]}, r"moves must have the shape \[5, 2\], and has \[3, 2\]"),
        ({"actions": f"{moved}/moves.csv"}, "cannot encode actions=.*moves.csv: JSONDecodeError"),
    ]:
        with pytest.raises(mm.UserError, match=message):
            model.generate("a red ball", **inputs)

    (moved / "2.json").write_text(json.dumps(first))
    with pytest.raises(mm.UserError, match=r"lacks the latents of 1 clip.*2\.mp4"):
        mm.train(stored, f"train.output_dir={tmp_path}/stale")
    with pytest.raises(mm.UserError, match=r"1 with other conditions \(2\.mp4\)"):
        mm.train(job, f"data.path={moved}/moves.csv", "train.steps=3")


def test_a_loop_of_ones_own_gives_actions_to_encode(job):
    model = mm.SoRAModel(mm.load_config(job))
    moves = [[number, 0] for number in range(9)]
    sample = model.encode(torch.zeros(3, 6, 32, 32), "a ball", 0, actions=moves, start=0.5)
    assert model.add_noise([sample]).inputs.conditions["moves"].tolist() == [moves[3:8]]


@pytest.mark.slow
def test_an_evaluation_gives_each_clips_actions_and_follows_a_change(job, features, tmp_path):
    run = mm.train(job)
    held_out = write_clips(tmp_path / "held-out", every_sequence()[4:8], side=32)

    def videos():
        words = [run, "--data", held_out, "--output", tmp_path / "eval", "--samples", 1]
        assert (
            main(["eval", *map(str, words), "--train-clips", "0", "--features", str(features)]) == 0
        )
        return set((tmp_path / "eval").rglob("*.mp4"))

    def val_loss():
        return json.loads((tmp_path / "eval/report.json").read_text())["models"][0]["val_loss"]

    before, loss_before = videos(), val_loss()
    held_out.with_name("2.json").write_text(json.dumps(every_sequence()[9]))
    assert len(videos() - before) == 1
    assert val_loss() != loss_before


@pytest.mark.slow
def test_encoder_dp_and_a_pipeline_keep_the_curve(job, tmp_path):
    words = ["parallel.pp=2", "enable_encoder_dp=true", f"train.output_dir={tmp_path}/pp"]
    command = runs.torchrun(2, "-m", "mm", "train", *job, *words)
    runs.finish(command, env={"PYTHONPATH": os.pathsep.join(map(str, [runs.ROOT, EXAMPLES]))})
    runs.assert_same_curve(tmp_path / "pp", mm.train(job))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (",actions", ",moves", "no usable row of data.path has it.*column actions holds the path"),
        ("2.json", "", r"needs actions, and 1 clip\(s\) have none, such as .*2\.mp4"),
        ("2.json", "9.json", r"bad actions: 9\.json: the file does not exist"),
    ],
)
def test_a_manifest_without_the_actions_is_refused(job, manifest, old, new, message):
    manifest.write_text(manifest.read_text().replace(old, new))
    with pytest.raises(mm.UserError, match=message):
        mm.train(job, "data.on_error=fail")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_ball_follows_actions_that_it_never_trained_on(tmp_path):
    sequences = every_sequence()
    held_out = sequences[:100]
    job = ["demo", MODEL, f"data.path={write_clips(tmp_path / 'clips', sequences[100:356])}"]
    job += [f"data.cache_dir={tmp_path}/store", "load_video_features=true", "train.device=cpu"]
    job += ["train.steps=450", "train.decay_steps=450", f"train.output_dir={tmp_path}/run"]
    assert main(["encode", *job]) == 0
    model = mm.load(mm.train(job), "train.device=cpu")

    def share(given):
        followed = []
        for seed, (actions, wanted) in enumerate(zip(given, held_out, strict=True)):
            prompt = f"a {list(balls.COLOURS)[seed % 4]} ball"
            video = model.generate(prompt, actions=actions, seed=seed, steps=8, guidance=1)
            followed.append(moves_seen(video) == wanted)
        return np.mean(followed)

    right, shuffled = share(held_out), share(held_out[1:] + held_out[:1])
    print(f"Followed: {right:.0%}. With another sample's actions: {shuffled:.0%}.")
    assert right >= 0.9
    assert shuffled <= 0.1
