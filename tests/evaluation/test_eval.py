import json
import re
from html.parser import HTMLParser

import pytest

import mm
from mm.cli import main
from mm.sampling.pipeline import Pipeline
from tests.support import families, media, models, pipelines, runs

slow = pytest.mark.slow
HOSTILE = ['</div><script>alert("x")</script> & <img src=x>', "../../up/a: b?", "a fox, in snow"]


@pytest.fixture
def evaluate(features, held_out, tmp_path):
    def run(*words, data=held_out, status=0):
        usual = [
            "--data",
            data,
            "--features",
            features,
            "--output",
            tmp_path / "eval",
            "--steps",
            2,
        ]
        assert main(["eval", *map(str, (*usual, *words))]) == status
        return status or json.loads((tmp_path / "eval/report.json").read_text())

    return run


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts = set(), set(), []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links |= {value for name, value in attributes if name in ("src", "href")}

    def handle_data(self, data):
        self.texts.append(data)


@slow
def test_checkpoints_a_base_and_loras_stand_side_by_side(job, wan, held_out, evaluate, tmp_path):
    watched = [f"validation.path={held_out}", "validation.every=2", "checkpoint.every=2"]
    run = mm.train(job, watched, "lora.rank=2", "train.lr=2e-2", "data.trigger=ohwx")
    lora = tmp_path / "lora"
    assert main(["export", str(run), "--output", str(lora)]) == 0
    file = next(lora.glob("*.safetensors"))
    names = [*map(str, (wan, lora, f"{file}:0", run / "checkpoints/step-000002", run))]
    report = evaluate(*names)
    base, exported, off, earlier, last = report["models"]
    assert [model["name"] for model in report["models"]] == names
    losses = [earlier["val_loss"], last["val_loss"]]
    assert losses == pytest.approx(runs.val_losses(run), rel=1e-5)
    assert exported["val_loss"] == pytest.approx(last["val_loss"], rel=1e-5)
    assert off["val_loss"] == base["val_loss"] != pytest.approx(last["val_loss"], rel=1e-3)
    assert all(row["prompt"].startswith("ohwx clip") for row in report["prompts"])
    same = [d for d in report["differences"] if (d["model"], d["baseline"]) == (2, 0)]
    assert len(same) == 9 and all(d["within_noise"] and d["difference"] == 0 for d in same)
    assert all(low <= last[name] <= high for name, (low, high) in last["intervals"].items())
    assert report["settings"]["training_clips"] == 6 and len(last["val_loss_by_noise"]) == 6
    assert {"Over checkpoints", "within noise"} <= set(Page(tmp_path / "eval/index.html").texts)

    row = report["prompts"][1]
    words = ["--prompt", row["prompt"], "--seed", "1", "--steps", "2"]
    assert main(["sample", str(run), *words, "--output", str(tmp_path / "own.mp4")]) == 0
    assert (tmp_path / "own.mp4").read_bytes() == (
        tmp_path / "eval" / row["videos"][4][0]
    ).read_bytes()


@slow
@pytest.mark.parametrize("case", ["a14b t2v", "cogvideox-2b t2v", "wan-i2v i2v", "ltx i2v"])
def test_val_loss_is_trainings_in_other_families(job, saved, held_out, evaluate, case):
    case = families.Case(*case.split())
    watched = [f"validation.path={held_out}", "validation.max_clips=2", "validation.draws=3"]
    averaged = ["ema.decay=0.5", "validation.ema=true", "train.steps=2"]
    run = mm.train(job, case.settings(saved(case.model)), watched, averaged)
    (model,) = evaluate(run, "--ema", "--samples", 1, "--train-clips", 0)["models"]
    assert model["val_loss"] == pytest.approx(runs.val_losses(run)[-1], rel=1e-5)
    assert len(model["val_loss_by_noise"]) == 6 and model["diversity"] is None


