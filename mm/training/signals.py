"""Signals that would end the process ask the loop to save and stop at the end of the step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

# SIGBREAK is Windows' Ctrl-Break. A closed terminal sends SIGHUP, and schedulers warn of a time
# limit with the last three.
_NAMES = ("SIGTERM", "SIGINT", "SIGBREAK", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


class Stopped(SystemExit):
    """The run saved and stopped on a signal. The exit status is the shell's: 128 + its number."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)


@dataclass
class StopRequest:
    signal: int = 0


@contextmanager
def stop_requests() -> Iterator[StopRequest]:
    request = StopRequest()
    if threading.current_thread() is not threading.main_thread():
        yield request  # only the main thread may handle signals
        return

    def handle(number: int, frame: Any) -> None:
        if request.signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        request.signal = number

    # Under nohup, SIGHUP is ignored. A program that calls `mm.train` may have its own handlers.
    numbers = [
        number
        for number in _SIGNALS
        if number in (signal.SIGTERM, signal.SIGINT) or signal.getsignal(number) == signal.SIG_DFL
    ]
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
