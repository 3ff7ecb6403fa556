"""What one pipeline rank's blocks hold in a step, and how much each should recompute."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property

from mm.common.files import GIB
from mm.config.values import Recompute
from mm.device.transfer import host_bytes
from mm.distributed.layout import Layout, ulysses_and_ring
from mm.nn.routing import routed_blocks
from mm.planning.predictor import PredictorMemory
from mm.planning.settings import Settings
from mm.transforms.recompute import uniform, waiting

Modes = Sequence[Recompute]


class Activations:
    """One pipeline rank's activations, in bytes."""

    def __init__(self, model: PredictorMemory, layout: Layout, rank: int, chunks: int) -> None:
        train, size = model.config.train, model.spec.predictor.dimensions
        self.model, self.layout = model, layout
        self.blocks = layout.blocks_on(rank, size.blocks)
        clips = -(-train.global_batch_size // layout.dp_size) * model.config.data.clips_per_sample
        passes = -(-clips // model.clips_per_pass(model.shape))
        self.clips_per_pass = clips / passes  # of the largest shape
        self.micro_batches = layout.forward_count(passes)
        self._routed = routed_blocks(size.blocks) if train.token_routing else range(0)
        in_flight = (
            layout.pp_size - rank + (layout.pp_size - 1) / layout.vpp_size * (layout.vpp_size > 1)
        )
        self._in_flight = min(in_flight, self.micro_batches)
        self._waiting = waiting(len(self.blocks), layout)
        self._traced = model.blocks(chunks)
        self.around = self._traced[0]["full"].around
        self._passes = [self._scaled(block) for block in self.blocks]

    def _scaled(self, block: int) -> dict[Recompute, tuple[float, float, float]]:
        """For each mode: what is kept, the part of that which can be offloaded, and the work."""
        layout, model, traced = self.layout, self.model, self._traced[block]
        # Autocast's copies of trained weights. They follow no tokens, and FSDP2 needs none.
        cast = model.precision.itemsize < 4 and not model.config.lora
        copies = cast * model.precision.itemsize * model.block_weights(1)[block].matrices
        mine = copies / layout.tp_size * (not layout.uses_fsdp)

        tokens = 1 - model.config.train.token_routing * (block in self._routed)
        # Under a ring, sparse attention keeps the queries, keys, values and output of all tokens.
        _, heads, width, _ = model.spec.predictor.dimensions
        ring = ulysses_and_ring(heads // layout.tp_size, layout.cp_size)[1]
        states = self.clips_per_pass * model.spec.tokens(model.shape) * width * tokens
        states *= model.precision.itemsize / layout.tp_size / layout.cp_size
        sparsity = model.spec.predictor.sparse.for_clip(model.spec.tokens(model.shape))
        others = (ring - 1) * states if sparsity.share else 0.0

        def share(cut: float) -> float:
            return tokens * (1 - cut + cut / layout.tp_size) / layout.cp_size

        scaled = {}
        for mode, (kept, cut, _, work) in traced.items():
            whole, work_share = mode == "none", share(traced["none"].cut)
            kept = (kept - copies * whole) * share(cut) + mine * whole
            work = work * work_share if whole else max(0, work - copies) * work_share + mine
            kept += others * {"none": 4, "selective": 1, "full": 0}[mode]
            scaled[mode] = (kept, kept, work + 8 * others)  # with their gradients
        if not model.config.train.compile:  # torch then holds the chosen outputs out of our reach
            kept, _, work = scaled["selective"]
            scaled["selective"] = (kept, scaled["full"][0], work)
        return scaled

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

    def budget(self, modes: Modes) -> float:
        """What `train.activation_budget_gb` bounds: all that is kept, and one block rebuilt."""
        kept = sum(passes[mode][0] for passes, mode in zip(self._passes, modes, strict=True))
        return kept * self._in_flight + self._passes[-1]["none"][0] * (modes[-1] != "none")

    def _moved(self, modes: Modes) -> list[float]:
        pairs = enumerate(zip(self._passes, modes, strict=True))
        return [passes[mode][1] * (index < self._waiting) for index, (passes, mode) in pairs]

    def offloaded(self, modes: Modes) -> float:
        """The bytes of one micro-batch that move to the host."""
        return sum(self._moved(modes))

    def on_host(self, modes: Modes) -> float:
        return sum(map(host_bytes, self._moved(modes))) * self._in_flight

    def during_backward(self, modes: Modes, offload: bool) -> Iterator[float]:
        """The peak while each block is back-propagated, from the first block to the last."""
        away = self._moved(modes) if offload else [0.0] * len(modes)
        each = [passes[mode] for passes, mode in zip(self._passes, modes, strict=True)]
        staying = sum(kept for kept, _, _ in each) - sum(away)
        held = self.around * self._in_flight + staying * (self._in_flight - 1)
        # The block before it is on its way back.
        for (kept, _, work), gone, arriving in zip(each, away, [0.0, *away], strict=False):
            yield held + kept + work + arriving
            held += kept - gone
