"""What `mm prepare` keeps and drops."""

import base64
import io
import itertools
import json
import re
import shutil

import av
import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scenedetect import AdaptiveDetector, detect

import mm
from mm.prepare.sides import hold_out
from tests.support import media, runs
from tests.support.checking import SIZE, check, listed, run
from tests.support.preparing import Page, prepare, texture, write_shots


def decoded(path):
    with av.open(str(path)) as file:
        return [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]


def write(path, pictures, rate=25):
    draw = lambda t: pictures[round(rate * t)]  # noqa: E731
    options = {"crf": "23", "preset": "veryfast"}
    media.encode(path, np.arange(len(pictures)) / rate, rate=rate, draw=draw, options=options)


def scaled(pictures, width, height):
    return [cv2.resize(one, (width, height), interpolation=cv2.INTER_AREA) for one in pictures]


@pytest.mark.slow
def test_real_footage_is_cut_filtered_and_trains_with_validation(footage, job, tmp_path):
    raw = shutil.copytree(footage, tmp_path / "raw")
    bunny, bikes = scaled(decoded(raw / "bigbuckbunny.mp4"), 640, 360), decoded(raw / "bikes.mp4")
    write(raw / "a_smaller.mp4", scaled(bunny, 256, 144))
    write(raw / "trimmed.mp4", bunny[9:])
    write(
        raw / "barred.mp4",
        [np.pad(one, ((60, 60), (0, 0), (0, 0))) for one in scaled(bikes, 480, 204)],
    )
    write(raw / "black.mp4", [0 * bunny[0]] * 50)
    write(raw / "frozen.mp4", [bunny[60]] * 50)
    write(raw / "blurred.mp4", [cv2.GaussianBlur(one[::-1], (0, 0), 3) for one in bunny[:30]])
    before = {path: path.read_bytes() for path in raw.iterdir()}
    out = prepare(raw, tmp_path / "set", "--held-out", 0.2)

    report = check(out)
    train, held = (listed(report, "start", "end", part=part) for part in ("clips", "held_out"))
    names = [{name for name, *_ in side} for side in (train, held)]
    assert names[0] ^ names[1] == {"bikes.mp4", "bigbuckbunny.mp4", "carphone_pristine.mp4"}
    assert all(names) and not report["skipped"]
    spans = np.array([span for name, *span in train + held if name == "bikes.mp4"])
    scenes = detect(str(raw / "bikes.mp4"), AdaptiveDetector())  # with its own decoder
    starts = [start.seconds for start, _ in scenes]
    assert len(starts) == 6
    shots = [np.searchsorted(starts, times) for times in (spans[:, 0] + 1e-3, spans[:, 1] - 1e-3)]
    assert shots[0].tolist() == shots[1].tolist() == [1, 2, 3, 3, 4, 5, 5]
    assert Page(out).reasons() == {
        **dict.fromkeys(("a_smaller.mp4", "trimmed.mp4", "barred.mp4"), "duplicate"),
        **{f"{kind}.mp4": kind for kind in ("black", "frozen", "blurred")},
    }
    assert before == {path: path.read_bytes() for path in raw.iterdir()}
    assert len(runs.val_losses(mm.train(job, f"data.path={out}", "train.steps=1"))) == 1


@pytest.mark.slow
@pytest.mark.exhaustive
def test_smolvlm_captions_what_has_no_caption_and_only_once(footage, tmp_path, monkeypatch):
    raw = shutil.copytree(footage, tmp_path / "raw")
    (raw / "bikes.mp4").unlink()
    (raw / "carphone_pristine.txt").unlink()
    words = ["data.frames=25", "--captioner", "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"]
    words += ["--caption-frames", 2, "--caption-tokens", 32]
    first = listed(check(out := prepare(raw, tmp_path / "set", *words)), "captions")
    assert first[0] == ("bigbuckbunny.mp4", [(raw / "bigbuckbunny.txt").read_text()])
    assert {"man", "car"} <= set(first[1][1][0].replace(".", " ").replace(",", " ").split())
    monkeypatch.setattr("mm.prepare.captioner.Captioner._describe", None)
    for again in (words, [words[0], "data.default_caption=x"]):
        assert listed(check(prepare(raw, out, *again)), "captions") == first


