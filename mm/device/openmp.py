"""Making torch's threads on the host sleep between operators while other programs need the cores.

GNU's OpenMP spins for milliseconds before a thread sleeps. On an idle machine that is the fastest.
Beside a busy program, the spinning thread holds up the very thread that it waits for.

The runtime reads its wait policy only once. But it spins just 100 times while it has more threads
than cores, so a team of idle threads switches the spinning off for as long as it exists. The number
of working threads stays the same, and so do the results.
"""

import ctypes
import os
import sys
import time
from collections.abc import Callable
from functools import cache
from threading import Thread
from typing import Any

import psutil
import torch

WAIT_VARIABLES = ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT")
_LOOK_SECONDS = 0.5
_TOLERATED_CORES = 0.3  # that other programs may take from torch's threads


@cache
def share_cores() -> None:
    """Watches the load from now on, unless the user has chosen how threads wait."""
    chosen = any(name in os.environ for name in WAIT_VARIABLES)
    if not chosen and torch.get_num_threads() > 1 and _gnu_runtime():
        Thread(target=_watch, args=[torch.get_num_threads()], name="mm-load", daemon=True).start()


def _gnu_runtime() -> Any:
    """torch's libraries, if their OpenMP is GNU's. LLVM's and Intel's have its functions too."""
    if sys.platform != "linux":
        return None
    libraries = ctypes.CDLL(torch._C.__file__)
    is_gnu = hasattr(libraries, "GOMP_parallel") and not hasattr(libraries, "kmp_set_blocktime")
    return libraries if is_gnu else None


def _watch(threads: int) -> None:
    def wait_for_room() -> None:
        while _is_crowded(threads):
            pass

    while True:
        if _is_crowded(threads):
            _without_spinning(threads, wait_for_room)


def _is_crowded(threads: int) -> bool:
    """Looks for a moment at how much of this process's cores the other processes use."""
    cores = psutil.Process().cpu_affinity()
    began, worked = time.monotonic(), time.process_time()
    percents = psutil.cpu_percent(_LOOK_SECONDS, percpu=True)
    own = (time.process_time() - worked) / (time.monotonic() - began)
    used = sum(percent for core, percent in enumerate(percents) if core in cores) / 100
    return used - own > max(0, len(cores) - threads) + _TOLERATED_CORES


def _without_spinning(threads: int, wait: Callable[[], None]) -> None:
    """A team lasts until the thread that started it ends."""

    def keep_idle_team() -> None:
        # Together with torch's own, that is at least one thread more than there are cores.
        size = max(0, (os.cpu_count() or 1) - threads) + 2
        nothing = ctypes.CDLL(None).getpid
        _gnu_runtime().GOMP_parallel(nothing, None, size, 0)
        wait()

    (thread := Thread(target=keep_idle_team, name="mm-idle-team", daemon=True)).start()
    thread.join()
