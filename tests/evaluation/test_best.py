"""`RUN@best`: what a verdict leaves in a run, and what each command then takes the name for."""

import json
import shlex
import shutil

import pytest
import torch
from safetensors.torch import load_file

import mm
from mm.cli import main
from mm.common.errors import CannotWrite
from mm.evaluation import recording
from mm.evaluation.candidates import find_run
from mm.evaluation.recording import Entrant, record_verdict
from mm.loading.source import ModelSource
from mm.sampling.denoise import Settings
from tests.support import families, pipelines, runs

slow = pytest.mark.slow
pytestmark = pytest.mark.xdist_group("best")
LORA = ["lora.rank=2", "train.lr=2e-2", "train.steps=3", "checkpoint.every=1", "data.trigger=ohwx"]
UP = "predictor.blocks.0.attn1.to_q.lora_B.weight"
ANSWER = "This is what the verdict said."


@pytest.fixture(scope="module")
def trained(wan, clips, tmp_path_factory):
    folder = tmp_path_factory.mktemp("best") / "run"
    places = [f"from_pretrained={wan}", f"data.path={clips}", f"train.output_dir={folder}"]
    return mm.train(places, pipelines.SMALL_JOB, LORA, "ema.decay=0.5")


@pytest.fixture
def fox(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "my fox")


def step(run, number):
    return run / f"checkpoints/step-{number:06d}"


def judge(base, models, leaders, strength=1.0, keys=()):
    """Records a verdict in which one of the leaders wins, several tie, and none is no choice."""
    names = [str(name) for name in (base, *models)]
    leaders = [str(name) for name in leaders]
    outcome = {0: "none", 1: "winner"}.get(len(leaders), "tie")
    status = dict.fromkeys(leaders, "best" if outcome == "winner" else "tied") | {names[0]: "base"}
    verdict = {
        "best": leaders[0] if outcome == "winner" else None,
        "strength": strength if outcome == "winner" else None,
        "outcome": outcome,
        "answer": ANSWER,
        "tied": leaders if outcome == "tie" else [],
        "judged": [
            {"model": n, "name": name, "strength": strength, "status": status.get(name, "worse")}
            for n, name in enumerate(names)
        ],
    }
    settings = Settings((5, 32, 32), 8, steps=4, guidance=1.5)
    sources = [ModelSource.find(name, keys) for name in names]
    entrants = [Entrant(n, s.run, settings, s.config) for n, s in zip(names, sources, strict=True)]
    return record_verdict(verdict, entrants)


@pytest.fixture
def choose(wan, fox):
    """Judges these steps of the run."""

    def record(leaders, among=(1, 2, 3), **options):
        models = [step(fox, number) for number in among]
        return judge(wan, models, [step(fox, number) for number in leaders], **options)

    return record


def named(name):
    run = ModelSource.find(name).run
    return run.manifest.step, run.ema


def export(name, path, *flags):
    assert main(["export", str(name), "--output", str(path), *flags]) == 0
    return load_file(path)


def test_the_winner_is_exported_beside_other_files_with_how_to_use_it(
    fox, choose, tmp_path, capsys, monkeypatch
):
    (folder := tmp_path / "loras/sub").mkdir(parents=True)
    turbo = folder.parent / "turbo.safetensors"
    last = export(fox, turbo)
    said = " ".join(capsys.readouterr().out.split())
    assert "Trigger: ohwx Strength: 1 Steps:" in said and "the run's own settings" in said
    before = {path: path.is_file() and path.read_bytes() for path in folder.parent.iterdir()}

    command = choose([2], strength=0.8, keys=[f"sampling.loras={turbo}:0.5"])
    assert shlex.split(command) == ["mm", "export", f"{fox}@best", "--output", "my fox.safetensors"]
    monkeypatch.chdir(folder.parent)
    assert main(shlex.split(command)[1:]) == 0
    out, err = capsys.readouterr()
    assert "is step-000002, which the last verdict chose" in err
    said = " ".join(out.split())
    assert "Trigger: ohwx Strength: 0.8 (training's is 1) Steps: 4 Guidance: 1.5" in said
    assert f"With: {turbo} at strength 0.5" in said and "Judged on" not in said
    written = folder.parent / "my fox.safetensors"
    after = {path: path.is_file() and path.read_bytes() for path in folder.parent.iterdir()}
    assert after == before | {written: written.read_bytes()}
    found = load_file(written)["diffusion_model.blocks.0.self_attn.q.lora_up.weight"]
    assert torch.equal(found, runs.stored(fox, UP, 2))
    assert not torch.equal(found, last["diffusion_model.blocks.0.self_attn.q.lora_up.weight"])

    export(fox, tmp_path / "last.safetensors")
    assert "chose step-000002 instead" in capsys.readouterr().out
    words = ["export", str(fox), f"sampling.loras={turbo}:0.5", "--output", str(turbo)]
    assert main(words) == 2 and "is also an input" in capsys.readouterr().err


