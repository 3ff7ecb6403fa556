"""FLOPs of models that have no formula."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry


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

    def __init__(self) -> None:
        self._known: dict[str, int] = {}

    def run(self, kind: object, work: Callable[[], None]) -> int:
        if (key := repr(kind)) in self._known:
            work()
        else:
            with _Counter() as counter:
                work()
            self._known[key] = counter.total
        return self._known[key]
