"""Token routing, after arXiv 2501.04765: in training, some tokens bypass the middle blocks."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mm.common.seeding import derive
from mm.device import current


class Routing(NamedTuple):
    share: float  # of the tokens, that bypasses
    seeds: tuple[int, ...]  # of the samples
    in_every_pass: bool = False  # also without gradients, to compare with a pass that trains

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
