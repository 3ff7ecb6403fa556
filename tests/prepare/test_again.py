"""Running `mm prepare` again: edits stay, finished work is not redone, and nothing is lost."""

import csv
import json
import shutil
from collections import Counter
from pathlib import Path

import pytest

from mm.cli import main
from mm.prepare import analysis
from mm.prepare.captioner import Captioner
from tests.support import released_0_2, runs
from tests.support.checking import SIZE, check, listed, run
from tests.support.preparing import Page, prepare, rows_of, save_table, table_of, write_shots

CP1252 = "data.encoding=cp1252"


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


@pytest.fixture
def described(monkeypatch):
    """Every caption that a stand-in for the captioner's model has made."""
    captions = []

    def describe(self, frames):
        captions.append(f"machine {len(captions)}")
        return captions[-1]

    monkeypatch.setattr(Captioner, "check", lambda self: None)
    monkeypatch.setattr(Captioner, "_describe", describe)
    return captions


def captions_of(out):
    return [row["caption"] for row in rows_of(out)]


def copy_without_times(folders, home):
    return [shutil.copytree(one, home / one.name, copy_function=shutil.copy) for one in folders]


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
        report = check(out := prepare(raw, home / "set", "data.default_caption=y", CP1252))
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


def test_columns_with_equal_or_blank_headings_stay(raw, tmp_path):
    head, *rows = table_of(out := prepare(raw, tmp_path / "set"))
    table = [[*head, "note", "", "note", "", "held_out", "unused"]]
    table += [[*row, *(f"{letter}{n}" for letter in "abcde"), ""] for n, row in enumerate(rows)]
    save_table(out, table)
    assert table_of(prepare(raw, out)) == table


def test_a_row_inserted_above_its_twin_and_an_emptied_caption_stay(raw, tmp_path, described):
    words = ["--captioner", tmp_path]
    table = table_of(out := prepare(raw, tmp_path / "set", *words))
    table.insert(1, [*table[1][:3], "inserted", *table[1][4:]])
    table[3][3] = ""
    save_table(out, table)
    for again in (words, [], words):
        assert table_of(prepare(raw, out, *again)) == table
    assert len(described) == 5


def test_captions_follow_a_files_content_and_not_its_time_or_name(
    raw, tmp_path, described, decoded
):
    words = ["--captioner", tmp_path]
    table = table_of(out := prepare(raw, tmp_path / "set", *words))
    table[1][3] = "mine"
    save_table(out, table[:-1])
    expected = ["mine", *described[1:4]]
    raw, out = copy_without_times([raw, out], tmp_path / "copy")
    for again in ([], words):
        assert captions_of(prepare(raw, out, *again)) == expected
    assert len(described) == 5 and decoded == ["a.mp4"]
    (raw / "a.mp4").rename(raw / "b.mp4")
    assert captions_of(prepare(raw, out)) == expected
    assert {row["path"] for row in rows_of(out)} == {"../raw/b.mp4"}
    write_shots(raw / "b.mp4", [27] * 5, seed=1)
    assert captions_of(prepare(raw, out)) == ["mine", "x", "x", "x"]


def test_a_copy_of_format_1_keeps_the_captions_of_footage_that_is_the_same(tmp_path):
    released = Path(__file__).parents[1] / "released/4db8ebb"
    raw, out = copy_without_times([released / "footage", released / "prepared"], tmp_path)
    write_shots(raw / "plain.mp4", [20], seed=2)
    table = table_of(out)
    table[2][3] = ""
    save_table(out, table)
    for _ in range(2):  # with no default caption, only the record has them
        assert run("prepare", raw, *released_0_2.PREPARE, "--output", out)[0] == 0
        assert captions_of(out) == [released_0_2.EDITED_CAPTION, "", "blocks", ""]


def test_a_copy_in_another_source_is_not_held_out_from_its_original(raw, tmp_path):
    out = prepare(raw, tmp_path / "set", "--held-out", 0.5)
    other = write_shots(tmp_path / "other/longer.mp4", [27] * 6).parent
    write_shots(other / "new.mp4", [27] * 12, seed=1)
    for source in (other, raw, other):
        rows = rows_of(prepare(source, out))
        assert Counter((Path(row["path"]).stem, row["held_out"]) for row in rows) == {
            ("a", "no"): 5,
            ("longer", "no"): 1,
            ("new", "yes"): 12,
        }


def test_a_better_copy_and_an_edited_row_stay_on_the_side_of_their_file(tmp_path):
    def sides():
        return {(Path(row["path"]).stem, row["held_out"]) for row in rows_of(out)}

    raw = write_shots(tmp_path / "raw/a.mp4", [27] * 2).parent
    write_shots(raw / "b.mp4", [27] * 3, seed=1)
    table = table_of(out := prepare(raw, tmp_path / "set", "--held-out", 0))
    table[1][1] = "0.05"
    save_table(out, table)
    prepare(raw, out, "--held-out", 0.01)
    assert sides() == {("a", "yes"), ("b", "no")}
    write_shots(raw / "big.mp4", [27] * 2, change=lambda one: one.repeat(2, 0).repeat(2, 1))
    prepare(raw, out)
    assert sides() == {("a", "yes"), ("big", "yes"), ("b", "no")}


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


@pytest.mark.parametrize("change", [{"format_version": 3}, {"ratings": {}}], ids=str)
def test_a_dataset_of_a_newer_release_is_refused_and_left_alone(raw, tmp_path, capsys, change):
    (record := tmp_path / "out/.prepared/written.json").parent.mkdir(parents=True)
    record.write_text(text := json.dumps({"format_version": 2, "rows": []} | change))
    assert main(["prepare", str(raw), "--output", str(tmp_path / "out")]) == 2
    assert "written.json is from a newer release" in capsys.readouterr().err
    assert record.read_text() == text
    assert not (tmp_path / "out/clips.csv").exists()
