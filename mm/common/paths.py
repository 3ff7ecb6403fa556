"""Paths as users type them, and as text that means the same on every system.

A path that is kept as text has forward slashes, also on Windows: `C:/clips/a.mp4`.
"""

import os
import re
import sys
from pathlib import Path

from platformdirs import user_cache_path

from mm.common.errors import UserError

MAX_NAME_BYTES = 255
MAX_PATH_BYTES = 3500  # the system's 4096, less the names that go beneath it
_URL = re.compile(r"\s*([a-z][a-z0-9+.-]+::)*[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_ROOT = re.compile(r"([A-Za-z]:)?[\\/]")
_FORBIDDEN_ON_WINDOWS = re.compile(r'[<>"|\x01-\x1f]')


def is_rooted(path: str | Path) -> bool:
    """Whether it is a full path on any system, such as /data, C:/data or \\\\server\\data."""
    return bool(_ROOT.match(str(path)))


def is_url(text: str) -> bool:
    """A drive's letter is no scheme, even where its slash is doubled."""
    return "://" in text[2:]


def expanded(text: str) -> Path:
    """The path with `~` expanded. Raises `ValueError` if no file could have this name."""
    if not text.strip() or "\0" in text:
        raise ValueError("should be a path")
    if _URL.match(text):
        raise ValueError("is a URL, and should be a path on this machine")
    if sys.platform == "win32" and (found := _FORBIDDEN_ON_WINDOWS.search(text)):
        raise ValueError(
            f"has {found[0]!r}, which Windows allows in no name. A backslash may have changed the "
            "character after it: write the path with / instead"
        )
    try:
        path = Path(text).expanduser()
    except RuntimeError:
        raise ValueError("starts with the home folder of a user who does not exist") from None
    if any(len(os.fsencode(name)) > MAX_NAME_BYTES for name in path.parts):
        raise ValueError(f"has a name above the limit of {MAX_NAME_BYTES} bytes")
    if len(os.fsencode(path)) > MAX_PATH_BYTES:
        raise ValueError(f"is above the limit of {MAX_PATH_BYTES} bytes for a path")
    return path


def full_path(text: str) -> str:
    """As a config stores it. The full path of another system stays what it is."""
    path = expanded(text)
    return (path if is_rooted(path) else path.absolute()).as_posix()


def user_path(text: str, key: str) -> Path:
    try:
        return expanded(text)
    except ValueError as error:
        raise UserError(f"{key}: {text[:60]!r} {error}.") from None


def without_length_limit(path: Path) -> Path:
    """The form in which Windows takes over 260 characters, even where long paths are off."""
    if sys.platform == "win32" and not (full := str(path.resolve())).startswith("\\\\?\\"):
        is_shared = full.startswith("\\\\")
        return Path(f"\\\\?\\UNC{full[1:]}" if is_shared else f"\\\\?\\{full}")
    return path


def cache_folder() -> Path:
    return user_cache_path("mm", appauthor=False)
