"""Slow facts about files (digests, captions, video lengths), remembered until the file changes."""

import hashlib
import json
import logging
import os
import re
import sqlite3
import sys
import time
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from stat import S_ISDIR
from typing import Any

from mm.common.errors import UserError
from mm.common.paths import cache_folder
from mm.common.progress import working

log = logging.getLogger(__name__)

SHA256 = re.compile("[0-9a-f]{64}")
MISSING, UNSETTLED = 1, 0  # the stamps of an absent file, and of one that was only just written
# A file written this recently could change again within the same tick of the file clock.
_SETTLED_NS = 50_000_000


def stamp(path: str | bytes) -> int:
    """A number that changes with the file, also when a copy preserves its modification time.

    With a slash at its end, a folder's stamp also changes with the files in it.
    """
    try:
        stat = os.stat(path)  # noqa: PTH116
        if path[-1:] in ("/", b"/"):
            with os.scandir(os.fsencode(path)) as entries:
                inside = sorted(stamp(entry.path) for entry in entries)
            return UNSETTLED if UNSETTLED in inside else hash((stat.st_mtime_ns, *inside))
        if sys.platform == "win32" and S_ISDIR(stat.st_mode):
            # On exFAT, as on many external disks, a new file leaves its folder's time alone.
            names = b"/".join(sorted(os.listdir(os.fsencode(path))))  # noqa: PTH208
            return hash((zlib.crc32(names), stat.st_mtime_ns))
    except (OSError, ValueError):
        return MISSING
    # On Windows, ctime is when the file was made.
    changed = stat.st_mtime_ns if sys.platform == "win32" else stat.st_ctime_ns
    if 0 <= time.time_ns() - changed < _SETTLED_NS:
        return UNSETTLED
    return hash((stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino))


def settled_stamp(path: str) -> int:
    """Like `stamp`, but waits once for a file or folder that was only just written."""
    if (found := stamp(path)) == UNSETTLED:
        time.sleep(_SETTLED_NS / 1e9)
    return found or stamp(path)


def _in_threads(work: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    with ThreadPoolExecutor() as pool:
        return list(pool.map(work, items))


class Memo:
    """An SQLite cache in `folder`, if given, and in the user's cache. Losing it only costs time."""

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

    def recall(
        self,
        compute: Callable[[Any], Any],
        files: Sequence[tuple[str, str, Any]],
        map_all: Callable[[Callable[[Any], Any], Sequence[Any]], list[Any]] = _in_threads,
    ) -> list[tuple[int, Any]]:
        """For each (path, key, item), the file's stamp and `compute(item)`.

        Only changed files are computed. A `UserError` that `map_all` returns is not cached.
        """
        unique = {key: (path, item) for path, key, item in files}
        paths = list(dict.fromkeys(path for path, _ in unique.values()))
        stamp_of = dict(zip(paths, map_all(settled_stamp, paths), strict=True))
        stamps = {key: stamp_of[path] for key, (path, _) in unique.items()}
        values = self._get(stamps)
        new = [key for key in unique if key not in values]
        values |= zip(new, map_all(compute, [unique[key][1] for key in new]), strict=True)
        rows = [(k, stamps[k], values[k]) for k in new if not isinstance(values[k], UserError)]
        self._put(self._paths, rows)
        return [(stamps[key], values[key]) for _, key, _ in files]

    def _get(self, stamps: dict[str, int]) -> dict[str, Any]:
        """Values that only the user's cache has are copied to the folder's."""
        query = "select value, crc from memo where key = ? and stamp = ?"
        values: dict[str, Any] = {}
        for level, path in enumerate(self._paths):
            missing = [key for key in stamps if key not in values]
            try:
                with self._connect(path) as database:
                    for key in missing:
                        row = database.execute(query, (os.fsencode(key), stamps[key])).fetchone()
                        if row and zlib.crc32(row[0]) == row[1]:
                            values[key] = json.loads(row[0])
            except (OSError, TypeError, ValueError, sqlite3.Error) as error:
                log.debug("Cannot read %s: %s", path, error)
            found = [(key, stamps[key], values[key]) for key in missing if key in values]
            self._put(self._paths[:level], found)
        return values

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


def sha256(path: str) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@working("Hashing files")
def file_digests(paths: Sequence[str]) -> list[str]:
    """The SHA-256 of each file, computed once for each version of it."""
    return [digest for _, digest in Memo("digests").recall(sha256, [(p, p, p) for p in paths])]


def digest_of(*values: object) -> str:
    """A digest of JSON values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()
