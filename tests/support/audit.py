"""The paths that Python code in this process reads and writes."""

import os
import sys
from contextlib import contextmanager
from pathlib import Path

_listeners = []


def _hear(event, arguments):
    if not _listeners:
        return
    if event == "open":
        kind = "write" if arguments[2] & (os.O_WRONLY | os.O_RDWR) else "read"
    elif event in ("os.rename", "os.remove", "os.mkdir", "os.symlink"):
        kind = "write"
    else:
        kind = "read" if event in ("os.scandir", "os.listdir") else None
    names = arguments[: 2 if event in ("os.rename", "os.symlink") else 1]
    for paths in (paths for wanted, paths in _listeners if wanted == kind):
        paths += [Path(os.fsdecode(name)) for name in names if isinstance(name, str | bytes | Path)]


sys.addaudithook(_hear)


@contextmanager
def _listening(kind):
    _listeners.append((kind, paths := []))
    try:
        yield paths
    finally:
        _listeners.pop()


def reads():
    return _listening("read")


def writes():
    return _listening("write")
