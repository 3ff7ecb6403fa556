"""The hardware that a job is planned for."""

import math
from dataclasses import dataclass, fields

from mm.common.errors import UserError
from mm.common.files import GIB
from mm.device.memory import USABLE

_LATENCY = 20e-6  # of one collective, in seconds


@dataclass(frozen=True)
class Cluster:
    devices: int
    memory_gb: float | None  # of a device; None is no limit
    host_gb: float | None = None  # of a machine
    tflops: float = 400
    node_size: int = 8
    node_bandwidth: float = 200  # GB/s for each device
    network_bandwidth: float = 25
    host_bandwidth: float = 20
    step_gb: float | None = None  # a tighter limit on the step alone, once it has run out

    def __post_init__(self) -> None:
        for field in fields(self):
            if (value := getattr(self, field.name)) is not None and not 0 < value < math.inf:
                raise UserError(f"--{field.name.replace('_', '-')} must be above 0.")

    @property
    def usable(self) -> float:
        """Bytes of a device."""
        return USABLE * (self.memory_gb or math.inf) * GIB

    @property
    def usable_host(self) -> float:
        return USABLE * (self.host_gb or math.inf) * GIB

    @property
    def local_devices(self) -> int:
        return min(self.devices, self.node_size)

    def seconds(self, size: float, ranks: int, stride: int) -> float:
        """For a ring of `ranks`, `stride` apart, to pass around a tensor of `size` bytes."""
        if ranks == 1:
            return 0.0
        local = ranks * stride <= self.node_size
        bandwidth = self.node_bandwidth if local else self.network_bandwidth
        return _LATENCY * math.log2(ranks) + size * (ranks - 1) / ranks / (bandwidth * 1e9)

    def computing(self, flops: float) -> float:
        """Seconds of one device."""
        return flops / (self.tflops * 1e12)

    def round_trip(self, size: float) -> float:
        """Seconds to the host and back."""
        return 2 * size / (self.host_bandwidth * 1e9)
