"""Sound from another file, the count of clips with sound, and stored sound."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from PIL import Image

import mm
from mm.common.progress import silent
from mm.data import splits
from mm.data.loader import read_sample
from mm.data.scanning import scan
from mm.distributed.world import World
from mm.loading.resolve import load_config
from mm.media import audio
from mm.media.base import Framing
from tests.support.checking import SIZE, check, listed, run
from tests.support.markers import KEEP_ALL
from tests.support.preparing import prepare
from tests.support.sound import click, click_time, flash, level_of, tone, write_tracks

pytestmark = pytest.mark.slow

OWN, NAMED = 440, 150


def track(samples, **more):
    return {"rate": 48000, "pieces": [(0, samples)], **more}


def video(path, *tracks, seconds=3):
    return write_tracks(path, flash(seconds, 0, 8, 32, 64), 8, tracks)


def sound_file(path, samples, **more):
    return write_tracks(path, [], 8, [track(samples, **more)])


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("sound")
    video(root / "a.mov", track(tone(OWN, 3)))
    video(root / "mute.mov")
    sound_file(root / "a.wav", tone(NAMED, 3))
    return root


@pytest.fixture
def root(made, tmp_path):
    return shutil.copytree(made, tmp_path / "set")


@pytest.fixture
def ltx2(saved):
    return f"from_pretrained={saved('ltx2')}"


def manifest(root, *rows):
    path = root / "dataset.json"
    path.write_text(json.dumps([{"video": "a.mov", "caption": "a tone"} | row for row in rows]))
    return path


def heard(ltx2, path, *more, start=0.0):
    """Each clip's sound as training reads it, and its rate."""
    config = load_config(ltx2, f"data.path={path}", *SIZE, *more)
    dataset = scan(config.data, condition_kinds=config.file_kinds)
    assert not dataset.skipped
    framing = Framing(9, 32, 64, 8, start)
    samples = [
        read_sample(dataset, clip, framing, frozenset(), config.spec)[1]["audio"].numpy()
        for clip in range(len(dataset))
    ]
    return samples, config.spec.audio_ae.sample_rate


def tones(ltx2, path):
    samples, rate = heard(ltx2, path)
    return [[hz for hz in (OWN, NAMED) if level_of(hz, one, rate)[0] > 0.05] for one in samples]


@pytest.mark.parametrize("column", ["audio_path", "audio", "input_audio", "Audio Path"])
def test_the_named_sound_takes_the_place_of_the_clips_own(ltx2, root, column):
    rows = [{column: "a.wav"}, {column: ""}, {"video": "mute.mov", column: "a.wav"}]
    assert tones(ltx2, manifest(root, *rows)) == [[NAMED], [OWN], [NAMED]]


@pytest.mark.parametrize("cell", ["yes", True, 0, "A dog barks. Rain", "5.1", {"codec": "aac"}])
def test_a_remark_in_the_audio_column_is_no_file(ltx2, root, cell):
    assert tones(ltx2, manifest(root, {"audio": cell})) == [[OWN]]


def test_any_format_or_video_gives_it_also_to_a_folder_of_frames(ltx2, root):
    codecs = {"mp3": "libmp3lame", "m4a": "aac", "aac": "aac", "opus": "libopus"}
    codecs |= {"flac": "flac", "AIFF": "pcm_s16be"}
    for suffix, codec in codecs.items():
        sound_file(root / f"b.{suffix}", tone(NAMED, 1.2), codec=codec)
    write_tracks(root / "b.mp4", flash(1.2, 0, 20, 16, 16), 20, [track(tone(NAMED, 1.2))])
    (root / "frames").mkdir()
    for number in range(24):
        Image.new("RGB", (64, 32)).save(root / f"frames/{number}.png")
    rows = [{"audio": f"b.{suffix}"} for suffix in (*codecs, "mp4")]
    rows.append({"video": "frames", "audio": "a.wav"})
    assert tones(ltx2, manifest(root, *rows)) == [[NAMED]] * len(rows)


