"""`train.pack_tokens`: which of a step's samples share a forward pass, and on which rank."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from mm.config.values import Shape
from mm.data.order import MicroBatch, Sample


class Size(NamedTuple):
    flops: float
    tokens: int


def assign_packs(
    samples: Sequence[Sample],
    ranks: int,
    most_tokens: int,
    size_of: Callable[[Shape], Size],
    passes_for: Callable[[int], int] = lambda passes: passes,
) -> list[list[MicroBatch]]:
    """Each rank's packs, in as few passes as fit. A sample above the limit has a pack to itself.

    Ranks wait for each other in every pass, so packs of like work run side by side. `passes_for`
    rounds their number up to one that the schedule can run.
    """
    sizes = {shape: size_of(shape) for shape in {sample.shape for sample in samples}}
    ordered = sorted(samples, key=lambda sample: (sizes[sample.shape], sample.shape), reverse=True)
    tokens = sum(min(sizes[sample.shape].tokens, most_tokens) for sample in samples)
    passes = passes_for(-(-tokens // (ranks * most_tokens)))
    while not (packs := _fill(ordered, sizes, ranks * passes, most_tokens)):
        passes = passes_for(passes + 1 + passes // 16)
    by_rank: list[list[MicroBatch]] = [[] for _ in range(ranks)]
    loads = [0.0] * ranks
    for start in range(0, len(packs), ranks):
        idlest = sorted(range(ranks), key=loads.__getitem__)
        for rank, (flops, pack) in zip(idlest, packs[start : start + ranks], strict=False):
            by_rank[rank].append(pack)
            loads[rank] += flops
    return by_rank


def _fill(
    samples: Sequence[Sample], sizes: dict[Shape, Size], count: int, most_tokens: int
) -> list[tuple[float, MicroBatch]]:
    """Each sample goes to the pack with the least work that has room. Returns those in use, with
    the most work first; or nothing if a sample finds no room."""
    packs: list[list[Sample]] = [[] for _ in range(count)]
    flops, tokens = [0.0] * count, [0] * count
    for sample in samples:
        size = sizes[sample.shape]
        room = max(0, most_tokens - size.tokens)
        if not (fitting := [index for index in range(count) if tokens[index] <= room]):
            return []
        packs[index := min(fitting, key=flops.__getitem__)].append(sample)
        flops[index] += size.flops
        tokens[index] += size.tokens
    used = ((work, tuple(pack)) for work, pack in zip(flops, packs, strict=True) if pack)
    return sorted(used, key=lambda pair: -pair[0])
