"""Which of a file's tracks are heard, and on which side."""

import numpy as np
import pytest

from mm.media.audio import read_audio, sound_revision
from mm.media.base import Framing, Media
from mm.media.span import Span
from tests.support.sound import flash, level_of, tone, write_tracks

TONES = (440, 1000, 1500, 60, 2000, 2500, 3000, 3500)
LEFT_AND_RIGHT = [{440: 0.5}, {1000: 0.5}]
FIRST_ALONE = [{440: 0.5}, {440: 0.5}]
# The centre and the surrounds at -3 dB, scaled so that each side's gains add up to 1.
FULL, LOWER = 0.5 / (1 + 2**0.5), 0.5 / (2 + 2**0.5)
SURROUND = [{440: FULL, 1500: LOWER, 2000: LOWER}, {1000: FULL, 1500: LOWER, 2500: LOWER}]


def track(*hertz, seconds=0.6, **more):
    """A channel for each tone. One of 0 Hz is empty."""
    samples = np.concatenate([tone(one, seconds) for one in hertz])
    return {"rate": 48000, "codec": "pcm_s16le", "pieces": [(0, samples)], **more}


def monos(*hertz, **more):
    return [track(one, **more) for one in hertz]


def labelled(**hertz):
    return [track(one, layout=name) for name, one in hertz.items()]


def titled(**hertz):
    return [track(one, tags={"title": title}) for title, one in hertz.items()]


CASES = {
    "reported.mxf": (monos(440, 1000, 0, 0), LEFT_AND_RIGHT),
    "two.mov": (monos(440, 1000), LEFT_AND_RIGHT),
    "archive.mkv": (monos(440, 1000, codec="flac"), LEFT_AND_RIGHT),
    "empty first.mxf": (monos(0, 0, 440, 1000), LEFT_AND_RIGHT),
    "empty first.mov": (monos(0, 0, 0, 0, 0, 0, 440, 1000), LEFT_AND_RIGHT),
    "more pairs.mxf": (monos(*TONES), LEFT_AND_RIGHT),
    "proxy.mp4": (monos(440, 1000, 0, 0, codec="aac"), LEFT_AND_RIGHT),
    "numbered.mkv": (titled(A1=440, A2=1000), LEFT_AND_RIGHT),
    "one microphone.mxf": (monos(0, 440, 0, 0), FIRST_ALONE),
    "four inputs.mxf": ([track(440, 1000, 0, 0, layout="4.0")], LEFT_AND_RIGHT),
    "eight inputs.mxf": ([track(0, 0, 440, 0, 0, 0, 0, 0)], FIRST_ALONE),
    "labels.mov": (labelled(FR=1000, FL=440, mono=0), LEFT_AND_RIGHT),
    "titles.mkv": (titled(Right=1000, Left=440), LEFT_AND_RIGHT),
    "surround.mov": (labelled(FL=440, FC=1500, FR=1000, SL=2000, SR=2500, LFE=60), SURROUND),
    "surround.mxf": (monos(*TONES[:6]), SURROUND),
    "languages.mov": (
        [track(440, tags={"language": "eng"}), track(1000, tags={"language": "fra"})],
        FIRST_ALONE,
    ),
    "untagged languages.mp4": (monos(440, 1000, codec="aac"), FIRST_ALONE),
    "commentary.mkv": ([track(440), track(1000, disposition="comment")], FIRST_ALONE),
    "titled commentary.mkv": (titled(Main=440, Commentary=1000), FIRST_ALONE),
    "titled commentary.mov": (titled(Main=440, Commentary=1000), FIRST_ALONE),
    "second is default.mkv": ([track(1000), track(440, default=True)], FIRST_ALONE),
    "mix, microphone and desktop.mkv": (
        [track(440, 1000), track(1500, 1500), track(2000, 2500)],
        LEFT_AND_RIGHT,
    ),
    "silent default.mp4": (
        [track(0, 0, codec="alac", default=True), track(440, 1000, codec="alac")],
        LEFT_AND_RIGHT,
    ),
}
AS_IN_RELEASES = ("languages", "commentary", "is default", "desktop")


def written(path, tracks, seconds=0.6):
    return Media(str(write_tracks(path, flash(seconds, 0, 25, 16, 16), 25, tracks)))


@pytest.mark.parametrize("name", CASES)
def test_channels_are_joined_and_versions_are_not(tmp_path, name):
    tracks, sides = CASES[name]
    media = written(tmp_path / name, tracks)
    samples = read_audio(media, Framing(4, 16, 16, 8), 16000, 2)
    for hertz in TONES:
        expected = [side.get(hertz, 0) for side in sides]
        assert level_of(hertz, samples, 16000) == pytest.approx(expected, abs=0.01), hertz
    assert (sound_revision(media) == 0) == any(word in name for word in AS_IN_RELEASES)


def test_a_pause_in_one_track_does_not_bring_in_another(tmp_path):
    tracks = monos(440, 1000, 1500, 2000, seconds=3)
    tracks[1]["pieces"][0][1][:, 24000:] = 0
    media = written(tmp_path / "a.mxf", tracks, 3)._replace(span=Span(2))
    left, right = read_audio(media, Framing(4, 16, 16, 8), 48000, 2)
    assert np.abs(left - tone(440, 0.5)[0]).max() < 0.001
    assert not right.any()


def test_a_commentary_does_not_stand_in_for_a_silent_track(tmp_path):
    media = written(tmp_path / "a.mkv", [track(0, 0), track(440, 440, disposition="comment")])
    assert read_audio(media, Framing(4, 16, 16, 8), 16000, 2) is None
