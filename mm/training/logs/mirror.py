"""Copies a run's checkpoints, parents and previews to an fsspec URL, from a thread that training
never waits for. It never deletes anything there, and never writes over another run."""

import hashlib
import logging
import re
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from mm.common.errors import UserError, first_line
from mm.common.files import SCRATCH
from mm.common.outputs import Ledger
from mm.common.runs import (
    BASE_CLIPS,
    CHECKPOINTS,
    CONFIG,
    INDEX,
    MANIFEST,
    METRICS,
    PARENTS,
    VERDICT,
    list_checkpoints,
    step_of,
)
from mm.common.urls import HIDDEN, redact_text, redact_url
from mm.data.changes import CLIP_LISTS

log = logging.getLogger(__name__)

POLL_SECONDS = 5.0
_LONGEST_PAUSE = 300.0
_FIRST_LOOK_SECONDS = 10.0
_SENT = {BASE_CLIPS, CHECKPOINTS, CONFIG, METRICS, INDEX, PARENTS, VERDICT, "previews"}
_PROBE = ".mm-mirror"  # an empty file, which shows that the mirror can be written
# These are the server's answers, and so no outage.
_REFUSALS = (FileNotFoundError, NotADirectoryError, FileExistsError, PermissionError)
_MISTYPED = re.compile(r"[^/\\]{2,}:")  # such as s3:/bucket or user@host:folder, but not a drive


class _Taken(UserError):
    """The mirror holds something other than this run."""


def check_url(url: str) -> None:
    """Check only its form, without connecting: an outage must not stop training."""
    import fsspec

    if HIDDEN in url and redact_url(url) == url:
        raise UserError(
            f"logging.mirror: the run stored {url} without its secret. Give logging.mirror again, "
            "or logging.mirror=null to go on without a mirror."
        )
    if "://" not in url and _MISTYPED.match(url):
        raise UserError(
            f"logging.mirror: {redact_url(url)} is not a URL. Give one such as s3://bucket/run or "
            "sftp://host/run, or a folder's full path."
        )
    try:
        for link in url.split("::"):
            fsspec.get_filesystem_class(fsspec.core.split_protocol(link)[0])
    except (ImportError, ValueError) as error:
        raise UserError(f"logging.mirror: {_cause(error, url)}.") from None


def check_unused(run: Path, url: str) -> None:
    """Refuse a mirror of another run, and for a new run, one that will not take a file.

    After an outage or a timeout, the copying thread checks it later.
    """
    refusals: list[UserError] = []
    is_new = not list_checkpoints(run)

    def look() -> None:
        try:
            remote = _open(run, url)
            if is_new and _PROBE not in remote.names():
                remote.write(_PROBE, b"")
        except _Taken as error:
            refusals.append(error)
        except Exception as error:  # each file system has errors of its own
            if is_new and isinstance(error, _REFUSALS):
                refusals.append(
                    UserError(
                        f"logging.mirror: cannot write to {redact_url(url)}: {_cause(error, url)}. "
                        "Check its name and your rights there. mm does not create buckets."
                    )
                )

    (thread := threading.Thread(target=look, daemon=True)).start()
    thread.join(_FIRST_LOOK_SECONDS)
    if refusals:
        raise refusals[0]


def _cause(error: Exception, url: str) -> str:
    """The secrets go before the text is cut, so that no half of one is left."""
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return first_line(Exception(redact_text(str(text), url))).rstrip(".")


class _Remote:
    """The mirror's files, by their names within the run."""

    def __init__(self, url: str) -> None:
        import fsspec

        self.system: Any
        self.system, self.root = fsspec.url_to_fs(url, use_listings_cache=False)

    def names(self, folder: str = "") -> set[str]:
        with suppress(FileNotFoundError, NotADirectoryError):
            listed = self.system.ls(f"{self.root}/{folder}".removesuffix("/"), detail=False)
            return {Path(name).name for name in listed}
        return set()

    def read(self, name: str) -> bytes | None:
        """It lists first: with rights to one prefix, S3 calls a missing file forbidden."""
        folder, _, file = name.rpartition("/")
        return self.system.cat_file(f"{self.root}/{name}") if file in self.names(folder) else None

    def write(self, name: str, content: bytes | Path) -> None:
        target = f"{self.root}/{name}"
        # An object store's paths start with the bucket, and not at a root. It needs no folders,
        # and makedirs would try to create the bucket.
        if Path(target).root:
            self.system.makedirs(target.rpartition("/")[0], exist_ok=True)
        if isinstance(content, Path):
            self.system.put_file(str(content), target)
        else:
            self.system.pipe_file(target, content)


