"""Datasets as other tools and people leave them, each with its right reading."""

import csv
import json
import os
import re
import shutil
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors import safe_open

import mm
from mm.config.data import DataConfig
from mm.data import buckets, index
from mm.data.sources import cells
from tests.data.test_sources import tar
from tests.support import media
from tests.support.checking import SIZE, check, listed, run

CLIP, STILL = [9, 32, 64], [1, 32, 64]
NFC, NFD = (unicodedata.normalize(form, "café/été.mp4") for form in ("NFC", "NFD"))


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    root = tmp_path_factory.mktemp("stock")
    Image.fromarray(media.scene(0)).save(root / "still.png")
    return {
        "video": media.encode(root / "a.mp4").read_bytes(),
        "still": (root / "still.png").read_bytes(),
    }


@pytest.fixture
def make(tmp_path, stock):
    """A folder of these files. A content of None is a video or a still, by the name."""

    def content(name, held):
        if isinstance(held, dict):
            return tar({inner: content(inner, value) for inner, value in held.items()})
        if held is None:
            return stock["still" if name.endswith((".png", ".jpg")) else "video"]
        return held.encode() if isinstance(held, str) else held

    def make(files):
        for name, held in files.items():
            (path := tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content(name, held))
        return tmp_path / "set"

    return make


A, AB = {"a.mp4": None}, {"a.mp4": None, "b.mp4": None}
DOG, TWO = [("a.mp4", ["a dog"])], [("a.mp4", ["a dog", "a hound"])]
PHOTO = {"a.png": None, "a.txt": "a dog"}
MASKS = ["a-masklabel.png", "a_mask.png", "a.depth.jpg", "masks/a.png", "_controls/x.line.jpg"]
ROW = {"video_path": "a.mp4", "caption": "a dog"}
READINGS = {
    "caption-and-json-sidecars": (
        AB | {"a.caption": "a dog", "b.json": '{"caption": "a cat"}'},
        [*DOG, ("b.mp4", ["a cat"])],
    ),
    "txt-before-json": (A | {"a.txt": "a dog", "a.json": '{"caption": "no"}'}, DOG),
    "unknown-type": (
        {"a.xyz": None, "a.txt": "a dog", "notes.md": "x", "notes.txt": "x"},
        [("a.xyz", ["a dog"])],
    ),
    "masks": (PHOTO | dict.fromkeys(MASKS), [("a.png", ["a dog"])]),
    "a-captioned-mask": (
        PHOTO | {"a_mask.png": None, "a_mask.txt": "x"},
        [("a.png", ["a dog"]), ("a_mask.png", ["x"])],
    ),
    "masks-in-a-shard": (
        {"0.tar": PHOTO | {"a.mask.png": None, "a.depth.png": None}},
        [("a.png", ["a dog"])],
    ),
    "shard-with-no-plain-member": (
        {"0.tar": {"a.rgb.png": None, "a.seg.png": None, "a.txt": "x"}},
        [("a.rgb.png", ["x"])],
    ),
    "shard-of-depth-maps": (
        {"0.tar": {"a.depth.png": None, "a.txt": "x"}},
        [("a.depth.png", ["x"])],
    ),
    "an-ordinary-word": (
        A | {"a_flow.mp4": None},
        [*DOG, ("a_flow.mp4", ["a dog"])],
        "data.default_caption=a dog",
    ),
    "captions-beside-a-shard": ({"c.tar": A, "captions.json": '{"a.mp4": ["a dog"]}'}, DOG),
    "pandas-list": (A | {"m.csv": "path,cap\na.mp4,\"['a dog', 'a hound']\""}, TWO),
    "numpy-list": (A | {"m.csv": "path,cap\na.mp4,\"['a dog'\n 'a hound']\""}, TWO),
    "json-list": (A | {"m.tsv": 'path\tcap\na.mp4\t["a dog", "a hound"]'}, TWO),
    "brackets": (A | {"m.csv": "path,cap\na.mp4,[music] 'x'"}, [("a.mp4", ["[music] 'x'"])]),
    "kohya-tags": (
        A | {"m.json": '{"a": {"caption": "a dog", "tags": "grass, sun"}}'},
        [("a.mp4", ["a dog, grass, sun"])],
    ),
    "loose-quotes": (
        AB | {"m.tsv": 'path\ttext\na.mp4\t"Open, it says\nb.mp4\t27"\n'},
        [("a.mp4", ['"Open, it says']), ("b.mp4", ['27"'])],
    ),
    "no-suffix": ({"v/a.mp4": None, "v/a.jpg": None, "m.csv": "video,text\na,a dog"}, DOG),
    "letter-case": ({"Clips/a.mp4": None, "m.csv": "video,text\nclips/A.MP4,a dog"}, DOG),
    "decomposed": ({NFD: None, "m.csv": f"video,text\n{NFC},x"}, [(NFD[6:], ["x"])]),
    "composed": ({NFC: None, "m.csv": f"video,text\n{NFD},x"}, [(NFC[5:], ["x"])]),
    "list-named-jsonl": (A | {"m.jsonl": json.dumps([ROW], indent=1)}, DOG),
    "object-named-jsonl": (A | {"m.jsonl": json.dumps({"data": [ROW]}, indent=1)}, DOG),
    "lines": (A | {"a.txt": "a dog\r\n\r\na hound\n"}, TWO, "data.caption_lines=true"),
    "default": (
        AB | {"a.txt": "a dog", "b_mask.png": None},
        [*DOG, ("b.mp4", ["x"])],
        "data.default_caption=x",
    ),
    "default-for-a-list-of-spans": (
        A | {"m.csv": "path,start\na.mp4,0.5"},
        DOG,
        "data.default_caption=a dog",
    ),
    "trigger": (
        AB | {"a.txt": "ohwxy", "b.txt": "ohwx, b"},
        [("a.mp4", ["ohwx ohwxy"]), ("b.mp4", ["ohwx, b"])],
        "data.trigger=ohwx",
    ),
}


