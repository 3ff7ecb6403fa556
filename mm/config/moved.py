"""A run's own config means the folder that it is in, also after `cp` or `mv`."""

import logging
import os
from pathlib import Path
from typing import Any

from mm.common.runs import CONFIG, is_run, recorded_config

log = logging.getLogger(__name__)


def in_its_folder(tree: dict[str, Any], path: Path) -> dict[str, Any]:
    """Point the paths in `tree`, which was read from `path`, at the run's present folder."""
    run = path.resolve().parent
    if path.resolve().name != CONFIG or not (is_run(run) and recorded_config(run)):
        return tree
    if os.path.realpath(str(tree["train"].get("output_dir"))) == str(run):
        return tree
    return moved_to(tree, run)


def moved_to(tree: dict[str, Any], run: Path) -> dict[str, Any]:
    """The config of a run that is in this folder now."""
    before = str(tree["train"].get("output_dir"))

    def follow(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: follow(item) for key, item in value.items()}
        if isinstance(value, list):
            return [follow(item) for item in value]
        if isinstance(value, str) and f"{value}/".startswith(f"{before}/"):
            inside = f"{run.as_posix()}{value.removeprefix(before)}"
            return value if os.path.exists(value) and not os.path.exists(inside) else inside  # noqa: PTH110
        return value

    log.info("%s is the run's folder now, in place of %s.", run, before)
    tree = follow(tree)
    tree["train"]["output_dir"] = run.as_posix()
    if tree["logging"].get("mirror") and os.path.exists(Path(before, CONFIG)):  # noqa: PTH110
        log.warning("logging.mirror stays with %s. Set it again to mirror this copy.", before)
        tree["logging"]["mirror"] = None
    return tree
