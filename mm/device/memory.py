"""How much memory a job can count on."""

from contextlib import suppress
from pathlib import Path

import psutil

USABLE = 0.9  # of any budget: kernels' workspaces and fragmentation take the rest
_PROCESS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By the controller's name in cgroup v2 and v1: the limit's file, and what cannot be reclaimed.
_CONTROLS = {
    "": ("memory.max", ("anon", "shmem")),
    "memory": ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


def whole_host_memory() -> int:
    """In bytes, with swap."""
    return int(psutil.virtual_memory().total + psutil.swap_memory().total)


def free_host_memory() -> int:
    """In bytes. Containers and Slurm limit a job to less than the machine has."""
    free = [psutil.virtual_memory().available]
    for line in _PROCESS.read_text().splitlines() if _PROCESS.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller not in _CONTROLS:
            continue
        limit, held = _CONTROLS[controller]
        place = Path(group.lstrip("/"))
        for folder in (_GROUPS / controller / level for level in (place, *place.parents)):
            with suppress(OSError, ValueError):  # this level has no limit
                use = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                used = sum(int(use.get(kind, 0)) for kind in held)
                free.append(int((folder / limit).read_text()) - used)
    return min(free)
