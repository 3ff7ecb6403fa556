"""`mm check --json`, as a user would call it."""

import contextlib
import io
import json
import tempfile
from pathlib import Path

from mm.cli import main

SIZE = ["data.frames=9", "data.height=32", "data.width=64", "data.fps=8"]


def run(*words):
    """A command's status, what it printed, and what it said on standard error."""
    with (
        contextlib.redirect_stdout(out := io.StringIO()),
        contextlib.redirect_stderr(said := io.StringIO()),
    ):
        status = main([str(word) for word in words])
    return status, out.getvalue(), said.getvalue()


def check(path, *more, status=0):
    with tempfile.TemporaryDirectory() as scratch:
        words = [f"data.path={path}", *SIZE, f"train.output_dir={scratch}", *more]
        ended, printed, said = run("check", *words, "--json")
    assert ended == status, said
    return json.loads(printed or "{}") | {"said": said.removeprefix("Checking the data.\n")}


def listed(report, *keys, part="clips"):
    """The file name and these fields of each clip."""
    return [(Path(clip["path"]).name, *map(clip.get, keys)) for clip in report[part]]
