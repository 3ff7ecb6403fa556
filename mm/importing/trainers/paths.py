"""Where a path in another trainer's config leads on this machine."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath
from unicodedata import normalize

from mm.common.paths import expanded

_LEVELS_ABOVE = 3  # A trainer starts in its own folder, and its configs are often a few below that.


def as_written(text: str) -> PurePosixPath:
    """Either slash separates names, and Explorer's "Copy as path" adds quotes."""
    return PurePosixPath(text.strip().strip('"').replace("\\", "/"))


def is_foreign(text: str) -> bool:
    """Whether it is an absolute path of another system than this one."""
    name = str(as_written(text))
    on_windows = PureWindowsPath(name).is_absolute()
    if os.name == "nt":
        return name.startswith("/") and not on_windows
    return on_windows


def _candidates(text: str, file: Path) -> Iterator[Path]:
    written = as_written(text)
    home = file.absolute().parent
    if is_foreign(text):
        yield Path(written)
        if len(drive := PureWindowsPath(written).drive) == 2:
            yield Path("/mnt", drive[0].lower(), *written.parts[1:])  # as under WSL
        # The files may have been copied here together with their config.
        for first in range(1, len(written.parts)):
            yield home.joinpath(*written.parts[first:])
    elif (path := expanded(str(written))).is_absolute():
        yield path
    else:
        yield path.absolute()
        for folder in (home, *home.parents[:_LEVELS_ABOVE]):
            yield folder / path


def _places(text: str, file: Path) -> list[Path]:
    return [Path(os.path.normpath(place)) for place in _candidates(text, file)]


def locate(text: str, file: Path) -> tuple[Path, bool]:
    """The place of a path that `file` names, and whether anything is there.

    Every trainer starts a relative path from the folder that it is run in. That is taken to be the
    current one, or else the file's own, or one above it. Raises `ValueError` for no possible path.
    """
    expanded(text)
    # A Mac stores an accent apart from its letter, and people type the two as one character.
    for spelling in dict.fromkeys([text, normalize("NFC", text), normalize("NFD", text)]):
        places = _places(spelling, file)
        if found := next(filter(os.path.exists, places[1:] if is_foreign(text) else places), None):
            return found, True
    return _places(text, file)[0], False
