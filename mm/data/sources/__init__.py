"""Detects the form of a dataset (manifest, sidecars, lists, shards) and streams its entries."""

import glob
import logging
import os
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path

from mm.common.errors import UserError, did_you_mean, some
from mm.common.names import folded
from mm.common.text import EncodingError
from mm.config.datasets import DatasetConfig
from mm.data.sources import lists
from mm.data.sources.columns import NoManifest
from mm.data.sources.entry import Entry
from mm.data.sources.files import Files
from mm.data.sources.manifests import listed_in, read_manifest
from mm.data.sources.sidecars import OTHER_SIDECARS, Sidecars, contents, read_sidecars, walk
from mm.data.sources.tables import READERS
from mm.data.sources.tars import COMPRESSED, read_tars
from mm.media.base import is_media, suffix_of

log = logging.getLogger(__name__)

_PART = re.compile(r"-\d+-of-\d+")  # train-00000-of-00004.parquet is a part of one manifest
_RANGE = re.compile(r"\{(\d{1,9})\.\.(\d{1,9})\}")
MAX_SHARDS = 1_000_000
_SHARDS_TO_LOOSE = 10  # with more clips in shards for each loose one, the shards are the dataset


def read_entries(dataset: DatasetConfig, files: Files | None = None) -> Iterator[Entry]:
    path, files = Path(dataset.path), files or Files()
    if dataset.pairs:
        return _read_pairs(path, dataset, files)
    if path.is_dir():
        entries = _read_folder(path, dataset, files)
    else:
        entries = _read_files(expand(path), dataset, files)
    if dataset.media:
        return (entry for entry in entries if entry.media.is_image == (dataset.media == "images"))
    return entries


def expand(path: Path) -> list[Path]:
    """The path itself, shard-{000..099}.tar, or a wildcard."""
    if path.exists():
        return [path]
    text = str(path)
    if span := _RANGE.search(text):
        numbers = range(int(span[1]), int(span[2]) + 1)
        if len(numbers) > MAX_SHARDS:
            raise UserError(f"data.path: {path} names more than the limit of {MAX_SHARDS} files.")
        names = [text.replace(span[0], f"{number:0{len(span[1])}d}") for number in numbers]
    else:
        # With forward slashes they sort the same on every system.
        names = sorted(Path(name).as_posix() for name in glob.glob(text))  # noqa: PTH207
    if not names:
        near = [other.name for other in path.parent.iterdir()] if path.parent.is_dir() else []
        raise UserError(f"data.path: {path} does not exist.{did_you_mean(path.name, near[:1000])}")
    return [Path(name) for name in names]


def _read_pairs(path: Path, dataset: DatasetConfig, files: Files) -> Iterator[Entry]:
    """Only a manifest can say which of two clips is preferred."""
    paths, refused = expand(path), list[UserError]()
    if path.is_dir():
        files.depend_on(path)
        tables = [name for name in contents(path)[1] if suffix_of(name) in READERS]
        paths = _manifest_among(path, tables, dataset, files, refused)
    if not paths or any(suffix_of(found.name) not in READERS for found in paths):
        raise next(iter(refused), None) or UserError(
            f"data.path: {path} has no pairs. They need a manifest with the columns chosen, "
            "rejected and caption."
        )
    return _read_files(paths, dataset, files)


def _read_files(paths: Sequence[Path], dataset: DatasetConfig, files: Files) -> Iterator[Entry]:
    if all(path.suffix.lower() == ".tar" for path in paths):
        return read_tars(paths, dataset, files)
    return chain.from_iterable(_read_file(path, dataset, files) for path in paths)


def _read_file(path: Path, dataset: DatasetConfig, files: Files) -> Iterator[Entry]:
    name = path.name.lower()
    files.depend_on(path)
    if name.endswith(COMPRESSED):
        raise UserError(f"data.path: {path} is compressed. Unpack it, or make it a plain .tar.")
    if name.endswith((".xlsx", ".xls", ".ods", ".numbers")):
        raise UserError(f"data.path: {path} is a workbook. Save it as CSV UTF-8.")
    if is_media(name) or not path.is_file():
        raise UserError(f"data.path: {path} is not a manifest. Give the folder of your clips.")
    if name in lists.FILE_LISTS + lists.PROMPT_LISTS:
        return lists.read_line_lists(path, dataset, files)
    if name.endswith(".txt") and lists.is_index(path, dataset):
        return lists.read_index(path, dataset, files)
    return read_manifest(path, dataset, files)


