"""`mm prepare --transcriber`: what is said goes into the caption once, and nothing else does."""

import shutil
import subprocess
import wave
from pathlib import Path

import numpy as np
import pytest

from mm.media.base import Media
from mm.prepare import transcriber
from mm.prepare.speech import sentence, with_speech
from mm.prepare.transcriber import Transcriber
from tests.support import sound
from tests.support.checking import SIZE, run
from tests.support.markers import KEEP_ALL, jumping
from tests.support.preparing import Page, prepare, rows_of, save_table, table_of, write_shots

RATE = 22050  # eSpeak's


def captions_of(out):
    return [row["caption"] for row in rows_of(out)]


@pytest.fixture
def heard(monkeypatch):
    """A stand-in for Whisper, which says its name and when the clip starts. Each call is noted."""
    starts = []

    def hear(self, media, start, seconds):
        starts.append(start)
        return ["English", f"{self.source.digest} at {start:.1f}."] if start < 4 else []

    monkeypatch.setattr(Transcriber, "check", lambda self: None)
    monkeypatch.setattr(Transcriber, "__call__", hear)
    monkeypatch.setattr(transcriber.Pretrained, "digest", property(lambda s: s.location.root))
    return starts


def test_speech_is_added_once_and_the_users_words_stay(tmp_path, heard):
    def says(words, caption="A cat."):
        return f'{caption} Someone says: "{words}."'

    raw = write_shots(tmp_path / "raw/a.mp4", [27] * 5).parent
    (raw / "a.txt").write_text("A cat")
    table = table_of(out := prepare(raw, tmp_path / "set", "--transcriber", "one"))
    assert captions_of(out) == [*(says(f"one at {t}") for t in (0.0, 1.1, 2.2, 3.4)), "A cat"]
    table[1][3], table[2][3], table[3][1] = "Typed", "A cat", "2.1"
    save_table(out, table)
    expected = ["Typed", "A cat", says("one at 2.1"), says("one at 3.4"), "A cat"]
    for flags in (["--transcriber", "one"], [], ["--transcriber", "one"]):
        assert captions_of(prepare(raw, out, *flags)) == expected
    assert len(heard) == 6 and Page(out).cards[3].text == expected[3]
    (raw / "a.txt").write_text("A dog!")
    after = captions_of(prepare(raw, out, "--transcriber", "two"))
    assert after == ["Typed", "A dog!", says("two at 2.1"), says("two at 3.4", "A dog!"), "A dog!"]


def test_each_family_gets_the_form_of_its_own_prompts(tmp_path, heard):
    raw = write_shots(tmp_path / "raw/a.mp4", [60]).parent
    words = ["prepare", raw, "--transcriber", "it", "--output"]
    status, _, said = run(*words, tmp_path / "wan", "wan2.1-t2v-1.3b")
    assert status == 2 and "has no sound" in said and not heard
    assert "hold only speech" in run(*words, tmp_path / "h3", "minimax-h3")[2]
    assert captions_of(tmp_path / "h3") == ["The speaker (S1) says: <d>[English] it at 0.0.</d>"]
    assert sentence("German", 'Sag "ja".', "ltx2") == "Someone says in German: \"Sag 'ja'.\""
    speech = sentence("English", "It's the first batch of the morning.", "minimax_h3")
    quoted, sign = "He says: 'It's the first batch this morning!'", 'A sign says "Open".'
    fields = "A baker.\n\noverall_soundscape: Wind."
    expected = [quoted, f"{sign} {speech}", fields.replace("r.", f"r. {speech}")]
    assert with_speech([quoted, sign, fields], speech) == expected


def test_the_sound_that_a_row_names_is_carried_and_heard(tmp_path, heard, monkeypatch):
    raw = write_shots(tmp_path / "raw/a.mp4", [81]).parent
    for name, seconds in (("whole", 3.375), ("cut", 2.25)):
        track = {"rate": 48000, "pieces": [(0, sound.click(seconds, 1, 48000))]}
        sound.write_tracks(raw / f"{name}.wav", [], 1, [track])
    rows = "a.mp4,0,1.125,x,whole.wav\na.mp4,1.125,3.375,x,cut.wav\n"
    (raw / "list.csv").write_text(f"path,start,end,caption,audio_path\n{rows}")
    monkeypatch.setattr(
        Transcriber,
        "__call__",
        lambda _, file, start, seconds: ["English", f"{Path(file.path).stem} from {start:g}"],
    )
    out = prepare(raw, tmp_path / "set", "--transcriber", "it")
    heard = [caption.split('"')[1] for caption in captions_of(out)]
    assert heard == ["whole from 0", "cut from 0", "cut from 1.125"]
    assert [row["audio_begins_at"] for row in rows_of(out)] == ["0.0000", "1.1250", "1.1250"]


def test_long_sound_is_divided_where_it_is_quiet(tmp_path):
    samples = 0.5 * np.sin(np.arange(65 * 16000, dtype=np.float32) / 5)[None]
    for pause in (26, 51):
        samples[:, pause * 16000 : pause * 16000 + 4000] = 0
    sound.write_tracks(tmp_path / "a.wav", [], 1, [{"rate": 16000, "pieces": [(0, samples)]}])
    pieces = list(transcriber._windows(Media(str(tmp_path / "a.wav")), 1, 64))
    assert 1 + np.cumsum(list(map(len, pieces))) / 16000 == pytest.approx(
        [26.1, 51.1, 65], abs=0.15
    )


def spoken(text, voice, folder, speed=140):
    path = folder / "said.wav"
    subprocess.run(["espeak-ng", "-v", voice, "-s", str(speed), "-w", path, text], check=True)
    with wave.open(str(path)) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2") / 32768


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="It needs espeak-ng to speak.")
def test_whisper_writes_down_each_span_and_invents_nothing(tmp_path):
    times = np.arange(RATE // 2) / RATE
    notes = [np.sin(2 * np.pi * hertz * times) * np.exp(-4 * times) for hertz in (262, 330, 392)]
    parts = [
        spoken("Good morning, how are you today?", "en", tmp_path),
        0.3 * np.concatenate(notes * 2),
        spoken("Ich fahre heute mit dem Zug nach Berlin.", "de", tmp_path),
        np.random.default_rng(0).normal(0, 0.003, 4 * RATE),
        spoken("I would like a cup of coffee.", "en", tmp_path, speed=175),  # It is half misheard.
    ]
    track = np.concatenate([np.pad(part, (0, 4 * RATE - len(part))) for part in parts])
    pieces = [(0, track[None].astype(np.float32))]
    frames = np.stack([jumping(frame) for frame in range(24 * 8)])
    sound.write_tracks(tmp_path / "raw/a.mp4", frames, 8, [{"rate": RATE, "pieces": pieces}])
    words = ["data.frames=32", "--transcriber", "openai/whisper-tiny", *KEEP_ALL]
    english, music, german, hiss, unclear, silence = captions_of(
        prepare(tmp_path / "raw", tmp_path / "set", *words)
    )
    assert english.lower().startswith('x. someone says: "good morning') and "today" in english
    assert german.startswith('x. Someone says in German: "Ich') and "nach Berlin" in german
    assert "coffee" in unclear.lower()
    assert music == hiss == silence == "x"
    status, _, said = run(
        "prepare", tmp_path, *SIZE, *words, "--language", "Germn", "--output", "x"
    )
    assert status == 2 and "Did you mean german?" in said
