"""The commands under Wine, with Windows' own Python and wheels. `make test-windows` runs these.

The tests themselves run on Linux, whose results are the oracle. Every job works in a folder with
spaces and accents on drive C:. Drive Z: is Linux's root folder.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import yaml
from safetensors.torch import load_file

import mm
from mm.cli import main
from tests.docs import test_tutorial as tutorial
from tests.support import installations, media, pipelines, runs
from tests.support.preparing import rows_of
from tests.windows.commands import END

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("WINDOWS_PYTHON" not in os.environ, reason="make test-windows runs these"),
]
WATCHED = [
    "validation.every=1",
    "checkpoint.every=1",
    "checkpoint.keep=1",
    "checkpoint.keep_best=1",
]


def on_z(path):
    return "Z:" + str(path).replace("/", "\\")


class Windows:
    def __init__(self, folder, hub_cache):
        self.folder = folder
        inside = folder.relative_to(Path(os.environ["WINEPREFIX"], "drive_c"))
        self.path = "C:\\" + "\\".join(inside.parts)  # the same folder, as Windows names it
        self._variables = {
            "PYTHONPATH": on_z(runs.ROOT),
            "HF_HOME": on_z(hub_cache.parent),
            "HF_HUB_CACHE": on_z(hub_cache),
            "HF_HUB_OFFLINE": "1",
        }

    def start(self, *arguments, **variables):
        """Wine's Python takes pipes for its standard streams, and no files."""
        return subprocess.Popen(
            ["wine", os.environ["WINDOWS_PYTHON"], *map(str, arguments)],
            cwd=self.folder,
            env=os.environ | self._variables | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="cp1252",
            errors="replace",
        )

    def python(self, *arguments, status=0, **variables):
        said = (process := self.start(*arguments, **variables)).communicate()[0]
        assert process.returncode == status, said[-6000:]
        return said

    def mm(self, *commands, statuses=None):
        """Each command's output. They share one process, and by default each must succeed."""
        (self.folder / "commands.json").write_text(json.dumps(commands))
        said = self.python("-m", "tests.windows.commands", "commands.json")
        parts = re.split(rf"^{END} (\d+)$", said, flags=re.M)
        assert list(map(int, parts[1::2])) == (statuses or [0] * len(commands)), said[-9000:]
        return parts[:-1:2]


@pytest.fixture
def windows(hub, tmp_path):
    with tempfile.TemporaryDirectory(dir=Path(os.environ["WINEPREFIX"], "drive_c")) as top:
        (folder := Path(top, "Zoë's vidéos à moi")).mkdir()
        yield Windows(folder, tmp_path / "hub")


def write_clips(folder):
    """Names that Windows sorts otherwise than Linux, and that its code page lacks."""
    for seed, name in enumerate(["B", "a", "a b/c", "a0/é", "Z/東京", "_z"]):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        media.write_clip(folder / f"{name}.mp4", seed, caption=f"déjà vu {seed}")
    return folder


def test_the_tutorial(windows, wan, footage, features, hub, tmp_path, monkeypatch):
    base = hub("Wan-AI/Wan2.1-T2V-1.3B-Diffusers", wan)
    home = windows.folder
    shutil.copytree(footage, home / "footage", ignore=shutil.ignore_patterns("*.txt"))
    (home / "footage/bikes.mp4").rename(home / "footage/vélos à 東京.mp4")
    (home / "footage/壊れた.mp4").write_text("cut off")
    commands = []
    for language, text in tutorial.BLOCKS:
        if language == "yaml":
            settings = yaml.safe_dump(tutorial.shrunk(text))
            (home / "mine.yaml").write_text(settings, "utf-8-sig", newline="\r\n")
        elif language == "bash":
            commands += [shlex.split(line)[1:] for line in text.splitlines()]
    trains = [words for words in commands if words[0] == "train"]
    trains[0].append("SIGINT@step-000002-prompts")
    commands.insert(commands.index(trains[1]), [*trains[1], "SIGBREAK@step-000004-prompts"])
    long_prompt = "a cyclist in the snow, " * 9
    (home / "prompts.txt").write_text(long_prompt)
    commands.append(
        [
            *("eval", base, "runs\\mine", "--data", "dataset", "--output", "report"),
            *("--features", on_z(features), "--steps", "2", "--prompts", "prompts.txt"),
        ]
    )
    statuses = [0] * len(commands)
    statuses[4:6] = [128 + 2, 128 + 21]
    doctor, prepared, checked, *_ = windows.mm(*commands, statuses=statuses)

    assert "All checks passed" in doctor and "uncompiled" in doctor
    assert "data.path=dataset" in prepared and "usable clip(s), 0 skipped" in checked
    assert "../footage/vélos à 東京.mp4" in (home / "dataset/clips.csv").read_text()
    assert runs.checkpoints(home / "runs/mine") == [f"step-{n:06d}" for n in (2, 3, 4, 5, 6, 8)]
    assert len(json.loads((home / "report/report.json").read_text())["models"]) == 2

    monkeypatch.chdir(home)
    unbroken = mm.train("wan2.1-t2v-1.3b", "mine.yaml", f"train.output_dir={tmp_path}/unbroken")
    runs.assert_same_curve(home / "runs/mine", unbroken)
    words = ["--prompt", tutorial.PROMPT, "--seed", "1", "--output", "on-linux.mp4"]
    assert main(["sample", "runs/mine", *words]) == 0
    there, here = (tutorial.frames_of(name).astype(int) for name in ("cyclist.mp4", "on-linux.mp4"))
    assert np.abs(there - here).mean() < 2
    for form, name in (("comfyui", "for-comfyui"), ("diffusers", "for-diffusers")):
        assert (
            main(["export", "runs/mine", "--format", form, "--output", str(tmp_path / name)]) == 0
        )
        there, here = (load_file(root / name / tutorial.LORA) for root in (home, tmp_path))
        assert there.keys() == here.keys() and all(there[key].equal(here[key]) for key in here)
    before = (home / "dataset/clips.csv").read_bytes()
    assert main(["prepare", "footage", "wan2.1-t2v-1.3b", "mine.yaml", "--output", "dataset"]) == 0
    assert (home / "dataset/clips.csv").read_bytes() == before


