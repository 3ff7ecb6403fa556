import json

import numpy as np
import pytest
from PIL import Image

from mm.cli import main
from mm.demo import balls
from mm.media.base import Framing, Media
from mm.media.clips import read_frames
from mm.media.writing import write_video
from tests.support import runs

SHAPE = (6, 64, 64)


@pytest.mark.parametrize("case", balls.CASES)
def test_the_judge_reads_the_drawn_clips(case):
    assert [balls.judge(balls.draw(*case, SHAPE, variant)) for variant in range(5)] == [case] * 5


def test_the_judge_rejects_what_is_not_a_moving_ball():
    clip = balls.draw("red", "left", SHAPE, 0)
    assert balls.judge(clip[::-1]) == ("red", "right")
    for video in (clip[[2] * 6], clip * 0, np.random.default_rng(0).random(clip.shape)):
        assert balls.judge(video) is None


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_short_demo_learns_and_its_checkpoints_rank_as_its_judge_ranks_them(tmp_path):
    (held := tmp_path / "held").mkdir()
    for number, case in enumerate(balls.CASES):
        write_video(held / f"{number}.mp4", balls.draw(*case, SHAPE, 100), 6)
        (held / f"{number}.txt").write_text(balls.caption(*case))
    short = ["train.steps=450", "train.decay_steps=450", "train.device=cpu", "checkpoint.keep=5"]
    assert main(["demo", "--output", str(tmp_path), *short, f"validation.path={held}"]) == 0
    score = json.loads((tmp_path / "score.json").read_text())
    assert score["right"] >= 0.75 * score["samples"]  # chance is 1 in 16
    with Image.open(tmp_path / "samples.gif") as grid:
        assert grid.n_frames == SHAPE[0]

    first, output = tmp_path / "checkpoints/step-000100", tmp_path / "eval"
    words = [
        first,
        tmp_path,
        "--data",
        held,
        "--output",
        output,
        "--samples",
        1,
        "--train-clips",
        0,
    ]
    assert main(["eval", *map(str, words), "train.device=cpu"]) == 0
    report, right = json.loads((output / "report.json").read_text()), np.zeros(2)
    for row in report["prompts"]:
        clips = (
            read_frames(Media(str(output / own)), Framing(*SHAPE, 6)) for (own,) in row["videos"]
        )
        right += [balls.judge(clip / 255) == tuple(row["prompt"].split()[1::3]) for clip in clips]
    assert right[0] < right[1]
    for own in report["differences"]:
        if own["metric"] in ("val_loss", "distance"):
            assert own["difference"] < 0 and not own["within_noise"]
    assert report["models"][1]["val_loss"] == pytest.approx(runs.val_losses(tmp_path)[-1], 1e-5)
