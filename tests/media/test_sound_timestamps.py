"""Unbroken sound stays unbroken and in its place, whatever timer stamped it."""

import numpy as np
import pytest

from mm.media.audio import read_audio, sound_revision
from mm.media.base import Framing, Media
from mm.media.span import Span
from mm.media.timestamps import corrected
from tests.support.sound import flash, level_of, tone, write_tracks
from tests.support.subsets import in_ci

RATE = 16000
TWO_SECONDS = Framing(16, 16, 16, 8)


def noise(times):
    return np.random.default_rng(len(times)).uniform(-1, 1, len(times))


def cycle(times, *errors):
    return times + np.resize(errors, len(times))


TIMERS = {
    "reported": lambda t: cycle(t, 0, 0.01, 0.02, 0.01, 0, -0.01, -0.02, -0.01),
    "slight": lambda t: t + 0.004 * noise(t),
    "random": lambda t: t + 0.02 * noise(t),
    "wide": lambda t: t + 0.08 * noise(t),
    "late": lambda t: t + 0.03 * np.abs(noise(t)),
    "coarse": lambda t: np.floor(t * 64) / 64,
    "duplicates": lambda t: np.floor(t * 10) / 10,
    "bursts": lambda t: np.ceil(t * 4) / 4,
    "backwards": lambda t: cycle(t, *[0] * 16, -0.1),
    "stalls": lambda t: np.where((t % 1.5 > 0.5) & (t % 1.5 < 0.8), t // 1.5 * 1.5 + 0.8, t),
    "swaying": lambda t: t + 0.02 * np.sin(5 * t),
}
FORMATS = {
    "aac.mp4": {"codec": "aac", "rate": 48000},
    "aac.mkv": {"codec": "aac", "rate": 44100},
    "aac.ts": {"codec": "aac", "rate": 48000},
    "mp3.flv": {"codec": "libmp3lame", "rate": 44100},
    "opus.mkv": {"codec": "libopus", "rate": 48000},
    "flac.mkv": {"codec": "flac", "rate": 48000},
    "small.mkv": {"codec": "pcm_s16le", "rate": 16000, "packet": 160},
    "large.nut": {"codec": "pcm_s16le", "rate": 16000, "packet": 4000},
}


def stamped_by(timer, forwards=False):
    """The first stamp says where the track starts, so it is left as it is."""

    def stamps(times):
        moved = np.where(times > 0.001, np.maximum(timer(times), 0.001), times)
        return np.maximum.accumulate(moved) if forwards else moved

    return stamps


def sweep(seconds, rate):
    """No two parts of it are alike, so a shift shows."""
    times = np.arange(round(seconds * rate)) / rate
    return (0.5 * np.sin(2 * np.pi * (100 + 10 * times) * times)).astype(np.float32)[None]


def recording(path, seconds, pieces, **track):
    track = {"rate": RATE, "codec": "pcm_s16le", "packet": 320, "pieces": pieces} | track
    return Media(str(write_tracks(path, flash(seconds, 0, 4, 16, 16), 4, [track])))


def heard(media, start, framing=TWO_SECONDS):
    return read_audio(media._replace(span=Span(start)), framing, RATE, 1)[0]


@pytest.mark.parametrize(
    ("timer", "name"),
    in_ci(
        [(timer, name) for timer in TIMERS for name in FORMATS],
        ["reported-aac.mp4", "duplicates-small.mkv", "backwards-small.mkv"],
    ),
)
def test_wobble_changes_nothing(tmp_path, timer, name):
    track = FORMATS[name]
    pieces = [(0, sweep(7, track["rate"]))]
    stamps = stamped_by(TIMERS[timer], forwards=not name.endswith((".mkv", ".nut")))
    exact = recording(tmp_path / f"exact-{name}", 7, pieces, **track)
    wobbling = recording(tmp_path / name, 7, pieces, stamps=stamps, **track)
    assert sound_revision(exact) == 0
    assert np.abs(heard(wobbling, 0) - heard(exact, 0))[:-800].max() < 0.02
    whole = heard(exact, 0, Framing(52, 16, 16, 8))
    # After a seek, exact stamps in milliseconds can be out by half of one.
    late = heard(wobbling, 4.25)
    errors = [np.abs(late - whole[68000 + n :][:32000]).max() for n in range(-16, 17)]
    assert min(errors) < 0.04


@pytest.mark.parametrize("gap", [0.012, 0.06, 0.3, 2.5])
@pytest.mark.parametrize("timer", [None, "coarse", "random"])
def test_a_gap_is_silence_in_its_place(timer, gap):
    if timer and gap < 0.05:
        gap *= 3  # A gap that is well within the wobble cannot be told from it.
    lengths = np.full(400, 1024 / 48000)
    true = np.arange(400) * lengths + gap * (np.arange(400) >= 150) + gap * (np.arange(400) >= 290)
    if not timer:
        assert corrected(true, lengths) is None
        return
    timeline = corrected(stamped_by(TIMERS[timer])(true), lengths)
    breaks = np.flatnonzero(timeline.starts[1:] != timeline.ends[:-1]) + 1
    assert breaks == pytest.approx([150, 290], abs=2)
    assert np.percentile(np.abs(timeline.starts - true), 98) < 0.004


def test_a_gap_in_a_wobbling_file_is_silent_and_the_rest_is_unbroken(tmp_path):
    pieces = [(0, tone(440, 3, RATE)), (3.3, tone(1000, 2, RATE))]
    media = recording(tmp_path / "a.mkv", 5, pieces, stamps=stamped_by(TIMERS["reported"]))
    samples = heard(media, 2)
    assert np.abs(samples[:RATE] - tone(440, 1, RATE)[0]).max() < 0.001
    assert not samples[RATE : round(1.297 * RATE)].any()
    assert level_of(1000, samples[None, round(1.303 * RATE) :], RATE) == pytest.approx(0.5, 0.01)


@pytest.mark.parametrize(("drift", "timer"), [(0.004, None), (-0.004, "coarse")])
def test_a_drifting_clock_stays_with_the_picture_and_leaves_no_holes(tmp_path, drift, timer):
    samples = np.full((1, 30 * RATE), 0.1, np.float32)
    samples[0, round(27 / (1 + drift) * RATE) :] = 0.5  # at 27 s on the file's clock
    stamps = stamped_by(lambda t: TIMERS.get(timer, np.asarray)(t * (1 + drift)))
    media = recording(tmp_path / "a.mkv", 30, [(0, samples)], stamps=stamps, packet=340)
    late = heard(media, 24, Framing(40, 16, 16, 8))
    assert late.min() > 0.04
    assert np.argmax(late > 0.3) / RATE == pytest.approx(3, abs=0.01)
    assert sound_revision(media) == 1


@pytest.mark.parametrize("seed", range(40))
def test_any_wobble_is_one_run_that_stays_within_it(seed):
    random = np.random.default_rng(seed)
    length = random.choice([0.01, 0.02, 1024 / 44100, 0.085])
    true = np.arange(round(random.uniform(2, 40) / length)) * length
    size = random.uniform(0.005, 0.06)
    timer = [
        lambda t: t + random.uniform(-size, size, len(t)),
        lambda t: t + random.normal(0, size / 2, len(t)),
        lambda t: np.floor(t / (4 * size)) * 4 * size,
        lambda t: t + random.exponential(size / 2, len(t)),
    ][seed % 4]
    timeline = corrected(stamped_by(timer)(true), np.full(len(true), length))
    assert (timeline.starts[1:] == timeline.ends[:-1]).all()
    assert np.abs(timeline.starts - true).max() < 1e-9


def test_a_clock_that_starts_again_plays_on():
    lengths = np.full(400, 0.02)
    stamps = np.tile(stamped_by(TIMERS["reported"])(np.arange(200) * 0.02), 2)
    assert corrected(stamps, lengths).starts == pytest.approx(np.arange(400) * 0.02)
