"""Reports, messages and progress. Under torchrun, only the first rank gives messages."""

import errno
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from mm.common.progress import Phase, Progress, open_phases, working
from mm.common.terminal import printable

_LINE_SECONDS = 10  # between two lines of progress in a log file
# Silent work is named after the first of these times, and then at doubling ones up to the second.
_PATIENCE_SECONDS, _LONGEST_SILENCE = 5, 60


def show(report: str) -> None:
    """Print on standard output. A report may quote any file name or caption."""
    print(printable(report))


@contextmanager
def _ignoring_write_errors() -> Iterator[None]:
    """A job whose terminal or pipe has gone must still reach its checkpoint."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.EPIPE, errno.EIO, errno.EINVAL):  # The last is Windows' EPIPE.
            # These never pass, and would also fail the libraries' writes and the flush at exit.
            with suppress(OSError), Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), sys.stderr.fileno())


class _Display(logging.Handler):
    """Messages, and a task's progress: a bar on a terminal, and an occasional line elsewhere."""

    def __init__(self) -> None:
        super().__init__()
        self._bar: Any = None
        self._task: Phase | None = None
        self._first = 0  # how much of the task was done when it began
        self._latest = (0, 0, "")  # done, total and the note
        self._line_at = 0.0  # when the task's last line was printed
        self._shown_at = time.monotonic()  # when anything was

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        self._write(prefix + record.getMessage())

    @_ignoring_write_errors()
    def __call__(self, task: str, done: int, total: int, note: str = "") -> None:
        task = printable(task)
        note = printable(note)
        now = time.monotonic()
        self._latest = (done, total, note)
        if not self._task or task != self._task.name:
            self.end_task()
            self._first = done
            self._line_at = now
            self._task = Phase(task, now)
            if sys.stderr.isatty() and done < total:
                self._bar = tqdm(desc=task, total=total, initial=done, dynamic_ncols=True)
        if self._bar is not None:
            self._bar.set_postfix_str(note, refresh=False)
            self._bar.update(done - self._bar.n)
            self._shown_at = now
        elif now - self._line_at > _LINE_SECONDS or (note and done in (self._first + 1, total)):
            self._write_progress(self._task, now)
        if done >= total:
            self.end_task()

    def end_task(self) -> None:
        if self._bar is not None:
            with _ignoring_write_errors():
                self._bar.close()
        self._bar = self._task = None

    def break_silence(self) -> None:
        """Names the latest work that has gone on for a while, if nothing else has been shown."""
        now, task = time.monotonic(), self._task
        under_way = [*open_phases(), *filter(None, [task])]
        lasting = [phase for phase in under_way if now - phase.began >= _PATIENCE_SECONDS]
        if not lasting:
            return
        phase = sorted(lasting, key=lambda phase: phase.began)[-1]
        patience = min(max(_PATIENCE_SECONDS, self._shown_at - phase.began), _LONGEST_SILENCE)
        if now - self._shown_at < patience:
            return
        if phase is not task:
            self._write(f"{printable(phase.name)}: {now - phase.began:.0f} s so far.")
        elif self._bar is None and self._line_at == phase.began:  # Later lines come with progress.
            self._write_progress(phase, now)

    def _write_progress(self, task: Phase, now: float) -> None:
        done, total, note = self._latest
        self._line_at = now
        options = {"ncols": 0, "prefix": task.name, "postfix": note, "initial": self._first}
        self._write(tqdm.format_meter(done, total, now - task.began, **options))

    @_ignoring_write_errors()
    def _write(self, line: str) -> None:
        self._shown_at = time.monotonic()
        tqdm.write(line, file=sys.stderr)
        sys.stderr.flush()


@contextmanager
def _breaking_silences(display: _Display) -> Iterator[None]:
    ended = threading.Event()

    def watch() -> None:
        while not ended.wait(1):
            display.break_silence()

    (thread := threading.Thread(target=watch, name="mm-display", daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


@contextmanager
def console(command: str = "mm") -> Iterator[Progress]:
    """All of it goes to standard error."""
    logger, display = logging.getLogger("mm"), _Display()
    level = logger.level
    is_first = os.environ.get("RANK", "0") == "0"
    logger.setLevel(logging.INFO if is_first else logging.ERROR)
    logger.addHandler(display)
    try:
        with working(command), _breaking_silences(display) if is_first else nullcontext():
            yield display
    finally:
        display.end_task()
        logger.removeHandler(display)
        logger.setLevel(level)
