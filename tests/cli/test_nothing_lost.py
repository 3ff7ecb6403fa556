"""mm replaces or deletes only what it wrote, or the file that the user names as the output."""

import json
import os
import re
import shutil
import stat
from contextlib import contextmanager
from pathlib import Path

import pytest

import mm
from mm.cli import main
from mm.common.files import SCRATCH
from mm.demo import run as demo
from tests.support import audit, media, pipelines, runs
from tests.support.subsets import exhaustive

pytestmark = pytest.mark.slow

MINE = b'{"made by": "the user"}\n'
SAMPLE = ["--steps", "1", "--frames", "5", "--height", "32", "--width", "32"]


def run(*words):
    return main([str(word) for word in words])


def content(folder):
    return {p: p.read_bytes() for p in folder.rglob("*") if p.is_file() and not p.is_symlink()}


def touched(words, out):
    """Every path that a command opens to write, renames, removes or leaves beneath `out`."""
    with audit.writes() as written:
        assert run(*words) == 0
    paths = {*written, *out.rglob("*")}
    paths |= {
        checkpoint / file.name  # these were written under another name, and may have been pruned
        for checkpoint in paths
        if checkpoint.parent.name == "checkpoints"
        for file in out.glob("checkpoints/step-*/*")
    }
    by_chance = re.compile(rf"{SCRATCH.pattern}|tfevents")
    paths = sorted(p for p in paths if out in p.parents and not by_chance.search(str(p)))
    # One store entry of each kind stands for the others.
    return list({re.sub(r"/[0-9a-f]{2}\b|[0-9a-f]{64}", "/", str(p)): p for p in paths}.values())


@pytest.fixture
def commands(job, wan, held_out, tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "_VARIANTS", 1)
    monkeypatch.setattr(demo.balls, "CASES", demo.balls.CASES[:1])
    out, short = tmp_path / "out", ["train.steps=2", "checkpoint.every=1", "checkpoint.keep=1"]
    short += [f"train.output_dir={out}", "data.workers=0"]
    # Each command runs once for every path that it touches, so it gets as little work as it can.
    short += [f"data.path={media.write_dataset(tmp_path / 'two', 2)}", "train.global_batch_size=1"]
    watched = [f"validation.path={held_out}", "validation.max_clips=1", "validation.draws=1"]
    watched += ["checkpoint.keep_best=1", "preview.batch=1", "preview.steps=1", "encode_once=true"]
    watched += ["logging.tensorboard=true"]
    (prompts := tmp_path / "prompts.txt").write_text("a\nb\n")
    own = [word for word in job if not word.startswith("from_pretrained")]
    return {
        "train": lambda: ["train", *job, *short, *watched],
        "profiled": lambda: ["train", *job, *short, *watched, "logging.profile_step=2"],
        "vae": lambda: ["train", *own, *short, *pipelines.VAE_JOB, *pipelines.TINY_VAE],
        "lora": lambda: ["train", *job, *short, "lora.rank=2", f"from_pretrained={mm.train(job)}"],
        "mirror": lambda: ["train", *job, "train.steps=1", f"logging.mirror={out}"],
        "encode": lambda: ["encode", *job, f"data.cache_dir={out}"],
        "check": lambda: ["check", *job, *short],
        "sample": lambda: ["sample", wan, "--prompts", prompts, *SAMPLE, "--output", out],
        "export": lambda: ["export", mm.train(job), "--output", out],
        "demo": lambda: [
            "demo",
            "--output",
            out,
            "train.steps=1",
            "diffusion.sample_steps=1",
        ],
    }


@pytest.mark.parametrize(
    "name",
    [
        "train",
        "vae",
        "lora",
        "mirror",
        "encode",
        "check",
        "sample",
        "export",
        *map(exhaustive, ["profiled", "demo"]),
    ],
)
def test_a_file_planted_at_every_path_that_a_command_touches_survives(commands, tmp_path, name):
    words, out = commands[name](), tmp_path / "out"
    paths = touched(words, out)
    assert paths
    for path in paths:
        shutil.rmtree(out)
        if name == "mirror":
            shutil.rmtree(tmp_path / "run", ignore_errors=True)
        path.parent.mkdir(parents=True)
        path.write_bytes(MINE)
        assert run(*words) in (0, 2), path
        kept = [path, path.with_name(f"damaged-{path.name}")]  # where the name is a digest
        assert MINE in [own.read_bytes() for own in kept if own.is_file()], path


def test_a_run_that_goes_on_leaves_the_users_files_in_each_of_its_folders(commands, tmp_path):
    words, out = commands["profiled"](), tmp_path / "out"
    assert run(*words) == 0
    planted = [folder / "notes.json" for folder in [out, *filter(Path.is_dir, out.rglob("*"))]]
    planted += [next(out.glob("previews/step-000002*.png")), out / "previews/step-000004-batch.mp4"]
    for path in planted:
        path.write_bytes(MINE)
    assert run(*words, "train.steps=4", "checkpoint.keep_best=0") == 0
    assert [
        path for path in planted if "best" not in path.parts and path.read_bytes() != MINE
    ] == []
    assert [path.name for path in out.glob("checkpoints/step-000002/*")] == ["notes.json"]


