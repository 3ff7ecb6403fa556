"""Where frozen weights are when some blocks are streamed."""

from collections.abc import Sequence
from typing import NamedTuple

from mm.device.transfer import host_bytes
from mm.planning.predictor import Weights
from mm.transforms.streaming import RING, streamed


class Placement(NamedTuple):
    """In bytes, for one model."""

    staying: float  # the blocks that are not streamed, and the ends
    ring: float  # the slots that the others pass through
    moving: float  # those others
    host: float


def place(blocks: Sequence[Weights], ends: Weights, count: int, whole: bool) -> Placement:
    """With `whole`, what stays has a copy on the host too."""
    sizes = [part.frozen for part in (*blocks, ends)]
    moving = [sizes[index] for index in streamed(count, len(blocks))]
    ring = sum(max(moving[slot::RING], default=0) for slot in range(RING))
    host = sum(map(host_bytes, sizes if whole and count else moving))
    return Placement(sum(sizes) - sum(moving), ring, sum(moving), host)
