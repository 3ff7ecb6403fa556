"""Process groups, each made once.

A group holds threads or device buffers until the process ends, so jobs that follow each other in
one process share them.
"""

from collections.abc import Sequence
from datetime import timedelta
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from mm.device import current

# By default group, since destroying that one ends all the others.
_made: WeakKeyDictionary[object, dict[object, dist.ProcessGroup]] = WeakKeyDictionary()


def my_group(
    purpose: str, members: Sequence[Sequence[int]], timeout: timedelta, backend: str | None = None
) -> dist.ProcessGroup:
    """Collective: of these groups, the one with this rank. Each purpose gets its own channel."""
    alone = all(len(ranks) == 1 for ranks in members)
    key = ("" if alone else purpose, tuple(map(tuple, members)), timeout, backend)
    groups = _made.setdefault(dist.group.WORLD, {})
    if key not in groups:
        groups[key] = dist.new_subgroups_by_enumeration(members, timeout, backend)[0]
    return groups[key]


def take_buffers(group: dist.ProcessGroup | None, pairwise: bool = False) -> None:
    """Collective. An accelerator's group allocates outside torch when it is first used, so a memory
    budget is only right after that."""
    here, size = current(), dist.get_world_size(group)
    if not here.accelerator or size == 1:
        return
    values = torch.zeros(size, device=here.torch_device)
    dist.all_reduce(values, group=group)
    if pairwise:
        dist.all_to_all_single(torch.empty_like(values), values, group=group)
    here.synchronize()


def disconnect() -> None:
    _made.clear()
    dist.destroy_process_group()