def _read_folder(root: Path, dataset: DatasetConfig, files: Files) -> Iterator[Entry]:
    """A manifest at the top; else sidecars; else tar shards; else a manifest further down."""
    files.depend_on(root)
    top = contents(root)[1]
    if dataset.caption_extension:  # It says that the captions are sidecars.
        return read_sidecars(root, _names_in(root, dataset, files), dataset, files)
    rejected: list[UserError] = []
    if found := _manifest_among(root, top, dataset, files, rejected):
        return _noting_sidecars(_read_files(found, dataset, files), found[0])
    for error in rejected:
        if files.whole_rows and isinstance(error, NoManifest) and error.marks_clips:
            raise UserError(f"{error} If it has no captions, add an empty column named caption.")
    names = _names_in(root, dataset, files)
    sidecars, tars = Sidecars(names), [root / name for name in names if suffix_of(name) == ".tar"]
    if any(sidecars.find(name) for name in names if is_media(name)):
        if tars:
            loose = [name for name in names if is_media(name) and sidecars.find(name)]
            _pass_over_shards(root, loose, tars, dataset, files)
        return read_sidecars(root, names, dataset, files)
    if tars:
        return read_tars(tars, dataset, files)
    nested = [name for name in names if "/" in name]
    if found := _manifest_among(root, nested, dataset, files, rejected):
        return _read_files(found, dataset, files)
    others = Sidecars(names, *OTHER_SIDECARS)
    if any(others.find(name) for name in names if is_media(name)):
        return read_sidecars(root, names, dataset, files)
    if dataset.default_caption is not None:
        for error in rejected[:1]:
            log.warning("Using the clips in %s without a manifest. %s", root, error)
        if any(map(is_media, names)):
            return read_sidecars(root, names, dataset, files)
    if rejected:
        raise rejected[0]
    for name in top:
        if name.lower().endswith((*COMPRESSED, ".xlsx", ".xls")):
            return _read_file(root / name, dataset, files)  # raises, with advice for the format
    return read_sidecars(root, names, dataset, files)


def _names_in(root: Path, dataset: DatasetConfig, files: Files) -> list[str]:
    return contents(root)[1] if dataset.recursive is False else walk(root, files)


def _pass_over_shards(
    root: Path, loose: Sequence[str], tars: Sequence[Path], dataset: DatasetConfig, files: Files
) -> None:
    """An archive beside what was unpacked from it is ordinary. So are examples beside shards."""
    most = _SHARDS_TO_LOOSE * len(loose)
    entries = read_tars(tars, dataset, files, on_damage=partial(log.debug, "%s"))
    if next(islice((entry for entry in entries if not entry.problem), most, None), None):
        raise UserError(
            f"data.path: {root} holds {len(loose)} captioned clip(s), such as {loose[0]}, and over "
            f"{most} in tar shards. Set data.path to {tars[0].parent / '*.tar'}, or to a folder "
            "without the shards."
        )
    log.warning("Using the clips in %s with their .txt captions, and not %s.", root, tars[0])


def _manifest_among(
    root: Path,
    names: Sequence[str],
    dataset: DatasetConfig,
    files: Files,
    rejected: list[UserError],
) -> list[Path]:
    """The files of the one manifest among these, if any. Near misses are added to `rejected`."""
    # a.json beside a.mp4 or a.tar describes that file alone.
    owned = {folded(n.rpartition(".")[0]) for n in names if is_media(n) or suffix_of(n) == ".tar"}
    found: list[Path] = []
    for name in names:
        path = root / name if suffix_of(name) in (*READERS, ".txt") else None
        if path is None or folded(name.rpartition(".")[0]) in owned:
            continue
        files.depend_on(path)
        if path.suffix.lower() == ".txt":
            if path.name.lower() in lists.FILE_LISTS or _is_other_list(path, dataset):
                found.append(path)
            continue
        try:
            if next(listed_in(path, dataset), None):
                found.append(path)
        except NoManifest as error:
            rejected.append(error)
        except EncodingError as error:
            if _names_clips(path, dataset):
                raise
            rejected.append(error)
    indexes = [
        path for path in found if path.suffix.lower() == ".txt" and lists.is_index(path, dataset)
    ]
    covered = {
        manifest.resolve()
        for path in indexes
        for _, manifest in lists.index_pairs(path, dataset, files)
    }
    found = [path for path in found if path.resolve() not in covered]
    if len({_PART.sub("", str(path)) for path in found}) > 1:
        inside = [path.relative_to(root) for path in found]
        raise UserError(
            f"data.path: {root} has several manifests: {some(inside)}. "
            "Set data.path to the one to train on, or to a list of them."
        )
    return found


def _is_other_list(path: Path, dataset: DatasetConfig) -> bool:
    try:
        return lists.is_index(path, dataset) or next(listed_in(path, dataset), None) is not None
    except EncodingError:
        if _names_clips(path, dataset):
            raise
        return False
    except UserError:  # a readme, or a caption
        return False


def _names_clips(path: Path, dataset: DatasetConfig) -> bool:
    """Whether a file that does not decode is a manifest, and not notes that no job reads.

    Its column names tell, if they are in ASCII, which is the same in every code page.
    """
    any_bytes = dataset.model_copy(update={"encoding": "latin_1"})
    try:
        if path.suffix.lower() == ".txt" and lists.is_index(path, any_bytes):
            return True
        return next(listed_in(path, any_bytes), None) is not None
    except EncodingError:  # its column names cannot be read either
        return path.suffix.lower() != ".txt"
    except UserError:
        return not f"{dataset.path_column}{dataset.caption_column}".isascii()


def _noting_sidecars(entries: Iterator[Entry], manifest: Path) -> Iterator[Entry]:
    """Warn if the first clip also has a caption file, which the manifest overrides."""
    for entry in islice(entries, 1):
        if os.path.isfile(entry.media.path.rpartition(".")[0] + ".txt"):  # noqa: PTH113
            log.warning(
                "Using the captions in %s, and not the .txt files beside the clips.", manifest
            )
        yield entry
    yield from entries
