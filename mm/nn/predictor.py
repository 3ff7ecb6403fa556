"""What a predictor offers, and a transformer's `embed`, `blocks` and `head`, for one device.

Shapes: B samples, L video tokens, S text tokens, D the model's width.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import pairwise
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from einops import rearrange
from torch import Tensor, nn

from mm.common.errors import UserError
from mm.config.values import Shape
from mm.nn import routing
from mm.nn.features import VIDEO, Tensors, Text, by_name
from mm.nn.layers import Padding, Rotary, gather_rows
from mm.nn.model import Model
from mm.nn.routing import Routing
from mm.nn.segments import Segments
from mm.nn.tiles import DENSE, Tiles, tile_order


# These are named tuples, because FSDP2, recompute and the compiler look inside those for tensors.
class Stream(NamedTuple):
    """One of the things that a model denoises, such as the video or its sound."""

    latents: Tensor  # [B, ...]
    timesteps: Tensor  # [B], or [B, T] if the video's frames differ; fp32


class Perturbation(NamedTuple):
    """What a pass leaves out, so that guidance can lead away from its worse prediction."""

    blocks: tuple[int, ...] = ()  # These blocks skip their self-attention.
    isolated: bool = False  # The streams do not attend to each other.


class Inputs(NamedTuple):
    """A micro-batch as a predictor gets it. It never holds a target.

    Attributes:
        latents: The video's noised latents, [B, C, T, H, W].
        timesteps: The video's timesteps in fp32: [B], or [B, T] if frames differ. A frame that is
            given clean has the timestep 0.
        text: Each text encoder's states.
        conditions: The conditioners' tensors by name, each with the batch first.
        guidance: The guidance scale when sampling, for a model that takes it as an input.
        latent_stride: The seconds and the pixels that one latent spans.
        fps: The video's frame rate.
        routing: Which tokens bypass the middle blocks, in a pass that trains.
        streams: What is denoised besides the video, by name. A clip with sound has `audio`.
        perturbation: What this pass leaves out.
        hidden_blocks: The blocks whose output is wanted too, counted in the order that they run.
    """

    latents: Tensor
    timesteps: Tensor
    text: tuple[Text, ...]
    conditions: Tensors = {}
    guidance: float | None = None
    latent_stride: tuple[float, float] = (1.0, 1.0)
    fps: float = 1.0
    routing: Routing | None = None
    streams: Mapping[str, Stream] = {}
    perturbation: Perturbation = Perturbation()
    hidden_blocks: tuple[int, ...] = ()

    @property
    def all_streams(self) -> dict[str, Stream]:
        """The video's stream, and then the others."""
        return {VIDEO: Stream(self.latents, self.timesteps), **self.streams}


def hidden_name(block: int) -> str:
    """The name in a prediction of that block's output, which is [B, L, D]."""
    return f"block.{block}"


class Hidden(NamedTuple):
    """All that passes from `embed` through the blocks to `head`, also across pipeline stages.

    Attributes:
        video: The video's states, [B, L, D]: the grid's tokens, and then the appended ones. Under
            context parallelism, blocks and `head` get only this rank's share.
        text: The text's states, [B, S, D]. Every rank has all of them.
        time: The embedded timesteps in fp32, [B, rows, ...]. There is one row, or one for each
            frame, unless `time_rows` says otherwise.
        grid: The frames, rows and columns of the video's tokens.
        text_repeats: How many identical rows the last text row stands for.
        text_lengths: Each caption's length, for a family that masks padding.
        conditions: Further tensors that blocks read and do not change.
        latent_stride: The seconds and the pixels that one latent spans.
        streams: Further states that blocks change, each [B, tokens, width]. Every rank has all of
            their tokens, unless they are among the transformer's `aligned_streams`.
        appended: How many tokens, such as a reference's, follow the grid's in `video`. They are
            never routed or skipped, and are not part of the prediction.
        time_rows: Each video token's row of `time`, [L] or [B, L].
        geometry: Plain numbers, and tuples of them, from which `context` derives its tables.
    """

    video: Tensor
    text: Tensor
    time: Tensor
    grid: Shape
    text_repeats: int = 1
    text_lengths: tuple[int, ...] = ()
    conditions: Tensors = {}
    latent_stride: tuple[float, float] = (1.0, 1.0)
    streams: Tensors = {}
    appended: int = 0
    time_rows: Tensor | None = None
    geometry: Mapping[str, Any] = {}
    # `Transformer.forward` fills in the rest.
    perturbed_blocks: tuple[int, ...] = ()
    isolated: bool = False
    kept: Tensor | None = None  # [B, fewer]: with routing, the tokens that go through every block
    bypass: Tensors = {}  # all tokens' states, while `video` and its aligned streams hold the kept
    hidden_blocks: tuple[int, ...] = ()
    hidden_states: Tensors = {}  # the outputs of those of them that have run

    @property
    def tokens(self) -> int:
        """How many video tokens a sample has, on all ranks together and before any routing."""
        return math.prod(self.grid) + self.appended

    def states(self, *names: str) -> dict[str, Tensor]:
        """The video's states, and those of the named streams that are present."""
        return {VIDEO: self.video} | {name: x for name, x in self.streams.items() if name in names}

    def with_states(self, states: Tensors) -> "Hidden":
        """A copy with these states for the video, and for the streams that they name."""
        streams = {name: states.get(name, tensor) for name, tensor in self.streams.items()}
        return self._replace(video=states[VIDEO], streams=streams)


