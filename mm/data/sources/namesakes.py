"""Files that belong to a clip by their name: in a folder of their own, or as a-masklabel.png."""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path, PurePath

from mm.common.errors import UserError
from mm.common.names import folded
from mm.config.conditions import LOSS_MASK
from mm.config.datasets import DatasetConfig
from mm.data.sources.entry import Entry, NamedFile
from mm.data.sources.files import Files
from mm.data.sources.sidecars import contents, walk
from mm.media.base import IMAGE_SUFFIXES, Media, is_media, suffix_of

MASKLABEL = "-masklabel.png"


def with_namesakes(
    entries: Iterator[Entry], dataset: DatasetConfig, files: Files
) -> Iterator[Entry]:
    """A file that the row names itself comes first, and then one in a folder."""
    for kind, folder in dataset.file_folders.items():
        entries = _Folder(kind, Path(folder), dataset, files).matched(entries)
    return _with_masklabels(entries, files) if dataset.masklabel else entries


def masklabel_of(clip: Media) -> Path:
    path = Path(clip.path)
    return path.with_name(_stem(clip, path.name) + MASKLABEL)


def _stem(clip: Media, name: str) -> str:
    return name if clip.is_folder else name.rpartition(".")[0] or name


def _names(entry: Entry, kind: str) -> bool:
    return any(file.kind == kind for file in entry.named)


class _Folder:
    """It is laid out as the clips' folder is, or else holds all of its files at the top."""

    def __init__(self, kind: str, root: Path, dataset: DatasetConfig, files: Files) -> None:
        self._kind = kind
        self._key = f"{kind}_dir"
        self._root = root
        self._dataset = dataset
        self._rate = files.rate
        if not root.is_dir():
            raise UserError(f"data.{self._key}: {root} is not a folder.")
        if root.resolve() == Path(dataset.path).resolve():
            raise UserError(f"data.{self._key}: {root} holds the clips. Give another folder.")
        # The names inside it, by their folded form without a suffix. A folder's ends in a slash.
        self._by_stem = defaultdict[str, set[str]](set)
        for name in filter(is_media, walk(root, files)):
            self._by_stem[folded(name.rpartition(".")[0])].add(name)
            parent = name.rpartition("/")[0]
            if parent and suffix_of(name) in IMAGE_SUFFIXES:
                self._by_stem[folded(parent)].add(f"{parent}/")
        self._owners: dict[str, PurePath] = {}

    def matched(self, entries: Iterator[Entry]) -> Iterator[Entry]:
        """It may lie among the clips, and its own files are then no clips."""
        root = self._root.resolve()
        is_inside = lru_cache(maxsize=1024)(lambda folder: folder.resolve().is_relative_to(root))
        holds_dataset = is_inside(Path(self._dataset.path))
        for entry in entries:
            is_in_manifest = bool(entry.row[0])
            if not (is_in_manifest or holds_dataset) and is_inside(Path(entry.media.path).parent):
                continue
            file = None if _names(entry, self._kind) else self._find(entry.media)
            yield entry._replace(named=(*entry.named, file)) if file else entry

    def _find(self, clip: Media) -> NamedFile | None:
        path = PurePath(clip.file)
        for first in range(len(path.parts)):
            tail = "/".join(path.parts[first:])
            for stem in (tail, tail.removesuffix(path.name) + _stem(clip, path.name)):
                if names := self._by_stem.get(folded(stem)):
                    return self._one_of(sorted(names), path)
        return None

    def _one_of(self, names: list[str], clip: PurePath) -> NamedFile:
        alike = [name for name in names if suffix_of(name) == clip.suffix.lower()]
        name, *others = alike or names
        owner = self._owners.setdefault(name, clip)
        if owner.parent != clip.parent and not self._dataset.pairs:
            raise UserError(
                f"data.{self._key}: {self._root / name} could belong to {owner} or to {clip}. "
                f"Give {self._root} the same sub-folders as the clips have."
            )
        media = Media(
            f"{self._root.as_posix()}/{name}", rate=self._rate if name.endswith("/") else 0.0
        )
        problem = f"{others[0]} has the clip's name too. Remove one" if others else None
        return NamedFile(self._kind, self._key, name, problem, media)


def _with_masklabels(entries: Iterator[Entry], files: Files) -> Iterator[Entry]:
    @lru_cache(maxsize=1024)
    def labels_in(folder: Path) -> dict[str, str]:
        files.depend_on(folder)
        names = contents(folder)[1] if folder.is_dir() else []
        return {folded(name): name for name in names if name.lower().endswith(MASKLABEL)}

    for entry in entries:
        expected = masklabel_of(entry.media)
        name = labels_in(expected.parent).get(folded(expected.name))
        if name and not (entry.media.member or _names(entry, LOSS_MASK)):
            label = NamedFile(
                LOSS_MASK, "masklabel", name, None, Media(expected.with_name(name).as_posix())
            )
            entry = entry._replace(named=(*entry.named, label))
        yield entry
