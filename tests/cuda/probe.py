"""Training on CUDA, with what the job asked of the card in each step."""

import logging
import re
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch._dynamo.utils import counters

import mm
from mm import device
from mm.common.files import GIB
from mm.nn.layers import forget_tables
from tests.cuda import null_driver

CUDA = "train.device=cuda"
EAGER = "train.compile=false"


class Counts(NamedTuple):
    """Only the null driver counts all but `compiled`."""

    compiled: int  # graphs
    launches: int = 0
    syncs: int = 0
    captures: int = 0
    replays: int = 0

    @classmethod
    def so_far(cls):
        seen = map(null_driver.count, cls._fields[1:]) if null_driver.is_active() else ()
        return cls(counters["stats"]["unique_graphs"], *seen)

    def since(self, earlier):
        return Counts(*(now - then for now, then in zip(self, earlier, strict=True)))


class Trained(NamedTuple):
    steps: list[Counts]
    plans: list[str]  # There are several if the first step ran out of memory.
    allocated_gib: float  # The most that tensors held.
    reserved_gib: float  # The most that the allocator held, holes included.

    @property
    def planned_gib(self):
        return float(re.search(r"about (\S+)", self.plans[-1])[1])


@contextmanager
def messages():
    """What mm logs inside, as a list that grows."""
    said, logger, handler = [], logging.getLogger("mm"), logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield said
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def start_afresh():
    """Leave the card and the compiler as a new process would find them."""
    device.select("cuda")
    torch.compiler.reset()
    forget_tables()
    device.free_unused()
    torch.cuda.reset_peak_memory_stats()


def train(*settings):
    start_afresh()
    marks = {}

    def progress(task, done, total, note=""):
        if task == "train":
            marks[done] = Counts.so_far()

    with messages() as said:
        mm.train(*settings, CUDA, progress=progress)
    steps = [marks[step].since(marks[step - 1]) for step in sorted(marks)[1:]]
    plans = [line for line in said if line.startswith("Memory: about")]
    peaks = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    return Trained(steps, plans, *(peak / GIB for peak in peaks))
