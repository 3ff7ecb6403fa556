import csv
import io
import json
import shutil
import tarfile
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import mm
from mm.config.datasets import DatasetConfig
from mm.data import contents, index
from mm.data.scanning import scan
from mm.data.sources import read_entries, tables
from mm.media.base import Framing
from mm.media.clips import read_frames
from tests.support import media

PAIRS = [("a.mp4", 'Tea, then "café’s" cake'), ("b.mp4", "None"), ("c.mp4", "007")]
NESTED = [(f"videos/{name}", caption) for name, caption in PAIRS]
SIZE = ["data.frames=9", "data.height=16", "data.width=16", "data.fps=8"]


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return media.encode(tmp_path_factory.mktemp("clip") / "clip.mp4")


@pytest.fixture
def make(tmp_path, clip):
    """A dataset folder with three clips and these files."""

    def make(files, clips_in="."):
        root = tmp_path / "set"
        for name in [name for name, _ in PAIRS] if clips_in else []:
            (root / clips_in).mkdir(parents=True, exist_ok=True)
            shutil.copy(clip, root / clips_in / name)
        for name, content in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return root

    return make


def scanned(path, *settings):
    return scan(mm.load_config({"data": {"path": path}}, SIZE, settings).data)


def pairs(dataset):
    records = map(dataset.__getitem__, range(len(dataset)))
    return [(Path(file.name).name, *captions) for file, captions in records]


def table(rows, separator=","):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(rows)
    return text.getvalue()


def objects(path_key, caption_key, rows=PAIRS, **more):
    return [{path_key: name, caption_key: caption, **more} for name, caption in rows]


def parquet(rows):
    sink = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), sink)
    return sink.getvalue()


def sidecars(encoding="utf-8", name="{}.txt", end="\r\n"):
    return {name.format(clip[0]): (caption + end).encode(encoding) for clip, caption in PAIRS}


def tar(members):
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode="w") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return sink.getvalue()