def _open(run: Path, url: str) -> _Remote:
    """Connect, and check that the mirror's newest checkpoint (or else its config) is ours."""
    remote = _Remote(url)
    if "local" in remote.system.protocol and Path(remote.root).resolve() == run.resolve():
        raise _Taken("logging.mirror is train.output_dir itself. Give another place.")
    if not (there := remote.names() & _SENT):
        return remote
    steps = sorted(map(Path, remote.names(CHECKPOINTS)), key=step_of, reverse=True)
    for name in (*(f"{CHECKPOINTS}/{step}/{MANIFEST}" for step in steps), CONFIG):
        if (content := remote.read(name)) is not None:
            fetched = (run / name).is_file() and (run / name).read_bytes() == content
            if fetched or Ledger(run).has(name, hashlib.sha256(content).hexdigest()):
                return remote
            break
    raise _Taken(
        f"logging.mirror: {redact_url(url)} holds {', '.join(sorted(there))} of another run, or of "
        "a later state of this one. Give each run its own URL, or copy the mirror back to go on "
        "from it."
    )


class Mirror:
    """A context manager. A job that ends with its mirror incomplete has failed."""

    def __init__(self, run: Path, url: str, wait_seconds: float) -> None:
        self.run = run
        self.url = url
        self.wait_seconds = wait_seconds
        self._sent: set[tuple[Path, int]] = set()  # files, with their modification times
        self._state: list[Path] = []  # what there was at the last full pass
        self._closing = threading.Event()
        self._failure: str | None = None  # of the last pass
        self._thread = threading.Thread(target=self._work, name="mm-mirror", daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            self.close()
        except UserError as error:
            if kind is None:
                raise
            log.warning("%s", error)  # the job's own error matters more

    def close(self) -> None:
        self._closing.set()
        self._thread.join(self.wait_seconds)
        failure = self._failure
        if self._thread.is_alive():
            failure = f"It needs more than logging.mirror_wait_seconds={self.wait_seconds:g}."
        if failure:
            raise UserError(
                f"The mirror is incomplete. {failure} Everything is in {self.run}, and the same "
                "command sends the rest."
            )

    def _work(self) -> None:
        pause = POLL_SECONDS
        while True:
            last = self._closing.wait(pause)
            try:
                self._copy(last)
                pause = POLL_SECONDS
                self._failure = None
            except Exception as error:
                failure = f"Cannot reach logging.mirror: {_cause(error, self.url)}."
                if isinstance(error, _Taken):
                    failure = str(error)
                if not (self._failure or last):
                    log.warning("%s Training goes on.", failure)
                pause = min(2 * pause, _LONGEST_PAUSE)
                self._failure = failure
            if last:
                return

    def _copy(self, last: bool) -> None:
        checkpoints = list_checkpoints(self.run)[::-1]
        if not (checkpoints or (self.run / CONFIG).exists()):
            return  # nothing would say whose the mirror is
        # Parents go first, since a checkpoint is of no use without them.
        folders = [*_finished(self.run / PARENTS), *checkpoints]
        small = [*sorted(self.run.glob("previews/step-*")), *(self.run / INDEX).glob(CLIP_LISTS)]
        state = [*small, *folders]
        if state == self._state and not last:
            return
        remote = _open(self.run, self.url)
        self._put_growing(remote, CONFIG)  # first, since it says whose the rest is
        for path in self.run.glob(BASE_CLIPS):  # A checkpoint resumes exactly only with these.
            self._put(remote, path)
        for folder in filter(Path.is_dir, folders):
            try:
                self._copy_folder(remote, folder)
            except OSError:
                if folder.exists():  # otherwise it was pruned meanwhile
                    raise
        for path in small:
            self._put(remote, path)
        self._put_growing(remote, VERDICT)
        self._put_growing(remote, METRICS)
        self._state = state

    def _put_growing(self, remote: _Remote, name: str) -> None:
        if (path := self.run / name).exists():  # read at once, since it may be changing
            remote.write(name, path.read_bytes())

    def _copy_folder(self, remote: _Remote, folder: Path) -> None:
        """The file that describes the others goes last, so a folder that has it is whole."""
        files = [path for path in _finished(folder) if path.is_file()]
        names = {path.name for path in files}
        index = folder / (MANIFEST if MANIFEST in names else CONFIG)
        if index.name in names:
            if (mark := (index, index.stat().st_mtime_ns)) in self._sent:
                return
            if remote.read(self._name(index)) == index.read_bytes():  # an earlier job sent it
                self._sent.add(mark)
                return
        for path in sorted(files, key=lambda path: path == index):
            self._put(remote, path)

    def _put(self, remote: _Remote, path: Path) -> None:
        if (mark := (path, path.stat().st_mtime_ns)) not in self._sent:
            remote.write(self._name(path), path)
            self._sent.add(mark)

    def _name(self, path: Path) -> str:
        return path.relative_to(self.run).as_posix()


def _finished(folder: Path) -> list[Path]:
    """What a folder holds, but for what is still being written."""
    return sorted(path for path in folder.glob("*") if not SCRATCH.fullmatch(path.name))