def test_the_export_names_another_base_that_its_steps_are_for(wan, fox, choose, tmp_path, capsys):
    other = shutil.copytree(wan, tmp_path / "other")
    choose([2], keys=[f"from_pretrained={other}"])
    export(f"{fox}@best", tmp_path / "fox.safetensors")
    assert f"Judged on: {other} Steps: 4" in " ".join(capsys.readouterr().out.split())


def test_the_marks_go_together_and_the_run_may_move(wan, fox, choose, tmp_path, monkeypatch):
    choose([2])
    monkeypatch.chdir(tmp_path)
    fox = fox.rename(tmp_path / "moved")
    for name in (f"{fox}@best", "moved/@best", "./moved@BEST"):
        assert named(name) == (2, False)
    for name in ("moved@best", "moved/checkpoints/step-000002"):  # A relative base is a hub id.
        assert find_run(name, ema=False).folder == step(fox, 2)
    assert named("moved@best@ema") == named("moved@ema@best") == (2, True)
    judge(wan, [step(fox, 1), f"{step(fox, 1)}@ema"], [f"{step(fox, 1)}@ema"])
    assert named("moved@best") == (1, True)
    for name in (step(fox, 1), wan, "nowhere"):
        with pytest.raises(mm.UserError, match="@best goes after a run's folder"):
            mm.load(f"{name}@best")
    shutil.copytree(fox, tmp_path / "moved@best")
    assert named("moved@best") == (3, False)


@slow
def test_without_a_winner_it_says_what_the_verdict_was(fox, choose, caplog):
    with pytest.raises(mm.UserError, match="No verdict has judged.*mm eval .* --all-checkp"):
        named(f"{fox}@best")
    choose([2])
    assert choose([]) is None
    with pytest.raises(mm.UserError, match=f'chose none: "{ANSWER}"'):
        named(f"{fox}@best")
    assert shlex.split(choose([2, 1]))[2] == str(step(fox, 2))
    assert named(f"{fox}@best") == (2, False)
    assert f'only leads a tie. The last verdict was a tie: "{ANSWER}"' in caplog.text
    (fox / "checkpoints/best").write_text("step-000001")
    assert named(f"{fox}@best") == (1, False)
    assert "checkpoints/best: it has the lowest val_loss. The last verdict was a tie" in caplog.text
    (fox / "checkpoints/best").write_text("step-000003")  # The verdict found it worse than both.
    assert named(f"{fox}@best") == (2, False)


def test_it_says_which_later_checkpoints_the_verdict_has_not_seen(fox, choose, caplog):
    choose([1])
    assert named(f"{fox}@best") == (1, False) and "did not judge" not in caplog.text
    choose([1], among=(1, 2))
    assert named(f"{fox}@best") == (1, False) and "did not judge step-000003" in caplog.text


@slow
def test_a_choice_stands_until_a_verdict_makes_or_doubts_one(wan, fox, choose, tmp_path, caplog):
    other = shutil.copytree(fox, tmp_path / "other")
    base = shutil.copytree(fox, tmp_path / "base")
    judge(base, [fox, other], [other])
    assert not (base / "verdict.json").exists()
    with pytest.raises(mm.UserError, match="preferred another model"):
        named(f"{fox}@best")
    choose([2])
    judge(wan, [f"{fox}@best", other], [other])
    choose([], among=[1])
    judge(step(fox, 2), [], [])
    assert named(f"{fox}@best") == (2, False)
    choose([3], among=[3])
    with caplog.at_level("INFO", "mm"):
        assert named(f"{fox}@best") == (3, False)
    assert "was step-000002, which took no part" in caplog.text
    assert "It judged no other checkpoint of this run" in caplog.text


@slow
def test_a_file_that_cannot_be_written_or_read_is_left_as_it_is(fox, choose, caplog, monkeypatch):
    for text, cause in (('{"format_version": 2}', "newer release"), ("{}", "is not a verdict")):
        (fox / "verdict.json").write_text(text)
        assert shlex.split(choose([2]))[2] == str(step(fox, 2))
        assert (fox / "verdict.json").read_text() == text and cause in caplog.text
        with pytest.raises(mm.UserError, match=cause):
            named(f"{fox}@best")
    (fox / "verdict.json").unlink()

    def refuse(path, _):
        raise CannotWrite(path, "Read-only file system")

    monkeypatch.setattr(recording, "write_json", refuse)
    assert shlex.split(choose([2]))[2] == str(step(fox, 2))
    assert "does not follow this verdict" in caplog.text and "Read-only" in caplog.text


