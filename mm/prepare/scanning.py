"""Analysing many files at once, on every rank's cores."""

import os
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from pathlib import Path
from threading import Event

import cv2

from mm.common.errors import first_line
from mm.common.files import MIB
from mm.common.progress import Progress
from mm.device.launch import local_size
from mm.distributed.world import World
from mm.media.base import ClipError
from mm.prepare.analysis import Analysis, Settings, analyse
from mm.prepare.options import Options
from mm.prepare.selection import Fit
from mm.prepare.sources import Source

_MOST_AT_ONCE = 16  # files. Each decoder has threads of its own


def _size(source: Source) -> int:
    return os.path.getsize(source.media.path) if os.path.isfile(source.media.path) else 1  # noqa: PTH113, PTH202


def scan(
    sources: Sequence[Source],
    work: Path,
    fit: Fit,
    options: Options,
    world: World,
    progress: Progress,
) -> list[tuple[Source, Analysis | str]]:
    """Collective. Each source's analysis, or why it has none."""
    settings = Settings(options.cut_ratio, options.cut_contrast, options.bar_level)
    sizes = world.on_main(lambda: list(map(_size, sources)))
    # The largest first, so that all ranks and threads end at about the same time.
    mine = sorted(range(len(sources)), key=lambda index: -sizes[index])[world.rank :: world.size]
    done, stop, total = dict.fromkeys(mine, 0.0), Event(), sum(sizes) // MIB + 1
    cv2.setNumThreads(0)  # its pictures are too small to share out

    def scan_file(index: int) -> Analysis | str:
        def report(share: float) -> None:
            if stop.is_set():
                raise CancelledError
            done[index] = share * sizes[index]

        source = sources[index]
        try:
            report(0)
            return source.problem or analyse(
                source.media, work / source.key, settings, fit.length, report
            )
        except ClipError as error:
            return error.reason
        except OSError as error:
            return first_line(error)
        finally:
            done[index] = sizes[index]

    def share() -> dict[int, Analysis | str]:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        with ThreadPoolExecutor(min(max(1, (cores or 1) // local_size()), _MOST_AT_ONCE)) as pool:
            try:
                futures = [pool.submit(scan_file, index) for index in mine]
                my_bytes = sum(sizes[index] for index in mine) or 1
                while waiting := wait(futures, 0.5, FIRST_EXCEPTION).not_done:
                    for future in set(futures) - waiting:
                        future.result()
                    progress(
                        "scan (MiB)",
                        min(int(sum(done.values()) / my_bytes * total), total - 1),
                        total,
                    )
                return {index: f.result() for index, f in zip(mine, futures, strict=True)}
            finally:
                stop.set()

    found = {
        index: result for results in world.everywhere(share) for index, result in results.items()
    }
    progress("scan (MiB)", total, total)
    return [(source, found[index]) for index, source in enumerate(sources)]
