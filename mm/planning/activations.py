"""What one pipeline rank's blocks hold in a step, and how much each should recompute."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from typing import NamedTuple

from mm.common.files import GIB
from mm.config.values import Recompute
from mm.device.transfer import host_bytes
from mm.distributed.layout import Layout, ulysses_and_ring
from mm.nn.routing import routed_blocks
from mm.planning.predictor import BlockBytes, PredictorMemory
from mm.planning.settings import Settings
from mm.transforms.recompute import uniform, waiting

Modes = Sequence[Recompute]

# Under a ring, sparse attention keeps this many of the queries, keys, values and output of all
# tokens. Its backward pass has all four, and their gradients.
_KEPT_BY_SPARSE_RING = {"none": 4, "selective": 1, "full": 0}


class _Share(NamedTuple):
    """One rank's bytes for a block in one recompute mode."""

    kept: float
    offloadable: float  # of what is kept
    work: float


class Activations:
    """One pipeline rank's activations, in bytes."""

    def __init__(self, model: PredictorMemory, layout: Layout, rank: int, chunks: int = 1) -> None:
        config = model.config
        self.model = model
        self.layout = layout
        self.blocks = layout.blocks_on(rank, model.spec.predictor.dimensions.blocks)
        samples = math.ceil(config.train.global_batch_size / layout.dp_size)
        clips = samples * config.data.clips_per_sample
        passes = math.ceil(clips / model.clips_per_pass(model.shape))
        self.clips_per_pass = clips / passes  # of the largest shape
        self.micro_batches = layout.forward_count(passes)
        in_flight: float = layout.pp_size - rank
        if layout.vpp_size > 1:
            in_flight += (layout.pp_size - 1) / layout.vpp_size
        self._in_flight = min(in_flight, self.micro_batches)
        self._waiting = waiting(len(self.blocks), layout)
        self._chunks = chunks
        self._embed_blocks = len(model.weights.transformer.embed_blocks())
        self._route = routed_blocks(len(model.weights.transformer.row_blocks()))
        self._shares = cache(self._shares_in)  # A mode that is never asked for is never traced.
        # What one micro-batch passes to the next stage.
        split = model.handoff.split / layout.cp_size
        self.handoff = self.clips_per_pass * (split + model.handoff.whole)
        self.around = model.blocks(chunks, "full")[0].around
        if layout.pp_size > 1:  # Each stage keeps the packed copy that it sent.
            self.around += self.handoff * layout.vpp_size

    def _shares_in(self, mode: Recompute) -> list[_Share]:
        traced = self.model.blocks(self._chunks, mode)
        plain = self.model.blocks(self._chunks, "none")
        shares = [self._share_of(i, mode, traced[i], plain[i].cut) for i in self.blocks]
        if mode == "selective" and not self.model.config.train.compile:
            # torch then holds the chosen outputs out of our reach.
            pairs = zip(shares, self._shares("full"), strict=True)
            return [share._replace(offloadable=full.kept) for share, full in pairs]
        return shares

    def _share_of(
        self, block: int, mode: Recompute, traced: BlockBytes, rebuilt_cut: float
    ) -> _Share:
        """`rebuilt_cut` is the block's `cut` without recompute."""
        layout, model = self.layout, self.model
        config = model.config
        itemsize = model.precision.itemsize

        # Autocast's weight copies do not grow with sequence length. FSDP2 gathers in bf16, so it
        # makes none.
        traced_copies = 0.0
        if itemsize < 4 and not config.lora:
            traced_copies = itemsize * model.weights.blocks(1)[block].matrices
        copies = 0.0 if layout.uses_fsdp else traced_copies / layout.tp_size
        if layout.tp_size > 1:
            copies += itemsize * model.weights.gated[block] / layout.tp_size

        # The share of the video's tokens that this rank has here, and then that of all tokens.
        video = 1 / layout.cp_size
        if block - self._embed_blocks in self._route:
            video *= 1 - config.train.token_routing
        whole = 1.0 if block < self._embed_blocks else model.handoff.whole_share
        tokens = whole + (1 - whole) * video
        from_ring = video * self._sparse_ring_bytes()

        def share(cut: float) -> float:
            return tokens * (1 - cut + cut / layout.tp_size)

        kept, cut, _, work = traced
        if mode == "none":
            kept = (kept - traced_copies) * share(cut) + copies
            work *= share(cut)
        else:
            kept *= share(cut)
            work = max(0, work - traced_copies) * share(rebuilt_cut) + copies
        kept += _KEPT_BY_SPARSE_RING[mode] * from_ring
        if block < model.weights.forward_only:
            kept = 0.0
        return _Share(kept, kept, work + 8 * from_ring)

    def _sparse_ring_bytes(self) -> float:
        """One copy of the video's states for each other member of a ring, before cp divides it."""
        spec, layout = self.model.spec, self.layout
        tokens = spec.tokens(self.model.shape)
        if not spec.predictor.sparse.for_clip(tokens).share:
            return 0.0
        _, heads, width, _ = spec.predictor.dimensions
        _, ring = ulysses_and_ring(heads // layout.tp_size, layout.cp_size)
        states = self.clips_per_pass * tokens * width * self.model.precision.itemsize
        return (ring - 1) * states / layout.tp_size

    def modes(self, settings: Settings) -> Modes:
        if not settings.activation_budget_gb:
            return uniform(settings.recompute or "none", len(self.blocks), self.layout)
        fitting = bisect_right(self.ladder, settings.activation_budget_gb * GIB, key=self.budget)
        return self.ladder[max(0, fitting - 1)]

    @cached_property
    def ladder(self) -> list[Modes]:
        """From full recompute to none, a block at a time. Every block gets to selective first,
        since that saves the most time for a byte."""
        rungs: list[Modes] = [uniform("full", len(self.blocks), self.layout)]
        mode: Recompute
        for mode in ("selective", "none"):
            for index in reversed(range(self._waiting)):
                rungs.append([*rungs[-1][:index], mode, *rungs[-1][index + 1 :]])
        return rungs

    def _in_modes(self, modes: Modes) -> list[_Share]:
        return [self._shares(mode)[index] for index, mode in enumerate(modes)]

    def budget(self, modes: Modes) -> float:
        """What `train.activation_budget_gb` bounds: all that is kept, and one block rebuilt."""
        kept = sum(share.kept for share in self._in_modes(modes))
        rebuilt = 0 if modes[-1] == "none" else self._shares("none")[-1].kept
        return kept * self._in_flight + rebuilt

    def offloaded(self, modes: Modes) -> list[float]:
        """For each block, the bytes of one micro-batch that can move to the host."""
        shares = enumerate(self._in_modes(modes))
        return [share.offloadable if index < self._waiting else 0 for index, share in shares]

    def on_host(self, modes: Modes) -> float:
        return sum(map(host_bytes, self.offloaded(modes))) * self._in_flight

    def during_backward(self, modes: Modes, offload: bool) -> Iterator[float]:
        """The peak while each block is back-propagated, from the first block to the last."""
        away = self.offloaded(modes) if offload else [0.0] * len(modes)
        shares = self._in_modes(modes)
        staying = sum(share.kept for share in shares) - sum(away)
        held = self.around * self._in_flight + staying * (self._in_flight - 1)
        # While a block runs, the activations of the block before it are on their way back.
        for share, gone, arriving in zip(shares, away, [0.0, *away], strict=False):
            yield held + share.kept + share.work + arriving
            held += share.kept - gone
