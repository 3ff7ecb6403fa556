"""The datasets of musubi-tuner, kohya and diffusion-pipe train as those trainers' docs say."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import mm
from mm.config.sources import presets
from mm.data import loader
from mm.importing.run import import_files
from tests.support import checking, media, runs

pytestmark = [pytest.mark.usefixtures("hub"), pytest.mark.slow]
WAN = "wan2.1-t2v-1.3b"


@pytest.fixture(autouse=True)
def _in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def picture(name, caption="a picture", size=(32, 32), ending=".txt"):
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, "white").save(path)
    if caption:
        path.with_suffix(ending).write_text(caption)


def video(name, frames, rate=16):
    path = media.encode(
        Path(name), np.arange(frames) / rate, rate=rate, draw=lambda t: media.scene(t, 32, 48)
    )
    path.with_suffix(".txt").write_text("a video")


def convert(text):
    Path("dataset.toml").write_text(text)
    return import_files([Path("dataset.toml")], Path("mine.yaml"))


def checked(preset=WAN):
    status, printed, said = checking.run("check", preset, "mine.yaml", "--json")
    assert status == 0, said
    return json.loads(printed)


def samples(report):
    return [source["clips"] * source["repeats"] for source in report["sources"]]


def windows(report, rate=16):
    """Each clip's length and first frame."""
    return sorted((clip["bucket"][0], round(clip["start"] * rate)) for clip in report["clips"])


TWO_FOLDERS = """
[general]
resolution = [48, 32]
caption_extension = ".txt"
num_repeats = 2

[[datasets]]
image_directory = "stills"
cache_directory = "stills/cache"
resolution = 32
num_repeats = 3

[[datasets]]
video_directory = "clips"
target_frames = [1, 9]
"""


def two_folders():
    """3 stills x 3 repeats; and 2 repeats of a long clip at both lengths and a short one at one."""
    for name in "abc":
        picture(f"stills/{name}.png")
    video("clips/long.mp4", 9, rate=30)  # At Wan's 16 fps it would be too short for 9 frames.
    video("clips/short.mp4", 5, rate=30)
    # musubi-tuner reads none of these.
    picture("stills/uncaptioned.png", None)
    picture("stills/old/d.png")
    picture("clips/thumbnail.png")
    video("stills/stray.mp4", 9)
    Path("stills/metadata.csv").write_text("file_name,text\na.png,another caption\n")


def test_two_musubi_folders_with_repeats():
    two_folders()
    convert(TWO_FOLDERS)
    report = checked()
    assert sorted(checking.listed(report, "bucket")) == [
        *((f"{name}.png", [1, 32, 32]) for name in "abc"),
        ("long.mp4", [1, 32, 48]),
        ("long.mp4", [9, 32, 48]),
        ("short.mp4", [1, 32, 48]),
    ]
    assert samples(report) == [9, 4, 2]


def test_an_epoch_of_them_trains_each_clip_that_often(wan, monkeypatch):
    two_folders()
    convert(TWO_FOLDERS)
    seen, read_sample = [], loader.read_sample

    def spy(dataset, clip, *more, **options):
        seen.append((Path(dataset[clip].media.path).name, dataset.shape(clip)[0]))
        return read_sample(dataset, clip, *more, **options)

    monkeypatch.setattr(loader, "read_sample", spy)
    words = [f"from_pretrained={wan}", "train.epochs=1", "train.output_dir=run", "data.workers=0"]
    status, _, said = checking.run("train", "mine.yaml", *words)
    assert status == 0, said
    assert len(runs.curve(Path("run"))) == 15
    stills = {(f"{name}.png", 1): 3 for name in "abc"}
    clips = {("long.mp4", 1): 2, ("long.mp4", 9): 2, ("short.mp4", 1): 2}
    assert Counter(seen) == stills | clips


