"""Work on many files that the main rank hands out, and all ranks' threads do."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from mm.common.errors import UserError, from_system
from mm.common.memo import Memo, settled_stamp
from mm.distributed.world import World

T = TypeVar("T")
_THREADS = 8
_FILES_A_THREAD = 256  # between two exchanges, and so the most that a kill can lose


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

    def recall(
        self, memo: Memo, look: Callable[[Any], Any], files: Sequence[tuple[str, str, Any]]
    ) -> list[tuple[int, Any]]:
        """For each (path, key, item), the file's stamp and `look(item)` or its `UserError`.

        Only the files that have changed are looked at. Failures are not remembered.
        """
        unique = {key: (path, item) for path, key, item in files}
        paths = list(dict.fromkeys(path for path, _ in unique.values()))
        stamp_of = dict(zip(paths, self.map(settled_stamp, paths), strict=True))
        stamps = {key: stamp_of[path] for key, (path, _) in unique.items()}
        values = dict(zip(unique, memo.get(list(stamps), list(stamps.values())), strict=True))
        new = [key for key, value in values.items() if value is None]
        values |= zip(new, self.map(look, [unique[key][1] for key in new]), strict=True)
        memo.put([(k, stamps[k], values[k]) for k in new if not isinstance(values[k], UserError)])
        return [(stamps[key], values[key]) for _, key, _ in files]


def chunks(count: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]
