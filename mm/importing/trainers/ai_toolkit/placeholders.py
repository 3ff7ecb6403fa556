"""`[name]` and `${VARIABLE}`, which ai-toolkit replaces anywhere in a job."""

import os
import re
from typing import Any

from mm.importing.trainers.translation import Translation

_VARIABLE = re.compile(r"\$\{([^}$]{1,100})\}")
_SECRET_NAME = re.compile(r"token|secret|key|passw|credential|auth", re.IGNORECASE)
_NUMBER = re.compile(r"\d{1,7}|\d?\.\d{1,9}|\d(\.\d{1,4})?e-\d\d?")
_PATH_KEY = re.compile(r".*(_path(_\d)?|_folder)")
MAX_NAME = 200


def _value_of(variable: str) -> str | None:
    return None if _SECRET_NAME.search(variable) else os.environ.get(variable)


def _with_variables(text: str, key: str) -> str:
    """A variable may hold a secret. So only a number, or a path that exists, is taken from one."""
    if (whole := _VARIABLE.fullmatch(text)) and _NUMBER.fullmatch(_value_of(whole[1]) or ""):
        return os.environ[whole[1]]
    if not _PATH_KEY.fullmatch(key):
        return text
    path = _VARIABLE.sub(lambda match: _value_of(match[1]) or match[0], text)
    if os.path.exists(path):  # noqa: PTH110
        return path
    if (first := _VARIABLE.match(text)) and os.path.isdir(folder := _value_of(first[1]) or ""):  # noqa: PTH112
        return folder + text[first.end() :]
    return text


def filled_in(value: Any, name: str, key: str = "") -> Any:
    if isinstance(value, dict):
        return {inner: filled_in(item, name, inner) for inner, item in value.items()}
    if isinstance(value, list):
        return [filled_in(item, name, key) for item in value]
    if isinstance(value, str):
        return _with_variables(value.replace("[name]", name), key)
    return value


def list_remaining_variables(translation: Translation) -> None:
    imported = translation.imported
    written = str([imported.settings, imported.missing])
    if variables := sorted({match[0] for match in _VARIABLE.finditer(written)}):
        translation.leave_out(
            f"The value of {', '.join(variables)}. Only numbers and paths that exist are taken "
            "from the environment, so write it into the config."
        )
