"""Which blocks recompute or offload their activations, when one setting is given for all."""

from mm.config.values import Recompute
from mm.parallel.layout import Layout


def waiting(blocks: int, layout: Layout) -> int:
    """How many of a rank's blocks wait for their backward pass. Without a pipeline the last one's
    comes at once, so recomputing or offloading it would save nothing."""
    return blocks - (layout.pp == 1)


def uniform(mode: Recompute, blocks: int, layout: Layout) -> list[Recompute]:
    return [mode if index < waiting(blocks, layout) else "none" for index in range(blocks)]
