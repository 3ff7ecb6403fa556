"""No file name or caption can send a control sequence to the terminal."""

import io
import logging
import shutil
import sys
import traceback
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mm
from mm.cli import display, main
from mm.common.errors import CannotWrite
from mm.common.terminal import printable
from mm.media.base import ClipError
from tests.support.checking import SIZE, run

# It sets the window's title, clears the screen, overwrites the line, and reverses what follows.
NAME = "a\x1b]0;title\x07\x9b2J\r\u202e"
SHOWN = r"a\x1b]0;title\x07\x9b2J\r\u202e"


def assert_harmless(output):
    assert SHOWN in output and not set(output) & set("\x1b\x07\x9b\u202e")


@settings(derandomize=True)
@given(st.text(st.characters(categories=["Cc", "Cs", "L", "P", "Zs"])))
def test_only_control_characters_are_rewritten(text):
    def is_control(letter):
        return unicodedata.category(letter) in ("Cc", "Cs") and letter not in "\t\n"

    expected = (c.encode("unicode_escape").decode() if is_control(c) else c for c in text)
    assert printable(text) == "".join(expected)


def test_reports_and_errors_spell_out_a_file_name(clips, tmp_path):
    root = shutil.copytree(clips, tmp_path / "set")
    (root / f"{NAME}.mp4").write_bytes(b"no video")
    words = ["check", *SIZE, f"train.output_dir={tmp_path / 'run'}"]
    _, printed, said = run(*words, f"data.path={root}", "data.on_error=fail")
    assert_harmless(printed)
    assert_harmless(said)


def test_a_refused_argument_is_spelled_out(capsys):
    with pytest.raises(SystemExit):
        main(["check", f"--{NAME}"])
    assert_harmless(capsys.readouterr().err)


@pytest.mark.parametrize(
    "error", [mm.UserError(NAME), CannotWrite(NAME, "full"), ClipError(NAME, "short")]
)
def test_a_program_that_calls_us_gets_harmless_tracebacks(error):
    assert_harmless("".join(traceback.format_exception(error)))


def test_a_program_that_calls_us_gets_harmless_log_records(caplog):
    logging.getLogger("mm.data").warning("Skipping %s.", NAME)
    logging.getLogger("mmcv").warning("%s", NAME)
    assert caplog.messages == [f"Skipping {SHOWN}.", NAME]


def test_the_traceback_of_an_unexpected_error_is_harmless(monkeypatch, capsys):
    def fail(*arguments):
        raise TypeError(NAME)

    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)
    monkeypatch.setattr("mm.cli.commands.check", fail)
    with pytest.raises(TypeError) as caught:
        main(["check"])
    sys.excepthook(caught.type, caught.value, caught.tb)
    assert_harmless(capsys.readouterr().err)


@pytest.mark.parametrize("on_terminal", [False, True])
def test_progress_is_harmless(monkeypatch, on_terminal):
    monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
    screen.isatty = lambda: on_terminal
    with display.console() as progress:
        progress(NAME, 0, 1, NAME)
        progress(NAME, 1, 1, NAME)
    assert_harmless(screen.getvalue())
