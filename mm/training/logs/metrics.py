"""metrics.jsonl and the dashboards: one record a step, also across a resume."""

import json
import logging
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from mm.common.errors import first_line
from mm.common.files import replacing
from mm.common.outputs import not_ours, unused
from mm.common.runs import METRICS, is_run
from mm.loading.config import Config
from mm.training.logs.boards import Board, TensorBoard, Wandb
from mm.training.logs.pictures import Written

log = logging.getLogger(__name__)

_OPENING = b'{"step": '
_ALWAYS = {"loss", "grad_norm", "lr", "step_seconds"}


class Metrics:
    def __init__(self, run: Path, resumed_step: int, config: Config) -> None:
        self.path = run / METRICS
        self.error = ""  # a write error, on which all ranks stop
        self.notes: Mapping[str, object] = {}  # for the next record
        _cut_after(self.path, resumed_step)
        self._file = self.path.open("ab")
        self._boards: list[Board] = []
        kinds: list[type[Wandb | TensorBoard]] = [Wandb] if config.logging.wandb_project else []
        kinds += [TensorBoard] if config.logging.tensorboard else []
        for kind in kinds:
            try:
                self._boards.append(kind(run, resumed_step, config))
            except Exception as error:  # a dashboard is not worth a run
                log.warning("%s failed and is now off: %s", kind.__name__, first_line(error))

    def write(self, step: int, values: Mapping[str, float]) -> None:
        # JSON has no NaN, and strict readers reject Python's spelling of it.
        finite = {key: value for key, value in values.items() if math.isfinite(value)}
        record = {"step": step, **{key: finite.get(key) for key in values}, **self.notes}
        self.notes = {}
        try:
            self._file.write(json.dumps(record).encode() + b"\n")
            self._file.flush()
        except OSError as error:
            cause = first_line(error)
            self.error = f"Cannot write {self.path}: {cause}. The checkpoints are intact."
        self._on_boards(lambda board: board.scalars(step, finite))

    def show(self, step: int, written: Written) -> None:
        self._on_boards(lambda board: board.preview(step, written))
        if values := written.panel.figures:
            self._on_boards(lambda board: board.scalars(step, values))

    def close(self) -> None:
        with suppress(OSError):  # `write` has reported it
            self._file.close()
        self._on_boards(lambda board: board.close())

    def _on_boards(self, action: Callable[[Board], None]) -> None:
        for board in list(self._boards):
            try:
                action(board)
            except Exception as error:
                log.warning("%s failed and is now off: %s", type(board).__name__, first_line(error))
                self._boards.remove(board)


def check_metrics(run: Path) -> None:
    """Refuse to overwrite a metrics.jsonl that mm did not write."""
    if not (path := run / METRICS).exists() or (path.is_file() and not path.stat().st_size):
        return
    if path.is_file() and is_run(run):
        with path.open("rb") as file:
            if any(_step_of(line) or _is_torn(line) for line in file):
                return
    raise not_ours(path, "train.output_dir")


def _step_of(line: bytes) -> int:
    """0 if the line is not a record."""
    with suppress(ValueError, AttributeError, KeyError, RecursionError):
        record = json.loads(line)
        if record.keys() >= _ALWAYS and isinstance(record["step"], int):
            return int(record["step"])
    return 0


def _is_torn(line: bytes) -> bool:
    """Whether this is the start of a record that a kill or a full disk cut short."""
    return not line.endswith((b"\n", b"}")) and _OPENING.startswith(line[: len(_OPENING)])


def _cut_after(path: Path, step: int) -> None:
    """Drop the steps that will be trained again. Lines that are not records go to another file."""
    if not path.exists():
        return
    strays = []
    with replacing(path) as scratch, scratch.open("wb") as kept, path.open("rb") as file:
        for line in file:
            # A damaged line end joins two records, and the second may be whole.
            cut = 0 if _step_of(line) else max(0, line.rfind(_OPENING))
            if not (found := _step_of(line[cut:])):
                cut = len(line)
            if line[:cut].strip() and not _is_torn(line):
                strays.append(line[:cut].rstrip(b"\n") + b"\n")
            if 0 < found <= step:
                kept.write(line[cut:].strip() + b"\n")
        if strays:
            with replacing(aside := unused(path.with_name("metrics.damaged.jsonl"))) as other:
                other.write_bytes(b"".join(strays))
            log.warning("Moved %d damaged line(s) of %s to %s.", len(strays), path, aside.name)