@pytest.mark.parametrize("lengths", [(30, 30), (1, 30, 40, 1), (30, 9, 60, 26)])
@pytest.mark.parametrize("kind", ["plain", "pillarboxed", "on-threes"])
def test_clips_tile_each_shot_and_never_cross_a_cut(tmp_path, lengths, kind):
    bars, hold = (
        ((0, 0), (128, 128)) if kind == "pillarboxed" else ((0, 0),) * 2,
        3 if kind == "on-threes" else 1,
    )
    write_shots(tmp_path / "raw/a.mp4", lengths, bars=bars, hold=hold)
    report = check(prepare(tmp_path / "raw", tmp_path / "set"))
    edges = itertools.pairwise(np.cumsum([0, *lengths]))
    expected = [
        (at, min(at + 27, stop)) for first, stop in edges for at in range(first, stop - 24, 27)
    ]
    assert [(round(24 * c["start"]), round(24 * c["end"])) for c in report["clips"]] == expected
    for clip in report["clips"] if kind == "pillarboxed" else ():
        assert np.abs(np.array(clip["crop"]) - [128, 256, 0, 96]).max() <= 2


def test_a_subject_on_black_has_no_bars_and_other_takes_are_no_duplicates(tmp_path):
    for name, way in (("a", 1), ("b", -1), ("b copy", -1)):

        def draw(t, way=way):
            place = (round(64 + way * 30 * (t - 0.6)), 48)
            return cv2.circle(np.zeros((96, 128, 3), np.uint8), place, 12, (240, 200, 40), -1)

        media.encode(tmp_path / f"raw/{name}.mp4", np.arange(27) / 24, draw=draw)
    (tmp_path / "raw/b.txt").write_text("leftwards")
    report = check(prepare(tmp_path / "raw", tmp_path / "set"))
    assert [(c["captions"], c.get("crop")) for c in report["clips"]] == [
        (["x"], None),
        (["leftwards"], None),
    ]


