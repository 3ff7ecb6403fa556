"""The one rule for what may be replaced or deleted, and the only code that deletes.

mm may replace a file that it wrote, or one that the user names as the output and that is not an
input. It knows its own files by their digest in a ledger, or by a name and format only it uses.
"""

import os
import re
import shutil
import signal
import sys
import threading
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path

from filelock import FileLock

from mm.common.errors import CannotWrite, UserError, first_line
from mm.common.files import (
    SCRATCH,
    WRITE_ERRORS,
    make_folder,
    rename,
    replacing,
    scratch_in,
    usual_mode,
)
from mm.common.memo import digest_of, sha256
from mm.common.paths import cache_folder

LEDGER = ".mm-written"
_LEDGER_START = re.compile(rb"(\n[0-9a-f]*)*")
_UNFINISHED = re.compile(r"mm-unfinished-[0-9a-f]{32}")
_LOCK, _CONTENT = "lock", "content"  # in such a folder


def not_ours(path: Path, key: str) -> UserError:
    return UserError(
        f"{key}: mm cannot tell that it wrote {path}, so it will not replace it. Move it away, or "
        "choose another folder."
    )


def check_named(output: Path, inputs: Iterable[str | Path | None], key: str) -> None:
    """The user named this file, so it may be replaced unless the command reads it."""
    for path in filter(None, inputs) if output.exists() else ():
        with suppress(OSError):
            if output.samefile(path):
                raise UserError(f"{key}: {output} is also an input. Choose another name.")


