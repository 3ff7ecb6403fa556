"""What the denoising steps of one batch share, and which of them run only the first block.

A skipped step adds to the first block's output an estimate of what the later blocks would add.
The setting is 1 for no skipping, a whole number N to run every Nth step whole, or a threshold below
1 for the relative change in the first block's residual since the last whole step.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from mm.nn.block import Block, BlockRunner, TextKeys
from mm.nn.features import VIDEO, Tensors
from mm.nn.states import Context, Hidden
from mm.nn.token_split import TokenSplit
from mm.nn.transformer import Transformer
from mm.sampling.shared_blocks import SharedBlocks, run_row


class Peers(NamedTuple):
    """How a decision is shared with other ranks. The defaults are for one process.

    Attributes:
        total: The sum over the ranks that work on the video.
        all_skip: Whether every rank that shares this one's weights skips too.
    """

    total: Callable[[Tensor], Tensor] = lambda values: values
    all_skip: Callable[[bool], bool] = lambda skips: skips


class _Added(NamedTuple):
    """What the later blocks added to each stream in a whole step."""

    timestep: float
    streams: Tensors


@dataclass
class _Kept:
    """For one pass of guidance, through the blocks of one pipeline stage."""

    keys: list[TextKeys | None]
    last: _Added | None = None
    before_last: _Added | None = None  # only with a threshold


class StepCache:
    """One decision holds for all of a step's passes, so that their errors cancel in guidance.

    With a threshold, the first row of the first pass decides. That is the prompt of a sample that
    has the batch to itself.
    """

    def __init__(self, setting: float, steps: int) -> None:
        self.skipped = 0
        self._setting = setting
        self._steps = steps
        self._step = 0
        self._timestep = 0.0
        self._expert = 0
        self._skips: bool | None = None  # until this step's first pass has run a block
        self._residuals: list[Tensor] = []  # of the first block, in the last whole step
        self._kept: dict[Hashable, _Kept] = {}
        self._shared = SharedBlocks()

    def start_step(self, step: int, timestep: float, expert: int) -> None:
        """Steps count from 0. What one expert computed says nothing about the next."""
        if expert != self._expert:
            self._residuals = []
            self._kept = {}
        self._step = step
        self._timestep = timestep
        self._expert = expert
        self._skips = None
        self._shared.start_step()

    def runner(
        self, name: Hashable, stage: Transformer, peers: Peers, keep_keys: bool
    ) -> BlockRunner:
        """For the pass of that name.

        With `keep_keys`, cross-attention's keys and values are computed once, which changes
        nothing. That needs every block's weights at once.
        """
        return partial(self._run, (name, stage), stage, peers, keep_keys)

    def _run(
        self,
        key: Hashable,
        stage: Transformer,
        peers: Peers,
        keep_keys: bool,
        blocks: Sequence[Block],
        hidden: Hidden,
        context: Context,
    ) -> Hidden:
        if key not in self._kept:
            keys = [b.text_keys(hidden.text, context) if keep_keys else None for b in blocks]
            self._kept[key] = _Kept(keys)
        kept = self._kept[key]
        row = list(zip(blocks, kept.keys, strict=True))
        if self._setting == 1:
            return self._shared.run(stage, row, hidden, context)

        if hidden.skipping is None:  # Otherwise an earlier pipeline stage has the first block.
            before = hidden
            hidden = run_row(row[:1], before, context)
            row = row[1:]
            if self._skips is None:
                self._skips = self._decide(blocks[0], before, hidden, stage.split, peers)
                if self._skips:
                    self.skipped += 1
            hidden = hidden._replace(skipping=self._skips)

        skips = bool(hidden.skipping and kept.last)
        if peers.all_skip(skips):
            return self._estimate(kept, hidden)
        output = self._shared.run(stage, row, hidden, context)
        if skips:  # The blocks ran only because another rank needs this one's shards.
            return self._estimate(kept, hidden)
        self._remember(kept, hidden, output)
        return output

    def _decide(
        self, block: Block, before: Hidden, after: Hidden, split: TokenSplit, peers: Peers
    ) -> bool:
        """The first fifth lays out the picture and the last step sharpens it, so both run whole."""
        start = self._steps // 5
        may_skip = start < self._step < self._steps - 1
        if self._setting > 1:
            is_first = not any(kept.last for kept in self._kept.values())
            return may_skip and not is_first and (self._step - start) % self._setting > 0
        residuals = _residuals(block, before, after, split)
        if may_skip and self._residuals and self._change(residuals, peers) < self._setting:
            return True
        self._residuals = residuals
        return False

    def _change(self, residuals: Sequence[Tensor], peers: Peers) -> float:
        """The relative L1 distance from the last whole step, in the stream that changed most."""
        sums = [
            torch.stack([_l1(now - then), _l1(then)])
            for now, then in zip(residuals, self._residuals, strict=True)
        ]
        distances, sizes = peers.total(torch.stack(sums)).unbind(1)
        return (distances / sizes).max().item()

    def _remember(self, kept: _Kept, first: Hidden, last: Hidden) -> None:
        states = _states(first)
        added = {name: x - states.get(name, 0) for name, x in _states(last).items()}
        if self._setting < 1:
            kept.before_last = kept.last
        kept.last = _Added(self._timestep, added)

    def _estimate(self, kept: _Kept, first: Hidden) -> Hidden:
        assert kept.last
        added = kept.last.streams
        if kept.before_last:
            added = _extrapolate(kept.before_last, kept.last, self._timestep)
        given = _states(first)
        states = {name: given.get(name, 0) + x for name, x in added.items()}
        return first._replace(video=states.pop(VIDEO), streams=states)


def _extrapolate(older: _Added, newer: _Added, timestep: float) -> Tensors:
    """Along the line through both, and no further than they are apart.

    Beyond that, the rounding errors of half precision would be magnified.
    """
    ahead = abs(timestep - newer.timestep)
    apart = abs(newer.timestep - older.timestep)
    reach = ahead / apart if ahead < apart else 1.0
    return {name: older.streams[name].lerp(x, 1 + reach) for name, x in newer.streams.items()}


def _residuals(block: Block, before: Hidden, after: Hidden, split: TokenSplit) -> list[Tensor]:
    """What the block added to the first row of the video, and of each stream that it changes.

    Appended tokens are left out. They hardly change, so a long reference would hide the video's.
    """
    in_grid = torch.arange(after.tokens) < math.prod(after.grid)
    tokens = int(split.mine(in_grid, 0).sum())
    residuals = [after.video[0, :tokens] - before.video[0, :tokens]]
    for name in block.streams:
        if name in before.streams and name in after.streams and after.streams[name].numel():
            residuals.append(after.streams[name][0] - before.streams[name][0])
    return residuals


def _l1(tensor: Tensor) -> Tensor:
    return tensor.abs().sum(dtype=torch.float32)


def _states(hidden: Hidden) -> Tensors:
    return {VIDEO: hidden.video, **hidden.streams}
