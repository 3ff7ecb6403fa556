"""`mm eval`'s verdict on a real run's checkpoints, whose videos are drawn to have known faults."""

import json
import shutil
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load_file

import mm
from mm.cli import main
from mm.demo import balls
from mm.evaluation.samples import Videos
from mm.media.audio import Sound
from mm.media.writing import write_video
from tests.support import families, models, pipelines

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("verdict")]

WAYS = list(balls.DIRECTIONS)
SIZE = ["data.height=32", "data.width=32"]


class Behaviour(NamedTuple):
    learned: float = 1  # the share of its videos with the subject's colour
    leak: float = 0
    travel: float = 1
    loudness: float = 1
    copies: bool = False


BASE = Behaviour(learned=0)


def draw(colour, way, seed, travel=1):
    middle = 0.5 + np.random.default_rng(seed).uniform(-0.15, 0.15, 2)
    path = np.linspace(-0.2, 0.2, 5)[:, None] * travel * np.array(balls.DIRECTIONS[way])
    return balls.draw_along(colour, middle + path, 32, 32)


def write_clips(folder, seeds):
    folder.mkdir()
    for seed in seeds:
        write_video(folder / f"{seed}.mp4", draw("red", WAYS[seed % 4], seed), 8)
        (folder / f"{seed}.txt").write_text(f"a [trigger] ball moves {WAYS[seed % 4]}")
    return folder


def train(wan, data, folder, steps, *more):
    job = [f"from_pretrained={wan}", f"data.path={data}", f"train.output_dir={folder}", *SIZE]
    job += ["lora.rank=2", "data.trigger=zxq", "checkpoint.every=1", "preserve.weight=0"]
    return mm.train(pipelines.SMALL_JOB, job, f"train.steps={steps}", more)


@pytest.fixture(scope="module")
def trained(wan, tmp_path_factory):
    root = tmp_path_factory.mktemp("verdict")
    held_out = write_clips(root / "held-out", range(100, 104))
    clips = write_clips(root / "clips", range(4))
    return train(wan, clips, root / "run", 6, f"validation.path={held_out}", "validation.draws=1")


@pytest.fixture
def judge(features, trained, tmp_path, monkeypatch):
    """The verdict on a copy of the run, with one checkpoint for each behaviour."""

    def run(behaviours, *words, folder=None, in_use=lambda behaviour, model: behaviour):
        def make(videos, place):
            model = videos._model
            text, request = videos._job(place)
            behaviour = in_use(behaviours[model.step - 1] if model.step else BASE, model)
            way = WAYS[sum(text.encode()) % 4]
            way = next((word for word in text.split() if word in WAYS), way)
            seed = request.seed + 1000
            red, blue = (draw(colour, way, seed, behaviour.travel) for colour in ("red", "blue"))
            share = behaviour.learned if "zxq" in text else behaviour.leak
            frames = blue + min(1, share * model.strength) * (red - blue)
            if behaviour.copies and "zxq" in text:
                frames = draw("red", "left", 0)
            wave = 0.3 * behaviour.loudness * np.sin(np.arange(10_000) / 5, dtype=np.float32)
            write_video(videos.paths[place], frames, 8, sound=Sound(np.stack([wave] * 2), 16_000))

        monkeypatch.setattr(Videos, "_make", make)
        if not folder:
            folder = shutil.copytree(trained, tmp_path / "run", symlinks=True)
            for checkpoint in sorted(folder.glob("checkpoints/step-*"))[len(behaviours) :]:
                shutil.rmtree(checkpoint)
        command = ["eval", folder, "--all-checkpoints", "--features", features, *words]
        assert main([*map(str, command), "train.device=cpu"]) == 0
        report = json.loads((folder / "eval/report.json").read_text())
        return report["verdict"] | {"report": report, "run": folder}

    return run


def first_faults(verdict):
    rows = (row for row in verdict["judged"] if row["strength"] == 1 and row["status"] != "base")
    return [row["faults"][0]["name"] if row["faults"] else None for row in rows]


def test_each_fault_is_named_and_the_good_checkpoint_is_exported(judge, tmp_path, capsys):
    faulty = [Behaviour(travel=0.2), Behaviour(loudness=0.1), Behaviour(leak=1)]
    verdict = judge([Behaviour(learned=0.3), Behaviour(), *faulty, Behaviour(copies=True)])
    assert first_faults(verdict) == ["undertrained", None, "motion", "sound", "leak", "overtrained"]
    changes = {row["model"]: row["figures"].get("change") for row in verdict["judged"]}
    assert changes[2]["value"] == 0 and changes[5]["value"] > 0.5
    assert verdict["best"].endswith("step-000002") and verdict["strength"] == 1
    assert capsys.readouterr().out.startswith("Take ")
    assert sum(row["prompts"] for row in verdict["judged"]) < 7 * 32 / 2
    assert all(
        (verdict["run"] / "eval" / row["videos"][0][0]).exists() for row in verdict["videos"]
    )
    for name, source in (("best", f"{verdict['run']}@best"), ("second", verdict["best"])):
        assert main(["export", source, "--output", str(tmp_path / f"{name}.safetensors")]) == 0
    best, second = (load_file(tmp_path / f"{name}.safetensors") for name in ("best", "second"))
    assert best.keys() == second.keys() and all(best[key].equal(second[key]) for key in best)


@pytest.mark.exhaustive
def test_equal_checkpoints_are_tied(judge):
    verdict = judge([Behaviour(), Behaviour()])
    assert (verdict["best"], verdict["outcome"], len(verdict["tied"])) == (None, "tie", 2)
    assert "cannot be told apart" in verdict["answer"]


