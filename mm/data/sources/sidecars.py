"""A folder of clips, each with a caption file of the same name beside it."""

import json
import logging
import os
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from mm.common.errors import UserError, first_line
from mm.common.memo import digest_of
from mm.common.names import composed, folded
from mm.common.outputs import LEDGER
from mm.common.runs import (
    CHECKPOINTS,
    CONFIG,
    EVAL,
    LOCK,
    METRICS,
    PREPARED,
    RUN_FILES,
    holds_samples,
    is_run,
)
from mm.common.text import EncodingError, read_text
from mm.config.datasets import DatasetConfig
from mm.data.sources.columns import Columns, as_captions
from mm.data.sources.companions import companions
from mm.data.sources.entry import MAX_CAPTION_BYTES, Entry
from mm.data.sources.files import Files
from mm.media.base import Media, is_media

log = logging.getLogger(__name__)

OTHER_SIDECARS = (".caption", ".json")  # where there is no .txt
_SYSTEM_FOLDERS = (
    "__MACOSX",
    "@eaDir",
    "$RECYCLE.BIN",
    "$Recycle.Bin",
    "System Volume Information",
)
# Beside a caption, these are no attempt at a clip.
_NOT_CLIPS = re.compile(
    r"\.(txt|caption|jsonl?|csv|tsv|parquet|ya?ml|toml|md|rst|html?|xml|pdf|srt|vtt|py|sh|log|bak|"
    r"np[yz]|pt|pth|pkl|safetensors|tar|zip)$|^[^.]*$",
    re.I,
)


def is_litter(name: str) -> bool:
    """Hidden files, and what macOS, Windows and network drives leave behind."""
    return name.startswith(".") or name in _SYSTEM_FOLDERS


def contents(folder: Path) -> tuple[list[str], list[str], bool]:
    """(subfolders, files, whether it is a run). Hidden files and mm's outputs are left out."""
    folders, files = set[str](), set[str]()
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                (folders if entry.is_dir() else files).add(entry.name)
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {first_line(error)}.") from None
    run = {CONFIG, METRICS} <= files or (
        CHECKPOINTS in folders and (LOCK in files or is_run(folder))
    )
    written = run or LEDGER in files

    def data(names: set[str]) -> list[str]:
        outputs = set(filter(RUN_FILES.fullmatch, names)) if written else set()
        if EVAL in outputs and not (run and holds_samples(folder / EVAL)):
            outputs.remove(EVAL)  # A dataset may have a split of that name.
        return sorted(name for name in names - outputs if not is_litter(name))

    return data(folders), data(files), run


def walk(root: Path, files: Files) -> list[str]:
    """Every file below the folder, as a sorted relative path. Linked folders are followed once."""
    names, todo = list[str](), [""]
    seen = {files.index.resolve()} - {root.resolve()} if files.index else set()
    while todo:
        folder = root / (inside := todo.pop())
        if (real := folder.resolve()) in seen:
            continue
        seen.add(real)
        if inside and os.path.isdir(folder / PREPARED):  # noqa: PTH112
            log.info("%s is a prepared dataset. To train on it, make it data.path.", folder)
            continue
        files.depend_on(folder)
        subfolders, listed, run = contents(folder)
        if run and inside:  # it holds samples, and changes at every start
            log.info("%s is a run, so nothing in it is data.", folder)
            del files.stamps[os.fsencode(folder)]
            files.exists(folder / CHECKPOINTS)
            continue
        names += (inside + name for name in listed)
        todo += (f"{inside}{name}/" for name in reversed(subfolders))
    return sorted(names)


class Sidecars:
    """Finds a.txt or a.mp4.txt for a.mp4; failing that, with accents or letter case otherwise."""

    def __init__(self, names: Sequence[str], *suffixes: str) -> None:
        """The first of the suffixes wins."""
        self._exact = {
            name[: -len(suffix)]: name
            for suffix in reversed(suffixes or (".txt",))
            for name in names
            if name.lower().endswith(suffix)
        }
        self._composed = {composed(stem): name for stem, name in self._exact.items()}
        self._folded = {folded(stem): name for stem, name in self._exact.items()}

    def find(self, clip: str) -> str | None:
        stem = clip.rpartition(".")[0]
        for spell, names in (
            (str, self._exact),
            (composed, self._composed),
            (folded, self._folded),
        ):
            if found := names.get(spell(clip)) or names.get(spell(stem)):
                return found
        return None


def candidates(names: Sequence[str], texts: Sidecars) -> list[str]:
    """Videos and images, and files of other types that have a caption to themselves."""
    taken = {texts.find(name) for name in names if is_media(name)} | {None}
    return [
        name
        for name in names
        if is_media(name)
        or not (_NOT_CLIPS.search(name.rpartition("/")[2]) or texts.find(name) in taken)
    ]


def read_sidecars(
    root: Path, names: Sequence[str], dataset: DatasetConfig, files: Files
) -> Iterator[Entry]:
    ending = dataset.caption_extension or ".txt"
    if dataset.caption_extension:
        ending = f".{ending}" if ending[0].isalnum() else ending
        texts = Sidecars(names, ending.lower())
        clips = {name: texts.find(name) for name in names if is_media(name)}
    else:
        texts, others = Sidecars(names), Sidecars(names, *OTHER_SIDECARS)
        clips = {
            n: texts.find(n) or others.find(n)
            for n in candidates(names, Sidecars(names, ".txt", ".caption"))
        }
    if passed := companions(clips, [name for name, sidecar in clips.items() if not sidecar]):
        log.info(
            "%d file(s) are masks or controls, not clips, such as %s.",
            len(passed),
            root / min(passed),
        )
    kind = f"captions-3-{digest_of(dataset.caption_column, dataset.encoding)[:8]}"
    home = root.as_posix()
    paths = [f"{home}/{sidecar}" for sidecar in clips.values() if sidecar]
    found = files.each(kind, partial(_read, dataset=dataset), paths)
    for name, sidecar in clips.items():
        media = Media(f"{home}/{name}")
        if sidecar is None:
            if name not in passed:
                yield Entry(
                    media, name, (), problem=f"no caption: {Path(name).stem}{ending} is missing"
                )
        elif isinstance(read := next(found), EncodingError):
            raise read
        elif isinstance(read, UserError):
            yield Entry(media, name, (), problem=f"bad caption: {read}".rstrip("."))
        else:
            captions, problem = read
            yield Entry(media, name, captions, problem=problem)
    next(found, None)  # ends its progress


def _read(path: str, dataset: DatasetConfig) -> tuple[list[str], str | None]:
    """A bad caption is returned, and so cached. A disk or encoding error is raised."""
    try:
        text = read_text(Path(path), MAX_CAPTION_BYTES, dataset.encoding)
        return parse_caption(text, path, dataset)
    except UserError as error:
        if isinstance(error, EncodingError) or isinstance(error.__context__, OSError):
            raise
        return [], f"bad caption: {error}".rstrip(".")


def parse_caption(text: str, path: str, dataset: DatasetConfig) -> tuple[list[str], str | None]:
    """The captions in a sidecar's text, or why there are none."""
    if not (name := path.rpartition("/")[2]).lower().endswith(".json"):
        return [text], None
    try:
        fields = json.loads(text, parse_int=str, parse_float=str)
    except (ValueError, RecursionError) as error:
        return [], f"bad caption: {name}: {first_line(error)}".rstrip(".")
    if isinstance(fields, dict):
        columns = Columns(list(fields), dataset)
        fields = columns.pick("caption", columns.captions, list(fields.values()), path)
    captions = as_captions(fields)
    return captions, None if captions else f"no caption: {name} holds none"
