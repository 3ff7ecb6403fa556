"""Saving in the background. A checkpoint gets its name only when all of it is on the disk."""

import logging
import shutil
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from mm.checkpoint import tensors
from mm.checkpoint.format import Manifest, checksum
from mm.checkpoint.retention import prune
from mm.common.errors import UserError, first_line
from mm.common.files import sync, write_json
from mm.common.runs import CHECKPOINTS, MANIFEST, folder_name, list_checkpoints
from mm.config.schema import CheckpointConfig
from mm.device.cpu import HOST
from mm.device.memory import USABLE, free_host_memory
from mm.device.world import World, local_size
from mm.models.shards import Shard

log = logging.getLogger(__name__)
T = TypeVar("T")


class Saver:
    def __init__(self, run: Path, config: CheckpointConfig, world: World) -> None:
        self.run, self.root, self.config = run, run / CHECKPOINTS, config
        self._world = world.twin("saver")  # the thread's messages must not mix with training's
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="mm-saver")
        self._pending: Future[None] | None = None

    def save(self, shards: Mapping[str, Shard], manifest: Manifest, *, final: bool) -> None:
        """Collective. Training goes on once the state is copied to the host. Without room for
        that, and at the end, it waits while the state is written a file at a time."""
        self.wait()
        if final or not self._in_background(shards):
            self._write(shards, manifest)
        else:
            copies = {name: s.like(s.local.to(HOST, copy=True)) for name, s in shards.items()}
            self._pending = self._thread.submit(self._write_and_free, copies, manifest)

    def _in_background(self, shards: Mapping[str, Shard]) -> bool:
        if self.config.background is not None:
            return self.config.background
        copies = local_size() * sum(shard.local.nbytes for shard in shards.values())
        # Every rank looks before any of them copies.
        (short,) = self._world.largest([copies > USABLE * free_host_memory()])
        if short:
            log.info("The host has no room for a copy of the state, so training waits to save.")
        return not short

    def _write_and_free(self, copies: dict[str, Shard], manifest: Manifest) -> None:
        try:
            self._write(copies, manifest)
        finally:
            copies.clear()  # torch's planner would keep them, in a reference cycle

    def wait(self) -> None:
        """Finish the save in flight, and raise its error if it failed."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    @property
    def failed(self) -> bool:
        return bool(self._pending and self._pending.done() and self._pending.exception())

    def _write(self, shards: Mapping[str, Shard], manifest: Manifest) -> None:
        world, name = self._world, folder_name(manifest.step)
        scratch = self.root / f".{name}.partial"

        def checksums() -> dict[str, tuple[int, int]]:
            mine = [*scratch.glob(f"__{world.rank}_*"), *scratch.glob(".metadata")]
            return {path.name: checksum(path) for path in mine}

        def publish(files: dict[str, tuple[int, int]]) -> None:
            write_json(scratch / MANIFEST, manifest.model_dump(mode="json") | {"files": files})
            sync(scratch)
            scratch.rename(self.root / name)
            sync(self.root)

        try:
            tensors.write(scratch, shards, world)
            found = world.everywhere(lambda: _as_user_error(checksums))
            files = {name: value for share in found for name, value in share.items()}
            world.on_main(lambda: _as_user_error(lambda: publish(files)))
        except (OSError, UserError) as error:
            shutil.rmtree(scratch, ignore_errors=True)
            earlier = list_checkpoints(self.run)
            kept = f"{earlier[-1]} is intact" if earlier else "There is no earlier checkpoint"
            raise UserError(
                f"Cannot save {self.root / name}: {first_line(error)}. {kept}. "
                "Free some space or mend the disk, then run the same command again."
            ) from None
        if world.is_main:
            prune(self.run, self.config, manifest.held_out)


def _as_user_error(work: Callable[[], T]) -> T:
    """So that a disk error on one rank reaches the others."""
    try:
        return work()
    except OSError as error:
        raise UserError(first_line(error)) from None


def tidy(run: Path, step: int) -> None:
    """Before training on from `step`: drop unfinished saves, and set damaged later ones aside."""
    for scratch in (run / CHECKPOINTS).glob(".*.partial"):
        shutil.rmtree(scratch, ignore_errors=True)
    for folder in list_checkpoints(run):
        if int(folder.name.removeprefix("step-")) > step:
            aside = folder.rename(folder.with_name(f"damaged-{folder.name}-{uuid.uuid4().hex[:6]}"))
            log.warning("Moved the damaged checkpoint to %s.", aside)
