"""File access for listing a dataset. It records what was read, to tell when the index is stale."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from mm.common.errors import UserError
from mm.common.memo import MISSING, UNSETTLED, Memo, settled_stamp
from mm.common.progress import Progress, silent
from mm.config.conditions import FILE_SLOTS
from mm.data.workers import Workers, chunks
from mm.distributed.world import World

PRESENT = 2  # the stamp of a file whose content does not matter


class Files:
    def __init__(
        self,
        workers: Workers | None = None,
        index: Path | None = None,
        progress: Progress = silent,
        rate: float = 1,
        condition_kinds: Sequence[str] = (),
        whole_rows: bool = False,
    ) -> None:
        self.workers, self.index, self.progress = workers or Workers(World()), index, progress
        self.rate = rate  # of a folder of frames whose row gives none
        self.condition_kinds = [kind.removesuffix("_path") for kind in condition_kinds]  # in use
        self.columns = [kind for kind in condition_kinds if kind not in FILE_SLOTS]  # as in `scan`
        self.whole_rows = whole_rows  # whether each row is an entry of its own, with every column
        self.stamps: dict[bytes, int] = {}
        self.notes: list[str] = []

    def note(self, warning: str) -> None:
        """The index keeps it, so that every job which uses this listing says it."""
        self.notes.append(warning)

    def depend_on(self, *paths: str | Path) -> None:
        """Record the stamps of files or folders. Call it first, so no later change is missed."""
        for path in paths:
            self.stamps.setdefault(os.fsencode(path), settled_stamp(str(path)))

    def exists(self, path: str | Path) -> bool:
        found = os.path.exists(path)  # noqa: PTH110
        self.stamps.setdefault(os.fsencode(path), PRESENT if found else MISSING)
        return found

    def each(
        self, kind: str, read: Callable[[str], Any], paths: Sequence[str], at_once: int = 0
    ) -> Iterator[Any]:
        """`read(path)` or its `UserError`, in parallel, and only for files that have changed."""
        memo, task = Memo(kind, self.index), kind.partition("-")[0]
        for chunk in chunks(len(paths), at_once or self.workers.chunk):
            self.progress(task, chunk.start, len(paths))
            found = memo.recall(read, [(p, p, p) for p in paths[chunk]], self.workers.map)
            for path, (stamp, value) in zip(paths[chunk], found, strict=True):
                failed = isinstance(value, UserError)  # so that the next job tries again
                self.stamps[os.fsencode(path)] = UNSETTLED if failed else stamp
                yield value
        self.progress(task, len(paths), len(paths))
