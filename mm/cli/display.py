"""Reports, messages and progress. Under torchrun, only the first rank gives messages."""

import errno
import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from mm.common.progress import Progress
from mm.common.terminal import printable

_LINE_SECONDS = 10  # between two lines of progress in a log file


def show(report: str) -> None:
    """Print on standard output. A report may quote any file name or caption."""
    print(printable(report))


@contextmanager
def _ignoring_write_errors() -> Iterator[None]:
    """A job whose terminal or pipe has gone must still reach its checkpoint."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.EPIPE, errno.EIO):
            # These never pass, and would also fail the libraries' writes and the flush at exit.
            with suppress(OSError), Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), sys.stderr.fileno())


class _Messages(logging.Handler):
    @_ignoring_write_errors()
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)


class _Bars:
    """A bar with an ETA on a terminal, and an occasional line anywhere else."""

    def __init__(self) -> None:
        self.bar: Any = None
        self.task: str | None = None
        self.first = 0
        self.started = self.printed = 0.0

    @_ignoring_write_errors()
    def __call__(self, task: str, done: int, total: int, note: str = "") -> None:
        task = printable(task)
        note = printable(note)
        now = time.monotonic()
        if task != self.task:
            self.close()
            self.task, self.first, self.started, self.printed = task, done, now, now
            if sys.stderr.isatty() and done < total:
                self.bar = tqdm(desc=task, total=total, initial=done, dynamic_ncols=True)
        if self.bar is not None:
            self.bar.set_postfix_str(note, refresh=False)
            self.bar.update(done - self.bar.n)
        elif now - self.printed > _LINE_SECONDS or (note and done in (self.first + 1, total)):
            self.printed = now
            elapsed = now - self.started
            line = tqdm.format_meter(
                done, total, elapsed, ncols=0, prefix=task, postfix=note, initial=self.first
            )
            print(line, file=sys.stderr, flush=True)
        if done >= total:
            self.close()

    def close(self) -> None:
        if self.bar is not None:
            with _ignoring_write_errors():
                self.bar.close()
        self.bar = self.task = None


@contextmanager
def console() -> Iterator[Progress]:
    logger, handler, bars = logging.getLogger("mm"), _Messages(), _Bars()
    level = logger.level
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    logger.addHandler(handler)
    try:
        yield bars
    finally:
        bars.close()
        logger.removeHandler(handler)
        logger.setLevel(level)
