"""A predictor that is `embed`, a row of blocks and `head`, and how those are run."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, ClassVar

import torch
from einops import rearrange
from torch import Tensor, nn

from mm.common.errors import UserError
from mm.config.values import Shape
from mm.nn import bypass
from mm.nn.block import Block, BlockRunner, ParallelStyle, run_blocks, styles_of
from mm.nn.features import VIDEO, Tensors, by_name
from mm.nn.layers import Rotary
from mm.nn.predictor import Predictor
from mm.nn.routing import routed_blocks
from mm.nn.segments import Segments
from mm.nn.states import Context, Hidden, Inputs, Pack, hidden_name
from mm.nn.tiles import DENSE, tile_order
from mm.nn.token_split import TokenSplit


class Transformer(Predictor, ABC):
    """A predictor that is `embed`, a row of blocks and `head`, written for one device.

    That is enough to cut it into pipeline stages, by heads and by tokens.

    Attributes:
        block_lists: The `nn.ModuleList`s of its `Block`s, in the order that they run.
        head_names: The layers that `head` uses. All others belong to `embed`.
        embed_block_lists: Lists of large layers that `embed` runs itself, such as a text
            refiner's. They are sharded, quantised and adapted as blocks are, on the first stage.
        aligned_streams: The streams that have a token for each of the video's. They are split
            and routed with it.
    """

    block_lists: ClassVar[tuple[str, ...]] = ("transformer_blocks",)
    head_names: ClassVar[tuple[str, ...]]
    embed_block_lists: ClassVar[tuple[str, ...]] = ()
    aligned_streams: ClassVar[tuple[str, ...]] = ()

    def __init__(self, patch: Shape) -> None:
        """`patch` is the latent frames, rows and columns of one token."""
        super().__init__()
        self.patch = patch
        self.split = TokenSplit()
        self.runner: BlockRunner = run_blocks
        self.sparsity = DENSE
        self._blocks_before = 0  # on earlier stages
        self._blocks_after = 0

    @abstractmethod
    def embed(self, inputs: Inputs) -> Hidden:
        """Turns latents, timesteps, text and conditions into states. It sees all tokens."""

    def context(self, hidden: Hidden) -> Context:
        """Derives the blocks' tables, for all tokens. Every stage runs it, so it has no weights."""
        return Context(hidden.tokens)

    @abstractmethod
    def head(self, hidden: Hidden, context: Context) -> Tensor | Tensors:
        """Returns a patch for each token, [B, L, patch volume * channels], with channels last.

        With further streams, it returns those patches as `video`, and under each other name a
        tensor like that stream's latents.
        """

    def assemble(self, patches: Tensor, hidden: Hidden) -> Tensor | Tensors:
        """From the patches of all video tokens, appended ones too, to the video's prediction."""
        sizes = zip(("t", "h", "w", "pt", "ph", "pw"), (*hidden.grid, *self.patch), strict=True)
        patches = patches[:, : math.prod(hidden.grid)] if hidden.appended else patches
        pattern = "b (t h w) (pt ph pw c) -> b c (t pt) (h ph) (w pw)"
        return rearrange(patches, pattern, **dict(sizes))

    def named_blocks(self) -> dict[str, Any]:
        """Those that `embed` runs, and then the row."""
        return self.embed_blocks() | self.row_blocks()

    def embed_blocks(self) -> dict[str, nn.Module]:
        return self._listed(self.embed_block_lists) if self.pre_process else {}

    def row_blocks(self) -> dict[str, Block]:
        """This stage's blocks between `embed` and `head`, in the order that they run."""
        return self._listed(self.block_lists)

    def block_numbers(self) -> dict[str, int]:
        """What `lora.blocks` calls each block of the row. The model must be whole."""
        return {name: number for number, name in enumerate(self.row_blocks())}

    def _listed(self, lists: Sequence[str]) -> dict[str, Any]:
        return {
            f"{name}.{index}": block
            for name in lists
            for index, block in self.get_submodule(name).named_children()
        }

    def parallel_styles(self, block: Any) -> dict[str, ParallelStyle]:
        """How tensor parallelism treats the layers of one of its blocks."""
        return styles_of(block, block.tensor_parallel_plan)

    def usual_lora_targets(self) -> set[str]:
        return {
            f"{place}.{layer}"
            for place, block in self.named_blocks().items()
            for layer in self.parallel_styles(block)
        }

    def drop_blocks(self, names: Sequence[str]) -> None:
        for name in names:
            holder, _, index = name.rpartition(".")
            self.get_submodule(holder).add_module(index, None)

    def keep_stage(self, blocks: range) -> None:
        """Drops what other pipeline stages own. The rest keeps its global names."""
        names = list(self.named_blocks())
        self._blocks_before = max(0, blocks.start - len(self.embed_blocks()))
        self._blocks_after = len(names) - blocks.stop
        self.drop_blocks(names[: blocks.start] + names[blocks.stop :])
        self.pre_process = blocks.start == 0
        self.post_process = blocks.stop == len(names)
        for name in {name.partition(".")[0] for name, _ in self.named_parameters()}:
            needed = self.post_process if name in self.head_names else self.pre_process
            if not needed and name not in self.block_lists:
                delattr(self, name)

    def forward(self, inputs: Inputs | Hidden | Pack, runner: BlockRunner | None = None) -> Any:
        """For a `Pack`, it returns a `Pack` of what it would return for each batch."""
        given = inputs if isinstance(inputs, Pack) else [inputs]
        batches = [self._start(batch) if isinstance(batch, Inputs) else batch for batch in given]
        batches, contexts = self._run_row(runner or self.runner, batches)
        outputs = list(map(self._finish, batches, contexts)) if self.post_process else batches
        return Pack(outputs) if isinstance(inputs, Pack) else outputs[0]

    def _start(self, inputs: Inputs) -> Hidden:
        hidden = self.embed(inputs)
        kept = None
        trains = self.training and torch.is_grad_enabled()
        if inputs.routing and (trains or inputs.routing.in_every_pass):
            order = torch.arange(math.prod(hidden.grid))
            # Under sparsity, runs of the kept tokens have to be tiles again.
            if self.sparsity.for_clip(len(order)).share:
                order = torch.from_numpy(tile_order(hidden.grid, self.sparsity.tile))
            kept = inputs.routing.choose(order, hidden.appended)
        states = hidden.states(*self.aligned_streams)
        hidden = hidden.with_states({name: self.split.mine(x, 1) for name, x in states.items()})
        return hidden._replace(
            perturbed_blocks=inputs.perturbation.blocks,
            isolated=inputs.perturbation.isolated,
            kept=kept,
            hidden_blocks=inputs.hidden_blocks,
            lora_masks=inputs.lora_masks if trains else None,
        )

    def _run_row(
        self, run: BlockRunner, batches: list[Hidden]
    ) -> tuple[list[Hidden], list[Context]]:
        """Runs this stage's blocks, stopping where the route turns or an output is wanted."""
        blocks = list(self.row_blocks().values())
        first = self._blocks_before
        last = first + len(blocks)
        count = last + self._blocks_after
        wanted = batches[0].hidden_blocks
        if absent := [index for index in wanted if not 0 <= index < count]:
            raise UserError(f"hidden_blocks has {absent[0]}, and the blocks are 0 to {count - 1}.")
        route = range(0) if batches[0].kept is None else routed_blocks(count)
        stops = {first, last, route.start, route.stop, *(index + 1 for index in wanted)}
        contexts: list[Context] = []
        for start, stop in pairwise(sorted(at for at in stops if first <= at <= last)):
            batches = [self._routed(hidden, start in route) for hidden in batches]
            contexts = list(map(self._my_context, batches))
            batches = _run_together(run, blocks[start - first : stop - first], batches, contexts)
            if stop - 1 in wanted:
                batches = [self._with_output(hidden, stop - 1) for hidden in batches]
        return batches, contexts

    def _routed(self, hidden: Hidden, on_route: bool) -> Hidden:
        """With only the kept tokens if the next block is on the route, and else with all."""
        if on_route and not hidden.bypass:
            return bypass.leave(hidden, self.split, self.aligned_streams)
        if hidden.bypass and not on_route:
            return bypass.rejoin(hidden, self.split)
        return hidden

    def _with_output(self, hidden: Hidden, block: int) -> Hidden:
        """Tokens that bypass the block have the states with which they left."""
        output = {hidden_name(block): self._routed(hidden, on_route=False).video}
        return hidden._replace(hidden_states={**hidden.hidden_states, **output})

    def _finish(self, hidden: Hidden, context: Context) -> Tensor | Tensors:
        heads = self.head(hidden, context)
        video = self.assemble(self.split.whole(by_name(heads)[VIDEO], hidden.tokens), hidden)
        if isinstance(heads, Tensor) and not hidden.hidden_states:
            return video
        others = {name: self.split.once(x) for name, x in by_name(heads).items() if name != VIDEO}
        for name, states in hidden.hidden_states.items():
            others[name] = self.split.whole(states, hidden.tokens)[:, : math.prod(hidden.grid)]
        return {**by_name(video), **others}

    def _my_context(self, hidden: Hidden) -> Context:
        """The family's context, with the rows of the tokens that this rank has now."""
        context = self.context(hidden)
        device = hidden.video.device
        kept = hidden.kept if hidden.bypass else None
        tokens = hidden.tokens if kept is None else kept.shape[1]

        def my_rows(table: Tensor) -> Tensor:
            return self.split.mine(table, 0) if kept is None else table[self.split.mine(kept, 1)]

        visible = context.visible
        if visible is not None and kept is not None:
            # The video's keys, if the mask has any, come first and are all visible.
            visible = visible[..., -(tokens + hidden.text.shape[1]) :].contiguous()
        rows = _time_rows(hidden)
        if rows is not None and rows.ndim == 1:
            rows = my_rows(rows)
        elif rows is not None:
            rows = self.split.mine(rows if kept is None else rows.gather(1, kept), 1)
        by_frame = hidden.time_rows is None and hidden.time.shape[1] == hidden.grid[0]
        has_all_tokens = kept is None and not hidden.appended and hidden.video.shape[1] == tokens
        sparsity = self.sparsity.for_clip(math.prod(hidden.grid))
        grid = hidden.grid if kept is None else None
        return context._replace(
            tokens=tokens,
            rotary=context.rotary and Rotary(*map(my_rows, context.rotary)),
            visible=visible,
            token_tables={name: my_rows(table) for name, table in context.token_tables.items()},
            grid=hidden.grid,
            conditions=hidden.conditions,
            time_rows=rows,
            whole_frames=by_frame and has_all_tokens,
            tiles=sparsity.tiles(tokens - hidden.appended, grid, device),
            isolated=hidden.isolated,
            lora_masks=hidden.lora_masks,
        )


def _time_rows(hidden: Hidden) -> Tensor | None:
    """Each video token's row of the time states, unless all have the same one."""
    rows = hidden.time.shape[1]
    if hidden.time_rows is not None or rows == 1:
        return hidden.time_rows
    tokens = torch.arange(hidden.tokens, device=hidden.video.device)
    return (tokens // math.prod(hidden.grid[1:])).clamp(max=rows - 1)


def _run_together(
    run: BlockRunner, blocks: Sequence[Block], batches: list[Hidden], contexts: Sequence[Context]
) -> list[Hidden]:
    if len(batches) == 1:
        return [run(blocks, batches[0], contexts[0])]
    segments = Segments(batches, contexts)
    return segments.split(run(blocks, *segments.join(batches)), batches)
