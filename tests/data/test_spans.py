"""A clip is a span of a file: in manifests, decoding, the store, validation and reports."""

import json
import math
import shutil
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import mm
from mm.data import index
from mm.data.coverage import coverage
from mm.data.loader import SampleReader
from mm.data.order import Sample
from mm.data.scanning import scan
from mm.data.sources.spans import parse_time
from tests.support import media, runs
from tests.support.checking import SIZE, check, listed, run


def numbered(frame):
    """Grey by frame number, over a white strip at the bottom."""
    picture = np.full((96, 128, 3), 20 + 2 * frame, np.uint8)
    picture[80:] = 255
    return picture


@pytest.fixture(scope="module")
def film(tmp_path_factory):
    path = tmp_path_factory.mktemp("film") / "a.mp4"
    return media.encode(path, np.arange(96) / 24, draw=lambda t: numbered(round(24 * t)))


@pytest.fixture
def folder(film, tmp_path):
    (root := tmp_path / "set").mkdir()
    shutil.copy(film, root)
    return root


def rows(folder, *own, name="m.json"):
    (folder / name).write_text(json.dumps([{"path": "a.mp4", "cap": "x", **row} for row in own]))
    return folder / name


def samples(path, *more, steps=(0,)):
    """Each clip's frames as [T, H, W] greys, for each step."""
    dataset = scan(mm.load_config(f"data.path={path}", SIZE, more).data)
    plans = (Sample(s, 0, c, dataset.shape(c)) for c in range(len(dataset)) for s in steps)
    loaded = list(map(SampleReader(dataset, 0), plans))
    assert not any(one.failures for one in loaded)
    return [one.video[0].numpy().astype(float) for one in loaded]


def frame_numbers(sample):
    return (sample[:, 0, 0] - 20) / 2


SPELLINGS = [
    {"start": 2, "end": 3.5},
    {"Start Time": "2,0", "End Time": "3,5"},
    {"start_sec": "2s", "stop": "0m3.5s"},
    {"Start_timestamp": "0:00:02.000", "End_timestamp": "00:00:03,500"},
    {"Start Frame": 49, "Start Time (seconds)": 2, "End Frame": 84, "End Timecode": "00:03.5"},
    {"in": "00:00:02:00", "out": "00:00:03:12"},
    {"start_ms": 2000, "end_ms": 3500},
    {"start_frame": 48, "end_frame": 84},
    {"start": 2, "duration": 1.5},
    {"cut": [48, 84]},
    {"cut": "(48, 84)"},
    {"cut": "48-84"},
    {"timestamp": "['0:00:02.000', '0:00:03.500']"},
    {"segment": {"end": 3.5, "start": 2}},
]


@pytest.mark.parametrize("span", SPELLINGS, ids=lambda span: "-".join(span))
def test_every_spelling_gives_the_same_frames(folder, span):
    dataset = scan(mm.load_config(f"data.path={rows(folder, span)}", SIZE).data)
    assert dataset.times(0) == pytest.approx((2, 3.5))
    np.testing.assert_allclose(frame_numbers(*samples(folder)), 48 + 3 * np.arange(9), atol=0.6)


@pytest.mark.parametrize(
    "row",
    [
        {"timestamp": "2021-03-04 10:11:12"},
        {"from": "Paris"},
        {"cut": True, "crop": "center"},
        {"start": "", "end": None},
        {"start": 0, "end": -1},
        {"start": 3600, "end": 3604},
    ],
)
def test_what_is_no_span_of_this_file_leaves_it_whole(folder, row):
    assert listed(check(rows(folder, row)), "start", "end") == [("a.mp4", 0, 4)]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"start": "soon"}, "start is 'soon'"),
        ({"start": "inf"}, "should be seconds or a timecode"),
        ({"start": 3, "end": 1}, "end after"),
        ({"start": 50, "end": 60}, "the file ends at 4.00 s"),
        ({"start": 3.5, "end": 5}, "too short: 0.50 s"),
        ({"cut": [[0, 24], [48, 96]]}, "one [start, end]"),
        ({"crop": [0, 0, 128, 80]}, "[left, right, top, bottom]"),
        ({"crop": [0, 200, 0, 80]}, "not within 128x96"),
    ],
)
def test_a_bad_span_is_skipped_with_its_cause_unless_spans_are_off(folder, row, cause):
    report = check(rows(folder, {"end": 2}, row))
    assert len(report["clips"]) == 1 and cause in report["skipped"][0]["reason"]
    assert listed(check(folder, "data.spans=false"), "captions") == [("a.mp4", ["x", "x"])]


