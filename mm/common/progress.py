"""How long jobs report to whoever displays them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol


class Progress(Protocol):
    def __call__(self, task: str, done: int, total: int, note: str = "") -> None: ...


def silent(task: str, done: int, total: int, note: str = "") -> None:
    """The default: display nothing."""


@dataclass(eq=False)
class Phase:
    name: str
    began: float  # by `time.monotonic`


_phases: list[Phase] = []


@contextmanager
def working(name: str) -> Iterator[None]:
    """Marks work that can take long and has nothing to count. It also serves as a decorator.

    The command line names it once it has kept the user waiting.
    """
    _phases.append(phase := Phase(name, time.monotonic()))
    try:
        yield
    finally:
        _phases.remove(phase)


def open_phases() -> list[Phase]:
    """Those of all threads, in the order that they began."""
    return _phases.copy()