# The diagrams of a video of 40 frames in musubi-tuner's docs/dataset_config.md.
@pytest.mark.parametrize(
    ("keys", "starts"),
    [
        ("target_frames = [1, 13, 25]", {1: [0], 13: [0], 25: [0]}),
        ("target_frames = [13, 25]\nframe_extraction = 'chunk'", {13: [0, 13, 26], 25: [0]}),
        (
            "target_frames = [1, 13, 25]\nframe_extraction = 'slide'\nframe_stride = 10",
            {1: [0, 10, 20, 30], 13: [0, 10, 20], 25: [0, 10]},
        ),
        (
            "target_frames = [1, 13, 25]\nframe_extraction = 'uniform'\nframe_sample = 4",
            {1: [0, 13, 26, 39], 13: [0, 9, 18, 27], 25: [0, 5, 10, 15]},
        ),
        ("target_frames = [14, 16, 3, 45]", {1: [0], 13: [0]}),  # They round down to 4n + 1.
    ],
    ids=["head", "chunk", "slide", "uniform", "rounded"],
)
def test_frame_extraction(keys, starts):
    video("clips/a.mp4", 40)
    convert(f"[[datasets]]\nvideo_directory = 'clips'\nresolution = [48, 32]\n{keys}")
    assert windows(checked()) == [(frames, at) for frames in starts for at in starts[frames]]


def test_full_videos_are_trimmed():
    for frames in (6, 9, 16, 20, 25, 35):
        video(f"clips/{frames}.mp4", frames)
    keys = "resolution = [48, 32]\nframe_extraction = 'full'\nmax_frames = 31"
    convert(f"[[datasets]]\nvideo_directory = 'clips'\n{keys}")
    assert windows(checked()) == [(frames, 0) for frames in (5, 9, 13, 17, 25, 29)]


def test_source_fps_means_the_models_rate_and_a_jsonl_file_lists_the_clips():
    video("clips/a.mp4", 34, rate=32)
    video("clips/unlisted.mp4", 34, rate=32)
    Path("list.jsonl").write_text(json.dumps({"video_path": "clips/a.mp4", "caption": "listed"}))
    keys = "target_frames = [5]\nframe_extraction = 'chunk'\nsource_fps = 32.0\nresolution = 32"
    convert(f"[[datasets]]\nvideo_jsonl_file = 'list.jsonl'\n{keys}")
    report = checked()
    assert windows(report) == [(5, 0), (5, 5), (5, 10)]
    assert {clip["captions"][0] for clip in report["clips"]} == {"listed"}


def test_buckets_keep_the_area_and_the_caption_ending_is_the_only_one():
    picture("stills/wide.png", "tags", (256, 64), ".tags")
    picture("stills/tall.png", "tags", (64, 256), ".tags")
    Path("stills/wide.txt").write_text("prose")
    keys = "resolution = 64\nenable_bucket = true\ncaption_extension = '.tags'"
    convert(f"[[datasets]]\nimage_directory = 'stills'\n{keys}")
    assert checking.listed(checked(), "bucket", "captions") == [
        ("tall.png", [1, 128, 32], ["tags"]),
        ("wide.png", [1, 32, 128], ["tags"]),
    ]


ODD_SIZES = """
[general]
resolution = [950, 540]
[[datasets]]
image_directory = "stills"
enable_bucket = true
[[datasets]]
video_directory = "clips"
target_frames = [1, 45]
"""


@pytest.mark.parametrize(
    ("preset", "shape"),
    [
        (WAN, (45, 544, 944)),
        ("ltx-2", (41, 544, 960)),
        ("minimax-h3", (39, 544, 960)),
        ("cogvideox-5b-i2v", (49, 480, 720)),
        ("stable-diffusion-1.5", (1, 544, 952)),
    ],
)
def test_sizes_fit_the_model(preset, shape):
    convert(ODD_SIZES)
    source = mm.load_config(preset, "mine.yaml").data.datasets[2]
    assert (source.frames, source.height, source.width) == shape


@pytest.mark.exhaustive
def test_a_dataset_file_loads_with_every_model():
    Path("pipe.toml").write_text(PIPE.replace("[32, 64]", "[500]"))
    import_files([Path("pipe.toml")], Path("pipe.yaml"))
    convert(ODD_SIZES)
    models = [name for name, path in presets().items() if "ae" in json.loads(path.read_text())]
    models = [name for name in models if not name.startswith("vae")]
    assert len(models) > 30
    for name in models:
        assert len(mm.load_config(name, "mine.yaml").data.datasets) == 3
        assert len(mm.load_config(name, "pipe.yaml").data.datasets) == 2


