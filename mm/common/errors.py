"""Mistakes that a user can fix, and helpers to word them."""

import sys
from collections.abc import Iterable, Sequence
from difflib import get_close_matches

from mm.common.terminal import printable

_SHORT_PATH = 247  # the characters that Windows allows a folder, unless long paths are on


class UserError(ValueError):
    """A mistake in a config, an argument or an input file, which the user can mend.

    The message names the key or file, the cause and usually the fix. The command line prints it
    without a traceback and exits with status 2. It is a `ValueError`, and any other exception from
    `mm` is a fault of the machine or a bug. A plug-in raises it to refuse its own bad input.
    """

    def __str__(self) -> str:
        return printable(super().__str__())


class UnknownSetting(UserError):
    """A config has keys, or choices for them, that do not exist. `settings` names them."""

    def __init__(self, message: str, settings: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.settings = settings


class CannotWrite(UserError):
    def __init__(self, path: object, cause: str) -> None:
        super().__init__(path, cause)
        self.path = path
        self.cause = cause

    def __str__(self) -> str:
        return printable(f"Cannot write {self.path}: {self.cause}.")


def from_system(error: OSError) -> UserError:
    """The fallback message for an `OSError` that no caller has explained."""
    return UserError(f"{f'{error.filename}: ' if error.filename else ''}{first_line(error)}.")


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to a message; empty when nothing is close."""
    by_lower = {choice.lower(): choice for choice in choices}
    close = get_close_matches(word.lower(), by_lower, n=1)
    return f" Did you mean {by_lower[close[0]]}?" if close else ""


def some(items: Sequence[object], limit: int = 5) -> str:
    """The first few items, and how many more there are."""
    shown = ", ".join(str(item) for item in items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit} more"


def nearest(value: int, step: int, offset: int = 0) -> str:
    """The positive numbers of the form offset + k * step on either side of value."""
    below = (value - offset) // step * step + offset
    return " or ".join(str(number) for number in (below, below + step) if number > 0)


def first_line(error: BaseException) -> str:
    """A library's error, cut down to fit inside one of our messages."""
    text = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
    line = text.splitlines()[0][:300]
    if sys.platform == "win32" and isinstance(error, FileNotFoundError):
        longest = max(len(str(name)) for name in (error.filename, error.filename2))
        if longest > _SHORT_PATH:
            return f"{line}, or its {longest} characters are too many. Turn on Windows' long paths"
    return line