class Ledger:
    """An append-only record of the files mm wrote in a folder. If lost, mm overwrites less."""

    def __init__(self, folder: Path, key: str = "train.output_dir") -> None:
        self.folder, self.key, self._path = folder, key, folder / LEDGER

    @classmethod
    def outside(cls, folder: Path, key: str) -> "Ledger":
        """A ledger kept in the user's cache, so that their own folder gets no extra file."""
        ledger = cls(folder, key)
        ledger._path = cache_folder() / "written" / digest_of(str(folder.resolve()))
        return ledger

    def add(self, *fact: str) -> None:
        # If this fails, the file is whole all the same, and will count as the user's.
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab+") as file:
                file.seek(0)
                if _LEDGER_START.fullmatch(file.read(65)):  # never append to someone else's file
                    file.write(f"\n{digest_of(*fact)}".encode())

    def has(self, *fact: str) -> bool:
        return self._path.is_file() and digest_of(*fact).encode() in self._path.read_bytes()

    def _name(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

    def adopt(self, path: Path) -> None:
        self.add(self._name(path), sha256(str(path)))

    def wrote(self, path: Path) -> bool:
        plain = path.is_file() and not path.is_symlink()
        return plain and self.has(self._name(path), sha256(str(path)))

    def may_write(self, path: Path) -> bool:
        return not os.path.lexists(path) or self.wrote(path)

    def check(self, *paths: Path) -> None:
        for path in paths:
            if not self.may_write(path):
                raise not_ours(path, self.key)

    def place_for(self, path: Path) -> Path:
        """`path`, or a numbered name if it is taken. For side outputs that must not stop a job."""
        return next(filter(self.may_write, _numbered(path)))

    @contextmanager
    def replacing(self, path: Path) -> Iterator[Path]:
        """Write atomically. The digest is recorded first, so a kill leaves no unknown file."""
        make_folder(path.parent, self.key)
        with replacing(path) as scratch:
            yield scratch
            self.check(path)
            self.add(self._name(path), sha256(str(scratch)))


def _numbered(path: Path) -> Iterator[Path]:
    stem, dot, suffixes = path.name.partition(".")
    return chain([path], (path.with_name(f"{stem}-{n}{dot}{suffixes}") for n in count(2)))


def unused(path: Path) -> Path:
    return next(name for name in _numbered(path) if not os.path.lexists(name))


def move_aside(path: Path) -> None:
    """Rename a damaged file of mm's. It is not deleted, in case it is the user's after all."""
    with suppress(FileNotFoundError):
        path.rename(unused(path.with_name(f"damaged-{path.name}")))


def remove_files(paths: Iterable[Path]) -> None:
    """Only for files that the caller has just written, or whose names only mm uses."""
    for path in paths:
        with suppress(OSError):
            path.unlink()


def remove_folder(folder: Path, written: re.Pattern[str]) -> None:
    """Delete the files whose names match `written`, and the folder if that empties it."""
    if folder.is_symlink():  # the user has moved it elsewhere, and so keeps it
        return
    names = [path.name for path in folder.iterdir()]
    if all(map(written.fullmatch, names)):  # a kill must not leave half of it under its real name
        rename(folder, scratch := scratch_in(folder.parent))
        folder = scratch
    remove_files(folder / name for name in names if written.fullmatch(name))
    with suppress(OSError):
        folder.rmdir()


def remove_scratch(folder: Path) -> None:
    """Delete the partial files of killed jobs. No job may be writing in the folder."""
    for path in folder.glob(".*.partial"):
        if SCRATCH.fullmatch(path.name):
            _discard(path)


def _discard(scratch: Path) -> None:
    remove_files([scratch])
    shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def scratch_folder(parent: Path, key: str) -> Iterator[Path]:
    make_folder(scratch := scratch_in(parent), key)
    try:
        yield scratch
    finally:
        _discard(scratch)


@contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """These signals unwind the stack as Ctrl-C does, unless something else handles them."""
    names = ("SIGTERM", "SIGHUP", "SIGBREAK")
    numbers = [number for number in signal.Signals if number.name in names]
    numbers = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    if threading.current_thread() is not threading.main_thread():
        numbers = []  # only the main thread may handle signals
    for number in numbers:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def _unfinished_folder(parent: Path, key: str) -> Iterator[Path]:
    """A scratch folder that may grow large. It is not hidden, in case its job is killed."""
    holder = parent / f"mm-unfinished-{uuid.uuid4().hex}"
    with _exiting_on_signals():
        try:
            make_folder(holder, key)
            with FileLock(holder / _LOCK):
                (holder / _CONTENT).mkdir()
                yield holder / _CONTENT
        finally:
            _discard(holder)


def _remove_unfinished(parent: Path) -> None:
    """Delete what killed jobs left. A live one takes its lock before it makes any content."""
    for holder in parent.glob("mm-unfinished-*"):
        with suppress(OSError):  # it is locked, or another user's
            if _UNFINISHED.fullmatch(holder.name) and (holder / _CONTENT).is_dir():
                with FileLock(holder / _LOCK, timeout=0):
                    shutil.rmtree(holder / _CONTENT)
                _discard(holder)


@contextmanager
def _writing(output: Path) -> Iterator[None]:
    """A failure to write names the output, and not the scratch folder."""
    try:
        yield
    except Exception as error:
        # tokenizers raises a bare Exception that ends in the system's error number.
        known = isinstance(error, (CannotWrite, *WRITE_ERRORS))
        if not known and "(os error" not in str(error):
            raise
        cause = error.cause if isinstance(error, CannotWrite) else first_line(error)
        raise CannotWrite(output, cause) from None


@contextmanager
def preparing(file: Path, key: str) -> Iterator[Path]:
    """Yield a scratch folder beside a file that may grow large, from which the block moves it."""
    _remove_unfinished(file.parent)
    with _unfinished_folder(file.parent, key) as scratch, _writing(file):
        yield scratch


@contextmanager
def filling(folder: Path, key: str) -> Iterator[Path]:
    """Yield a scratch folder whose content goes to a new or empty one if the block succeeds.

    A folder that exists stays, with its owner and mode: it may be a mount or the working folder.
    """

    def check() -> None:
        names = (path.name for path in folder.iterdir()) if folder.is_dir() else ()
        others = (name for name in names if not _UNFINISHED.fullmatch(name))
        if folder.is_file() or not all(map(SCRATCH.fullmatch, others)):
            raise UserError(f"{key}: {folder} is not empty. Choose a new folder.")

    check()
    _remove_unfinished(folder.parent)
    _remove_unfinished(folder)
    remove_scratch(folder)
    parent = folder if folder.is_dir() else folder.parent
    with _unfinished_folder(parent, key) as scratch, _writing(folder):
        yield scratch
        mode = usual_mode(scratch)
        for path in filter(Path.is_file, scratch.rglob("*")):
            with suppress(PermissionError):  # not every file system has modes
                path.chmod(mode)
        check()
        if not folder.is_dir():
            rename(scratch, folder)
        for path in sorted(scratch.glob("*"), key=Path.is_file):  # the index goes last
            rename(path, folder / path.name)
