"""Running a model on tensors that have shapes and no values, and counting its FLOPs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mm import device
from mm.device.base import Device
from mm.device.cpu import Cpu


class AnyDevice(Cpu):
    """The CPU without its own attention, which depends on this machine's threads."""

    attention = Device.attention


class Meta(AnyDevice):
    """Whatever a model uploads loses its values."""

    torch_device = torch.device("meta")


@contextmanager
def standing_in(stand_in: Device) -> Iterator[None]:
    """Makes that device the current one, for all threads."""
    real = device.current()
    device.use(stand_in)
    try:
        yield
    finally:
        device.use(real)


class FlopCounter(TorchDispatchMode):
    """Adds up the FLOPs of matrix products, convolutions and attention by torch's formulas.

    Unlike torch's own counter, it runs every operator as it is, so no result changes.
    """

    def __init__(self) -> None:
        from torch.utils.flop_counter import flop_registry  # It imports Triton, which is slow.

        super().__init__()
        self._formulas = flop_registry
        self.total = 0

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = operator(*args, **(kwargs or {}))
        if formula := self._formulas.get(getattr(operator, "_overloadpacket", None)):
            self.total += formula(*args, **(kwargs or {}), out_val=result)
        return result
