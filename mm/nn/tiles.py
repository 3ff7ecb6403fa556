"""Space-time tiles of a token grid, which sparse attention keeps or skips whole."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mm.config.values import Shape
from mm.nn.layers import cached_table, constant


class Tiles(NamedTuple):
    order: Tensor  # [tiles, size]: each one's tokens. The last is filled up with repeats.
    places: Tensor  # [L]: where each token stands in that order
    # One for each tile that a tile attends to. A compiled block serves any length of a tensor,
    # where it would be compiled again for each value of a number.
    slots: Tensor


class Sparsity(NamedTuple):
    share: float  # of the tiles, that is skipped
    tile: Shape
    min_tokens: int = 0  # a clip with fewer is dense

    def for_clip(self, tokens: int) -> "Sparsity":
        """`tokens` are all of the clip's, so that routing some past a block changes no choice."""
        return self if tokens >= self.min_tokens else DENSE

    def counts(self, tokens: int) -> tuple[int, int]:
        """How many tiles are kept, and how many there are. With itself alone, a tile would learn
        nothing of the rest in any block."""
        count = -(-tokens // math.prod(self.tile))
        return min(count, max(2, math.ceil(round((1 - self.share) * count, 6)))), count

    def tiles(self, tokens: int, grid: Shape | None, device: torch.device) -> Tiles | None:
        """None if nothing is skipped. Without a grid, the tokens are in `tile_order` already."""
        kept, count = self.counts(tokens)
        if kept == count:
            return None
        return Tiles(*_tables(tokens, grid, self.tile, device), torch.empty(kept, device=device))


DENSE = Sparsity(0.0, (1, 1, 1))


@cached_table(32)
def tile_order(grid: Shape, tile: Shape) -> np.ndarray:
    """The grid's tokens, tile after tile.

    Time is cut into slabs, those into strips of rows, and those into tiles. Every cut falls after
    a whole number of tiles, so only the last one is short, whatever the grid. Where `tile` divides
    the grid, the tiles are exactly those boxes.
    """
    size, (frames, rows, columns) = math.prod(tile), grid
    t, y, x = np.indices(grid).reshape(3, -1)

    def cut(tokens: np.ndarray, parts: float) -> list[np.ndarray]:
        count = -(-len(tokens) // size)
        pieces = min(max(1, round(parts)), count)
        return np.split(tokens, np.arange(1, pieces) * count // pieces * size)

    strips = []
    for slab in cut(np.arange(len(t)), frames / tile[0]):
        across = math.sqrt(len(slab) / size * rows / columns * tile[2] / tile[1])
        for strip in cut(slab[np.argsort(y[slab], kind="stable")], across):
            strips.append(strip[np.argsort(x[strip], kind="stable")])
    return np.concatenate(strips)


@cached_table(64)
def _tables(
    tokens: int, grid: Shape | None, tile: Shape, device: torch.device
) -> tuple[Tensor, Tensor]:
    size = math.prod(tile)
    order = tile_order(grid, tile) if grid else np.arange(tokens)
    filled = np.pad(order, (0, -tokens % size), mode="edge").reshape(-1, size)
    return constant(torch.tensor(filled), device), constant(torch.tensor(order.argsort()), device)
