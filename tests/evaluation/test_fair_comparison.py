"""No figure of `mm eval` comes from training clips, a doubled adapter or a stale video."""

import json
import shutil
from types import SimpleNamespace

import pytest

import mm
from mm.cli import main
from mm.evaluation.report import ranked_by
from mm.sampling.pipeline import Pipeline
from mm.weights.checkpoint import latest_readable, write_manifest
from tests.support import media, pipelines, runs

QUICK = ["--steps", 1, "--guidance", 1, "--samples", 1, "--train-clips", 0, "validation.draws=1"]
LORA = [*pipelines.SMALL_JOB, "lora.rank=2", "train.steps=1", "train.lr=2e-2"]


@pytest.fixture
def evaluate(features, tmp_path, monkeypatch):
    """The report, and the prompt and the kinds of condition of each video that was made."""
    made, latents = [], Pipeline.latents

    def recorded(pipeline, prompt, request):
        made.append((prompt, set(request.sources.media)))
        return latents(pipeline, prompt, request)

    def run(data, *words, status=0):
        made.clear()
        usual = ["--data", data, "--features", features, "--output", tmp_path / "eval", *QUICK]
        assert main(["eval", *map(str, (*words, *usual)), "train.device=cpu"]) == status
        return json.loads((tmp_path / "eval/report.json").read_text()), list(made)

    monkeypatch.setattr(Pipeline, "latents", recorded)
    return run


@pytest.fixture
def own_clips(tmp_path):
    folder = media.write_dataset(tmp_path / "clips", 1)
    media.write_clip(folder / "z-moved.mp4", 1)  # last by name, so that others keep their seeds
    return folder


def train(base, data, folder, *more):
    return mm.train(
        LORA, f"from_pretrained={base}", f"data.path={data}", f"train.output_dir={folder}", more
    )


def test_clips_that_trained_give_no_loss_and_no_ranking(
    wan, own_clips, held_out, evaluate, tmp_path, capsys
):
    run = train(
        wan, own_clips, tmp_path / "run", f"validation.path={held_out}", "validation.draws=1"
    )
    report, _ = evaluate(own_clips, wan, run)
    assert [(m["val_loss"], m["val_loss_by_noise"]) for m in report["models"]] == [(None, [])] * 2
    for text in ((tmp_path / "eval/index.html").read_text(), capsys.readouterr().out):
        assert "likeness is judged on new prompts" in text and "is lowest for" not in text
    assert evaluate(own_clips, run, run)[0]["verdict"]["answer"].endswith("are not ranked.")

    mixed = shutil.copytree(held_out, tmp_path / "mixed")
    for suffix in (".mp4", ".txt"):
        shutil.copy(own_clips / f"clip0{suffix}", mixed / f"z-copy{suffix}")
        (own_clips / f"z-moved{suffix}").rename(mixed / f"z-moved{suffix}")
    report, _ = evaluate(mixed, run)
    assert sorted(row["prompt"].split()[1] for row in report["prompts"]) == ["100", "101", "102"]
    assert "2 clip(s) of --data trained a model" in report["notes"][0]
    assert report["models"][0]["val_loss"] == pytest.approx(runs.val_losses(run)[-1], rel=1e-5)


def test_a_released_runs_clips_are_known_though_their_captions_are_in_cp1252(
    wan, own_clips, evaluate, tmp_path
):
    (own_clips / "clip0.txt").write_bytes("a café".encode("cp1252"))
    run = train(wan, own_clips, tmp_path / "run", "data.encoding=cp1252")
    folder, manifest = latest_readable(run)
    manifest.config["data"]["encoding"] = None  # as release 0.2.0 stored it
    write_manifest(folder, manifest)
    (copies := tmp_path / "copies").mkdir()
    shutil.copy(own_clips / "clip0.mp4", copies / "copy.mp4")
    (copies / "copy.txt").write_text("a copy")
    assert evaluate(copies, run)[0]["models"][0]["val_loss"] is None


def test_an_export_equals_its_run_and_another_base_makes_new_videos(
    wan, own_clips, held_out, evaluate, tmp_path, capsys
):
    base = shutil.copytree(wan, tmp_path / "base")
    run = train(base, own_clips, tmp_path / "run")
    assert main(["export", str(run), "--output", str(tmp_path / "lora")]) == 0
    few = ["validation.max_clips=1"]
    report, _ = evaluate(held_out, base, run, tmp_path / "lora", f"{run}:0", *few)
    plain, trained, exported, off = (model["val_loss"] for model in report["models"])
    assert exported == pytest.approx(trained, rel=1e-5) != plain
    assert off == pytest.approx(plain, rel=1e-5)

    named = [run, f"predictor.from_pretrained={base}", *few]
    evaluate(held_out, *named)
    assert not evaluate(held_out, *named)[1]
    runs.flip_a_bit(next(base.glob("transformer/*.safetensors")), -4)
    assert len(evaluate(held_out, *named)[1]) == 1
    evaluate(held_out, run, *few, status=2)
    assert "predictor.from_pretrained" in capsys.readouterr().err


