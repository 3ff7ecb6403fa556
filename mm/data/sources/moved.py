"""Finding files that a manifest names by their full paths on another machine."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from itertools import count, takewhile
from pathlib import Path
from typing import NamedTuple

from mm.common.names import folded
from mm.data.sources.files import Files


class Match(NamedTuple):
    path: str
    shared: int  # how many folders at the end of the two paths have the same names


class MovedFiles:
    """A file here stands for one path of the manifest at most, so that no namesake is taken."""

    def __init__(
        self, manifest: Path, root: str, files: Files, respelled: Callable[[str], str | None]
    ) -> None:
        """`respelled` gives a path as it is stored here, or None if there is no such file."""
        self._manifest = manifest
        self._root = root
        self._files = files
        self._respelled = respelled
        self._folders = lru_cache(maxsize=1024)(self._local_folders)
        self._taken = set[str]()
        self.found: dict[str, str | None] = {}

    def reserve(self, paths: Iterable[str]) -> None:
        """These files are named as they are here."""
        self._taken.update(folded(os.path.normpath(path)) for path in paths)

    def look_for(self, names: Mapping[str, bool]) -> None:
        """Each name says whether it is a clip's. One that loses its best match tries its next."""
        self.found |= dict.fromkeys(names)
        matches = {name: self._matches(name, is_clip) for name, is_clip in names.items()}
        closest = self._closest_only(matches)
        for place in count():
            claims = defaultdict[str, dict[str, tuple[int, bool]]](dict)
            for name, choices in closest.items():
                if not self.found[name] and place < len(choices):
                    claims[choices[place].path][name] = choices[place].shared, names[name]
            if not claims:
                break
            free = [path for path in claims if folded(os.path.normpath(path)) not in self._taken]
            for path in free:
                self._award(path, claims[path])
            self.reserve(free)
        self._report(matches)

    def _closest_only(self, matches: Mapping[str, list[Match]]) -> dict[str, list[Match]]:
        """If a folder here is dogs, and the manifest has one of that name, it is not its cats."""
        most = defaultdict[str, int](int)
        for name in matches:
            for folder in self._folders(posixpath.dirname(posixpath.normpath(name))):
                most[folder.path] = max(most[folder.path], folder.shared)
        return {
            name: [m for m in choices if m.shared >= most[posixpath.dirname(m.path)]]
            for name, choices in matches.items()
        }

    def _award(self, path: str, ranks: Mapping[str, tuple[int, bool]]) -> None:
        best = max(ranks.values())
        folders = {_folder_of(name) for name, rank in ranks.items() if rank == best}
        if len(folders) == 1:
            self.found |= {name: path for name in ranks if _folder_of(name) in folders}

    def _report(self, matches: Mapping[str, list[Match]]) -> None:
        is_first = len(matches) == len(self.found)
        if is_first and (moved := next((name for name in matches if self.found[name]), None)):
            self._files.note(
                f"{self._manifest} has the paths of another machine or folder. Reading {moved} as "
                f"{self.found[moved]}, and the others likewise."
            )
        if lost := next((name for name in matches if matches[name] and not self.found[name]), None):
            self._files.note(
                f"Not reading {lost} as {matches[lost][0].path}, since another path of "
                f"{self._manifest} fits that place as well or better. Keep the folders that "
                "tell them apart."
            )

    def _matches(self, name: str, is_clip: bool) -> list[Match]:
        """data.media_root comes first for a clip, and the longest tail for any other file."""
        folder, _, file = posixpath.normpath(name).rpartition("/")
        found = [
            Match(path, local.shared)
            for local in self._folders(folder)
            if (path := self._respelled(f"{local.path}/{file}"))
        ]
        return found if is_clip else sorted(found, key=lambda match: -match.shared)

    def _local_folders(self, folder: str) -> list[Match]:
        """The longest of its tails that exists under each base. Only the root may stand for it."""
        parts = [part for part in folder.split("/") if part]
        tails = ["/".join(parts[first:]) for first in range(len(parts))]
        bases = [self._root, self._manifest.parent.as_posix()]
        if Path(self._root) != self._manifest.parent:  # Controls and masks may be beside the clips.
            bases.append(Path(self._root).parent.as_posix())
        found = []
        for base in dict.fromkeys(bases):
            paths = (self._respelled(f"{base}/{tail}") for tail in tails)
            longest = next((path for path in paths if path and Path(path).is_dir()), None)
            if longest or base == self._root:
                found.append(longest or base)
        return [Match(path, _shared_folders(parts, path)) for path in dict.fromkeys(found)]


def _folder_of(name: str) -> str:
    return folded(posixpath.dirname(posixpath.normpath(name)))


def _shared_folders(parts: list[str], path: str) -> int:
    pairs = zip(reversed(parts), reversed(Path(path).absolute().parts), strict=False)
    return len(list(takewhile(lambda pair: folded(pair[0]) == folded(pair[1]), pairs)))
