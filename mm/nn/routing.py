"""Token routing, after arXiv 2501.04765: in training, some tokens bypass the middle blocks."""

from __future__ import annotations

import math
from collections.abc import Sequence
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

    def choose(self, order: Tensor, appended: int = 0) -> Tensor:
        """The tokens that go through every block, [B, kept].

        They are listed as they stand in `order`. All of the appended tokens follow.
        """
        count = kept_tokens(len(order), self.share)
        always = torch.arange(len(order), len(order) + appended)
        rows = []
        for seed in self.seeds:
            generator = torch.Generator().manual_seed(derive(seed, "routing"))
            lots = torch.randperm(len(order), generator=generator)
            rows.append(torch.cat([order[lots[order] < count], always]))
        return current().upload(torch.stack(rows))


def kept_tokens(tokens: int, share: float) -> int:
    return max(1, round(tokens * (1 - share)))


def routed_blocks(blocks: int) -> range:
    """The paper's route leaves after two blocks and returns about four before the end."""
    first = min(2, math.ceil(blocks / 8)) if blocks > 2 else 0
    return range(first, blocks - min(4, math.ceil(blocks / 4)))


def leave(hidden: Hidden, split: TokenSplit, aligned_streams: Sequence[str]) -> Hidden:
    """The kept tokens go on alone, and are shared out among the ranks anew."""
    assert hidden.kept is not None
    bypass = hidden.states(*aligned_streams)
    mine = split.mine(hidden.kept, 1)
    kept = {name: _rows(split.gather(x, hidden.tokens), mine) for name, x in bypass.items()}
    return hidden.with_states(kept)._replace(bypass=bypass)


def rejoin(hidden: Hidden, split: TokenSplit) -> Hidden:
    """The kept tokens return to their places among those that bypassed the route."""
    kept = hidden.kept
    assert kept is not None
    numbers = torch.arange(kept.shape[1], device=kept.device).expand_as(kept)
    places = split.mine(kept.new_full((len(kept), hidden.tokens), -1).scatter(1, kept, numbers), 1)
    states = {}
    for name, routed in hidden.states(*hidden.bypass).items():
        through = _rows(split.gather(routed, kept.shape[1]), places.clamp(min=0))
        states[name] = torch.where(places[..., None] < 0, hidden.bypass[name], through)
    return hidden.with_states(states)._replace(kept=None, bypass={})


def _rows(states: Tensor, rows: Tensor) -> Tensor:
    return states.gather(1, rows[..., None].expand(-1, -1, states.shape[2]))
