"""Paths as users type them."""

import os
import re
from pathlib import Path

from platformdirs import user_cache_path

from mm.common.errors import UserError

MAX_NAME_BYTES = 255
MAX_PATH_BYTES = 3500  # the system's 4096, less the names that go beneath it
_URL = re.compile(r"\s*([a-z][a-z0-9+.-]+::)*[a-z][a-z0-9+.-]+://", re.IGNORECASE)


def expanded(text: str) -> Path:
    """The path with `~` expanded. Raises `ValueError` if no file could have this name."""
    if not text.strip() or "\0" in text:
        raise ValueError("should be a path")
    if _URL.match(text):
        raise ValueError("is a URL, and should be a path on this machine")
    try:
        path = Path(text).expanduser()
    except RuntimeError:
        raise ValueError("starts with the home folder of a user who does not exist") from None
    if any(len(os.fsencode(name)) > MAX_NAME_BYTES for name in path.parts):
        raise ValueError(f"has a name above the limit of {MAX_NAME_BYTES} bytes")
    if len(os.fsencode(path)) > MAX_PATH_BYTES:
        raise ValueError(f"is above the limit of {MAX_PATH_BYTES} bytes for a path")
    return path


def user_path(text: str, key: str) -> Path:
    try:
        return expanded(text)
    except ValueError as error:
        raise UserError(f"{key}: {text[:60]!r} {error}.") from None


def cache_folder() -> Path:
    return user_cache_path("mm", appauthor=False)
