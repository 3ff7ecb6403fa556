"""No command leaves the user in silence. The tests go by the order of events, not by the clock."""

import io
import json
import sys
import threading
from types import SimpleNamespace

import pytest

from mm.cli import arguments, display, main
from mm.common import progress as phases
from mm.common.progress import open_phases, working
from tests.support import runs
from tests.support.checking import run

# Each command's arguments, and what its first line has to name.
COMMANDS = {
    "train": (["demo", "my.yaml", "logging.mirror=s3://me:secret@bucket"], "demo, my.yaml"),
    "sample": (["runs/a", "--prompt", "a", "--output", "a.mp4"], "runs/a"),
    "eval": (["runs/a", "runs/b", "--data", "clips", "--output", "out"], "runs/a, runs/b"),
    "import": (["flow.json", "--output", "my.yaml"], "flow.json"),
    "prepare": (["footage", "--output", "out"], "footage"),
    "check": (["my.yaml", "--json"], "my.yaml"),
    "encode": (["my.yaml"], "my.yaml"),
    "export": (["runs/a", "--output", "out"], "runs/a"),
    "plan": (["demo", "--devices", "8", "--memory-gb", "80", "--json"], "8 device(s)"),
    "search": (["vae", "--compression", "48"], "48"),
    "doctor": ([], "device"),
    "demo": (["--output", "runs/balls"], "runs/balls"),
}
UNTIL_TORCH = """
import contextlib, io, json, sys
from mm.cli import main

sys.modules["torch"] = None  # Importing it now fails.
said = {}
for name, words in json.loads(sys.argv[1]).items():
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        with contextlib.suppress(ImportError):
            main([name, *words])
    said[name] = out.getvalue(), err.getvalue()
print(json.dumps(said))
"""


def test_every_command_says_what_it_does_before_it_needs_torch(tmp_path):
    words = json.dumps({name: COMMANDS[name][0] for name in arguments._COMMANDS})
    command = [sys.executable, "-c", UNTIL_TORCH, words]
    output = runs.finish(command, cwd=tmp_path, env=runs.importing_from(runs.ROOT))
    for name, (printed, said) in json.loads(output).items():
        assert COMMANDS[name][1] in said.splitlines()[0], name
        assert "secret" not in said and not printed


@pytest.fixture
def watched(monkeypatch):
    """A display on a made-up clock. `wait(seconds)` returns the lines of that time."""
    clock = SimpleNamespace(now=1000.0)
    for module in (display, phases):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    shown = display._Display()

    def wait(seconds):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stderr", screen := io.StringIO())
            for _ in range(seconds):
                clock.now += 1
                shown.break_silence()
        return screen.getvalue().splitlines()

    return shown, wait


def test_long_work_is_named_less_and_less_often_and_short_work_never(watched):
    _, wait = watched
    with working("mm train"):
        with working("Hashing files"):
            assert wait(4) == []
        assert wait(1) == ["mm train: 5 s so far."]
        with working("Loading weights"):
            times = (5, 10, 20, 40, 80, 140, 200)
            assert wait(200) == [f"Loading weights: {time} s so far." for time in times]
    assert wait(100) == []


def test_a_slow_task_shows_its_total_before_its_first_item_is_done(watched):
    progress, wait = watched
    with working("mm sample"):
        progress("denoise", 0, 30)
        (line,) = wait(100)
        assert line.startswith("denoise:") and " 0/30 " in line
        progress("denoise", 30, 30)
        assert wait(60) == ["mm sample: 160 s so far."]


@pytest.mark.parametrize("rank", ["0", "1"])
def test_only_the_first_rank_speaks_and_only_on_standard_error(monkeypatch, rank):
    looked = threading.Event()
    break_silence = display._Display.break_silence

    def look(self):
        break_silence(self)
        looked.set()

    def doctor(*_):
        if any(thread.name == "mm-display" for thread in threading.enumerate()):
            looked.wait()
        display.show("report")

    monkeypatch.setenv("RANK", rank)
    monkeypatch.setattr(display, "_PATIENCE_SECONDS", 0)
    monkeypatch.setattr(display._Display, "break_silence", look)
    monkeypatch.setattr("mm.cli.commands.doctor", doctor)
    _, printed, said = run("doctor")
    assert printed == "report\n"
    assert ("\nmm doctor: " in said) if rank == "0" else not said


@pytest.mark.slow
def test_the_long_parts_of_a_job_have_names(job, held_out, tmp_path, monkeypatch):
    named = set()

    class Recording(list):
        def append(self, phase):
            named.add(phase.name)
            super().append(phase)

    def names_in(*words):
        named.clear()
        assert main([str(word) for word in words]) == 0 and not open_phases()
        return named

    monkeypatch.setattr(phases, "_phases", Recording())
    job += [f"validation.path={held_out}", "preview.prompts=a", "preview.steps=1"]
    assert names_in("train", *job, "train.steps=1") >= {
        *("Loading weights", "Hashing files", "Running the first step"),
        *("Validating", "Making previews", "Saving a checkpoint"),
    }
    assert "Writing the model" in names_in("export", tmp_path / "run", "--output", tmp_path / "out")
    video = ["--prompt", "a", "--steps", 1, "--output", tmp_path / "a.mp4"]
    assert names_in("sample", tmp_path / "run", *video) >= {
        "Decoding the video",
        "Writing the video",
    }
