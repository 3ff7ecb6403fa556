"""Where the files are that a manifest names."""

import copy
import logging
import os
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, lru_cache, partial
from itertools import islice
from pathlib import Path

from mm.common.errors import UserError
from mm.common.names import composed, folded
from mm.common.paths import is_rooted
from mm.config.datasets import DatasetConfig
from mm.data.sources.files import Files
from mm.data.sources.moved import MovedFiles
from mm.data.sources.sidecars import is_litter
from mm.data.sources.tars import read_tars
from mm.media.base import VIDEO_SUFFIXES, Media, is_media, suffix_of

log = logging.getLogger(__name__)

SAMPLED_ROWS = 32
_SAMPLED_FOLDERS = 64
_LOOKED_UP_ROWS = 10_000  # beyond these, an ordinary name is taken as it is written


def _is_ordinary(name: str) -> bool:
    """It has a suffix, and every system spells it the same."""
    same = name.isascii() or unicodedata.normalize("NFC", name) == unicodedata.normalize(
        "NFD", name
    )
    return same and is_media(name)


class Finder:
    def __init__(
        self,
        manifest: Path,
        dataset: DatasetConfig,
        files: Files,
        first: Sequence[str],
        names: Callable[[], Iterable[tuple[str, bool]]],
    ) -> None:
        """`first` are the first rows' names.

        `names` reads all again if those find nothing, each with whether it is a clip's.
        """
        self._names = names
        self._manifest, self._dataset, self._files, self._asked = manifest, dataset, files, 0
        self._elsewhere = False  # whether rows name members of tar files, or files that moved
        self._listing = lru_cache(maxsize=1024)(self._list)
        self._holds_media = lru_cache(maxsize=1024)(lambda f: any(map(is_media, self._listing(f))))
        self.root = Path(dataset.media_root or self._find_root(first)).as_posix()
        self._moved = MovedFiles(manifest, self.root, files, self._respelled)

    def twin(self) -> "Finder":
        """For another column: the same root, and no effect on how this one's names are found."""
        twin = copy.copy(self)
        twin._asked, twin._elsewhere = 0, False
        return twin

    def find(self, name: str, rate: float | None) -> Media:
        """A name that leads nowhere stays as it is, to be reported as missing."""
        path = name if is_rooted(name) else f"{self.root}/{name}"
        if name.startswith("../"):
            path = Path(os.path.normpath(self._real_root / name)).as_posix()
        self._asked += 1
        if self._asked > _LOOKED_UP_ROWS and not self._elsewhere and _is_ordinary(name):
            return Media(path)
        there = self._asked <= _LOOKED_UP_ROWS and self._files.exists(path)
        found = path if there else self._respelled(path)
        if not found and self._is_foreign(name):
            self._elsewhere = True
            found = self._where_moved(name)
        if not found:
            member = self._members.get(composed(name))
            self._elsewhere |= bool(member)
            return member or Media(path)
        if not is_media(found) and os.path.isdir(found):  # noqa: PTH112
            return Media(f"{found.rstrip('/')}/", rate=rate or self._files.rate)
        return Media(found)

    def _is_foreign(self, name: str) -> bool:
        """A file that is missing from a folder of clips on this machine is just missing."""
        return is_rooted(name) and not self._holds_media(name.rpartition("/")[0])

    def _where_moved(self, name: str) -> str | None:
        if not self._moved.found:
            foreign: dict[str, bool] = {}
            for other, is_clip in self._names():
                if self._is_foreign(other) and not self._respelled(other):
                    foreign[other] = is_clip or foreign.get(other, False)
                else:
                    self._moved.reserve([other if is_rooted(other) else f"{self.root}/{other}"])
            self._moved.look_for(foreign)
        if name not in self._moved.found:  # It is in a conditioner's own column.
            self._moved.look_for({name: False})
        return self._moved.found[name]

    @cached_property
    def _real_root(self) -> Path:
        return Path(self.root).resolve()

    @cached_property
    def _members(self) -> dict[str, Media]:
        """Of the tar files in the media folder, by name. Equal names in two are left out."""
        names = {name for alike in self._listing(self.root).values() for name in alike}
        tars = [Path(self.root, name) for name in sorted(names) if suffix_of(name) == ".tar"]
        found: dict[str, list[Media]] = {}
        # A damaged shard costs only its own rows, which are then reported as missing.
        for entry in read_tars(tars, self._dataset, self._files, partial(log.warning, "%s")):
            for name in (entry.media.member.removeprefix("./"), entry.name):
                found.setdefault(composed(name), []).append(entry.media)
        return {name: members[0] for name, members in found.items() if len(members) == 1}

    def _list(self, folder: str) -> dict[str, list[str]]:
        """The folder's names by their folded form, and the clips' also without their suffix."""
        if folder == Path(folder).drive:  # Alone, C: stands for the working folder on that drive.
            folder += "/"
        self._files.depend_on(folder)
        try:
            names = sorted(os.listdir(folder))  # noqa: PTH208
        except (OSError, ValueError):
            return {}
        found: dict[str, list[str]] = {}
        for name in names:
            found.setdefault(folded(name), []).append(name)
            if is_media(name):
                found.setdefault(folded(name.rpartition(".")[0]), []).append(name)
        return found

    def _respelled(self, path: str) -> str | None:
        folder, _, name = path.rstrip("/").rpartition("/")
        if folder and not self._listing(folder):
            folder = self._respelled(folder) or folder if folder.count("/") < 64 else folder
        if folded(name) not in self._listing(folder) and not folder.isascii():
            twins = (twin for twin in self._twins(folder) if folded(name) in self._listing(twin))
            folder = next(twins, folder)
        alike = self._listing(folder).get(folded(name), [])
        exact = [other for other in alike if other == name]
        videos = [other for other in alike if suffix_of(other) in VIDEO_SUFFIXES]
        best = exact or videos or alike  # a video, and not its thumbnail
        return f"{folder}/{best[0]}" if len(best) == 1 else None

    def _twins(self, folder: str) -> list[str]:
        """Copies from two systems leave two folders on Linux, whose names look the same."""
        parent, _, name = folder.rpartition("/")
        alike = self._listing(parent).get(folded(name), [])
        return [f"{parent}/{other}" for other in alike if composed(other) == composed(name)]

    def _find_root(self, first: Sequence[str]) -> Path:
        """The base of relative paths: the manifest's folder, or a nearby one that has the files."""

        def found(folder: Path, some: Sequence[str], look: Callable[[str], object]) -> int:
            return sum(bool(look((folder / name).as_posix())) for name in some)

        home = self._manifest.parent
        first = [name for name in first if not is_rooted(name)]
        if not first or 2 * found(home, first, self._files.exists) > len(first):
            return home
        with os.scandir(home) as entries:
            inside = sorted(Path(e.path) for e in entries if e.is_dir() and not is_litter(e.name))
        unique = {f.resolve(): f for f in [*inside[:_SAMPLED_FOLDERS], home.parent, Path.cwd()]}
        nearby = [home, *(folder for real, folder in unique.items() if real != home.resolve())]
        hits = {folder: found(folder, first, self._files.exists) for folder in nearby}
        if not any(hits.values()):  # they are spelled otherwise, or only a part is downloaded
            names = (name for name, is_clip in self._names() if is_clip)
            first = list(islice(self._present(names, nearby), SAMPLED_ROWS))
            hits = {folder: found(folder, first, self._respelled) for folder in nearby}
        best, *rivals = (folder for folder, count in hits.items() if count == max(hits.values()))
        if best in (home, Path.cwd()):
            self._files.depend_on(home, ".")  # the clips may yet turn up
        if best != home and rivals:
            raise UserError(
                f"The files of {self._manifest} are in both {best} and {rivals[0]}. "
                "Choose with data.media_root."
            )
        if best != home:
            log.info(
                "Found the files of %s in %s. data.media_root names another folder.",
                self._manifest,
                best,
            )
        return best

    def _present(self, names: Iterable[str], folders: Sequence[Path]) -> Iterable[str]:
        homes: dict[str, list[Path]] = {}
        for folder in folders:
            for name in self._listing(folder.as_posix()):
                homes.setdefault(name, []).append(folder)
        for name in names:
            likely = homes.get(folded(name.partition("/")[0]), ())
            if any(self._respelled((folder / name).as_posix()) for folder in likely):
                yield name
