"""What torchrun tells a process about its job."""

import os

import torch.distributed as dist

from mm.common.errors import UserError


def launched_size() -> int:
    """How many processes the job has, also before they connect."""
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def local_size() -> int:
    """How many of the job's processes share this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def local_index(kind: str, count: int) -> int:
    """Which of this machine's `count` devices belongs to this process."""
    index = int(os.environ.get("LOCAL_RANK", 0))
    if index >= count:
        raise UserError(
            f"This machine has {count} {kind} device(s), too few for local rank {index}. "
            f"Use --nproc-per-node {count}."
        )
    return index
