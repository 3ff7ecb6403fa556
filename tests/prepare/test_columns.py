"""What `mm prepare` carries over from a source's manifest."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from mm.data.scanning import scan
from mm.loading.resolve import load_config
from mm.media.base import Framing
from mm.media.clips import read_frames
from tests.support.checking import SIZE, run
from tests.support.preparing import prepare, rows_of, save_table, table_of, write_shots


def test_a_control_file_lines_up_with_each_clip_that_is_cut_from_its_video(tmp_path):
    raw = tmp_path / "raw"
    bars = ((16, 16), (0, 0))
    write_shots(raw / "a.mp4", [27, 27, 27], bars=bars)
    write_shots(raw / "maps/a.mp4", [27, 27, 27], bars=bars, change=lambda one: 255 - one)
    (raw / "m.csv").write_text("video,start,text,control_video\na.mp4,1.125,mine,maps/a.mp4\n")
    out = prepare(raw, tmp_path / "deeper/set")
    data = scan(load_config([*SIZE, f"data.path={out}"]).data, condition_kinds=["control"])
    assert [data.times(clip)[0] for clip in range(len(data))] == [1.125, 2.25]
    for clip in range(2):
        video, control = (
            read_frames(media, Framing(9, 48, 64, 8)).astype(int)
            for media in (data[clip].media, data.condition_files(clip)["control"])
        )
        assert np.abs(255 - video - control).mean() < 10


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
def test_other_columns_and_held_out_marks_are_carried_and_can_be_edited(tmp_path, form):
    def write(license):
        shared = {"text": "mine", "num_frames": 54, "license": license, "score": 0.25, "id": "007"}
        rows = [{"path": f"{name}.mp4", "held_out": name != "a", **shared} for name in "abc"]
        if form == "jsonl":
            (raw / "m.jsonl").write_text("\n".join(map(json.dumps, rows)))
        else:
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), raw / "m.parquet")

    raw = tmp_path / "raw"
    for seed, name in enumerate("abc"):
        write_shots(raw / f"{name}.mp4", [27], seed=seed)
    write("=CC0")
    table = table_of(out := prepare(raw, tmp_path / "set"))
    assert table[0][6:] == ["source_num_frames", "license", "score", "id"]
    assert [row[6:] for row in table[1:]] == [["54", "'=CC0", "0.25", "'007"]] * 3
    assert [row[4] for row in table[1:]] == ["no", "yes", "yes"]
    table[1][7], table[2][7] = "edited", ""
    save_table(out, table)
    write("MIT")
    assert [row["license"] for row in rows_of(prepare(raw, out))] == ["edited", "", "MIT"]


def test_no_row_of_a_clip_is_lost_and_copies_with_their_own_files_share_a_side(tmp_path):
    raw = write_shots(tmp_path / "raw/a.mp4", [27]).parent
    write_shots(raw / "b.mp4", [27], seed=1)
    shutil.copy(raw / "a.mp4", raw / "copy.mp4")
    (raw / "m.csv").write_text(
        "path,text,mask_path,held_out\n"
        "a.mp4,one,left.png,\na.mp4,two,right.png,\nb.mp4,three,,\n"
        "a.mp4,four,left.png,\ncopy.mp4,five,top.png,yes\n"
    )
    for _ in range(2):
        rows = rows_of(prepare(raw, tmp_path / "set"))
        assert [
            (Path(r["path"]).stem, r["caption"], r["mask_path"], r["held_out"]) for r in rows
        ] == [
            ("b", "three", "", "no"),
            ("a", '["one", "four"]', "../raw/left.png", "yes"),
            ("a", "two", "../raw/right.png", "yes"),
            ("copy", "five", "../raw/top.png", "yes"),
        ]


def test_a_manifest_without_captions_keeps_those_beside_its_clips(tmp_path):
    raw = write_shots(tmp_path / "raw/a.mp4", [27]).parent
    (raw / "a.txt").write_text("mine")
    (raw / "m.csv").write_text("path,mask_path\na.mp4,mask.png\nnowhere/b.mp4,\n")
    (row,) = rows_of(prepare(raw, tmp_path / "set"))
    assert (row["caption"], row["mask_path"]) == ("mine", "../raw/mask.png")


def test_a_manifest_whose_captions_are_unclear_is_not_passed_over(tmp_path):
    raw = write_shots(tmp_path / "raw/a.mp4", [27]).parent
    (raw / "m.csv").write_text("path,held_out,notes\na.mp4,yes,mine\n")
    status, _, said = run("prepare", raw, *SIZE, "--output", tmp_path / "set")
    assert status == 2 and "m.csv" in said and "data.caption_column" in said