def test_the_vae_recipe_leaves_the_clips_in_its_vae_folder(job, clips, tmp_path):
    inside = shutil.copytree(clips, tmp_path / "run/vae")
    before, vae = content(inside), [*job[1:], *pipelines.VAE_JOB, *pipelines.TINY_VAE]
    for steps in (1, 2):
        mm.train(vae, f"data.path={inside}", f"train.steps={steps}")
    assert before.items() < content(inside).items()
    assert (inside / "diffusion_pytorch_model.safetensors").exists()


@pytest.mark.parametrize("name", ["config.json", "metrics.jsonl"])
@pytest.mark.parametrize("command", ["train", "demo"])
def test_another_trainers_folder_is_refused_before_anything_is_written(
    job, tmp_path, capsys, name, command
):
    (out := tmp_path / "run").joinpath("checkpoints/epoch-1").mkdir(parents=True)
    (out / name).write_text('{"step": 1, "loss": 0.5}\n')
    before = content(out), sorted(out.rglob("*"))
    assert run(*(["train", *job] if command == "train" else ["demo", "--output", out])) == 2
    assert name in capsys.readouterr().err
    assert (content(out), sorted(out.rglob("*"))) == before


def test_the_demo_refuses_another_run_before_it_writes_clips(job, capsys):
    before = content(out := mm.train(job, "train.steps=1"))
    assert run("demo", "--output", out) == 2
    assert "other data" in capsys.readouterr().err and content(out) == before


def test_a_mirror_takes_one_run_only(job, tmp_path):
    job += [f"logging.mirror={tmp_path}/mirror", "train.steps=1"]
    mm.train(job)
    before = content(tmp_path / "mirror")
    with pytest.raises(mm.UserError, match="logging.mirror.*another run"):
        mm.train(job, f"train.output_dir={tmp_path}/other")
    assert content(tmp_path / "mirror") == before and not (tmp_path / "other").exists()
    mm.train(job, "train.steps=2")
    assert len(runs.metrics(tmp_path / "mirror")) == 2


def test_sampling_leaves_earlier_latents_and_its_inputs(wan, tmp_path, capsys):
    (latents := tmp_path / "a.latents.safetensors").write_bytes(MINE)
    assert run("sample", wan, "--prompt", "a", *SAMPLE, "--output", tmp_path / "a.mp4") == 0
    assert latents.read_bytes() == MINE and len(content(tmp_path)) == 2
    (image := tmp_path / "first.png").write_bytes(MINE)
    assert run("sample", wan, "--prompt", "a", "--image", image, "--output", image) == 2
    assert "also an input" in capsys.readouterr().err and image.read_bytes() == MINE


def test_a_sheet_does_not_replace_a_clip_under_any_of_its_names(job, clips, tmp_path, capsys):
    before = content(data := shutil.copytree(clips, tmp_path / "data"))
    (tmp_path / "link").symlink_to(data)
    for sheet in (data / "clip1.mp4", tmp_path / "link/clip2.mp4"):
        assert run("check", *job, f"data.path={data}", "--sheet", sheet) == 2
        assert "also an input" in capsys.readouterr().err
    assert content(data) == before
    (tmp_path / "named.png").write_bytes(MINE)
    assert run("check", *job, "--sheet", tmp_path / "named.png") == 0
    assert (tmp_path / "named.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("move", [shutil.copytree, shutil.move], ids=["cp", "mv"])
def test_a_runs_config_means_the_folder_that_it_is_in(job, tmp_path, move):
    old = mm.train(job, "train.steps=2", "checkpoint.keep=1", "encode_once=true")
    before, new = content(old), Path(move(old, tmp_path / "new"))
    assert mm.train(new / "config.json", "train.steps=4") == new
    assert content(old) == (before if move is shutil.copytree else {})
    assert json.loads((new / "config.json").read_text())["train"]["output_dir"] == str(new)
    whole = mm.train(job, "encode_once=true", f"train.output_dir={tmp_path}/whole")
    runs.assert_same_curve(new, whole, 0)


def test_clips_inside_a_run_move_with_it(job, tmp_path):
    inside = media.write_dataset(tmp_path / "run/clips", 3)
    new = mm.train(job, f"data.path={inside}", "train.steps=1").rename(tmp_path / "new")
    assert len(runs.metrics(mm.train(new / "config.json", "train.steps=2"))) == 2


@contextmanager
def umask(mask):
    before = os.umask(mask)
    try:
        yield
    finally:
        os.umask(before)


@pytest.mark.parametrize("mask", [0o002, 0o027])
def test_every_file_follows_the_umask_and_an_empty_folder_is_filled(job, tmp_path, mask):
    (out := tmp_path / "export").mkdir(mode=0o711)
    inode = out.stat().st_ino
    with umask(mask):
        full = mm.train(job, "train.steps=1", "encode_once=true")
        lora = mm.train(job, "train.steps=1", "lora.rank=2", f"train.output_dir={tmp_path}/lora")
        assert run("export", full, "--output", out) == 0
        assert run("export", lora, "--output", tmp_path / "adapter") == 0
    assert (out.stat().st_ino, stat.S_IMODE(out.stat().st_mode)) == (inode, 0o711)
    modes = {path: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*") if path != out}
    usual = {path: (0o777 if path.is_dir() else 0o666) & ~mask for path in modes}
    assert modes == usual
