"""The FLOPs of a recipe whose model is not a predictor, counted as a step runs."""

from collections.abc import Callable

import torch

from mm.device.meta import FlopCounter
from mm.job import Job
from mm.parallel.network import Totals


class FlopMeter:
    """Counting slows a step down, so each kind of step is counted once."""

    def __init__(self, job: Job) -> None:
        self._groups = job.mesh.layout.dp_size
        self._known: dict[str, int] = {}

    def run(self, kind: object, work: Callable[[], Totals]) -> tuple[Totals, int]:
        """The result, and the whole job's FLOPs."""
        if (key := repr(kind)) in self._known:
            return work(), self._known[key]
        # It runs uncompiled, so that the counter sees each operator.
        with FlopCounter() as counter, torch.compiler.set_stance("force_eager"):
            return work(), self._known.setdefault(key, counter.total * self._groups)