def test_each_run_gets_its_own_conditions_and_trigger(saved, conditioned, evaluate, tmp_path):
    def manifest(name, clip, column):
        row = {"video": f"{clip}.mp4", column: f"control{clip}.mp4"}
        row = {key: str(conditioned.parent / file) for key, file in row.items()}
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "data.jsonl").write_text(json.dumps(row | {"caption": "a clip"}))
        return tmp_path / name / "data.jsonl"

    data = manifest("train", 0, "control_path")
    plain = train(saved("vace"), data, tmp_path / "a", "conditions.control=0", "data.trigger=aaa")
    controlled = train(saved("vace"), data, tmp_path / "b", "data.trigger=bbb")
    _, made = evaluate(manifest("held", 2, "control_path"), plain, controlled)
    assert made == [("aaa a clip", set()), ("bbb a clip", {"control"})]
    ((_, kinds),) = evaluate(manifest("held", 2, "mask_path"), plain, controlled)[1][-1:]
    assert "mask" in kinds and "control" not in kinds


def test_real_clips_that_are_shorter_than_the_videos_set_the_length(wan, held_out, evaluate):
    size = ["data.height=16", "data.width=16", "data.fps=8", "validation.max_clips=1"]
    report, _ = evaluate(held_out, wan, *size)
    assert report["models"][0]["sampling"]["shape"][0] == 81
    assert report["settings"]["measured_at"]["frames"] == 1.5 * 8


def test_the_plain_loss_does_not_rank_a_student():
    plain, student = (SimpleNamespace(trained_with={"recipe": r}) for r in ("sora", "distill"))
    assert ranked_by([plain, plain], has_held_out=True) == ["distance", "val_loss"]
    assert ranked_by([plain, student], has_held_out=True) == ["distance"]


def test_a_base_reads_the_automatic_buckets_of_its_run(wan, evaluate, tmp_path):
    for name, seed in (("train", 0), ("held", 10)):
        media.write_clip(tmp_path / name / "long.mp4", seed, seconds=1.125, size=(16, 32))
        media.write_clip(tmp_path / name / "short.mp4", seed + 1, seconds=0.625, size=(16, 32))
    unsized = [
        word for word in LORA if not word.startswith(("data.frames", "data.height", "data.width"))
    ]
    places = [f"data.path={tmp_path}/train", f"train.output_dir={tmp_path}/run"]
    run = mm.train(unsized, f"from_pretrained={wan}", places, "train.lr=0")
    base, untrained = evaluate(tmp_path / "held", wan, run)[0]["models"]
    assert base["val_loss"] == pytest.approx(untrained["val_loss"], rel=1e-6)


def test_what_a_run_hands_on_keeps_its_trigger_and_its_clips(
    wan, own_clips, held_out, evaluate, tmp_path
):
    run = train(wan, own_clips, tmp_path / "run", "data.trigger=zwx")
    assert main(["export", str(run), "--output", f"{tmp_path}/lora"]) == 0
    assert main(["export", str(run), "--merge", "--output", f"{tmp_path}/merged"]) == 0
    size = [*pipelines.SMALL_JOB[:4], "validation.max_clips=1"]
    _, made = evaluate(held_out, wan, tmp_path / "lora", tmp_path / "merged", *size)
    assert [prompt.startswith("zwx ") for prompt, _ in made] == [False, True, True]

    later = train(wan, held_out, tmp_path / "later", f"lora.from_pretrained={run}")
    assert evaluate(own_clips, later)[0]["models"][0]["val_loss"] is None


def test_a_file_on_a_run_keeps_its_trigger(wan, own_clips, held_out, evaluate, tmp_path):
    job = [f"from_pretrained={wan}", f"data.path={own_clips}", f"train.output_dir={tmp_path}/base"]
    base = mm.train(pipelines.SMALL_JOB, job, "train.steps=1")
    run = train(base, own_clips, tmp_path / "run", "data.trigger=zwx")
    assert main(["export", str(run), "--output", f"{tmp_path}/lora.safetensors"]) == 0
    _, made = evaluate(held_out, base, tmp_path / "lora.safetensors", "validation.max_clips=1")
    assert any(prompt.startswith("zwx ") for prompt, _ in made)