@pytest.mark.parametrize("name", READINGS)
def test_it_reads_as_it_was_meant(make, name):
    files, expected, *settings = READINGS[name]
    report = check(make(files), *settings)
    assert (listed(report, "captions"), report["skipped"]) == (expected, [])


SKIPS = {
    "unknown-type": ({"b.xyz": b"?" * 99, "b.txt": "x"}, "cannot be decoded"),
    "heic": ({"b.heic": (24).to_bytes(4) + b"ftypheic" + bytes(12), "b.txt": "x"}, "HEIC.*Convert"),
    "json-without-one": ({"b.mp4": None, "b.json": '{"fps": 3}'}, "no caption: b.json"),
    "first-row": (
        {"b.mp4": None, "m.jsonl": f'{{"video_path": "b.mp4"}}\n{json.dumps(ROW)}'},
        "no caption",
    ),
}


@pytest.mark.parametrize("name", SKIPS)
def test_what_cannot_be_used_is_listed_with_its_cause(make, name):
    files, cause = SKIPS[name]
    report = check(make(A | {"a.txt": "a dog"} | files))
    assert listed(report, "captions") == DOG and len(report["skipped"]) == 1
    assert re.search(cause, report["skipped"][0]["reason"])


def test_what_may_be_a_mistake_is_said(make):
    root = make(AB | {"m.csv": "path,text,tags\na.mp4,a dog,grass"})
    assert "tags" in check(root)["said"]
    (root / "m.csv").write_text('path,text\na.mp4,"Open\nb.mp4,27"\n')
    assert "line 2: its quotes" in check(root, status=2)["said"]


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("a girl，smiling", "gbk"),
        ("kız koşuyor", "cp1254"),
        ("žena čte", "windows-1250"),
        ("犬が走る", "shift-jis"),
    ],
)
@pytest.mark.parametrize("form", ["sidecar", "manifest", "shard"])
def test_a_code_page_can_be_named_and_leaves_utf8_alone(make, text, code, form):
    own = AB | {"a.txt": text.encode(code), "b.txt": text}
    rows = f"path,text\na.mp4,{text}\nb.mp4,{text}".encode(code)
    root = make({"sidecar": own, "shard": {"0.tar": own}, "manifest": AB | {"m.csv": rows}}[form])
    said = "".join(run("check", f"data.path={root}", *SIZE, f"train.output_dir={root.parent}")[1:])
    assert "UTF-8" in said and "data.encoding" in said
    report = check(root, f"data.encoding={code}")
    assert (
        listed(report, "captions") == [("a.mp4", [text]), ("b.mp4", [text])] and not report["said"]
    )


