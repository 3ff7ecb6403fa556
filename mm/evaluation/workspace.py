"""Work that is shared among the processes, and kept in the output folder for the next time.

A file there is named by a digest of all that went into it, so a stale one is never found.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from mm.common.files import make_folder, replacing
from mm.common.memo import digest_of
from mm.common.progress import Progress
from mm.device.cpu import HOST
from mm.distributed.world import World

In = TypeVar("In")
Out = TypeVar("Out")
SAMPLES, CACHE = "samples", "cache"


@dataclass(frozen=True)
class Workspace:
    folder: Path
    world: World
    progress: Progress

    def create(self) -> None:
        for name in (SAMPLES, CACHE):
            make_folder(self.folder / name, "--output")

    def video(self, *key: object) -> Path:
        return self.folder / SAMPLES / f"{digest_of(*key)[:32]}.mp4"

    def _entry(self, key: object) -> Path:
        return self.folder / CACHE / f"{digest_of(key)[:32]}.safetensors"

    def recall(self, key: object) -> dict[str, Tensor] | None:
        with suppress(OSError, SafetensorError):
            return {name: tensor.clone() for name, tensor in load_file(self._entry(key)).items()}
        return None

    def keep(self, key: object, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        on_host = {name: tensor.to(HOST).contiguous() for name, tensor in tensors.items()}
        with replacing(self._entry(key)) as scratch:
            save_file(on_host, scratch)
        return on_host

    def share_of(self, items: Sequence[In]) -> Sequence[In]:
        """Those that `share` gives this process."""
        return items[self.world.rank :: self.world.size]

    def share(self, task: str, work: Callable[[In], Out], items: Sequence[In]) -> list[Out]:
        """Collective. Each process takes some of the items, and all get every result."""
        world = self.world

        def mine() -> list[Out]:
            results = []
            for place in self.share_of(range(len(items))):
                self.progress(task, place, len(items))
                results.append(work(items[place]))
            return results

        shares = world.everywhere(mine)
        self.progress(task, len(items), len(items))
        return [shares[place % world.size][place // world.size] for place in range(len(items))]
