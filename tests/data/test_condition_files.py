import json
import shutil
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from PIL import Image

import mm
from mm.cli import reports
from mm.common.progress import silent
from mm.data import changes, index
from mm.data import check as checking
from mm.data.condition_files import read_condition_file
from mm.data.scanning import bucketed, scan
from mm.distributed.world import World
from mm.media.base import ClipError, Framing, Media
from mm.media.clips import channels_first, read_frames
from tests.support import media
from tests.support.checking import SIZE, check

KINDS = ("control", "mask", "reference")
FRAMING = Framing(9, 32, 64, 8)


def ramp(seconds, height=48, width=64):
    """Red says where across, green where down, and blue when."""
    down, across = (np.mgrid[:height, :width] + 0.5) / np.reshape([height, width], (2, 1, 1))
    return (20 + 210 * np.dstack([across, down, down * 0 + seconds / 4])).astype(np.uint8)


def inverted(path, seconds=4, rate=16, size=(96, 128)):
    times = np.arange(0, seconds, 1 / rate)
    return media.encode(path, times, rate=rate, draw=lambda t: 255 - ramp(t, *size))


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("named")
    media.encode(root / "a.mp4", np.arange(0, 4, 1 / 24), draw=ramp)
    inverted(root / "Control/a.mp4")
    inverted(root / "small.mp4", rate=30, size=(36, 48))
    inverted(root / "short.mp4", seconds=1.5)
    inverted(root / "wide.mp4", size=(36, 64))
    (root / "frames").mkdir()
    for number in range(96):
        Image.fromarray(255 - ramp(number / 24)).save(root / f"frames/{number}.png")
    Image.fromarray(255 - ramp(0, 120, 160)).save(root / "still.png")
    Image.fromarray(ramp(0, 50, 30)).save(root / "face.png")
    (root / "text.mp4").write_text("<html>")
    return root


@pytest.fixture
def root(made, tmp_path):
    return shutil.copytree(made, tmp_path / "set")


def config_of(root, rows, *words):
    lines = [json.dumps({"video": "a.mp4", "caption": "a"} | row) for row in rows]
    (root / "m.jsonl").write_text("\n".join(lines))
    return mm.load_config(f"data.path={root}/m.jsonl", SIZE, f"data.index_dir={root}-index", *words)


def scanned(root, rows, *words, kinds=KINDS):
    return scan(config_of(root, rows, *words).data, condition_kinds=kinds)


def controls(*names):
    return [{"control_path": name} for name in names]


@pytest.mark.parametrize("window", ["start", "random", "all"])
def test_a_control_shows_the_same_place_and_time_as_its_clip(root, window):
    random, rows = np.random.default_rng(len(window)), []
    for name in ["Control/a.mp4", "small.mp4", "frames"] * 3:
        left, top, start = *random.integers(0, 20, 2).tolist(), random.uniform(0, 1.5)
        crop = [left, left + int(random.integers(24, 44)), top, top + int(random.integers(20, 28))]
        rows.append({"control_path": name, "crop": crop, "start": start, "end": start + 2.4})
    dataset = scanned(root, rows, f"data.window={window}")
    assert len(dataset) == (18 if window == "all" else 9)
    for clip in range(len(dataset)):
        start = random.uniform(0, 1.2) * (window == "random")
        framing = FRAMING._replace(start=start, crop=random.uniform())
        control = read_condition_file("control", dataset.condition_files(clip)["control"], framing)
        video = channels_first(read_frames(dataset[clip].media, framing))
        apart = (255 - control.float() - video).abs().mean((2, 3))
        assert apart.max() < 5  # a pixel and a half of the clip, or a tenth of a second


def test_stills_are_repeated_and_cropped_but_a_reference_is_whole(root):
    Image.fromarray(255 - ramp(0)).save(root / "one.gif")
    row = {"reference_path": "face.png", "crop": [32, 64, 8, 24], "start": 2}
    dataset = scanned(root, [row | own for own in controls("still.png", "one.gif")])
    video = channels_first(read_frames(dataset[0].media, FRAMING))
    for clip in (0, 1):
        files = dataset.condition_files(clip)
        control = read_condition_file("control", files["control"], FRAMING._replace(start=0.5))
        assert control.shape == video.shape
        assert (255 - control.float() - video)[:2].abs().mean() < 5
    reference = read_condition_file("reference", files["reference"], FRAMING)
    assert (reference[:, 0].permute(1, 2, 0).numpy() == ramp(0, 50, 30)).all()

    (exif := Image.Exif())[0x0112] = 6
    Image.new("RGB", (4096, 1000)).save(root / "turned.jpg", exif=exif)
    turned = read_condition_file("reference", Media(str(root / "turned.jpg")), FRAMING)
    assert turned.shape == (3, 1, 2048, 500)