class Pack(tuple[Any, ...]):
    """The `Inputs`, `Hidden` or predictions of several batches that share a forward pass."""


def hidden_from(tree: Sequence[Any]) -> Hidden | Pack:
    """What a stage returned, from the plain tuples that the next one receives."""
    if isinstance(tree[0], Tensor):
        return Hidden(*tree)
    return Pack(Hidden(*fields) for fields in tree)


class Context(NamedTuple):
    """What blocks need besides the states that they change. Each pipeline stage derives its own.

    A family's `context` gives the tables for all L tokens. Blocks get the rows of their own
    tokens, with a batch dimension in front if tokens are routed.

    Attributes:
        tokens: How many video tokens there are on all ranks together.
        rotary: The video tokens' rotary positions.
        padding: Lets cross-attention treat the last text row as several.
        visible: False for the keys that are padding, [B, 1, 1, keys].
        token_tables: Further tables with a row for each video token, each [L, 1 or heads, width].
        tables: Tables for the tokens that every rank has whole, each with those tokens first.
    """

    tokens: int
    rotary: Rotary | None = None
    padding: Padding | None = None
    visible: Tensor | None = None
    token_tables: Tensors = {}
    tables: Tensors = {}
    # `Transformer.forward` fills in the rest.
    grid: Shape = (1, 1, 1)
    conditions: Tensors = {}
    # Each token's row of the time states, if they differ: [L], or [B, L] if samples differ.
    frames: Tensor | None = None
    text_frames: Tensor | None = None  # the same for the text of a pack
    tiles: Tiles | None = None  # if attention is sparse
    segments: Segments | None = None  # of a pack. They have the masks, grids and tiles.
    perturbed: bool = False  # This block is to skip its self-attention.
    isolated: bool = False  # The streams are not to attend to each other.

    def per_token(self, modulation: Tensor) -> Sequence[Tensor]:
        """From [B, rows, N, D], like `Hidden.time`, to N tensors that broadcast to the video."""
        return self.for_video(modulation.unbind(2))

    def for_video(self, parts: Sequence[Tensor]) -> Sequence[Tensor]:
        """From tensors [B, rows, D] to tensors that broadcast to the video's states."""
        if self.frames is None:
            return parts
        return [gather_rows(part, self.frames) for part in parts]

    def for_text(self, parts: Sequence[Tensor]) -> Sequence[Tensor]:
        """The same for the text, which has the last frame's timestep."""
        if self.text_frames is None:
            return [part[:, -1:] for part in parts]
        return [gather_rows(part, self.text_frames) for part in parts]

    def lengths(self) -> list[tuple[Tensor, int]]:
        """Its tensors' dimensions that follow the clip's size or the caption's length."""
        by_token = (*(self.rotary or ()), *self.token_tables.values())
        found = [(table, table.ndim - 3) for table in by_token]
        found += [(table, 0) for table in (*(self.tiles or ()), *self.tables.values())]
        rows = (self.frames, self.text_frames, self.visible, self.padding and self.padding.bias)
        return found + [(table, table.ndim - 1) for table in rows if table is not None]


# Cross-attention's keys and values, [B, S, heads, D]: the text's, then those of an image.
TextKeys = tuple[Tensor, ...]

# How tensor parallelism treats a layer.
ParallelStyle = Literal[
    "column",  # a linear layer, cut by outputs
    "gated_column",  # the same for a fused layer whose outputs are all values, and then all gates
    "row",  # a linear layer, cut by inputs
    "wide_norm",  # a norm across all heads
    "head_norm",  # a norm within each head
    "gather",  # an identity after which all channels are needed
    "heads",  # an identity for a table [L, heads, ...] that must match this rank's heads
    "head_count",  # a diffusers attention layer, whose `heads` must count this rank's
]


