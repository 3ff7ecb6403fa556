"""Triggers, accents, the paths of other machines, and other trainers' columns."""

import json
import unicodedata
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import mm
from mm.config.data import DataConfig
from mm.config.datasets import DatasetConfig
from mm.data.condition_files import read_condition_file
from mm.data.scanning import scan
from mm.data.sources import finding, read_entries
from mm.data.sources.entry import Entry
from mm.data.sources.files import Files
from mm.evaluation.models import Model
from mm.media.base import Framing, Media
from mm.sampling.triggers import with_trigger
from tests.data.test_sources import tar
from tests.support import media
from tests.support.checking import SIZE, check, listed, run


def nfd(text):
    return unicodedata.normalize("NFD", text)


def put(root, *names, **contents):
    for name, content in (dict.fromkeys(names, "x") | contents).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def manifest(root, *rows):
    put(root, **{"m.jsonl": "\n".join(json.dumps({"caption": "a"} | row) for row in rows)})
    return root / "m.jsonl"


def trained_on(caption, **settings):
    return Entry(Media("a.mp4"), "a.mp4", [caption]).for_training(
        DatasetConfig(path="x", **settings)
    )


@pytest.mark.parametrize(
    ("trigger", "caption", "expected"),
    [
        ("zxq", "a dog named [trigger] runs", "a dog named zxq runs"),
        ("zxq,", "[Trigger], and [trigger]'s ball", "zxq, and zxq's ball"),
        (r"z\1", "[name], {trigger} or <trigger_word>", r"z\1, z\1 or z\1"),
        ("zxq", "[music] plays", "zxq [music] plays"),
        ("小白猫", "小白猫在草地上奔跑", None),
        ("小白猫", "一只狗", "小白猫 一只狗"),
        ("ミク", "ミクが踊る", None),
        ("แมว", "แมววิ่ง", None),
        ("철수", "철수가 달린다", None),
        ("zxq", "zxq在奔跑", None),
        ("café", nfd("café noir"), None),
        ("cat", "category one", "cat category one"),
        ("cafe", nfd("café noir"), nfd("cafe café noir")),
        ("кот", "который", "кот который"),
    ],
)
def test_the_trigger_is_in_its_place_once(trigger, caption, expected):
    assert trained_on(caption, trigger=trigger) == ([expected or caption], None)
    assert trained_on("", trigger=trigger, default_caption=caption)[0] == [expected or caption]
    assert with_trigger(caption, DataConfig(path="x", trigger=trigger)) == (expected or caption)


@given(st.lists(st.text("ab ,猫", max_size=4), min_size=2, max_size=4))
def test_each_placeholder_becomes_the_trigger_and_nothing_else_changes(pieces):
    assert trained_on("[trigger]".join(pieces), trigger="Z")[0] == ["Z".join(pieces).strip()]


@pytest.mark.parametrize(
    ("caption", "expected"),
    [("old a dog", "new a dog"), ("a dog named old is bold", "a dog named new is bold")],
)
def test_an_evaluation_puts_each_runs_trigger_in_the_same_place(caption, expected):
    model = SimpleNamespace(config=SimpleNamespace(data=DataConfig(trigger="new")))
    assert Model.with_own_trigger(model, caption, "old") == expected


def test_a_placeholder_never_trains_as_text(tmp_path):
    media.encode(tmp_path / "a.mp4")
    put(tmp_path, **{"a.txt": "a dog named [trigger] runs"})
    assert "[trigger]. Set data.trigger" in check(tmp_path, status=2)["said"]
    report = check(tmp_path, "data.trigger=zxq")
    assert listed(report, "captions") == [("a.mp4", ["a dog named zxq runs"])]
    with pytest.raises(mm.UserError, match="Set data.trigger"):
        with_trigger("[trigger] runs", DataConfig(path="x"))
    assert trained_on("hello, [name]") == (["hello, [name]"], None)


@pytest.mark.parametrize(("clip", "other"), [(str, nfd), (nfd, str)])
@pytest.mark.parametrize("in_shard", [False, True])
def test_accents_may_be_stored_either_way(tmp_path, clip, other, in_shard):
    captions = {"é1.txt": "1", "é2.mp4.txt": "2", "é3.caption": "3", "É5.TXT": "5", "ü/é6.txt": "6"}
    captions |= {"é4.json": '{"file": "é4.mp4", "caption": "4"}', "é1_mask.png": "x"}
    contents = {other(name): text.encode() for name, text in captions.items()}
    clips = [*(f"é{number}.mp4" for number in range(1, 6)), "ü/é6.mp4"]
    contents |= dict.fromkeys(map(clip, clips), b"x")
    put(tmp_path, **({"0.tar": tar(contents)} if in_shard else contents))
    entries = read_entries(DatasetConfig(path=str(tmp_path)))
    assert [entry.captions for entry in entries] == [[number] for number in "123456"]

    put(tmp_path, **{"videos.txt": other("ü/é6.mp4"), "prompt.txt": "a"})
    [entry] = read_entries(DatasetConfig(path=str(tmp_path / "videos.txt")))
    assert entry.media.file.endswith(clip("ü/é6.mp4"))


def found(root, rows, **settings):
    """Each row's files within the root, or None for one that was not found."""

    def within(file):
        return file.path.removeprefix(f"{root}/") if file.path.startswith(f"{root}/") else None

    dataset = DatasetConfig(path=str(manifest(root, *rows)), **settings)
    entries = read_entries(dataset, Files(condition_kinds=("control", "mask")))
    return [[within(e.media), *(within(file.media) for file in e.named)] for e in entries]


