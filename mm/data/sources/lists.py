"""Datasets listed in plain text: videos.txt with prompt.txt, and MindSpeed-MM's data.txt."""

from collections.abc import Iterator
from itertools import islice, zip_longest
from pathlib import Path

from mm.common.errors import UserError
from mm.common.text import open_text
from mm.config.datasets import DatasetConfig
from mm.data.sources.entry import Entry
from mm.data.sources.files import Files
from mm.data.sources.manifests import Listed, locate, read_manifest, tidy_path
from mm.data.sources.tables import READERS, lines_of
from mm.media.base import suffix_of

FILE_LISTS = ("videos.txt", "video.txt", "images.txt")
PROMPT_LISTS = ("prompt.txt", "prompts.txt", "captions.txt")


def _lines(path: Path, dataset: DatasetConfig, keep_empty: bool = False) -> Iterator[str]:
    with open_text(path, dataset.encoding) as file:
        yield from (text for line in lines_of(file, path) if (text := line.strip()) or keep_empty)


def read_line_lists(path: Path, dataset: DatasetConfig, files: Files) -> Iterator[Entry]:
    """Pair the list of files with the list of prompts, line by line. `path` is either one."""
    files.depend_on(path.parent)
    if path.name.lower() in FILE_LISTS:
        videos, prompts = path, _only(path, PROMPT_LISTS)
    else:
        videos, prompts = _only(path, FILE_LISTS), path
    files.depend_on(videos, prompts)
    clips, captions = (sum(1 for _ in _lines(file, dataset)) for file in (videos, prompts))
    # Empty lines are spacing, unless the counts say that they stand for missing captions.
    gaps = captions < clips == sum(1 for _ in _lines(prompts, dataset, keep_empty=True))
    if clips != captions and not gaps:
        raise UserError(
            f"{videos} has {clips} lines and {prompts} has {captions}, so they cannot be paired."
        )

    def rows() -> Iterator[Listed]:
        pairs = zip_longest(_lines(videos, dataset), _lines(prompts, dataset, keep_empty=gaps))
        return (Listed(tidy_path(name), [caption]) for name, caption in pairs)

    return locate(rows(), rows, videos, dataset, files)


def _only(path: Path, names: tuple[str, ...]) -> Path:
    found = sorted(other for other in path.parent.iterdir() if other.name.lower() in names)
    if not found:
        raise UserError(f"{path} needs {' or '.join(names)} beside it.")
    if len(found) > 1:
        raise UserError(f"{path} could pair with {found[0]} or {found[1]}. Set data.path to one.")
    return found[0]


def is_index(path: Path, dataset: DatasetConfig) -> bool:
    """Whether the file has lines of `folder,manifest`."""
    return any(
        "," in line and suffix_of(line) in READERS for line in islice(_lines(path, dataset), 1)
    )


def index_pairs(path: Path, dataset: DatasetConfig, files: Files) -> Iterator[tuple[Path, Path]]:
    for line in _lines(path, dataset):
        folder, comma, manifest = line.rpartition(",")
        if not comma:
            raise UserError(f"{path}: the line {line[:80]!r} should be folder,manifest.")
        yield _existing(path, folder, files), _existing(path, manifest, files)


def _existing(index: Path, text: str, files: Files) -> Path:
    """Resolve a path from the index's folder, or else the working folder as MindSpeed-MM does."""
    if files.exists(path := index.parent / tidy_path(text)):
        return path
    files.depend_on(".")
    if files.exists(path := Path.cwd() / tidy_path(text)):
        return path
    raise UserError(f"{index} names {text.strip()}, which does not exist.")


def read_index(path: Path, dataset: DatasetConfig, files: Files) -> Iterator[Entry]:
    for folder, manifest in index_pairs(path, dataset, files):
        rooted = dataset.model_copy(update={"media_root": str(folder)})
        yield from read_manifest(manifest, rooted, files)
