"""Keeps file names, captions and metadata from acting on the terminal that shows them."""

import logging
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

# Control characters other than tab and newline, those that reorder a line, and the surrogates that
# stand for a file name's undecodable bytes.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """The text with each unsafe character spelled out, as in a Python string."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def command_line(words: Sequence[str]) -> str:
    """The words as they are typed in this system's shell."""
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def escape_log_records() -> None:
    """Make our messages printable for every handler, including those of a program that calls us.

    A filter cannot do this, since it does not see the records of a logger's children.
    """
    make_record = logging.getLogRecordFactory()

    def make_printable_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        if str(record.name).partition(".")[0] == "mm" and _UNSAFE.search(record.getMessage()):
            record.msg = printable(record.getMessage())
            record.args = ()
        return record

    logging.setLogRecordFactory(make_printable_record)
