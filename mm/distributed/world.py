"""The processes of one job, and the small host-side messages between them."""

import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from mm.common.errors import UserError, from_system
from mm.device.base import Device
from mm.distributed.groups import disconnect, my_group

T = TypeVar("T")

# Ranks wait here while one of them hashes weights or scans a dataset. A dead peer closes its
# socket, which ends the wait at once.
_HOST_TIMEOUT = timedelta(hours=6)


@dataclass(frozen=True)
class World:
    """The default is a job of one process."""

    rank: int = 0
    size: int = 1
    group: dist.ProcessGroup | None = None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self.group)
        return values

    def broadcast(self, value: T) -> T:
        """The main rank's value, on every rank."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, src=0, group=self.group)
        return values[0]

    def collect(self, values: list[T]) -> list[T]:
        """Every rank's values, on the main rank only: for what is too large to send to all."""
        if self.size == 1:
            return values
        shares: list[Any] = [[]] * self.size
        dist.gather_object(values, shares if self.is_main else None, dst=0, group=self.group)
        return [value for share in shares for value in share]

    def largest(self, values: Sequence[int]) -> list[int]:
        """Each value's maximum over the ranks. Cheap enough for every step."""
        if self.size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.int64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self.group)
        return tensor.tolist()

    def smallest(self, limit: float | None) -> float | None:
        """The tightest of the ranks' limits. None is no limit."""
        return min(filter(None, self.gather(limit)), default=None)

    def everywhere(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. A mistake or a disk's failure on any rank is raised on all."""
        outcome: T | UserError
        try:
            outcome = work()
        except UserError as error:
            outcome = error
        except OSError as error:
            outcome = from_system(error)
        results = []
        for gathered in self.gather(outcome):
            if isinstance(gathered, UserError):
                raise gathered
            results.append(gathered)
        return results

    def on_main(self, work: Callable[[], T]) -> T:
        """Run on the main rank, and share the result or the mistake."""
        results: list[Any] = self.everywhere(lambda: work() if self.is_main else None)
        return results[0]

    def with_own_group(self, purpose: str) -> "World":
        """The same ranks on a channel of their own, for a background thread."""
        if self.size == 1:
            return self
        everyone = [list(range(self.size))]
        return World(self.rank, self.size, my_group(purpose, everyone, _HOST_TIMEOUT, "gloo"))


def lost_a_rank(error: Exception) -> bool:
    """Whether a peer process died. Gloo, which every step uses, says so only in its message."""
    return bool(re.search(r"gloo.*(Connection (closed|reset) by peer|Broken pipe)", str(error)))


@contextmanager
def connect(device: Device, timeout_seconds: float = 1800) -> Iterator[World]:
    """Join the processes that torchrun started, or the group that the caller already made."""
    launched = {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= set(os.environ)
    if launched and sys.platform == "win32":
        if int(os.environ["WORLD_SIZE"]) > 1:
            raise UserError(
                "On Windows a job is one process on one card, since torch has no NCCL there. Start "
                "it without torchrun, or use several cards from Linux or WSL 2."
            )
        launched = False
    starts_group = launched and not dist.is_initialized()
    if starts_group:
        dist.init_process_group(device.backend, timeout=timedelta(seconds=timeout_seconds))
    if not dist.is_initialized():
        yield World()
        return
    yield World(dist.get_rank(), dist.get_world_size()).with_own_group("host")
    # Not after an error: peers may be inside a collective, and tearing down could wait for them.
    if starts_group:
        disconnect()