@pytest.mark.parametrize("name", ["klingon", "base64", ""])
def test_an_unknown_code_page_is_refused(name):
    with pytest.raises(mm.UserError, match="data.encoding.*should be a code page"):
        mm.load_config({"data": {"encoding": name}})


@pytest.mark.parametrize("suffix", ["gif", "webp", "png", "apng", "avif"])
@pytest.mark.parametrize(("count", "bucket"), [(1, STILL), (5, None), (15, CLIP), (24, CLIP)])
def test_an_animated_image_is_a_video(make, suffix, count, bucket):
    root = make(A | {"a.txt": "x", "b.txt": "x"})
    first, *rest = (Image.fromarray(media.scene(index / 10)) for index in range(count))
    options = {"duration": 100, "lossless": True, "quality": 100}
    first.save(root / f"b.{suffix}", save_all=True, append_images=rest, **options)
    report = check(root)
    assert [clip["bucket"] for clip in report["clips"][1:]] == [bucket] * bool(bucket)
    assert ["too short" in own["reason"] for own in report["skipped"]] == [True] * (not bucket)
    if count == 24:
        clip = mm.data.read_clip(
            root / f"b.{suffix}", frames=5, height=48, width=64, fps=5, start=1.2
        )
        media.assert_shows_scene(clip, 5, 1.2)


def test_a_folder_of_frames_plays_in_number_order_and_notices_an_edit(make):
    root = make(
        {
            "m.csv": "video_path,caption,fps\nf,x,\nf/,x,4",
            "f/Thumbs.db": "x",
        }
    )
    for number in range(12):
        Image.fromarray(media.scene(number / 8)).save(root / f"f/frame{number}.png")
    assert listed(check(root), "bucket", "end") == [("f", CLIP, 1.5), ("f", CLIP, 3)]
    media.assert_shows_scene(mm.data.read_clip(root / "f", frames=12, height=48, width=64, fps=8))
    (root / "f/frame0.png").write_text("broken")
    assert "bad frame: frame0.png" in check(root, status=2)["said"]


@pytest.mark.parametrize(("suffix", "codec"), [("vob", "mpeg2video"), ("y4m", "rawvideo")])
def test_older_video_formats_train(make, suffix, codec):
    media.encode((root := make({"a.txt": "x"})) / f"a.{suffix}", rate=25, codec=codec)
    assert listed(check(root), "bucket") == [(f"a.{suffix}", CLIP)]


@pytest.mark.parametrize(("name", "codec"), [("a.webm", "libvpx-vp9"), ("a.mkv", "libvpx")])
def test_transparent_webm_is_over_white(tmp_path, name, codec):
    picture = np.full((48, 64, 4), (0, 255, 0, 0), np.uint8)
    picture[16:32, 16:48] = (200, 40, 40, 255)
    options = {"auto-alt-ref": "0"}
    path = media.encode(
        tmp_path / name, draw=lambda t: picture, codec=codec, pixels="yuva420p", options=options
    )
    for start in (0, 1.5):
        frames = (mm.data.read_clip(path, frames=2, height=48, width=64, start=start) + 1) * 127.5
        np.testing.assert_allclose(
            frames[:, 1, [0, 24], [0, 32]].T, [(255,) * 3, (200, 40, 40)], atol=8
        )


def test_interlaced_video_loses_its_comb(tmp_path):
    def draw(seconds):
        picture = np.zeros((96, 256, 3), np.uint8)
        for field in (0, 1):
            left = round(96 * seconds) + 2 * field
            picture[1 - field :: 2, left : left + 32] = 255
        return picture

    path = media.encode(tmp_path / "a.ts", draw=draw, options={"x264-params": "interlaced=1:bff=1"})
    for start in (0, 1.25):
        clip = mm.data.read_clip(path, frames=5, height=96, width=256, fps=8, start=start)[0]
        assert clip.diff(dim=1).abs().max() < 0.25
        assert (clip[:, 48] > 0).int().argmax(1).tolist() == [96 * start + 12 * k for k in range(5)]


