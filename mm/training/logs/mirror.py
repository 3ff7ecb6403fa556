"""Copies a run's previews and checkpoints to an fsspec URL, from a thread that training never
waits for. It never deletes anything there, and never writes over another run."""

import hashlib
import logging
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from mm.common.errors import UserError, first_line
from mm.common.outputs import Ledger
from mm.common.runs import CHECKPOINTS, CONFIG, INDEX, MANIFEST, METRICS, list_checkpoints, step_of
from mm.data.changes import CLIP_LISTS

log = logging.getLogger(__name__)

POLL_SECONDS = 5.0
_LONGEST_PAUSE = 300.0
_FIRST_LOOK_SECONDS = 10.0
_SENT = {CHECKPOINTS, CONFIG, METRICS, INDEX, "previews"}


class _Taken(UserError):
    """The mirror holds something other than this run."""


def check_url(url: str) -> None:
    """Check only the protocol, without connecting: an outage must not stop training."""
    import fsspec

    try:
        fsspec.get_filesystem_class(fsspec.core.split_protocol(url)[0])
    except (ImportError, ValueError) as error:
        raise UserError(f"logging.mirror: {first_line(error)}.") from None


def check_unused(run: Path, url: str) -> None:
    """Refuse a mirror of another run. After a timeout, the copying thread checks it later."""
    taken: list[_Taken] = []

    def look() -> None:
        try:
            _open(run, url)
        except _Taken as error:
            taken.append(error)
        except Exception as error:  # each file system has errors of its own
            log.debug("Cannot reach %s: %s", url, error)

    (thread := threading.Thread(target=look, daemon=True)).start()
    thread.join(_FIRST_LOOK_SECONDS)
    if taken:
        raise taken[0]


def _open(run: Path, url: str) -> tuple[Any, str]:
    """Connect, and check that the mirror's newest checkpoint (or else its config) is ours."""
    import fsspec

    remote, root = fsspec.url_to_fs(url, use_listings_cache=False)
    if "local" in remote.protocol and Path(root).resolve() == run.resolve():
        raise _Taken("logging.mirror is train.output_dir itself. Give another place.")

    def names(folder: str) -> set[str]:
        with suppress(FileNotFoundError):
            return {Path(name).name for name in remote.ls(folder, detail=False)}
        return set()

    if not (there := names(root) & _SENT):
        return remote, root
    steps = sorted(map(Path, names(f"{root}/{CHECKPOINTS}")), key=step_of, reverse=True)
    for name in (*(f"{CHECKPOINTS}/{step}/{MANIFEST}" for step in steps), CONFIG):
        with suppress(FileNotFoundError, NotADirectoryError):
            content, own = remote.cat_file(f"{root}/{name}"), run / name
            fetched = own.is_file() and own.read_bytes() == content
            if fetched or Ledger(run).has(name, hashlib.sha256(content).hexdigest()):
                return remote, root
            break
    raise _Taken(
        f"logging.mirror: {url} holds {', '.join(sorted(there))} of another run, or of a later "
        "state of this one. Give each run its own URL, or copy the mirror back to go on from it."
    )


class Mirror:
    def __init__(self, run: Path, url: str, wait_seconds: float) -> None:
        self.run, self.url, self.wait_seconds = run, url, wait_seconds
        self._sent: set[tuple[Path, int]] = set()  # files, with their modification times
        self._state: list[Path] = []  # what there was at the last full pass
        self._closing, self._complete = threading.Event(), False
        self._thread = threading.Thread(target=self._work, name="mm-mirror", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join(self.wait_seconds)
        if not self._complete:
            log.warning(
                "The mirror is behind. Everything is in %s; the same command catches up.", self.run
            )

    def _work(self) -> None:
        pause = POLL_SECONDS
        while True:
            last = self._closing.wait(pause)
            try:
                self._copy(last)
                pause, self._complete = POLL_SECONDS, last
            except _Taken as error:
                log.warning("%s Nothing is copied, and training goes on.", error)
                return
            except Exception as error:
                if pause == POLL_SECONDS:
                    cause = first_line(error)
                    log.warning("Cannot reach logging.mirror: %s. Training goes on.", cause)
                pause = min(2 * pause, _LONGEST_PAUSE)
            if last:
                return

    def _copy(self, last: bool) -> None:
        folders, small = list_checkpoints(self.run)[::-1], sorted(self.run.glob("previews/step-*"))
        small += (self.run / INDEX).glob(CLIP_LISTS)
        state = [*small, *folders]
        if state == self._state and not last:
            return
        remote, root = _open(self.run, self.url)
        self._put_growing(remote, root, CONFIG)  # first, since it says whose the rest is
        for folder in folders:
            try:
                self._copy_checkpoint(remote, root, folder)
            except OSError:
                if folder.exists():  # otherwise it was pruned meanwhile
                    raise
        for path in small:
            self._put(remote, root, path)
        self._put_growing(remote, root, METRICS)
        self._state = state

    def _put_growing(self, remote: Any, root: str, name: str) -> None:
        if (path := self.run / name).exists():  # read at once, since it may be changing
            remote.makedirs(root, exist_ok=True)
            remote.pipe_file(f"{root}/{name}", path.read_bytes())

    def _copy_checkpoint(self, remote: Any, root: str, folder: Path) -> None:
        """The manifest goes last, so a checkpoint that has one is whole."""
        manifest = folder / MANIFEST
        if (mark := (manifest, manifest.stat().st_mtime_ns)) in self._sent:
            return
        with suppress(FileNotFoundError):  # an earlier job may have sent it
            sent = remote.cat_file(f"{root}/{CHECKPOINTS}/{folder.name}/{MANIFEST}")
            if sent == manifest.read_bytes():
                self._sent.add(mark)
                return
        files = filter(Path.is_file, folder.iterdir())
        for path in sorted(files, key=lambda path: path == manifest):
            self._put(remote, root, path)

    def _put(self, remote: Any, root: str, path: Path) -> None:
        if (mark := (path, path.stat().st_mtime_ns)) not in self._sent:
            target = f"{root}/{path.relative_to(self.run).as_posix()}"
            remote.makedirs(target.rpartition("/")[0], exist_ok=True)
            remote.put_file(str(path), target)
            self._sent.add(mark)