@slow
@pytest.mark.parametrize("name", ["vace", "ltx2", "minimax_h3"])
def test_val_loss_is_trainings_with_sound_and_conditions(
    saved, conditioned, evaluate, tmp_path, name
):
    model = models.every()[name]
    rows = [json.loads(line) for line in conditioned.read_text().splitlines()]
    for number, row in enumerate(rows):
        row |= {key: str(conditioned.parent / row[key]) for key in row if key != "caption"}
        row["held_out"] = number in (2, 3)
    (tmp_path / "data").mkdir()
    (data := tmp_path / "data/rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run = mm.train(model.job(saved(name), data), "train.steps=1", f"train.output_dir={tmp_path}/r")
    report = evaluate(run, "--samples", 1, data=data)
    assert report["models"][0]["val_loss"] == pytest.approx(runs.val_losses(run)[-1], rel=1e-5)


@slow
def test_stills_have_no_motion(saved, evaluate):
    (model,) = evaluate(saved("sd"), "data.height=32", "data.width=32")["models"]
    assert model["distance"] > 0 and model["motion"] is model["distance_movement"] is None


@slow
def test_marked_rows_are_the_real_clips_and_the_rest_is_searched(job, clips, evaluate, tmp_path):
    rows = (f"{clips}/clip{n}.mp4,clip {n},{'yes' if n < 3 else ''}\n" for n in range(6))
    (data := tmp_path / "clips.csv").write_text("video,caption,held_out\n" + "".join(rows))
    run = mm.train(job, f"data.path={data}", "data.buckets=[[5,32,48],[9,16,32]]", "train.steps=1")
    report = evaluate(run, data=data)
    assert report["models"][0]["val_loss"] == pytest.approx(runs.val_losses(run)[-1], rel=1e-5)
    assert sorted(row["prompt"] for row in report["prompts"]) == ["clip 0", "clip 1", "clip 2"]
    assert re.search(r"clip[345]", report["models"][0]["closest"]["training_clip"])
    assert not any("trained a model" in note for note in report["notes"])


@slow
def test_only_what_is_missing_is_made_and_prompts_stay_text(job, evaluate, tmp_path, monkeypatch):
    run, made, latents = mm.train(job, "train.steps=1"), [], Pipeline.latents
    monkeypatch.setattr(Pipeline, "latents", lambda *a: made.append(a[1]) or latents(*a))
    (prompts := tmp_path / "prompts.txt").write_text("\r\n\r\n".join(HOSTILE), "utf-8-sig")

    def count(*words):
        made.clear()
        return evaluate(run, "--prompts", prompts, *words), len(made)

    assert count("--max-prompts", 2)[1] == 4
    (first, new), (again, none) = count(), count()
    assert (new, none) == (2, 0) and first == again
    page = Page(tmp_path / "eval/index.html")
    assert set(HOSTILE) <= set(page.texts) and not page.tags & {"img", "link"}
    assert "<script>alert" not in (tmp_path / "eval/index.html").read_text()
    assert len(page.links) > 6 and all(
        (tmp_path / "eval" / link).is_file() for link in page.links - {"#videos"}
    )
    folder = tmp_path / "eval" / first["models"][0]["videos"]
    named = json.loads((folder.parent / "prompts.json").read_text())
    assert {path.name for path in folder.iterdir()} == set(named) > {"a fox, in snow-1.mp4"}

    (mine := folder / "mine.mp4").write_text("the user's")
    assert count("--samples", 1, "--guidance", 2)[1] == 3
    assert len(list(folder.iterdir())) == 4 and mine.exists()
    mm.train(job, "train.steps=2")
    assert count("--samples", 1)[1] == 3


@slow
def test_the_other_flags_reach_the_videos_and_the_report(job, wan, clips, evaluate, tmp_path):
    run = mm.train(job, "lora.rank=2", "train.lr=2e-2", "train.steps=1")
    text = pipelines.LAYERS | {"vocab_size": 80, "eos_token_id": 1}
    sizes = {"text_config": text, "vision_config": pipelines.VISION}
    judge = pipelines.save_vision_model(tmp_path / "clip", "CLIP", **sizes)
    pipelines.letter_tokenizer().save_pretrained(judge)
    shared = [*pipelines.SMALL_JOB[:4], "--lora", run, "--seed", 7, "--negative-prompt", "dull"]
    report = evaluate(wan, *shared, "--samples", 1, "--text-model", judge, "--train-data", clips)
    (model,), row, own = report["models"], report["prompts"][0], tmp_path / "own.mp4"
    assert -1 < model["text_alignment"] < 1 and report["settings"]["training_clips"] == 6
    words = [wan, *shared, "--prompt", row["prompt"], "--steps", 2, "--output", own]
    assert main(["sample", *map(str, words)]) == 0
    assert own.read_bytes() == (tmp_path / "eval" / row["videos"][0][0]).read_bytes()


@slow
def test_losses_on_other_noise_are_not_compared(job, evaluate, tmp_path, capsys):
    shifts = (
        ["train.steps=1", f"diffusion.shift={n}", f"train.output_dir={tmp_path}/{n}"] for n in "13"
    )
    report = evaluate(*(mm.train(job, own) for own in shifts), "--samples", 1)
    assert {own["metric"] for own in report["differences"]} & {"val_loss", "distance"} == {
        "distance"
    }
    assert "does not compare these models" in capsys.readouterr().out


@slow
def test_a_broken_clip_is_left_out(job, evaluate, tmp_path):
    data = media.write_dataset(tmp_path / "held", 4)
    media.damage(data / "clip1.mp4")
    run = mm.train(job, f"validation.path={data}", "train.steps=1")
    report = evaluate(run, "--samples", 1, data=data)
    assert report["settings"]["real_clips"] == len(report["prompts"]) == 3
    assert report["models"][0]["val_loss"] == pytest.approx(runs.val_losses(run)[-1], rel=1e-5)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["a.safetensors"], "Give its base model before it"),
        (["{wan}", "--samples", "0"], "--samples 0 must be between"),
        (["{wan}", "--ema"], "has no EMA weights"),
        (["{wan}", "--steps", "0"], "steps=0 must be between"),
        (["{wan}", "--data", "{tmp}/absent"], "--data: .*absent does not exist"),
        (["{wan}", "--data", "{tmp}"], "is inside the dataset"),
        (["{wan}", "--features", "{wan}/text_encoder"], "is not a transformers vision model"),
        (["{wan}", "--text-model", "{features}"], "reads no text"),
        (["{wan}", "--output", "{tmp}"], "cannot tell that it wrote .*index.html"),
    ],
)
def test_mistakes_show_before_any_sampling(
    wan, features, evaluate, tmp_path, capsys, words, message
):
    (tmp_path / "index.html").write_text("the user's")
    words = [word.format(wan=wan, tmp=tmp_path, features=features) for word in words]
    evaluate(*words, *pipelines.SMALL_JOB[:4], status=2)
    assert re.search(message, capsys.readouterr().err) and not list(tmp_path.rglob("*.mp4"))