def test_masks_of_every_mode_are_white_where_they_are_marked(tmp_path):
    marked = np.zeros((32, 64), np.uint8)
    marked[:, 40:] = 1
    white, flat = marked * 255, np.zeros_like(marked)
    labels, swapped = Image.fromarray(marked * 2), Image.fromarray(1 - marked)
    labels.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
    swapped.putpalette([255, 255, 255, 0, 0, 0])
    pictures = [Image.fromarray(marked > 0), labels, swapped]
    arrays = [white, marked, marked.astype(np.uint16) * 65535, np.dstack([white, flat, flat])]
    arrays += [np.dstack([colour] * 3 + [white]) for colour in (flat, flat + 255, white)]
    arrays += [np.dstack([flat, white]), np.dstack([white] * 3 + [flat + 255])]
    files = []
    for number, picture in enumerate([*pictures, *map(Image.fromarray, arrays)]):
        picture.save(path := tmp_path / f"{number}.png")
        files.append(Media(str(path)))
    painted = np.dstack([flat + 255] * 3 + [white])
    video = media.encode(tmp_path / "a.mov", draw=lambda _: painted, codec="png", pixels="rgba")
    (tmp_path / "frames").mkdir()
    for number in range(9):
        Image.fromarray(painted).save(tmp_path / f"frames/{number}.png")
    for file in [*files, Media(str(video)), Media(f"{tmp_path}/frames/", rate=8)]:
        mask = read_condition_file("mask", file, FRAMING).numpy()
        assert mask.shape == (3, 9, 32, 64) and (mask == white).all(), file.name


def test_awkward_manifests_name_the_same_files(root):
    text = "Video;Caption;Control Path;MASK-PATH;vace_reference_image\r\n"
    text += "a.mp4;a;.\\control\\A.MP4; ;['face.png']\r\na.mp4;b;;still;NaN\r\n"
    (root / "m.csv").write_text(text, encoding="utf-8-sig")
    columns = {"video": ["a.mp4"] * 2, "caption": ["a", "b"], "mask_path": [None, "still.png"]}
    columns |= {"vace_video": [f"{root}/Control/a.mp4", ""], "referencePath": [["face.png"], []]}
    pyarrow.parquet.write_table(pa.table(columns), root / "m.parquet")
    for name in ("m.csv", "m.parquet"):
        dataset = scan(mm.load_config(f"data.path={root / name}", SIZE).data, condition_kinds=KINDS)
        assert [{k: m.file for k, m in dataset.condition_files(c).items()} for c in (0, 1)] == [
            {"control": f"{root}/Control/a.mp4", "reference": f"{root}/face.png"},
            {"mask": f"{root}/still.png"},
        ]


def test_tar_members_joined_datasets_and_held_out_rows(root):
    with tarfile.open(root / "s.tar", "w") as tar:
        tar.add(root / "small.mp4", "inside.mp4")
    config_of(root, controls("gone.mp4", "inside.mp4"))
    (root / "m.jsonl").rename(root / "first.jsonl")
    config_of(root, [{}, {"mask_path": "still.png", "held_out": "yes"}, *controls("wide.mp4")])
    paths = f"data.path=[{root}/first.jsonl,{root}/m.jsonl]"
    dataset = scan(mm.load_config(paths, SIZE).data, condition_kinds=KINDS)
    assert sorted(dataset.errors) == [0, 4] and dataset.condition_files(1) == {}
    assert dataset.condition_files(0)["control"].member == "inside.mp4"
    held = bucketed(dataset.config, dataset.listing, dataset.listing.held_out)
    assert (dataset.condition_counts(), held.condition_counts()) == ({"control": 1}, {"mask": 1})
    assert held.condition_files(0)["mask"].file == f"{root}/still.png"