def test_it_follows_spans_and_windows_unless_it_is_cut_already(ltx2, root):
    sound_file(root / "whole.wav", click(3, 2, 48000))
    sound_file(root / "cut.wav", click(2.25, 1.25, 48000))
    span = {"start": 0.75, "end": 3, "crop": [0, 32, 0, 16]}
    path = manifest(root, span | {"audio_path": "whole.wav"}, span | {"audio_path": "cut.wav"})
    samples, rate = heard(ltx2, path, start=0.5)
    assert [click_time(one, rate) for one in samples] == pytest.approx([0.75, 0.75], abs=0.002)
    samples, rate = heard(ltx2, path, "data.window=all")
    assert [click_time(one, rate) for one in samples[1::2]] == pytest.approx([0.125] * 2, abs=0.002)


def test_a_row_may_say_where_its_sound_begins(ltx2, root):
    sound_file(root / "cut.wav", click(2.25, 0.5, 48000))
    row = {"start": 0.75, "end": 3, "audio_path": "cut.wav"}
    path = manifest(root, *(row | {"Audio begins at": at} for at in (None, "0,5", 0.85)))
    samples, rate = heard(ltx2, path)
    assert [click_time(one, rate) for one in samples] == pytest.approx([0.5, 0.25, 0.6], abs=0.002)
    dataset = scan(load_config(ltx2, f"data.path={path}", *SIZE).data, condition_kinds=["audio"])
    dataset.hash_condition_files(World(), silent)
    assert len({json.dumps(dataset.condition_key(clip)) for clip in range(3)}) == 3
    path = manifest(root, row, row | {"audio_begins_at": "soon"})
    [skipped] = check(path, ltx2)["skipped"]
    assert "audio_begins_at is 'soon'" in skipped["reason"]


def test_prepared_clips_keep_their_part_of_a_sound_that_was_cut_to_the_span(ltx2, root):
    sound_file(root / "cut.wav", click(2.25, 0.25, 48000) + click(2.25, 1.625, 48000))
    path = manifest(root, {"start_frame": 6, "end_frame": 24, "audio_path": "cut.wav"})
    keep = [*KEEP_ALL, "--min-motion", 0, "--min-brightness", 0]
    samples, rate = heard(ltx2, prepare(path, root.with_name("prepared"), *keep))
    assert [click_time(one, rate) for one in samples] == pytest.approx([0.25, 0.5], abs=0.002)


def test_a_bad_file_skips_its_clip_only_for_a_model_with_sound(ltx2, root):
    (root / "junk.wav").write_bytes(b"junk" * 100)
    Image.new("RGB", (64, 32)).save(root / "b.png")
    for number in range(4):
        shutil.copy(root / "a.mov", root / f"{number}.mov")
    names = ["gone.wav", "junk.wav", "b.png", "a.wav"]
    path = manifest(root, *({"video": f"{n}.mov", "audio_path": x} for n, x in enumerate(names)))
    report = check(path, ltx2, "data.max_skipped=1")
    assert listed(report, "audio_path") == [("3.mov", (root / "a.wav").as_posix())]
    causes = ["does not exist", "cannot be decoded", "holds no sound"]
    for row, name, cause in zip(report["skipped"], names, causes, strict=False):
        assert row["reason"].startswith("bad audio_path") and name in row["reason"]
        assert cause in row["reason"]
    assert len(report["skipped"]) == 3
    report = check(path)
    assert len(report["clips"]) == 4 and "sound" not in report


def test_embedded_sound_is_refused_and_not_replaced_by_the_clips_own(ltx2, root):
    cells = [{"bytes": b"RIFF", "path": "x.wav"}, {"bytes": None, "path": "a.wav"}]
    table = pa.table({"video": ["mute.mov", "a.mov"], "text": ["a", "b"], "audio": cells})
    pyarrow.parquet.write_table(table, path := root / "rows.parquet")
    report = check(path, ltx2)
    assert listed(report, "audio_path") == [("a.mov", (root / "a.wav").as_posix())]
    assert "embeds it" in report["skipped"][0]["reason"]
    assert len(check(path)["clips"]) == 2