@slow
def test_the_choice_is_kept_and_mirrored_but_not_once_it_is_written_again(fox, choose, tmp_path):
    choose([2])
    mirror = tmp_path / "mirror"
    mm.train(fox / "config.json", "train.steps=4", "checkpoint.keep=1", f"logging.mirror={mirror}")
    assert runs.checkpoints(fox) == ["step-000002", "step-000004"]
    assert named(f"{mirror}@best") == (2, False)
    for number in (2, 4):
        shutil.rmtree(step(fox, number))
    mm.train(fox / "config.json", "train.steps=2", "train.lr=1e-3", "logging.mirror=null")
    with pytest.raises(mm.UserError, match="chose step-000002, which has since been removed or wr"):
        named(f"{fox}@best")


@slow
def test_it_samples_as_the_checkpoint_does(wan, fox, choose):
    choose([1])

    def video(model, *keys, **options):
        return mm.load(model, *keys, **options).generate(
            "ohwx", frames=5, height=32, width=48, steps=1
        )

    expected = video(wan, lora=f"{step(fox, 1)}:0.8")
    torch.testing.assert_close(video(wan, lora=f"{fox}@best:0.8"), expected)
    torch.testing.assert_close(video(f"{fox}@best", lora=f"{fox}@best:0.8"), expected)
    found = video(fox, f"sampling.loras={fox}@best:0.8", lora=f"{fox}:0")
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert abs(video(wan, lora=f"{fox}:0.8") - expected).max() > 1e-3


@slow
@pytest.mark.parametrize(
    ("keys", "recorded"),
    [
        (["from_pretrained={}"], {"predictor.from_pretrained": "{}@ema"}),
        (
            ["lora.from_pretrained={}", "sampling.loras={}:0.5"],
            {"lora.from_pretrained": "{}@ema", "sampling.loras": ["{}@ema:0.5"]},
        ),
        (
            ["from_pretrained=null", "recipe=distill", "distill.teacher={}"],
            {"distill.teacher": "{}", "distill.teacher_ema": True},
        ),
    ],
    ids=["weights", "adapters", "teacher"],
)
def test_a_run_keeps_the_checkpoint_that_it_began_with(job, wan, fox, choose, keys, recorded):
    judge(wan, [f"{step(fox, 1)}@ema", fox], [f"{step(fox, 1)}@ema"])
    job += [key.format(f"{fox}@best") for key in keys]
    for steps in (1, 2):
        config = json.loads((mm.train(job, f"train.steps={steps}") / "config.json").read_text())
        for key, value in recorded.items():
            section, name = key.split(".")
            expected = json.dumps(value).replace("{}", step(fox, 1).as_posix())
            assert json.dumps(config[section][name]) == expected
        choose([3])


@pytest.mark.exhaustive
def test_an_expert_follows_the_mark(job, saved, tmp_path):
    job += families.Case("a14b", "t2v").settings(saved("a14b"))
    run = mm.train(job, LORA, "train.steps=2")
    judge(saved("a14b"), [step(run, 1), run], [step(run, 1)])
    expected = mm.load(saved("a14b"), lora=f"{step(run, 1)}:0.8@high").loras[0]
    for ending in (":0.8@high", "@high:0.8"):
        found = mm.load(saved("a14b"), lora=f"{run}@best{ending}").loras[0]
        assert found.digest() == expected.digest() and list(found.updates) == ["predictor"]
    config = mm.load_config(job, f"lora.from_pretrained={run}@best@low", "train.output_dir=other")
    assert config.lora.from_pretrained == f"{step(run, 1).as_posix()}@low"
    export(f"{run}@best@low", tmp_path / "one/fox.safetensors")
    assert [path.name for path in (tmp_path / "one").iterdir()] == ["fox.safetensors"]
    assert main(["export", str(step(run, 1)), "--output", str(tmp_path / "both.safetensors")]) == 0
    low = tmp_path / "both_low_noise.safetensors"
    torch.testing.assert_close(load_file(tmp_path / "one/fox.safetensors"), load_file(low))
    assert main(["export", f"{run}@best@low", "--output", str(tmp_path / "folder")]) == 2