def test_a_float_tiff_is_grey_or_skipped(tmp_path):
    Image.fromarray(np.full((48, 64), 0.5, np.float32)).save(path := tmp_path / "a.tif")
    assert mm.data.read_clip(path, frames=1, height=48, width=64).abs().max() < 0.01
    Image.fromarray(np.full((48, 64), 900, np.float32)).save(path)
    with pytest.raises(mm.UserError, match="not within 0 to 1"):
        mm.data.read_clip(path, frames=1, height=48, width=64)


@pytest.mark.parametrize("rest", ["missing", "empty"])
def test_a_large_manifest_that_is_mostly_not_there_stops_training(make, job, monkeypatch, rest):
    monkeypatch.setattr(index, "PROBE_ALL_UP_TO", 10)
    monkeypatch.setattr(index, "_SPOT_CHECKS", 20)
    root = make({"0.mp4": None} | {f"{n}.mp4": b"" for n in range(12, 120) if rest == "empty"})
    for number in range(1, 12):
        os.link(root / "0.mp4", root / f"{number}.mp4")
    with (root / "m.csv").open("w") as file:
        rows = ((f"{n}.mp4", "x", 48, 48, 64, 24) for n in range(120))
        csv.writer(file).writerows(
            [("path", "text", "num_frames", "height", "width", "fps"), *rows]
        )
    report = check(root, status=2)
    assert (len(report["clips"]), len(report["skipped"])) == (12, 108)
    with pytest.raises(mm.UserError, match="unusable: 108 of 120"):
        mm.train(job, f"data.path={root}")


def test_a_downloaded_part_of_a_manifest_is_found_and_can_train(make, job):
    rows = "video,caption\n" + "".join(f"{n}.mp4,x\n" for n in range(44))
    root = make({"m.csv": rows} | {f"video/{n}.mp4": None for n in range(40, 44)})
    report = check(root, status=2)
    assert len(report["clips"]) == 4 and "data.media_root" in report["said"]
    assert "data.max_skipped=1" in report["said"]
    mm.train(job, f"data.path={root}", "data.max_skipped=1", "train.steps=1")
    shutil.rmtree(root / "video")
    assert "44 of 44" in check(root, "data.max_skipped=1", status=2)["said"]


@given(st.lists(st.text(min_size=1), min_size=1, max_size=3))
def test_a_list_of_captions_survives_a_cell_and_python_s_own_form(captions):
    assert cells.listed(str(captions)) == captions
    cell = cells.guarded(cells.as_cell(captions))
    assert not cell.lstrip().startswith(tuple("=+-@"))
    assert cells.listed(cells.unguarded(cell)) == captions


def test_automatic_buckets_follow_the_data_and_train(job, tmp_path):
    root = tmp_path / "set"
    for seed, (size, seconds) in enumerate([((96, 192), 2), ((192, 96), 2), ((96, 96), 0.75)]):
        media.write_clip(root / f"{seed}.mp4", seed, seconds, size)
    found = [bucket for _, bucket in listed(check(root, "data.buckets=auto"), "bucket")]
    assert found == [[9, 32, 64], [9, 64, 32], [5, 32, 32]]
    job += [f"data.path={root}", *SIZE, "data.buckets=auto", "lora.rank=2", "data.trigger=ohwx,"]
    mm.train(job, "train.steps=1")
    assert run("export", mm.train(job, "train.steps=2"), "--output", tmp_path / "lora")[0] == 0
    with safe_open(tmp_path / "lora/pytorch_lora_weights.safetensors", "pt") as file:
        assert file.metadata()["modelspec.trigger_phrase"] == "ohwx"
    with pytest.raises(mm.UserError, match="data.buckets was auto"):
        mm.train(job, "data.buckets=null")


SIDE = st.integers(200, 4000)


@given(st.lists(st.tuples(SIDE, SIDE, st.floats(0.26, 60)), min_size=1, max_size=40))
def test_automatic_buckets_are_few_valid_within_bounds_and_lose_no_clip(clips):
    config, facts = DataConfig(frames=81, height=480, width=832, fps=16), np.array(clips).T
    shapes = buckets.automatic(config, *facts)
    assert len(shapes) <= 32 and (buckets.assign(shapes, *facts, 16) != buckets.NONE).all()
    for frames, height, width in shapes:
        assert (frames % 4, height % 16, width % 16) == (1, 0, 0)
        assert frames <= 81 and height * width <= 480 * 832