def test_frozen_and_untrained_checkpoints_are_no_better_than_the_base(judge, capsys):
    verdict = judge([BASE, Behaviour(travel=0)], "--max-prompts", 8)
    assert (verdict["best"], verdict["answer"]) == (None, "None is better than the base.")
    assert first_faults(verdict) == ["undertrained", "motion"]
    for shown in (capsys.readouterr().out, (verdict["run"] / "eval/index.html").read_text("utf-8")):
        assert shown.count(verdict["answer"]) == 1


@pytest.mark.exhaustive
def test_a_lora_that_overshoots_is_recommended_weaker(judge):
    verdict = judge([Behaviour(learned=1.5, leak=0.9)], "--max-prompts", 8)
    assert verdict["strength"] == 0.7 and "at strength 0.7" in verdict["answer"]


def test_a_lora_that_fails_only_on_the_users_schedule_is_named_for_that(judge, tmp_path):
    def in_use(behaviour, model):
        return BASE if model.request({}, 0).settings.steps == 3 else behaviour

    (config := tmp_path / "mine.yaml").write_text("diffusion: {sample_steps: 3}")
    verdict = judge([Behaviour()], "--config", config, "--max-prompts", 8, in_use=in_use)
    assert verdict["best"] is None and first_faults(verdict) == ["deployment"]


def test_a_run_on_stills_with_nothing_held_out_is_judged_on_new_prompts(judge, wan, tmp_path):
    (stills := tmp_path / "stills").mkdir()
    for seed in range(4):
        picture = (draw("red", "left", seed)[2] * 255).astype(np.uint8)
        Image.fromarray(picture).save(stills / f"{seed}.png")
        (stills / f"{seed}.txt").write_text(f"a [trigger] ball in {seed} rooms")
    run = train(wan, stills, tmp_path / "from-stills", 2)
    verdict = judge([Behaviour(), Behaviour(travel=0.1)], "--max-prompts", 8, folder=run)
    assert verdict["best"].endswith("step-000001") and first_faults(verdict)[1] == "motion"
    assert "judged on new prompts" in verdict["reasons"][-1]
    prompts = [row["prompt"] for row in verdict["videos"] if row["kind"] == "subject"]
    assert all(text.startswith("a zxq ball ") and "room" not in text for text in prompts)


def test_a_base_from_scratch_is_asked_only_for_words_that_it_knows(judge, wan, tmp_path):
    clips = write_clips(tmp_path / "clips", range(4))
    job = [f"data.path={clips}", f"train.output_dir={tmp_path / 'base'}", "data.trigger=blue"]
    base = mm.train(
        pipelines.SMALL_JOB,
        f"from_pretrained={wan}",
        "predictor.from_pretrained=null",
        job,
        SIZE,
        "train.steps=1",
    )
    run = train(base, clips, tmp_path / "tuned", 1)
    verdict = judge([Behaviour()], "--max-prompts", 4, folder=run)
    prompts = {row["prompt"] for row in verdict["videos"] if row["kind"] == "subject"}
    assert prompts == {f"a zxq ball moves {way}" for way in WAYS}
    assert "judged on the captions with new seeds" in verdict["reasons"][-2]


def figures_of(base, run, features, data):
    """The names of the figures that a short verdict on real samples has."""
    words = ["--max-prompts", 4, "--steps", 1, "--features", features, "--data", data]
    assert main([*map(str, ("eval", base, run, "--all-checkpoints", *words))]) == 0
    verdict = json.loads((run / "eval/report.json").read_text())["verdict"]
    assert verdict["best"] is None  # One small step teaches nothing.
    return set(verdict["figures"])


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("case", "more", "has", "lacks"),
    [
        ("wan t2v", [], {"likeness", "drift", "picture_loss"}, {"survival", "sound_loss"}),
        ("wan-i2v i2v", ["lora.rank=2"], {"likeness", "survival"}, {"drift"}),
        ("a14b t2v", ["lora.type=lokr"], {"likeness", "drift", "survival"}, {"sound"}),
        ("sd t2v", ["lora.type=dora", "data.frames=1"], {"likeness", "drift"}, {"motion"}),
    ],
    ids=["all weights", "first frames", "two experts", "stills"],
)
def test_each_kind_of_model_gets_its_figures(
    job, saved, held_out, features, case, more, has, lacks
):
    case = families.Case(*case.split())
    base = saved(case.model)
    short = ["train.steps=1", "train.lr=1e-6", "data.trigger=zxq"]
    found = figures_of(base, mm.train(job, case.settings(base), short, more), features, held_out)
    assert has <= found and not lacks & found


@pytest.mark.exhaustive
def test_a_model_with_sound_gets_its_loss_and_its_loudness(saved, features, tmp_path):
    for name, seeds in (("clips", range(2)), ("held-out", range(100, 103))):
        (tmp_path / name).mkdir()
        for seed in seeds:
            wave = 0.3 * np.sin(np.arange(32_000) / (3 + seed), dtype=np.float32)
            frames = np.concatenate([draw("red", way, seed) for way in WAYS[:3]])
            path = tmp_path / name / f"{seed}.mp4"
            write_video(path, frames, 8, sound=Sound(np.stack([wave] * 2), 16_000))
            path.with_suffix(".txt").write_text(f"ball {seed}")
    base = saved("ltx2")
    short = ["lora.rank=2", "train.steps=1", "train.lr=1e-6", f"train.output_dir={tmp_path}/run"]
    run = mm.train(models.every()["ltx2"].job(base, tmp_path / "clips"), short, "conditions=null")
    assert {"sound", "sound_loss"} <= figures_of(base, run, features, tmp_path / "held-out")
