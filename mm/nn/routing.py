"""Token routing, after arXiv 2501.04765: in training, some tokens bypass the middle blocks."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from mm.common.seeding import derive
from mm.device import current

if TYPE_CHECKING:
    from mm.nn.predictor import Hidden, TokenSplit


class Routing(NamedTuple):
    share: float  # of the tokens, that bypasses
    seeds: tuple[int, ...]  # of the samples

    def choose(self, order: Tensor) -> Tensor:
        """[B, kept]: the tokens that go through every block, listed as they stand in `order`."""
        count, rows = kept_tokens(len(order), self.share), []
        for seed in self.seeds:
            generator = torch.Generator().manual_seed(derive(seed, "routing"))
            lots = torch.randperm(len(order), generator=generator)
            rows.append(order[lots[order] < count])
        return current().upload(torch.stack(rows))


def kept_tokens(tokens: int, share: float) -> int:
    return max(1, round(tokens * (1 - share)))


def routed_blocks(blocks: int) -> range:
    """The paper's route leaves after two blocks and returns about four before the end."""
    first = min(2, math.ceil(blocks / 8)) if blocks > 2 else 0
    return range(first, blocks - min(4, math.ceil(blocks / 4)))


def leave(hidden: Hidden, split: TokenSplit) -> Hidden:
    """The kept tokens go on alone, shared out anew."""
    assert hidden.kept is not None
    whole = split.gather(hidden.video, math.prod(hidden.grid))
    return hidden._replace(video=_rows(whole, split.mine(hidden.kept, 1)), bypass=hidden.video)


def rejoin(hidden: Hidden, split: TokenSplit) -> Hidden:
    assert hidden.kept is not None and hidden.bypass is not None
    kept = hidden.kept
    numbers = torch.arange(kept.shape[1], device=kept.device).expand_as(kept)
    places = kept.new_full((len(kept), math.prod(hidden.grid)), -1).scatter(1, kept, numbers)
    places = split.mine(places, 1)
    through = _rows(split.gather(hidden.video, kept.shape[1]), places.clamp(min=0))
    video = torch.where(places[..., None] < 0, hidden.bypass, through)
    return hidden._replace(video=video, kept=None, bypass=None)


def _rows(states: Tensor, rows: Tensor) -> Tensor:
    return states.gather(1, rows[..., None].expand(-1, -1, states.shape[2]))
