"""FLOPs of models that have no formula."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from mm.job import Job
from mm.parallel.network import Totals


class _Counter(TorchDispatchMode):
    """Unlike torch's own counter, it runs every operator as it is, so no result changes."""

    total = 0

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = operator(*args, **(kwargs or {}))
        if formula := flop_registry.get(getattr(operator, "_overloadpacket", None)):
            self.total += formula(*args, **(kwargs or {}), out_val=result)
        return result


class FlopMeter:
    """Counting slows a step down, so each kind of step is counted once."""

    def __init__(self, job: Job) -> None:
        self._groups = job.mesh.layout.dp_size
        self._known: dict[str, int] = {}

    def run(self, kind: object, work: Callable[[], Totals]) -> tuple[Totals, int]:
        """The result, and the whole job's FLOPs."""
        if (key := repr(kind)) in self._known:
            return work(), self._known[key]
        # Uncompiled, so that the counter sees each operator.
        with _Counter() as counter, torch.compiler.set_stance("force_eager"):
            return work(), self._known.setdefault(key, counter.total * self._groups)