@given(st.integers(0, 10**8))
def test_a_time_reads_the_same_in_every_notation(ms):
    (hours, minutes), seconds = divmod(ms // 60_000, 60), ms % 60_000 / 1000
    for text in (
        ms / 1000,
        f"{hours}:{minutes:02}:{seconds:06.3f}",
        f"{ms // 60_000}:{seconds}",
        f"{hours}h {minutes}m {seconds}s",
    ):
        assert parse_time(text) == (pytest.approx(ms / 1000), None)


@pytest.mark.parametrize(
    "crop", [[0, 128, 0, 80], "128:80:0:0", {"x": 0, "y": 0, "width": 128, "height": 80}]
)
def test_two_cuts_of_a_file_are_two_cropped_clips(folder, crop):
    rows(folder, {"cut": [0, 48], "crop": crop, "cap": ["dark"]}, {"cut": [48, 96], "crop": crop})
    assert listed(check(folder), "captions", "start", "end") == [
        ("a.mp4", ["dark"], 0, 2),
        ("a.mp4", ["x"], 2, 4),
    ]
    for sample, first in zip(samples(folder, "data.height=64"), (0, 48), strict=True):
        expected = 20 + 2 * (first + 3 * np.arange(9))
        assert np.abs(sample - expected[:, None, None]).max() <= 3  # no trace of the white strip


def test_a_crop_is_of_the_upright_picture_and_works_on_stills(folder):
    media.encode(
        folder / "b.mp4",
        draw=lambda t: np.rot90(media.scene(t), -1),
        prepare=lambda s: s.set_display_rotation(90),
    )
    Image.fromarray(media.scene(0)).save(folder / "c.png")
    rows(folder, *({"path": name, "crop": [36, 64, 0, 20]} for name in ("b.mp4", "c.png")))
    assert [np.abs(one - media.CORNERS[1][0]).max() <= 5 for one in samples(folder)] == [True] * 2


def test_frames_are_counted_by_their_own_times(folder):
    times = np.concatenate([np.arange(10) / 4, 2.5 + np.arange(40) / 24])
    media.encode(folder / "a.mp4", times)
    assert listed(check(rows(folder, {"cut": [10, 46]})), "start", "end") == [("a.mp4", 2.5, 4)]


def test_no_frame_comes_from_beyond_the_end(folder):
    # The last sample falls at 2.115 s, which is nearest to frame 51: the first one outside.
    (sample,) = samples(rows(folder, {"start": 1.115, "end": 51 / 24}))
    assert frame_numbers(sample)[-1] == pytest.approx(50, abs=0.6)
    drawn = samples(rows(folder, {"cut": [24, 72]}), "data.window=random", steps=range(20))
    numbers = np.array(list(map(frame_numbers, drawn)))
    assert 23.4 < numbers.min() < 28 and 64 < numbers.max() < 71.6


def test_every_window_is_a_clip_and_the_share_is_told(folder):
    (folder / "a.txt").write_text("x")
    report = check(folder, "data.window=all")
    assert listed(report, "start", "end") == [
        ("a.mp4", k * 1.125, (k + 1) * 1.125) for k in range(3)
    ]
    numbers = np.concatenate(list(map(frame_numbers, samples(folder, "data.window=all"))))
    np.testing.assert_allclose(numbers, 3 * np.arange(27), atol=0.6)
    words = ["check", f"data.path={folder}", *SIZE, f"train.output_dir={folder.parent}"]
    for window, told in (("start", "28%"), ("all", "84%"), ("random", "100%")):
        printed = run(*words, f"data.window={window}")[1]
        assert f"{told} of the footage is used" in printed
        assert ("data.window=all" in printed) == (window == "start")


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 19), st.integers(1, 9)), min_size=1))
def test_coverage_counts_each_moment_and_each_file_once(spans):
    files, starts, lengths = np.array(spans).T
    found = coverage(
        files, np.full(len(files), 30.0), np.arange(len(files)), starts * 1.0, starts + lengths
    )
    moments = {(file, second) for file, start, n in spans for second in range(start, start + n)}
    assert found == (len(moments), 30 * len(set(files)))


def test_a_large_manifest_places_its_cuts_as_a_small_one_does(folder, monkeypatch):
    monkeypatch.setattr(index, "PROBE_ALL_UP_TO", 0)
    rows(
        folder,
        {"cut": [48, 96], "fps": 24, "num_frames": 48, "resolution": {"height": 96, "width": 128}},
    )
    np.testing.assert_allclose(frame_numbers(*samples(folder)), 48 + 3 * np.arange(9), atol=0.6)


def test_each_span_has_its_own_latents_and_only_an_overlap_leaks(job, folder, tmp_path, caplog):
    own = [{"end": 1}, {"start": 1, "end": 2}, {"start": 1, "end": 2, "crop": [0, 64, 0, 96]}]
    job += [f"data.path={rows(folder, *own)}", "train.steps=2", "validation.draws=1"]
    job += [f"validation.path={rows(folder, {'start': 2}, name='v.json')}"]
    stored = mm.train(job, "encode_once=true")
    assert len(list(stored.glob("features/video/*/*"))) == 4 and "validate" not in caplog.text
    rows(folder, {"start": 1.5}, name="v.json")
    online = mm.train(job, f"train.output_dir={tmp_path}/online", "data.on_overlap=keep")
    runs.assert_same_curve(stored, online)
    with pytest.raises(mm.UserError, match="has trained on 2 clip"):
        mm.train(job)
    rows(folder, {"start": 2}, name="v.json")
    rows(folder, {"start": 0.1, "end": 1}, *own[1:])
    with pytest.raises(mm.UserError, match=r"1 added \(a.mp4 \(0.1 s to 1 s\)"):
        mm.train(job, "train.steps=3")


def test_epochs_count_windows_and_a_finished_run_can_take_more(job, folder, caplog):
    (folder / "a.txt").write_text("x")
    config = mm.load_config(job)
    windows = int(4 / Fraction(config.data.frames, int(config.data.fps)))
    job += [
        f"data.path={folder}",
        "data.window=all",
        "train.global_batch_size=4",
        "encode_once=true",
    ]
    steps = math.ceil(windows / 4)
    with caplog.at_level("INFO"):
        folder = mm.train(job, "train.epochs=1")
        assert len(runs.metrics(folder)) == steps
        assert len(list(folder.glob("features/video/*/*"))) == windows
        assert len(runs.metrics(mm.train(job, "train.epochs=1"))) == steps
    assert "Raise train.epochs" in caplog.text and "% of the footage is used" in caplog.text
    assert len(runs.metrics(mm.train(job, "train.epochs=2"))) == 2 * steps