def test_the_tutorial_from_a_workflow_and_the_demo(windows, templates, saved, footage):
    home, name = windows.folder, "video_minimax_h3_t2v"
    shutil.copy(templates / f"{name}.json", home / "workflow.json")
    shutil.copytree(footage, home / "footage", ignore=shutil.ignore_patterns("*.txt", "big*"))
    smaller = installations.TEMPLATES[name](saved, home / "ComfyUI/models")
    smaller += ["data.height=32", "data.width=64", "preview.steps=2", "preview.batch=0"]
    smaller += ["train.steps=2", "train.global_batch_size=1", "train.warmup_steps=0"]
    lines = (line for _, text in tutorial.WORKFLOW_BLOCKS for line in text.splitlines())
    first, *others = (shlex.split(line)[1:] for line in lines)
    windows.mm(first)
    config = yaml.safe_load((home / "comfy.yaml").read_text())
    assert "missing_files" not in config
    smaller = [word.replace("=/", "=Z:/") for word in smaller]
    config = tutorial.merge(config, tutorial.combine(smaller))
    (home / "comfy.yaml").write_text(yaml.safe_dump(config))
    width = pipelines.WAN["text_dim"]
    demo = ["demo", "--output", "demo", "train.steps=1", "diffusion.sample_steps=1"]
    pipelines.save_wan(home / "with-t5", text="t5")
    demo += ["text_encoder.from_pretrained=with-t5\\text_encoder"]
    windows.mm(*others, [*demo, f"text_encoder.width={width}", f"predictor.text_dim={width}"])

    assert tutorial.frames_of(home / "before.mp4").shape[1:] == (32, 64, 3)
    lora = load_file(home / "ComfyUI/models/loras/mine.safetensors")
    assert lora and all(key.startswith("diffusion_model.") for key in lora)
    assert json.loads((home / "demo/score.json").read_text())["samples"] == 32


def test_a_killed_run_resumes_to_the_curve_of_linux(windows, wan, held_out, tmp_path):
    clips, run = write_clips(windows.folder / "mes clips"), windows.folder / "run é"
    job = [*pipelines.SMALL_JOB, *WATCHED, "validation.max_clips=1", "train.steps=12"]
    there = [f"from_pretrained={on_z(wan)}", f"validation.path={on_z(held_out)}"]
    there += [f"data.path={windows.path}\\mes clips\\", "train.output_dir=run é"]
    with windows.start("-m", "mm", "train", *job, *there) as process:
        try:
            runs.wait_until(lambda: runs.lines_written(run) >= 3, process)
        finally:
            process.kill()
    assert runs.lines_written(run) < 12
    best = f"{windows.path}\\run é\\checkpoints\\best"
    resumed, _, exported = windows.mm(
        ["train", *job, *there, f"logging.mirror={windows.path}\\copie"],
        ["sample", best, "--prompt", "é", "--steps", "1", "--output", "vidéo.mp4"],
        ["export", best, "--output", "exporté"],
    )

    here = [f"from_pretrained={wan}", f"validation.path={held_out}", f"data.path={clips}"]
    unbroken = mm.train(job, here, f"train.output_dir={tmp_path}/unbroken")
    assert "Resuming from" in resumed
    runs.assert_same_curve(run, unbroken)
    assert runs.checkpoints(run) == runs.checkpoints(unbroken)
    step = (unbroken / "checkpoints/best").readlink().name
    assert (run / "checkpoints/best").read_text() == step and step in exported
    assert (windows.folder / "copie/checkpoints/step-000012/checkpoint.json").exists()
    for folder in (run, unbroken):  # Linux goes on from what Windows saved.
        mm.train(here, f"train.output_dir={folder}", "train.steps=14")
    runs.assert_same_curve(run, unbroken)