@pytest.mark.parametrize(
    "prefix",
    [
        "D:\\sets\\dogs\\",
        "d:/sets/Dogs/",
        "\\\\nas\\share\\dogs\\",
        "\\\\?\\D:\\dogs\\",
        "/absent/workspace/dogs/",
        "~/absent/dogs/",
        "file:///D:/my%20sets/",
        "file://D:/sets/",
        "file:///absent/dogs/",
        "file://localhost/absent/",
        "file://nas/share/",
    ],
)
@pytest.mark.parametrize("media_root", [None, "videos"])
def test_the_paths_of_another_machine_are_found_by_their_tails(tmp_path, prefix, media_root):
    put(tmp_path, "videos/a.mp4", "videos/a.png", "control/a.mp4", "masks/a/0.png", "a.mp4")
    row = {"video": "Videos\\a.mp4", "control_path": "control/a.mp4", "mask_path": "masks/a"}
    rows = [{column: prefix + name for column, name in row.items()}]
    files = found(tmp_path, rows, media_root=media_root and str(tmp_path / media_root))
    assert files == [["videos/a.mp4", "control/a.mp4", "masks/a/"]]


def test_a_namesake_is_never_taken_for_a_file_that_was_left_behind(tmp_path):
    put(tmp_path, "dogs/a.mp4", "dogs/b.mp4", "birds/x.mp4", "c.mp4")
    rows = [{"video": f"D:/{name}.mp4"} for name in ("cats/a", "dogs/a", "cats/b")]
    expected = [[None], ["dogs/a.mp4"], [None]]
    assert found(tmp_path, rows, media_root=str(tmp_path / "dogs")) == expected
    assert found(tmp_path, [{"video": "D:/one/c.mp4"}, {"video": "D:/two/c.mp4"}]) == [[None]] * 2
    assert found(tmp_path, [{"video": "D:/birds/c.mp4"}]) == [[None]]
    for clip in ("D:/clips/c.mp4", "c.mp4"):
        row = {"video": clip, "control_path": "D:/depth/c.mp4"}
        assert found(tmp_path, [row]) == [["c.mp4", None]]
    assert found(tmp_path, [{"video": f"{tmp_path}/dogs/c.mp4"}]) == [["dogs/c.mp4"]]


def test_moved_files_are_found_in_a_large_manifest_too(tmp_path, monkeypatch):
    monkeypatch.setattr(finding, "_LOOKED_UP_ROWS", 1)
    put(tmp_path, "v/a.mp4", "v/b.mp4")
    rows = [{"video": "D:/v/a.mp4"}, {"video": "D:/v/b.mp4"}]
    assert found(tmp_path, rows) == [["v/a.mp4"], ["v/b.mp4"]]


def test_check_says_where_it_found_them(tmp_path):
    media.encode(tmp_path / "videos/a.mp4")
    report = check(manifest(tmp_path, {"video_path": r"D:\sets\dogs\videos\a.mp4"}).parent)
    assert report["clips"][0]["path"] == f"{tmp_path}/videos/a.mp4"
    assert f"Reading D:/sets/dogs/videos/a.mp4 as {tmp_path}/videos/a.mp4" in report["said"]


def mask_of(path, kind="mask"):
    dataset = scan(mm.load_config(f"data.path={path}", SIZE).data, condition_kinds=[kind])
    file = dataset.condition_files(0)[kind]
    return read_condition_file(kind, file, Framing(9, 48, 64, 8))[0].numpy()


def test_the_ltx_trainers_mask_is_white_where_it_is_kept_also_after_prepare(tmp_path):
    media.encode(tmp_path / "set/a.mp4", draw=lambda t: media.scene(t, 48, 64))
    kept = np.zeros((48, 64), bool)
    kept[8:24, 32:56] = True
    Image.fromarray(kept).save(tmp_path / "set/mask.png")
    row = {"video": "a.mp4", "video_mask": "mask.png", "in_context_videos": ["a.mp4"]}
    source = manifest(tmp_path / "set", row)
    status, _, said = run("prepare", source, *SIZE, "--held-out=0", f"--output={tmp_path}/out")
    assert status == 0, said
    for path in (source, tmp_path / "out"):
        assert (mask_of(path) == 255 * ~kept).all()
        assert check(path)["clips"][0]["reference_path"] == f"{tmp_path}/set/a.mp4"


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
def test_a_column_of_files_that_is_not_used_is_said_every_time(tmp_path, form):
    media.encode(tmp_path / "a.mp4")
    put(tmp_path, "poses/a/0.png")
    quiet = {"url": "https://example.com/a.mp4", "style": "red/blue", "control_path": "a.mp4"}
    said = {"depth": "d\\a.MP4", "audio_mask": "a.wav", "poses": "poses/a"}
    said |= {"references": [{"type": "image", "image": "a.png"}]}
    row = {"video": "a.mp4", "caption": "a"} | quiet
    rows = [row | dict.fromkeys(said), row | said]
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "m.parquet")
    path = manifest(tmp_path, *rows).with_suffix(f".{form}")
    for _ in range(2):
        text = check(path, f"data.index_dir={tmp_path}/index")["said"]
        assert [name for name in rows[0] if f"The column {name} of" in text] == list(said)


@pytest.mark.slow
def test_train_and_encode_say_it_once(job, tmp_path):
    media.encode(tmp_path / "set/a.mp4")
    path = manifest(tmp_path / "set", {"video": "a.mp4", "depth": "d.mp4"})
    words = [*job, f"data.path={path}", f"data.cache_dir={tmp_path}/store", "train.steps=1"]
    for command in ("encode", "train"):
        status, printed, said = run(command, *words)
        assert status == 0 and (printed + said).count("The column depth of") == 1, said
