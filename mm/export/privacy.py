"""An export is made to be shared, so it names no folder of this machine."""

from pathlib import Path, PureWindowsPath
from typing import Any

from mm.common.files import write_json
from mm.common.text import read_json


def remove_local_paths(folder: Path) -> None:
    """diffusers and transformers note in a config where its model was loaded from."""
    for path in folder.rglob("*config.json"):
        config = read_json(path)
        if (public := _without_paths(config)) != config:
            write_json(path, public)


def _without_paths(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_paths(item) for key, item in value.items() if not _is_path(key, item)}


def _is_path(key: str, value: Any) -> bool:
    if not (key.endswith(("_path", "_file")) and isinstance(value, str)):
        return False
    # This class takes either slash for a root, and so knows the paths of every system.
    return bool(PureWindowsPath(value).root) or value.startswith((".", "~"))
