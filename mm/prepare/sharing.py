"""Work on rows, shared among the ranks."""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from mm.common.progress import Progress
from mm.distributed.world import World
from mm.media.base import ClipError
from mm.prepare.rows import Place, Row

log = logging.getLogger(__name__)

T = TypeVar("T")


class Ranks(NamedTuple):
    world: World
    progress: Progress

    def each(self, task: str, rows: Sequence[Row], work: Callable[[Row], T]) -> dict[Place, T]:
        """Collective. Each row's result, unless it cannot be read."""
        world, progress = self

        def share() -> dict[Place, T]:
            results = {}
            for done, row in enumerate(rows[world.rank :: world.size]):
                progress(task, done * world.size, len(rows))
                try:
                    results[row.place] = work(row)
                except (ClipError, FileNotFoundError) as error:
                    log.warning("Cannot %s %s", task, error)
            progress(task, len(rows), len(rows))
            return results

        return {place: found for part in world.everywhere(share) for place, found in part.items()}