CSV = table([("file_name", "text"), *PAIRS])
EXCEL = [("Our clips", ""), ("", ""), (" Video Path", "PROMPT "), PAIRS[0], ("", ""), *PAIRS[1:]]
LITTER = {"._a.mp4": b"\0\5", ".DS_Store": b"\0", "Thumbs.db": b"\0", "README.txt": "Hello, all"}
LISTS = {
    "videos.txt": "\n".join(dict(NESTED)),
    "prompt.txt": "\r\n".join(dict(PAIRS).values()) + "\r\n\r\n",
}
FORMS = {
    "sidecars": (
        sidecars() | LITTER | {"info.json": '{"by": "us"}', "a.json": '{"path": 1, "text": 2}'},
        ".",
    ),
    "sidecars-bom": (sidecars("utf-8-sig"), "."),
    "sidecars-utf16": (sidecars("utf-16", "{}.mp4.txt"), "."),
    "sidecars-cp1252": (sidecars("cp1252", "x/y/{}.TXT"), "x/y"),
    "csv": ({"metadata.csv": table([("file_name", "text"), *NESTED])} | LITTER, "videos"),
    "csv-further-down": ({"train/metadata.csv": CSV}, "train"),
    "csv-joined": ({"m.csv": table([("path", "cap"), PAIRS[0], ("path", "cap"), *PAIRS[1:]])}, "."),
    "excel": ({"Metadata.CSV": table(EXCEL, ";").encode("utf-8-sig")}, "."),
    "excel-ansi": ({"m.csv": ("sep=;\r\n" + table(EXCEL, ";")).encode("cp1252")}, "."),
    "excel-mac": ({"m.csv": CSV.replace("\r\n", "\r")}, "."),
    "excel-unicode": ({"m.txt": table(EXCEL, "\t").encode("utf-16")}, "."),
    "tsv": ({"m.tsv": "video\tcaption\n" + "".join(f"{n}\t{c}\n" for n, c in PAIRS)}, "video"),
    "backslashes": ({"m.csv": table([("path", "text"), *NESTED]).replace("/", "\\")}, "videos"),
    "jsonl": (
        {"m.jsonl": "\n\n".join(map(json.dumps, objects("video_path", "caption", NESTED)))},
        "videos",
    ),
    "jsonl-as-json": ({"m.json": "\n".join(map(json.dumps, objects("media_path", "prompt")))}, "."),
    "json-lying": (
        {"data.json": json.dumps(objects("path", "cap", height=8, width=8, duration=0.1))},
        ".",
    ),
    "json-lists": (
        {"v.json": json.dumps([{"path": n, "cap": [c]} for n, c in PAIRS], indent=1)},
        "videos",
    ),
    "json-by-name": ({"m.json": json.dumps(dict(PAIRS))}, "."),
    "json-wrapped": ({"m.json": json.dumps({"data": objects("video", "text")})}, "."),
    "parquet": (
        {f"t-{i}-of-3.parquet": parquet([r]) for i, r in enumerate(objects("video", "text"))},
        ".",
    ),
    "line-lists": (LISTS, "videos"),
    "mindspeed": (
        {"data.txt": "clips,data.json\n", "data.json": json.dumps(objects("path", "cap"))},
        "clips",
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_pairs(make, form):
    code_page = ["data.encoding=cp1252"] if form in ("sidecars-cp1252", "excel-ansi") else []
    dataset = scanned(make(*FORMS[form]), *code_page)
    assert (pairs(dataset), dataset.skipped) == (PAIRS, [])


@pytest.mark.parametrize("name", ["a.txt", "m.csv", "m.txt", "m.json", "prompt.txt", "0.tar/a.txt"])
def test_a_caption_in_an_unnamed_code_page_stops_every_scan(make, clip, name):
    text = "žena čte".encode("cp1250")
    files = {
        "a.txt": {"a.txt": text, "b.txt": "fine", "c.txt": "fine"},
        "m.csv": {"m.csv": b"video,text\na.mp4," + text},
        "m.txt": {"m.txt": b"video\ttext\na.mp4\t" + text},
        "m.json": {"m.json": b'{"a.mp4": "' + text + b'"}'},
        "prompt.txt": {"videos.txt": "a.mp4", "prompt.txt": text},
        "0.tar/a.txt": {"0.tar": tar({"a.mp4": clip.read_bytes(), "a.txt": text})},
    }
    root = make(files[name], clips_in=None if "/" in name else ".")
    for _ in range(2):  # the second comes after the caption was cached in its code page
        with pytest.raises(mm.UserError, match=f"{name}, line .*data.encoding"):
            scanned(root, "data.default_caption=x")
        assert pairs(scanned(root, "data.encoding=cp1250"))[0] == ("a.mp4", "žena čte")


def test_notes_that_no_job_reads_may_be_in_any_code_page(make):
    notes = "qui,coût\nRené,5".encode("cp1252")
    root = make(sidecars() | {"README.txt": notes, "costs.csv": notes})
    assert pairs(scanned(root)) == PAIRS


def test_a_damaged_shard_costs_a_manifest_only_its_own_rows(make, clip):
    shards = {
        "0.tar": tar({"a.mp4": bytes(9000)})[:5000],
        "1.tar": tar({"b.mp4": clip.read_bytes(), "c.mp4": clip.read_bytes()}),
    }
    assert pairs(scanned(make(shards | {"m.csv": CSV}, clips_in=None))) == PAIRS[1:]


@pytest.mark.parametrize("path", [".", "shard-{00..01}.tar", "shard-*.tar"])
def test_tar_shards_are_read_in_place(make, clip, path):
    video, texts = clip.read_bytes(), sidecars()
    first = {"../a.mp4": video, "../a.txt": texts["a.txt"], "._a.mp4": b"\0"}
    second = {
        "b.mp4": video,
        "b.txt": texts["b.txt"],
        "c.mp4": video,
        "c.json": b'{"caption": "007"}',
    }
    root = make({"shard-00.tar": tar(first), "shard-01.tar": tar(second)}, clips_in=None)
    before = sorted(root.parent.rglob("*"))
    dataset = scanned(root / path)
    assert pairs(dataset) == PAIRS
    framing = Framing(9, 16, 16, 8)
    expected = read_frames(dataset[0].media._replace(path=str(clip), member="", offset=0), framing)
    assert (read_frames(dataset[2].media, framing) == expected).all()
    assert sorted(root.parent.rglob("*")) == before


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"train.csv": CSV, "val.csv": CSV}, "train.csv, val.csv"),
        ({"m.csv": CSV} | LISTS, "m.csv, videos.txt"),
        ({"m.csv": "video,text,caption\na.mp4,x,y\n"}, "both text and caption"),
        ({"m.csv": "video,path,text\na.mp4,b.mp4,y\n"}, "both video and path"),
        ({"m.csv": "video,about\na.mp4,x\n"}, "columns are: video, about.*data.caption_column"),
        ({"m.csv": 'video,text\na.mp4,"open\nb.mp4,x\n'}, "m.csv, line 2: its quotes"),
        ({"m.csv": "video,text\na.mp4,собака бежит\n".encode("cp1251")}, "line 2.*UTF-8"),
        ({"m.jsonl": '{"video": "a.mp4", "text": "x"}\n{"video": \n'}, "m.jsonl, line 2"),
        ({"m.json": '[\n{"video": "a.mp4", "text": "x"},\n{"video"'}, "m.json, line 3"),
        ({"m.json": "[" * 100_000}, "nested too deeply"),
        ({"m.jsonl": "x" * (5 << 20)}, "limit of 4 MiB"),
        ({"m.parquet": "nonsense"}, "Cannot read .*m.parquet"),
        (LISTS | {"prompt.txt": "one\ntwo\n"}, "has 3 lines and .* has 2"),
        ({"0.tar": tar({"a.mp4": bytes(9000)})[:5000]}, "0.tar is cut off"),
        ({"0.tar": tar({"a.txt": b"x", "a.mp4": b"y"})[:1024]}, "0.tar is cut off"),
        ({"a.txt": "x", "b.txt": "y".encode("utf-16-le")}, "b.txt is not a text file"),
        (
            {
                "a.txt": "x",
                "0.tar": tar({f"{i}.{s}": b"x" for i in range(11) for s in ("mp4", "txt")}),
            },
            r"over 10 in tar shards. Set data.path to .*\*.tar",
        ),
        ({"captions.xlsx": "PK"}, "Save it as CSV"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_what_is_ambiguous_or_broken_is_named(make, files, message):
    with pytest.raises(mm.UserError, match=message):
        scanned(make(files))


def test_columns_and_the_media_folder_can_be_named(make):
    root = make({"m.csv": table([("clip", "about", "text"), *((*p, "no") for p in PAIRS)])}, "one")
    shutil.copytree(root / "one", root / "two")
    named = ["data.path_column=clip", "data.caption_column=about"]
    with pytest.raises(mm.UserError, match="both .*one and .*two"):
        scanned(root, *named)
    assert pairs(scanned(root, *named, f"data.media_root={root}/two")) == PAIRS


def test_rows_may_mix_videos_and_images_and_repeat_a_clip(make):
    rows = "video_path,image_path,caption\na.mp4,,x\na.mp4,,y\n,i.png,z\n"
    root = make({"m.csv": rows})
    Image.new("RGB", (20, 20)).save(root / "i.png")
    dataset = scanned(root)
    assert pairs(dataset) == [("a.mp4", "x", "y"), ("i.png", "z")]
    assert [dataset.shape(0), dataset.shape(1)] == [(9, 16, 16), (1, 16, 16)]


def test_bad_rows_are_skipped_with_their_causes(make):
    rows = "path,text\na.mp4,ok\nb.mp4,\nc.mp4,one, two\ngone.mp4,x\n,orphan\nhttps://host.invalid/a.mp4,x\n"
    dataset = scanned(make({"m.csv": rows}))
    assert pairs(dataset) == [("a.mp4", "ok")]
    causes = ["no caption", "line 4 of m.csv", "does not exist", "names none", "URL"]
    assert all(cause in why for cause, (_, why) in zip(causes, dataset.skipped, strict=True))
    with pytest.raises(mm.UserError, match="Most of the data is unusable: 5 of 6"):
        dataset.require_usable({})


def test_an_uncaptioned_clip_is_skipped_or_stops_the_run(make):
    root = make({"a.txt": "x", "b.txt": "y"})
    assert scanned(root).skipped == [(f"{root}/c.mp4", "no caption: c.txt is missing")]
    scanned(root).require_usable({})
    with pytest.raises(mm.UserError, match="c.mp4: no caption"):
        scanned(root, "data.on_error=fail").require_usable({})


def test_probing_is_remembered_until_a_file_changes(clips, tmp_path, monkeypatch):
    monkeypatch.setattr("mm.common.memo._SETTLED_NS", 0)
    root, probe, probed = shutil.copytree(clips, tmp_path / "set"), contents.probe, []
    monkeypatch.setattr(contents, "probe", lambda file: probed.append(file) or probe(file))
    assert scanned(root).fingerprint == scanned(root).fingerprint and len(probed) == 6
    media.write_clip(root / "clip0.mp4", 0, seconds=0.5)
    assert "too short" in scanned(root).skipped[0][1] and len(probed) == 7


def test_a_large_manifests_sizes_are_used_and_only_a_few_files_are_probed(make, monkeypatch):
    monkeypatch.setattr(index, "PROBE_ALL_UP_TO", 2)
    monkeypatch.setattr(index, "_SPOT_CHECKS", 1)
    probe, probed = contents.probe, []
    monkeypatch.setattr(contents, "probe", lambda file: probed.append(file) or probe(file))
    rows = objects("path", "cap", resolution={"height": 90, "width": 40}, num_frames=60, fps=30)
    dataset = scanned(make({"m.json": json.dumps(rows)}), "data.buckets=[[9,16,32],[9,32,16]]")
    assert dataset.counts() == {(9, 32, 16): 3} and len(probed) == 1


CAPTIONS = st.lists(
    st.text(st.characters(codec="utf-8", exclude_characters="\0\r"), min_size=1), min_size=1
)


@given(CAPTIONS, st.sampled_from(",;\t|"), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_any_caption_survives_a_table(tmp_path_factory, captions, separator, encoding):
    path = tmp_path_factory.mktemp("table") / "m.csv"
    rows = [("path", "text"), *((f"/{i}.mp4", caption) for i, caption in enumerate(captions))]
    path.write_bytes(table(rows, separator).encode(encoding))
    read = [entry.captions[0].strip() for entry in read_entries(DatasetConfig(path=str(path)))]
    assert read == [caption.strip() for caption in captions]


@given(CAPTIONS, st.integers(1, 64))
def test_a_json_list_reads_the_same_at_any_buffer_size(tmp_path_factory, captions, size):
    path = tmp_path_factory.mktemp("list") / "m.json"
    path.write_text(json.dumps([{"path": f"/{i}.mp4", "cap": c} for i, c in enumerate(captions)]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tables, "MIB", size)
        read = [entry.captions[0] for entry in read_entries(DatasetConfig(path=str(path)))]
    assert read == captions
