"""Running `mm prepare` again: edits stay, finished work is not redone, and nothing is lost."""

import csv
import json
import shutil

import pytest

from mm.prepare import analysis
from tests.support import runs
from tests.support.checking import SIZE, check, listed, run
from tests.support.preparing import Page, prepare, write_shots


@pytest.fixture
def raw(tmp_path):
    write_shots(tmp_path / "raw/a.mp4", [27] * 5)
    return tmp_path / "raw"


@pytest.fixture
def decoded(monkeypatch):
    """The names of the files that get a pass."""
    names, read = [], analysis._Reader.read_footage

    def noted(self, report):
        names.append(self.media.path.rpartition("/")[2])
        read(self, report)

    monkeypatch.setattr(analysis._Reader, "read_footage", noted)
    return names


def rows_of(out):
    with (out / "clips.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def save_as_excel(out, rows):
    """As a German one would: semicolons, decimal commas and its own code page."""
    with (out / "clips.csv").open("w", encoding="cp1252", newline="") as file:
        writer = csv.DictWriter(file, [*rows[0], "notes"], delimiter=";")
        writer.writeheader()
        for row in rows:
            times = {key: f"{float(row[key]):g}".replace(".", ",") for key in ("start", "end")}
            writer.writerow(row | times)


def test_edits_outlive_new_files_new_defaults_and_a_move(raw, tmp_path, decoded):
    rows = rows_of(out := prepare(raw, tmp_path / "set", "--held-out", 0))
    rows[0]["caption"], rows[2]["start"], rows[3]["held_out"] = "=café", "2.3", "YES"
    rows[4]["notes"] = "keep me"
    save_as_excel(out, [row for row in rows if row is not rows[1]])
    write_shots(raw / "b.mp4", [27], seed=1)
    (home := tmp_path / "moved").mkdir()
    raw, out = (shutil.move(folder, home) for folder in (raw, out))
    for _ in range(2):
        report = check(out := prepare(raw, home / "set", "data.default_caption=y"))
        assert listed(report, "start", "captions") == [
            *(("a.mp4", 0, ["=café"]), ("a.mp4", 2.3, ["x"])),
            *(("a.mp4", 4.5, ["y"]), ("b.mp4", 0, ["y"])),
        ]
        assert listed(report, "start", part="held_out") == [("a.mp4", 3.375)]
        assert [row["notes"] for row in rows_of(out)] == ["", "", "keep me", "", ""]
        assert Page(out).reasons() == {"a.mp4": "removed"} and decoded == ["a.mp4", "b.mp4"]
        assert all(card.picture for card in Page(out).cards)


def test_a_new_clip_length_respects_edited_and_deleted_rows(raw, tmp_path):
    rows = rows_of(out := prepare(raw, tmp_path / "set"))
    rows[0]["caption"] = "mine"
    save_as_excel(out, rows[:2])
    report = check(prepare(raw, out, "data.frames=5", "--min-seconds", 0.6), "data.frames=5")
    assert listed(report, "start", "end", "captions") == [
        ("a.mp4", 0, 1.125, ["mine"]),
        ("a.mp4", 1.125, 1.75, ["x"]),
    ]


def test_sources_may_be_added_changed_and_removed(raw, tmp_path, decoded):
    other = write_shots(tmp_path / "other/b.mp4", [27], seed=1)
    out = prepare(other.parent, prepare(raw, tmp_path / "set", "--held-out", 0))
    assert len(check(out)["clips"]) == 6
    other.unlink()
    write_shots(raw / "a.mp4", [30], seed=2).with_suffix(".txt").write_text("new")
    assert listed(check(prepare(raw, out)), "captions") == [("a.mp4", ["new"])]
    assert decoded == ["a.mp4", "b.mp4", "a.mp4"]


def test_the_users_files_and_a_bad_edit_stay_as_they_are(raw, tmp_path):
    (out := tmp_path / "set").mkdir()
    for name in ("clips.csv", "index.html"):
        (out / name).write_text("mine")
    words = ["prepare", raw, *SIZE, "--output", out]
    assert "cannot tell that it wrote" in run(*words)[2]
    (out / "clips.csv").rename(out / "mine")
    prepare(raw, out)
    assert (out / "index.html").read_text() == "mine" and (out / "index-2.html").exists()
    (out / "clips.csv").write_text(bad := "path,start,caption\n../raw/a.mp4,soon,x\n")
    assert "row 1: bad span" in run(*words)[2] and (out / "clips.csv").read_text() == bad


@pytest.mark.slow
def test_a_killed_job_resumes_and_two_ranks_agree_with_one(raw, tmp_path, decoded):
    for seed in range(1, 9):
        write_shots(raw / f"{seed}.mp4", [27] * 12, seed=20 * seed)
    words = ["prepare", raw, *SIZE, "data.default_caption=x", "--output"]
    job = runs.start([*runs.MM, *words, out := tmp_path / "killed"], tmp_path / "log")
    runs.wait_until(lambda: any(out.glob(".prepared/files/*/spans.json")), job)
    job.kill()
    job.wait()
    finished = [json.loads(path.read_text()) for path in out.glob(".prepared/files/*/spans.json")]
    prepare(raw, out)
    assert len(decoded) == 9 - len(finished)
    runs.finish(runs.torchrun(2, "-m", "mm", *words, tmp_path / "ranks"))
    assert rows_of(out) == rows_of(tmp_path / "ranks") and len(rows_of(out)) == 101
