"""Taking a run folder: first whether this job may write there, and then the lock."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from mm.common.errors import UserError
from mm.common.files import make_folder
from mm.common.outputs import not_ours
from mm.common.runs import (
    CHECKPOINTS,
    CONFIG,
    LOCK,
    is_run,
    list_checkpoints,
    recorded_config,
    split_ema,
    step_of,
)
from mm.distributed.world import World
from mm.loading.config import Config
from mm.training.logs.metrics import check_metrics
from mm.training.logs.mirror import check_unused

_KEY = "train.output_dir"


def check_folder(config: Config) -> None:
    """Writes nothing."""
    run = Path(config.train.output_dir)
    if os.path.lexists(run / CONFIG) and not is_run(run):
        raise UserError(
            f"{_KEY}: {run} is not a run, and its {CONFIG} would be overwritten. "
            "Choose another folder."
        )
    if os.path.lexists(run / CONFIG) and not recorded_config(run):
        raise not_ours(run / CONFIG, _KEY)
    lock = run / LOCK  # locking empties it
    if lock.is_symlink() or (lock.exists() and (not lock.is_file() or lock.stat().st_size)):
        raise not_ours(lock, _KEY)
    check_metrics(run)
    saved = list_checkpoints(run) if is_run(run) else []
    for path in (run / CHECKPOINTS).glob("step-*"):
        ahead = step_of(path) > (step_of(saved[-1]) if saved else 0)
        if ahead and (not path.is_dir() or any(path.iterdir())):
            raise not_ours(path, _KEY)
    for part in (config.predictor, config.lora):
        start = split_ema(getattr(part, "from_pretrained", None))[0]
        if start.parent == run.resolve() / CHECKPOINTS and step_of(start):
            raise UserError(f"{_KEY}: a run cannot start from itself. Give the new one a folder.")
    if config.logging.mirror:
        check_unused(run, config.logging.mirror)


@contextmanager
def claim(run: Path, world: World) -> Iterator[None]:
    """Hold the run folder for this job. The system drops the lock however the process ends."""
    lock = FileLock(run / LOCK, timeout=0)

    def acquire() -> None:
        make_folder(run / CHECKPOINTS, _KEY)
        try:
            lock.acquire()
        except Timeout:
            raise UserError(
                f"Another job is training in {run}. Stop it, or set another {_KEY}."
            ) from None

    world.on_main(acquire)
    try:
        yield
    finally:
        lock.release()