def test_an_image_to_video_model_passes_over_the_stills():
    picture("stills/a.png")
    for name in "abc":
        video(f"clips/{name}.mp4", 9)
    convert(TWO_FOLDERS.replace("[1, 9]", "[9]"))
    assert samples(checked("wan2.1-i2v-14b")) == [0, 6]


def test_kohyas_numbered_folders():
    picture("img/10_ohwx woman/a.png", None)
    picture("img/10_ohwx woman/b.png", "her own caption")
    picture("img/10_ohwx woman/rejected/c.png")
    picture("img/2_red_dress/d.png", None)
    picture("img/0_unused/e.png")
    picture("img/drafts/f.png")
    report = import_files([Path("img")], Path("mine.yaml"))
    assert checking.listed(found := checked(), "captions") == [
        ("a.png", ["ohwx woman"]),
        ("b.png", ["her own caption"]),
        ("d.png", ["red_dress"]),
    ]
    assert samples(found) == [20, 2]
    assert "drafts" in str(report.left_out) and "0_unused" in str(report.left_out)
    import_files([Path("img/2_red_dress")], Path("mine.yaml"))
    assert samples(checked()) == [2]


KOHYA = """
[general]
caption_extension = '.txt'
num_repeats = 3
[[datasets]]
resolution = [64, 32]
  [[datasets.subsets]]
  image_dir = 'own'
  caption_prefix = 'ohwx,'
  [[datasets.subsets]]
  image_dir = 'reg'
  is_reg = true
  class_tokens = 'woman'
  num_repeats = 1
"""


@pytest.mark.parametrize("count", [2, 12])
def test_regularisation_pictures_are_half_of_the_samples(count):
    picture("own/a.png", "smiling")
    picture("own/b.png", "smiling")
    for index in range(count):
        picture(f"reg/{index}.png", None)
    convert(KOHYA)
    report = checked()
    assert [source["share"] for source in report["sources"]] == pytest.approx([0.5, 0.5])
    assert {(clip["captions"][0], *clip["bucket"]) for clip in report["clips"]} == {
        ("ohwx, smiling", 1, 32, 64),
        ("woman", 1, 32, 64),
    }


def test_kohyas_metadata_file_and_masks():
    picture("all/a.png", None)
    picture("own/b.png")
    picture("masks/b.png", None)
    Path("meta.json").write_text(json.dumps({"a": {"caption": "a cat", "tags": "indoors"}}))
    convert(
        "[[datasets]]\n[[datasets.subsets]]\nimage_dir = 'all'\nmetadata_file = 'meta.json'\n"
        "[[datasets]]\n[[datasets.subsets]]\nimage_dir = 'own'\nconditioning_data_dir = 'masks'"
    )
    first, second = checked()["clips"]
    assert first["captions"] == ["a cat, indoors"]
    assert Path(second["loss_mask_path"]) == Path("masks/b.png").absolute()


PIPE = """
resolutions = [32, 64]
frame_buckets = [5, 9]
num_repeats = 2
[[directory]]
path = 'mixed'
[[directory]]
path = 'wide'
size_buckets = [[64, 32, 1]]
num_repeats = 5
"""


def test_diffusion_pipe_trains_each_file_at_each_resolution_and_its_longest_bucket():
    picture("mixed/a.png")
    video("mixed/b.mp4", 8)
    video("mixed/c.mp4", 12)
    picture("wide/d.png", None)
    video("wide/e.mp4", 9)  # It has no bucket, since videos never train as pictures.
    Path("wide/captions.json").write_text(json.dumps({"d.png": ["one"], "e.mp4": ["two"]}))
    convert(PIPE)
    report = checked()
    lengths = {"a.png": 1, "b.mp4": 5, "c.mp4": 9}
    assert checking.listed(report, "bucket") == [
        *((name, [frames, side, side]) for side in (32, 64) for name, frames in lengths.items()),
        ("d.png", [1, 32, 64]),
    ]
    assert samples(report) == [6, 6, 5]