@pytest.mark.parametrize("stated", [False, True])
def test_bad_files_skip_their_clips_only_if_their_kind_is_in_use(root, monkeypatch, stated):
    monkeypatch.setattr(index, "PROBE_ALL_UP_TO", 0 if stated else 100)
    bad = {
        "gone.mp4": "the file does not exist",
        "text.mp4": "it is a web page",
        "wide.mp4": "64x36 has other proportions than the clip's 64x48",
        "short.mp4": "too short: it ends at 1.50 s, and the clip needs a frame at 2.00 s",
        "s3://b/c.mp4": "it is a URL",
    }
    plain = {"start": 1, "end": 4, "height": 48, "width": 64}
    rows = [plain | {"vace_video": name} for name in [*bad, ["small.mp4", "wide.mp4"]]]
    rows.append(plain | {"reference_path": "wide.mp4"})
    dataset = scanned(root, rows)
    assert len(dataset) == 1 and dataset.condition_counts() == {"reference": 1}
    bad["small.mp4"] = "the row also names wide.mp4"
    for (_, reason), (name, why) in zip(dataset.skipped, bad.items(), strict=True):
        assert reason.startswith("bad vace_video: ") and f"{name}: {why}" in reason

    unused, without = scanned(root, rows, kinds=["mask"]), scanned(root, [plain] * 7, kinds=())
    assert unused.fingerprint == without.fingerprint and not unused.skipped
    assert len(unused) == 1 and unused.condition_files(0) == {}
    assert unused.condition_counts() == {"control": 1, "reference": 1}
    assert scanned(root, [plain] * 7).fingerprint == without.fingerprint


def test_a_file_need_only_last_for_the_frames_that_can_train(root):
    for number in range(36, 96):  # 1.5 s are left at the clip's rate, and 4.5 s at data.fps
        (root / f"frames/{number}.png").unlink()
    for window, count in {"start": 2, "random": 0, "all": 0}.items():
        assert len(scanned(root, controls("short.mp4", "frames"), f"data.window={window}")) == count


def test_an_overstated_duration_is_not_blamed_on_the_control(root, monkeypatch):
    monkeypatch.setattr(index, "PROBE_ALL_UP_TO", 0)
    row = {"control_path": "small.mp4", "height": 48, "width": 64, "duration": 4.2}
    assert scanned(root, [row], "data.window=random").seconds.tolist() == [4.2]


def test_changes_tell_another_file_from_a_lost_one(root, tmp_path):
    before = scanned(root, rows := controls("small.mp4", "short.mp4"))
    changes.keep_clip_list(tmp_path, before)
    assert len(before) == 2
    renamed = scanned(root, controls("small.mp4", "still.png"))
    found = changes.compare(tmp_path, before.fingerprint, renamed)
    assert str(found) == "1 with other conditions (a.mp4)"

    (root / "short.mp4").unlink()
    after = scanned(root, rows)
    whole = changes.with_lost(after, changes.compare(tmp_path, before.fingerprint, after).lost)
    assert after.fingerprint != before.fingerprint == whole.fingerprint
    assert "short.mp4: the file does not exist" in whole.unreadable[1].reason


def test_keys_follow_contents_and_not_places(root, tmp_path):
    rows = [*controls("small.mp4", "short.mp4"), {}, {"control_path": "small.mp4", "start": 1}]

    def hashed(dataset):
        dataset.hash_condition_files(World(), silent)
        keys = [dataset.condition_key(clip) for clip in range(len(dataset))]
        return json.loads(json.dumps(keys, allow_nan=False)), dataset.condition_stamp

    keys, stamp = hashed(scanned(root, rows))
    assert keys[2] == [] and len(set(map(str, keys))) == 4
    assert hashed(scanned(shutil.copytree(root, tmp_path / "moved"), rows)) == (keys, stamp)
    assert hashed(scanned(root, rows, kinds=())) == ([[], []], "")

    inverted(root / "short.mp4", seconds=2)
    new_keys, new_stamp = hashed(scanned(root, rows))
    assert [a == b for a, b in zip(keys, new_keys, strict=True)] == [True, False, True, True]
    assert new_stamp != stamp

    dataset = scanned(root, rows)
    (root / "short.mp4").unlink()
    assert hashed(dataset)[0][1] == [["control", "unreadable"]]
    with pytest.raises(ClipError, match=r"short\.mp4: the file does not exist"):
        read_condition_file("control", dataset.condition_files(1)["control"], FRAMING)


def test_check_counts_and_decodes_them(root, tmp_path):
    media.damage(root / "small.mp4")
    config = config_of(root, controls("Control/a.mp4", "small.mp4", "short.mp4"))
    assert check(root / "m.jsonl")["clips"][0]["control_path"] == f"{root}/Control/a.mp4"
    assert (
        "still.png"
        in check(
            config_of(root, [{"mask_path": "still.png"}]).data.path,
            *("--sheet", root / "still.png"),
            status=2,
        )["said"]
    )

    config_of(root, controls("Control/a.mp4", "small.mp4", "short.mp4"))
    using = mm.load_config(config, "predictor.model_id=wan_vace", "diffusion.shift=3")
    text = reports.check(checking.check(using, tmp_path / "sheet.png", True, silent), False)
    assert "2 clip(s) name a control file." in text
    assert f"Skipped {root}/a.mp4: bad control_path: {root}/small.mp4: it" in text
