"""A parallel map over files: the main rank distributes the work to every rank's threads."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from mm.common.errors import UserError, from_system
from mm.distributed.world import World

T = TypeVar("T")
_THREADS = 8
_FILES_A_THREAD = 256  # in one chunk. Results are cached after each, so a kill loses little


class Workers:
    def __init__(self, world: World) -> None:
        self.world = world
        self.chunk = _FILES_A_THREAD * max(_THREADS, world.size)

    def lead(self, job: Callable[[], T]) -> T:
        """Collective. The main rank runs `job`, and the others serve its calls of `map`."""

        def run() -> T:
            try:
                return job()
            finally:
                self.world.broadcast(None)

        task: Any
        while not self.world.is_main and (task := self.world.broadcast(None)):
            self._do_share(*task)
        return self.world.on_main(run)

    def map(self, work: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        """Each item's result or `UserError`. `work` must be one that pickles."""
        if not items:
            return []
        shares, results = self._do_share(*self.world.broadcast((work, items))), [None] * len(items)
        for rank, share in enumerate(shares):
            results[rank :: self.world.size] = share
        return results

    def _do_share(self, work: Callable[[Any], Any], items: Sequence[Any]) -> list[list[Any]]:
        mine = items[self.world.rank :: self.world.size]
        results: list[Any] = [None] * len(mine)
        places = iter(range(len(mine)))  # a future for each item would cost more than a stat

        def take_turns() -> None:
            for place in places:
                try:
                    results[place] = work(mine[place])
                except UserError as error:
                    results[place] = error
                except OSError as error:
                    results[place] = from_system(error)

        with ThreadPoolExecutor(_THREADS) as pool:
            for future in [pool.submit(take_turns) for _ in mine[:_THREADS]]:
                future.result()
        return self.world.collect([results])


def chunks(count: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]
