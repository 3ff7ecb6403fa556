"""Saving in the background. A checkpoint gets its name only when all of it is on the disk."""

import logging
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from mm.checkpoint.retention import prune
from mm.common.errors import CannotWrite, UserError, first_line
from mm.common.files import checksum, rename, scratch_in, sync
from mm.common.outputs import Ledger, remove_folder
from mm.common.runs import CHECKPOINT_FILES, CHECKPOINTS, MANIFEST, folder_name, list_checkpoints
from mm.config.schema import CheckpointConfig
from mm.device.cpu import HOST
from mm.device.launch import local_size
from mm.device.memory import USABLE, free_host_memory
from mm.distributed.world import World
from mm.weights import tensors
from mm.weights.checkpoint import Manifest, trust, write_manifest
from mm.weights.shards import Shard

log = logging.getLogger(__name__)


class Saver:
    def __init__(self, run: Path, config: CheckpointConfig, world: World) -> None:
        self.run = run
        self.root = run / CHECKPOINTS
        self.config = config
        # A group of its own, so that the thread's messages do not mix with training's.
        self._world = world.with_own_group("saver")
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="mm-saver")
        self._pending: Future[None] | None = None
        self._pruning: Future[None] | None = None
        self._unproven: Manifest | None = None  # the last save, until a finite step follows it

    def save(self, shards: Mapping[str, Shard], manifest: Manifest, *, final: bool) -> None:
        """Collective. Training goes on once the state is copied to the host. Without room for
        that, and at the end, it waits while the state is written a file at a time."""
        self.wait()
        self._unproven = manifest
        if final or not self._in_background(shards):
            self._write(shards, manifest)
        else:
            copies = {name: s.like(s.local.to(HOST, copy=True)) for name, s in shards.items()}
            self._pending = self._thread.submit(self._write_and_free, copies, manifest)

    def note_finite(self, step: int) -> None:
        """A finite step proves the last checkpoint's weights usable, so older ones can go."""
        saved, self._unproven = self._unproven, None
        if saved and self._world.is_main:
            self._pruning = self._thread.submit(prune, self.run, self.config, saved.held_out, step)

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
        for future in filter(None, (self._pruning, pending)):
            future.result()

    @property
    def failed(self) -> bool:
        return bool(self._pending and self._pending.done() and self._pending.exception())

    def _write(self, shards: Mapping[str, Shard], manifest: Manifest) -> None:
        world = self._world
        folder = self.root / folder_name(manifest.step)
        scratch = world.broadcast(scratch_in(self.root))

        def checksums() -> dict[str, tuple[int, int]]:
            mine = [*scratch.glob(f"__{world.rank}_*"), *scratch.glob(".metadata")]
            return {path.name: checksum(path) for path in mine}

        def publish(files: dict[str, tuple[int, int]]) -> None:
            write_manifest(scratch, manifest.model_copy(update={"files": files}))
            sync(scratch)
            rename(scratch, folder)
            sync(self.root)
            trust(folder)
            Ledger(self.run).adopt(folder / MANIFEST)  # so that a mirror of it is known as ours

        try:
            tensors.write(scratch, shards, world)
            files = {name: v for share in world.everywhere(checksums) for name, v in share.items()}
            world.on_main(lambda: publish(files))
        except (OSError, UserError) as error:
            if world.is_main and scratch.is_dir():
                remove_folder(scratch, CHECKPOINT_FILES)
            cause = error.cause if isinstance(error, CannotWrite) else first_line(error)
            earlier = list_checkpoints(self.run)
            kept = f"{earlier[-1]} is intact" if earlier else "There is no earlier checkpoint"
            raise UserError(
                f"Cannot save {folder}: {cause.rstrip('.')}. {kept}. "
                "Free some space or mend the disk, then run the same command again."
            ) from None
        if world.is_main:
            ended_well = manifest.last_finite == manifest.config["train"]["steps"]
            last_finite = None if ended_well else manifest.last_finite
            prune(self.run, self.config, manifest.held_out, last_finite)