def styles_of(block: nn.Module, plan: Mapping[str, ParallelStyle]) -> dict[str, ParallelStyle]:
    """A plan's patterns, by layer name."""
    return {
        name: style
        for name, _ in block.named_modules()
        for pattern, style in plan.items()
        if fnmatchcase(name, pattern)
    }


class TokenSplit:
    """Which video tokens this rank computes. On one device, that is all of them."""

    def mine(self, tensor: Tensor, dim: int) -> Tensor:
        """This rank's share along that dimension."""
        return tensor

    def gather(self, tokens: Tensor, total: int) -> Tensor:
        """All shares, for ranks that go on with different work, so that gradients add up."""
        return tokens

    def whole(self, tokens: Tensor, total: int) -> Tensor:
        """All shares, for a loss that every rank computes alike."""
        return tokens

    def once(self, tensor: Tensor) -> Tensor:
        """What every rank has whole, for such a loss. Its gradient counts once in all."""
        return tensor


class Block(nn.Module, ABC):
    """One layer of a transformer: the unit of sharding, recompute and compilation.

    Attributes:
        tensor_parallel_plan: How its layers are cut, by patterns of their names. The linear
            layers among them are also the default targets of a LoRA.
        streams: The names of the `Hidden.streams` that `forward` takes after `context`, and
            returns after the text. It gets None for one that is absent, and may return None for
            one that no later block needs.
    """

    tensor_parallel_plan: ClassVar[Mapping[str, ParallelStyle]]
    streams: tuple[str, ...] = ()
    index: int | None = None  # among the transformer's blocks, if it can be perturbed

    @abstractmethod
    def forward(
        self, video: Tensor, text: Tensor, time: Tensor, context: Context, *streams: Any, **_: Any
    ) -> tuple[Any, ...]:
        """Returns the new video states, the new text states or None, and its streams' states."""

    def text_keys(self, text: Tensor, context: Context) -> TextKeys | None:
        """If it only reads the text: what `forward` can take in its place at every step."""
        return None


# Runs a stage's blocks. Graph capture and the step cache each have their own.
BlockRunner = Callable[[Sequence[Block], Hidden, Context], Hidden]


def run_block(
    block: Block, hidden: Hidden, context: Context, text_keys: TextKeys | None = None
) -> Hidden:
    if block.index in hidden.perturbed_blocks:
        context = context._replace(perturbed=True)
    streams = [hidden.streams.get(name) for name in block.streams]
    video, text, *streams = block(
        hidden.video, text_keys or hidden.text, hidden.time, context, *streams
    )
    changed = {**hidden.streams, **dict(zip(block.streams, streams, strict=True))}
    return hidden._replace(
        video=video,
        text=hidden.text if text is None else text,
        streams={name: states for name, states in changed.items() if states is not None},
    )


def run_blocks(blocks: Sequence[Block], hidden: Hidden, context: Context) -> Hidden:
    for block in blocks:
        hidden = run_block(block, hidden, context)
    return hidden


class Predictor(Model, ABC):
    """The network that trains. Its parameters have the names that diffusers gives them."""

    @abstractmethod
    def forward(self, inputs: Inputs | Hidden) -> Tensor | Tensors | Hidden:
        """Returns the prediction or, before the last pipeline stage, what the next one takes.

        A prediction is a tensor like the video's latents, or such a tensor for each stream by name.
        """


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
        if inputs.routing and self.training and torch.is_grad_enabled():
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
        route = range(0) if batches[0].kept is None else routing.routed_blocks(count)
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
            return routing.leave(hidden, self.split, self.aligned_streams)
        if hidden.bypass and not on_route:
            return routing.rejoin(hidden, self.split)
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
        sparsity = self.sparsity.for_clip(math.prod(hidden.grid))
        grid = hidden.grid if kept is None else None
        return context._replace(
            tokens=tokens,
            rotary=context.rotary and Rotary(*map(my_rows, context.rotary)),
            visible=visible,
            token_tables={name: my_rows(table) for name, table in context.token_tables.items()},
            grid=hidden.grid,
            conditions=hidden.conditions,
            frames=rows,
            tiles=sparsity.tiles(tokens - hidden.appended, grid, device),
            isolated=hidden.isolated,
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