def test_check_counts_the_clips_with_sound_and_gives_each_cause(ltx2, root, tmp_path):
    video(root / "short.mp4", track(tone(OWN, 0.7)))
    video(root / "silent.mov", track(tone(0, 3)))
    sound_file(root / "short.wav", tone(NAMED, 0.5))
    Image.new("RGB", (64, 32)).save(root / "still.png")
    rows = [{"video": name} for name in ("a.mov", "mute.mov", "short.mp4", "silent.mov")]
    path = manifest(root, *rows, {"video": "still.png"}, {"audio": "short.wav"})
    sound = check(path, ltx2)["sound"]
    assert (sound["checked"], sound["with_sound"]) == (6, 1)
    expected = [
        ("mute.mov", "no sound track"),
        ("short.mp4", "covers 0.7"),
        ("silent.mov", "is silent"),
        ("still.png", "a still"),
        ("a.mov", "short.wav: its track covers 0.50 s of the sample's 1.12 s"),
    ]
    for row, (name, cause) in zip(sound["without"], expected, strict=True):
        assert Path(row["path"]).name == name and cause in row["reason"]
    _, printed, _ = run("check", ltx2, f"data.path={path}", *SIZE, f"train.output_dir={tmp_path}")
    assert "1 of 6 clip(s) have sound to learn from." in printed
    assert "mute.mov: it has no sound track." in printed


@pytest.fixture
def job(ltx2, root, tmp_path):
    places = [f"data.cache_dir={tmp_path}/store", f"train.output_dir={tmp_path}/run"]
    steps = ["train.steps=1", "train.global_batch_size=1"]
    return [ltx2, f"data.path={root}/dataset.json", *SIZE, *places, *steps]


def encoded(job):
    status, _, said = run("encode", *job)
    assert status == 0, said
    return int(said.rpartition("Encoded ")[2].split()[0])


def test_train_and_encode_warn_when_no_clip_has_sound(job, root, monkeypatch):
    video(root / "short.mp4", track(tone(OWN, 0.7)))
    manifest(root, {"video": "short.mp4"}, {"video": "mute.mov"})
    status, _, said = run("train", *job)
    assert status == 0 and "warning: 0 of 2 clip(s) have sound to learn from." in said
    monkeypatch.setattr(splits, "_LISTENED_CLIPS", 1)
    assert "0 of 1 clip(s) have sound to learn from, in a sample of the 2" in run("encode", *job)[2]


def test_a_replaced_sound_is_encoded_again_and_stops_a_resume(job, root, tmp_path):
    manifest(root, {"audio": "a.wav"}, {})
    assert encoded(job) == 2
    mm.train(job, "load_video_features=true")
    assert list(tmp_path.glob("run/index/sounds-*.arrow"))  # so that a restart opens no clip
    sound_file(root / "a.wav", tone(300, 3))
    with pytest.raises(mm.UserError, match=r"different dataset.*a\.mov"):
        mm.train(job, "load_video_features=true", "train.steps=2")
    assert encoded(job) == 1


def test_only_latents_of_misread_sound_are_encoded_again(job, root, monkeypatch):
    def wobble(times):
        return times + np.resize([0, 0.01, 0.02, 0.01, 0, -0.01, -0.02, -0.01], len(times))

    video(root / "wobble.mkv", track(tone(OWN, 3), codec="pcm_s16le", stamps=wobble))
    video(root / "channels.mov", track(tone(OWN, 3)), track(tone(NAMED, 3)))
    manifest(root, *({"video": name} for name in ("a.mov", "wobble.mkv", "channels.mov")))
    with monkeypatch.context() as patch:
        patch.setattr(audio, "REVISION", 0)  # Entries then have the names that releases gave them.
        assert encoded(job) == 3
    with pytest.raises(mm.UserError, match=r"lacks the latents of 2 clip\(s\).*wobble.*channels"):
        mm.train(job, "load_video_features=true")
    assert encoded(job) == 2
