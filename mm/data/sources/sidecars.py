"""A folder of clips, each with a .txt of the same name beside it."""

import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from mm.common.errors import UserError, first_line
from mm.common.outputs import LEDGER
from mm.common.runs import CHECKPOINTS, CONFIG, LOCK, METRICS, RUN_FILES, is_run
from mm.common.text import read_text
from mm.data.sources.entry import MAX_CAPTION_BYTES, Entry
from mm.data.sources.files import Files
from mm.media.base import Media, is_media

log = logging.getLogger(__name__)


def is_litter(name: str) -> bool:
    """Hidden files, and what macOS and network drives leave behind."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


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
        files.depend_on(folder)
        subfolders, own, run = contents(folder)
        if run and inside:  # it holds samples, and changes at every start
            log.info("%s is a run, so nothing in it is data.", folder)
            del files.stamps[os.fsencode(folder)]
            files.exists(folder / CHECKPOINTS)
            continue
        names += (inside + name for name in own)
        todo += (f"{inside}{name}/" for name in reversed(subfolders))
    return sorted(names)


class Sidecars:
    """Finds a.txt or a.mp4.txt for a.mp4; failing that, in any letter case."""

    def __init__(self, names: Sequence[str], suffix: str = ".txt") -> None:
        texts = [name for name in names if name.lower().endswith(suffix)]
        self._exact = {name[: -len(suffix)]: name for name in texts}
        self._folded = {stem.lower(): name for stem, name in self._exact.items()}

    def find(self, clip: str) -> str | None:
        stem = clip.rpartition(".")[0]
        exact = self._exact.get(clip) or self._exact.get(stem)
        return exact or self._folded.get(clip.lower()) or self._folded.get(stem.lower())


def read_sidecars(root: Path, names: Sequence[str], files: Files) -> Iterator[Entry]:
    sidecars = Sidecars(names)
    pairs = [(name, sidecars.find(name)) for name in filter(is_media, names)]
    texts = files.each("captions-1", _caption, [f"{root}/{own}" for _, own in pairs if own])
    for name, sidecar in pairs:
        media = Media(f"{root}/{name}")
        if sidecar is None:
            yield Entry(media, name, (), problem=f"no caption: {Path(name).stem}.txt is missing")
        elif isinstance(text := next(texts), str):
            yield Entry(media, name, [text])
        elif isinstance(text, dict) and "guessed" in text:
            files.note_guess(root / sidecar)
            yield Entry(media, name, [text["guessed"]])
        else:
            cause = text if isinstance(text, UserError) else text["problem"]
            yield Entry(media, name, (), problem=f"bad caption: {cause}".rstrip("."))
    next(texts, None)  # ends its progress


def _caption(path: str) -> str | dict[str, str]:
    """Bad or guessed text is returned, and so cached. A disk error is raised, and so retried."""
    guesses: list[Path] = []
    try:
        text = read_text(Path(path), MAX_CAPTION_BYTES, guesses.append)
    except UserError as error:
        if isinstance(error.__context__, OSError):
            raise
        return {"problem": str(error)}
    return {"guessed": text} if guesses else text
