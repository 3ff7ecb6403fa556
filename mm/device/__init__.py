"""The only code that names a kind of device. Everything else asks `current()`."""

import gc
import logging

from mm.common.errors import UserError
from mm.device.base import DTYPES, Device
from mm.device.cpu import Cpu
from mm.device.cuda import Cuda
from mm.device.npu import Npu

__all__ = ["DTYPES", "Device", "current", "free_unused", "planned_kind", "select", "use"]

log = logging.getLogger(__name__)

_KINDS: dict[str, type[Device]] = {"npu": Npu, "cuda": Cuda, "cpu": Cpu}  # in order of preference
_current: Device = Cpu()


def select(name: str = "auto") -> Device:
    """Make a device the one that this process computes on."""
    if name == "auto":
        name = next(name for name, kind in _KINDS.items() if kind.available())
        if name == Cpu.type and (cause := Cpu.unused_gpu()):
            log.warning("The device is the CPU, since %s.", cause)
    elif not _KINDS[name].available():
        raise UserError(f"train.device={name}, but {_KINDS[name].missing}. Use train.device=cpu.")
    return use(_KINDS[name]())


def planned_kind(name: str) -> type[Device]:
    """For a plan, which is often made on another machine: `auto` stands for a GPU."""
    return _KINDS[Cuda.type if name == "auto" else name]


def use(device: Device) -> Device:
    global _current
    _current = device
    return device


def free_unused() -> None:
    """Also what only a reference cycle keeps alive, as it does most modules."""
    gc.collect()
    _current.release_memory()


def current() -> Device:
    return _current