def test_a_run_moves_to_windows_and_back(windows, wan, hub, tmp_path, caplog):
    """With its feature store, and a parent of which it holds the only copy. So does one that
    begins on Windows."""
    home, here = windows.folder, tmp_path / "here"
    model = hub("owner/wan", wan)
    write_clips(here / "clips")

    def places(root, run):
        keys = {"data.path": "clips", "data.cache_dir": "store", "train.output_dir": run}
        return [f"{key}={root}/{name}" for key, name in keys.items()]

    stored = [*pipelines.SMALL_JOB, "load_video_features=true", "load_text_features=true"]
    first = [*stored, f"from_pretrained={model}", *places(here, "parent"), "train.steps=1"]
    assert main(["encode", *first]) == 0
    parent = mm.train(first)
    job = [*stored, "lora.rank=2", f"from_pretrained={parent}"]
    unbroken = mm.train(job, places(here, "unbroken"), "train.steps=6")
    mm.train(job, places(here, "moved"), "train.steps=2")
    for name in ("clips", "store", "moved", "parent"):
        shutil.move(here / name, home / name)
    entries = sorted(home.glob("store/*/*/*"))

    begun = [*stored, "lora.rank=2", "from_pretrained=parent", *places(windows.path, "begun")]
    _, resumed, _ = windows.mm(
        ["encode", *begun],
        ["train", *places(windows.path, "moved"), "train.steps=4"],
        ["train", *begun],
    )
    assert "Resuming from" in resumed and "changed" not in resumed
    assert entries and sorted(home.glob("store/*/*/*")) == entries

    shutil.rmtree(home / "parent")
    back = shutil.move(home, tmp_path / "back")
    for name in ("moved", "begun"):
        caplog.clear()
        runs.assert_same_curve(mm.train(places(back, name), "train.steps=6"), unbroken)
        assert "changed" not in caplog.text


def test_manifests_and_configs_may_name_files_as_windows_does(windows, wan):
    write_clips(windows.folder / "clips")
    clips = f"{windows.path}\\clips"
    names = [f"{clips}\\B.mp4", f'"""{clips}\\a.mp4"""', "..\\clips\\a b\\c.mp4"]
    names += [f"{clips}\\a0\\É.MP4".lower(), f"{clips}\\Z\\東京.mp4".replace("\\", "\\\\")]
    names += [on_z(windows.folder / "clips/_z.mp4")]
    (windows.folder / "lists").mkdir()
    rows = "".join(f"{name},clip {number}\n" for number, name in enumerate(names))
    (windows.folder / "lists/m.csv").write_text(
        f"video,caption\n{rows}", "utf-8-sig", newline="\r\n"
    )
    job = [f"from_pretrained={on_z(wan)}", *pipelines.SMALL_JOB]
    musubi = f"[[datasets]]\nvideo_directory = {json.dumps(clips, ensure_ascii=False)}\n"
    musubi += 'caption_extension = ".txt"\nresolution = [48, 32]\ntarget_frames = [5]\n'
    (windows.folder / "data set.toml").write_text(musubi, "utf-8-sig", newline="\r\n")
    source = on_z(windows.folder / "clips")
    preparing = ["prepare", source, *job, "--output", "other drive", "--control", "edges"]
    listed, _, _, prepared, _, imported = windows.mm(
        ["check", *job, "data.path=lists\\m.csv"],
        preparing,
        preparing,
        ["check", *job, "data.path=other drive", "conditions.control=0"],
        ["import", "data set.toml", "--output", "imported.yaml"],
        ["check", "imported.yaml", *job],
    )
    assert "6 usable clip(s), 0 skipped" in listed
    assert "usable clip(s), 0 skipped" in prepared
    rows = rows_of(windows.folder / "other drive")
    assert rows and all(
        (windows.folder / "other drive" / row["control_path"]).is_file() for row in rows
    )
    assert "3 usable clip(s), 0 skipped" in imported  # musubi-tuner reads no subfolders.


def test_several_processes_are_refused(windows, job):
    words = [word.replace("=/", "=Z:/") for word in job]
    launched = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    assert "one process on one card" in windows.python(
        "-m", "mm", "train", *words, status=2, **launched
    )


def test_megatron_is_refused(windows, job):
    words = [word.replace("=/", "=Z:/") for word in job]
    (said,) = windows.mm(["train", *words, "parallel.mode=megatron"], statuses=[2])
    assert "parallel.mode=megatron needs" in said and "Linux" in said


def test_the_code_uses_only_what_python_and_torch_have_on_windows(tmp_path):
    runs.finish([sys.executable, "-m", "mypy", "--platform", "win32", "--cache-dir", tmp_path])


def test_triton_windows_needs_no_other_compiler(windows):
    asking = "from mm.device import compilers; print(compilers.triton_obstacle())"
    assert windows.python("-c", asking).split() == ["None"]


def test_what_releases_stored_on_linux_opens(windows):
    folder = on_z(runs.ROOT / "tests/released")
    windows.python("-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "not slow", folder)
