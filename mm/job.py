"""One attempt at training: all that the trainer knows before a recipe is built."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mm.common.progress import Progress
from mm.config.values import Recompute
from mm.distributed.mesh import Mesh
from mm.distributed.world import World
from mm.loading.config import Config


@dataclass(frozen=True)
class Job:
    config: Config
    world: World
    mesh: Mesh
    progress: Progress
    digests: Mapping[str, str]  # of the weights that it starts from
    done: int  # steps in the checkpoint that will be read
    recompute: Sequence[Recompute] = ()  # for each of this rank's blocks, where a plan chose it
    stated: list[str] | None = None  # the keys that the user set when the run began
    read_loras: dict[Hashable, Any] = field(default_factory=dict)  # see `read_lora`