def test_each_drop_names_its_flag_and_the_flag_lifts_it(tmp_path):
    raw, out = tmp_path / "raw", tmp_path / "set"
    write_shots(raw / "good.mp4", [27])
    shutil.copy(raw / "good.mp4", raw / "twin.mp4")
    write_shots(raw / "dark.mp4", [27], seed=1, change=lambda one: one // 20)
    write_shots(raw / "frozen.mp4", [27], seed=2, hold=99)
    write_shots(raw / "soft.mp4", [27], seed=3, change=lambda one: cv2.GaussianBlur(one, (0, 0), 4))
    write_shots(raw / "tiny.mp4", [27], seed=4, change=lambda one: one[:20, :28])
    flags = {"dark": "--min-brightness", "frozen": "--min-motion", "soft": "--max-blur"}
    flags |= {"tiny": "--max-upscale", "twin": "--min-difference"}
    dropped = {card.file[:-4]: card.text for card in Page(prepare(raw, out)).dropped}
    assert dropped.keys() == flags.keys() and all(flags[n] in dropped[n] for n in flags)
    lifted = [word for flag in flags.values() for word in (flag, 99 * flag.startswith("--max"))]
    assert len(check(prepare(raw, out, *lifted, "--held-out", 0))["clips"]) == 6


def test_stills_spans_and_short_shots_for_automatic_buckets(tmp_path):
    write_shots((raw := tmp_path / "raw") / "a.mp4", [60, 20])
    for name, seed, side in (("b.png", 5, 96), ("c.jpg", 5, 80), ("d.png", 6, 96)):
        Image.fromarray(texture(seed)[:, :96]).resize((side, side)).save(raw / name)
    (raw / "m.csv").write_text("path,start,text\na.mp4,1.25,mine\nb.png,,\nc.jpg,,\nd.png,,\n")
    out = prepare(raw, tmp_path / "set", "data.buckets=auto", "--min-seconds", 0.6, "--held-out", 0)
    assert listed(check(out, "data.buckets=auto"), "start", "captions") == [
        *(("a.mp4", 1.25, ["mine"]), ("a.mp4", 2.5, ["mine"])),
        *(("b.png", 0, ["x"]), ("d.png", 0, ["x"])),
    ]


def test_with_no_size_stated_short_and_portrait_shots_are_kept_and_usable(tmp_path):
    raw = write_shots(tmp_path / "raw/wide.mp4", [30, 60, 6]).parent
    write_shots(raw / "tall.mp4", [45], seed=1, change=lambda one: one.swapaxes(0, 1).copy())
    words = ["wan2.1-t2v-1.3b", "data.default_caption=x"]
    out = tmp_path / "set"
    assert run("prepare", raw, *words, "--output", out)[0] == 0
    status, printed, said = run(
        "check", *words, f"data.path={out}", f"train.output_dir={tmp_path / 'run'}", "--json"
    )
    assert status == 0, said
    # The most frames of the form 4n + 1 that 1.875, 1.25 and 2.5 seconds have at 16 fps.
    assert listed(json.loads(printed), "bucket") == [
        ("tall.mp4", [29, 128, 96]),
        ("wide.mp4", [17, 96, 128]),
        ("wide.mp4", [37, 96, 128]),
    ]


def test_a_broken_file_costs_only_itself_and_damage_only_its_seconds(tmp_path):
    path = write_shots(tmp_path / "raw/a.mp4", [240], options={"g": "24", "bf": "0"})
    with av.open(str(path)) as file:
        place, size = [(packet.pos, packet.size) for packet in file.demux(video=0)][100]
    data = bytearray(path.read_bytes())
    data[place : place + size] = b"\xff" * size
    path.write_bytes(data)
    (path.parent / "b.mp4").write_bytes(b"no video")
    report = check(
        out := prepare(path.parent, tmp_path / "set", "--min-difference", 0), "--decode-all"
    )
    assert (
        not report["skipped"]
        and report["clips"][0]["start"] == 0
        and report["clips"][-1]["end"] > 8.8
    )
    assert Page(out).reasons() == {"a.mp4": "damaged", "b.mp4": "unreadable"}


def test_the_page_shows_clips_moving_and_users_text_as_text(tmp_path):
    nasty = '=1+1 <script>alert("x")</script></p><img src=//elsewhere.invalid> &amp;'
    write_shots(path := tmp_path / "raw/=<b>'a.mp4", [30])
    path.with_suffix(".txt").write_text(nasty)
    page = Page(out := prepare(path, tmp_path / "raw/set"))
    assert (page.cards[0].file, page.cards[0].text) == (path.name, nasty)
    assert "script" not in page.tags and all(url.startswith(("data:", "#")) for url in page.urls)
    with Image.open(io.BytesIO(base64.b64decode(page.cards[0].picture.partition(",")[2]))) as strip:
        pictures = np.asarray(strip.convert("L"), float).reshape(-1, 96, 128)
    assert np.abs(np.diff(pictures, axis=0)).mean() > 10
    assert f"steps({len(pictures)},jump-none) infinite" in (out / "index.html").read_text()
    assert ",\"'=1+1 <script>" in (out / "clips.csv").read_text()
    assert listed(check(out), "captions") == [(path.name, [nasty])]
    assert Page(prepare(path.parent, out)).cards == page.cards  # its own output is no source


def test_it_says_what_to_add_or_change(tmp_path):
    raw = write_shots(tmp_path / "raw/a.mp4", [30]).parent
    words = ["prepare", raw, *SIZE, "--output", tmp_path / "set"]
    status, _, said = run(*words)
    assert status == 0 and "--captioner" in said and "data.default_caption" in said
    for more, message in (
        (["data.frames=81"], "No clip is left.*data.buckets=auto"),
        (["--held-out", "nan"], "--held-out nan must be between"),
        (["--instruction", "Say"], "--captioner"),
        (["--captioner", raw], "--captioner: cannot load"),
        (["--output", raw], "a folder of its own"),
    ):
        status, _, said = run(*words, *more)
        assert status == 2 and re.search(message, said), said
    assert "SOURCE" in run("prepare", tmp_path / "nowhere", *words[2:])[2]


def test_what_is_left_of_a_copy_stays_on_the_side_of_its_original(tmp_path):
    write_shots(tmp_path / "raw/a.mp4", [27] * 3, change=lambda one: one.repeat(2, 0).repeat(2, 1))
    write_shots(tmp_path / "raw/a, longer.mp4", [27] * 4)
    write_shots(tmp_path / "raw/b.mp4", [27] * 4, seed=1)
    report = check(prepare(tmp_path / "raw", tmp_path / "set", "--held-out", 0.2))
    sides = sorted(sorted(set(listed(report, part=part))) for part in ("clips", "held_out"))
    assert sides == [[("a, longer.mp4",), ("a.mp4",)], [("b.mp4",)]]


COUNTS = st.dictionaries(st.text("abc", min_size=1), st.integers(1, 50), min_size=2)


@given(COUNTS, COUNTS, st.floats(0.01, 0.9))
def test_the_held_out_share_is_near_and_files_keep_their_side(counts, more, share):
    sides = hold_out(counts, {}, share)
    held = sum(count for name, count in counts.items() if sides[name])
    assert set(sides.values()) == {True, False}
    assert abs(held - share * sum(counts.values())) <= max(counts.values())
    assert sides.items() <= hold_out(more | counts, sides, share).items()
