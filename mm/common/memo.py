"""Slow facts about files (digests, captions, video lengths), remembered until the file changes."""

import hashlib
import json
import logging
import os
import sqlite3
import time
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

from mm.common.paths import cache_folder

log = logging.getLogger(__name__)

MISSING, UNSETTLED = 1, 0  # stamps
# A file written this recently could change again within the same tick of the file clock.
_SETTLED_NS = 50_000_000


def stamp(path: str | bytes) -> int:
    """Changes whenever the file may have, also when a copy preserves its modification time."""
    try:
        stat = os.stat(path)  # noqa: PTH116
    except (OSError, ValueError):
        return MISSING
    if 0 <= time.time_ns() - stat.st_ctime_ns < _SETTLED_NS:
        return UNSETTLED
    return hash((stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino))


def settled_stamp(path: str) -> int:
    """Waits for a file that was just written, such as a folder that has just got a run."""
    if (found := stamp(path)) == UNSETTLED:
        time.sleep(_SETTLED_NS / 1e9)
    return found or stamp(path)


class Memo:
    """A table in `folder`, if given, and one in the user's cache. Losing them only costs time."""

    def __init__(self, name: str, folder: Path | None = None) -> None:
        self._paths = [home / f"mm-{name}.sqlite" for home in (folder, cache_folder()) if home]

    @staticmethod
    def _connect(path: Path) -> closing[sqlite3.Connection]:
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            path.touch()  # sqlite would keep the group from writing, whatever the umask
        database = sqlite3.connect(path, timeout=5)
        database.execute(
            "create table if not exists memo (key blob primary key, stamp, value, crc)"
        )
        return closing(database)

    def get(self, keys: Sequence[str], stamps: Sequence[int]) -> list[Any]:
        """The remembered value of each key, or None."""
        query = "select value, crc from memo where key = ? and stamp = ?"
        values: list[Any] = [None] * len(keys)
        for level, path in enumerate(self._paths):
            wanted = [index for index, value in enumerate(values) if value is None]
            try:
                with self._connect(path) as database:
                    for index in wanted:
                        asked = os.fsencode(keys[index]), stamps[index]
                        row = database.execute(query, asked).fetchone()
                        if row and zlib.crc32(row[0]) == row[1]:
                            values[index] = json.loads(row[0])
            except (OSError, TypeError, ValueError, sqlite3.Error) as error:
                log.debug("Cannot read %s: %s", path, error)
            found = [(keys[i], stamps[i], values[i]) for i in wanted if values[i] is not None]
            self._put(self._paths[:level], found)
        return values

    def put(self, rows: Sequence[tuple[str, int, Any]]) -> None:
        """Remember (key, stamp, value) rows."""
        self._put(self._paths, rows)

    def _put(self, paths: Sequence[Path], rows: Sequence[tuple[str, int, Any]]) -> None:
        encoded = [
            (os.fsencode(key), mark, text := json.dumps(value).encode(), zlib.crc32(text))
            for key, mark, value in (rows if paths else ())
            if mark not in (MISSING, UNSETTLED)
        ]
        for path in paths if encoded else ():
            try:
                with self._connect(path) as database, database:
                    database.executemany("insert or replace into memo values (?, ?, ?, ?)", encoded)
            except (OSError, ValueError, sqlite3.Error) as error:
                log.debug("Cannot write %s: %s", path, error)

    def each(self, paths: Sequence[str], compute: Callable[[str], Any]) -> list[Any]:
        """`compute(path)` for every path, in threads, and only where it is not remembered."""
        stamps = [stamp(path) for path in paths]
        values = self.get(paths, stamps)
        missing = [index for index, value in enumerate(values) if value is None]
        with ThreadPoolExecutor() as pool:
            for index, value in zip(
                missing, pool.map(compute, [paths[index] for index in missing]), strict=True
            ):
                values[index] = value
        self.put([(paths[index], stamps[index], values[index]) for index in missing])
        return values


def sha256(path: str) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest_of(*values: object) -> str:
    """A digest of JSON values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()
