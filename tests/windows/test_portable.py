"""What Windows needs of the code, as far as Linux can show it. test_wine.py has the rest."""

import io
import json
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import mm
from mm import device
from mm.cli import main
from mm.common.paths import full_path, is_rooted, is_url
from mm.loading.sampling_loras import split_source
from tests.support import runs
from tests.windows.commands import END, POSIX_MODULES, POSIX_NAMES


def test_no_module_needs_a_name_that_windows_lacks():
    """A module may ask for one with `hasattr`, or import one inside a function."""
    found = []
    names = [f"{module}.{name}" for module, names in POSIX_NAMES.items() for name in names]
    used = re.compile(rf"\b(?:{'|'.join(map(re.escape, names))})\b")
    imported = re.compile(rf"^(?:import|from) (?:{'|'.join(POSIX_MODULES)})\b", re.M)
    for path in Path(mm.__file__).parent.rglob("*.py"):
        text = path.read_text("utf-8")
        found += [(path.name, line) for line in imported.findall(text)]
        for name in used.findall(text):
            if 'hasattr({}, "{}")'.format(*name.split(".")) not in text:
                found.append((path.name, name))
    assert found == []


@pytest.mark.slow
def test_a_run_trains_resumes_and_samples_with_posix_hidden(job, held_out, unbroken, tmp_path):
    watched = [f"validation.path={held_out}", "validation.every=1", "checkpoint.keep_best=1"]
    best = tmp_path / "run/checkpoints/best"
    commands = [
        ["train", *job, *watched, "train.steps=2"],
        ["train", *job, *watched],
        ["sample", str(best), "--prompt", "a", "--steps", "1", "--output", f"{tmp_path}/a.mp4"],
    ]
    (listed := tmp_path / "commands.json").write_text(json.dumps(commands))
    said = runs.finish([sys.executable, "-m", "tests.windows.commands", listed, "--hide-posix"])
    assert re.findall(rf"{END} (\d+)", said) == ["0"] * 3, said
    runs.assert_same_curve(tmp_path / "run", unbroken())
    losses = runs.val_losses(tmp_path / "run")
    assert best.read_text() == f"step-{losses.index(min(losses)) + 1:06d}"


@pytest.mark.slow
def test_a_file_that_names_the_best_step_serves_as_the_link_does(job, held_out, tmp_path):
    watched = [f"validation.path={held_out}", "validation.every=1", "checkpoint.keep_best=1"]
    run = mm.train(job, watched, "lora.rank=2", "ema.decay=0.5", "train.steps=2")
    (best := run / "checkpoints/best").unlink()
    best.write_text("step-000002")
    step = run / "checkpoints/step-000002"
    base = job[0].removeprefix("from_pretrained=")
    for load in (mm.load, lambda path: mm.load(base, lora=f"{path}@ema:0.5")):
        by_file, by_step = (
            load(path).generate("a", steps=1, frames=5, height=32, width=48)
            for path in (best, step)
        )
        assert (by_file == by_step).all()
    child = [*job, f"from_pretrained={best}", f"train.output_dir={tmp_path}/child"]
    mm.train(child, "train.steps=1")
    assert json.loads((tmp_path / "child/config.json").read_text())["predictor"][
        "from_pretrained"
    ] == str(step)
    mm.train(job, watched, "train.steps=3")
    assert best.is_symlink()
    best.unlink()
    best.write_text("step-000003")  # A run that has begun keeps its parent, wherever best goes.
    assert len(runs.metrics(mm.train(child, "train.steps=2"))) == 2


def test_a_checkpoints_index_names_no_folder(job):
    index = next(mm.train(job, "train.steps=1").glob("checkpoints/*/.metadata"))
    assert b"pathlib" not in index.read_bytes()


_NAMES = st.lists(st.text("abé東 -", min_size=1).map("x{}x".format), min_size=1, max_size=4)


@given(st.sampled_from(["C:/", "d:\\", "C://", "//nas/share/", "\\\\nas\\share\\", "/"]), _NAMES)
def test_a_full_path_of_any_system_is_no_url_and_has_no_strength(start, names):
    relative = start[-1].join(names)
    assert is_rooted(path := start + relative) and not is_rooted(relative)
    assert not is_url(path) and is_url(f"s3://{relative}")
    assert split_source(path) == (path, "", 1.0)
    assert split_source(f"{path}:0.5@low") == (path, "low", 0.5)


def test_a_stored_path_of_windows_is_not_put_under_the_working_folder():
    assert full_path("C:/my runs/a") == "C:/my runs/a"
    assert full_path("my runs/a") == (Path.cwd() / "my runs/a").as_posix()


@pytest.mark.parametrize("name", ["mine.yaml", "mine.json"])
def test_a_backslash_in_double_quotes_is_explained(name, tmp_path):
    (tmp_path / name).write_text('{"data": {"path": "C:\\Users\\me"}}')
    with pytest.raises(mm.UserError, match="backslash starts an escape"):
        mm.load_config(tmp_path / name)


def test_a_report_is_printed_in_a_code_page_that_lacks_its_letters(
    job, clips, tmp_path, monkeypatch
):
    data = shutil.copytree(clips, tmp_path / "clips")
    (data / "東京.mp4").write_text("cut off")
    monkeypatch.setattr(sys, "stdout", output := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert main(["check", *job, f"data.path={data}"]) == 0
    output.flush()
    assert b"\\u6771\\u4eac.mp4" in output.buffer.getvalue()


@pytest.mark.skipif(device.Cuda.available(), reason="a card would be chosen")
def test_a_mac_is_told_that_it_computes_on_the_cpu(monkeypatch, caplog):
    monkeypatch.setattr("mm.device.cpu.sys", SimpleNamespace(platform="darwin"))
    assert device.select().type == "cpu"
    assert "The device is the CPU, since mm does not use a Mac's GPU." in caplog.text
