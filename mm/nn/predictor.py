"""What a predictor offers, and a transformer's `embed`, `blocks` and `head`, for one device.

Shapes: B samples, L video tokens, S text tokens, D the model's width.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from einops import rearrange
from torch import Tensor, nn

from mm.config.values import Shape
from mm.nn import routing
from mm.nn.features import Tensors, Text
from mm.nn.layers import Padding, Rotary, gather_rows
from mm.nn.model import Model
from mm.nn.routing import Routing
from mm.nn.segments import Segments
from mm.nn.tiles import DENSE, Tiles, tile_order


# Named tuples, because FSDP2, recompute and the compiler all look inside them for tensors.
class Inputs(NamedTuple):
    latents: Tensor  # [B, C, T, H, W]
    timesteps: Tensor  # [B], or [B, T] if some frames are given clean; fp32
    text: tuple[Text, ...]
    conditions: Tensors = {}  # from the conditioners, each with the batch first
    guidance: float | None = None  # when sampling
    latent_stride: tuple[float, float] = (1.0, 1.0)  # the seconds and pixels that one latent spans
    fps: float = 1.0
    routing: Routing | None = None  # for a pass that trains


class Hidden(NamedTuple):
    """All that passes from `embed` through the blocks to `head`."""

    video: Tensor  # [B, L, D]
    text: Tensor  # [B, S, D]
    time: Tensor  # [B, 1 or T, ...], fp32
    grid: Shape  # the tokens' layout
    text_repeats: int = 1  # how many identical rows the last text row stands for
    text_lengths: tuple[int, ...] = ()  # for families that mask padding
    conditions: Tensors = {}  # embedded, for the blocks
    latent_stride: tuple[float, float] = (1.0, 1.0)
    kept: Tensor | None = None  # [B, fewer]: with routing, the tokens that go through every block
    bypass: Tensor | None = None  # all tokens' states, while `video` holds only those


class Pack(tuple[Any, ...]):
    """The `Inputs`, `Hidden` or predictions of several batches that share a forward pass."""


def hidden_from(tree: Sequence[Any]) -> Hidden | Pack:
    """What a stage returned, from the plain tuples that the next one receives."""
    return Hidden(*tree) if isinstance(tree[0], Tensor) else Pack(Hidden(*own) for own in tree)


class Context(NamedTuple):
    """What blocks need besides the states that they change. Each stage derives its own."""

    tokens: int  # in the whole video, of which this rank may hold a part
    rotary: Rotary | None = None
    padding: Padding | None = None
    visible: Tensor | None = None  # [B, 1, 1, keys], false for padding
    # `Transformer.forward` fills these in.
    grid: Shape = (1, 1, 1)
    conditions: Tensors = {}
    # Each token's row of the time states, if they differ: [L], or [B, L] if routed or packed.
    frames: Tensor | None = None
    text_frames: Tensor | None = None  # the same for the text of a pack
    tiles: Tiles | None = None  # if attention is sparse
    segments: Segments | None = None  # of a pack. They have the masks, grids and tiles.

    def per_token(self, modulation: Tensor) -> Sequence[Tensor]:
        """From [B, 1 or T, N, D] to N tensors that broadcast to the video states."""
        return self.for_video(modulation.unbind(2))

    def for_video(self, parts: Sequence[Tensor]) -> Sequence[Tensor]:
        """From [B, 1 or T, D] each, to what broadcasts to the video states."""
        return parts if self.frames is None else [gather_rows(p, self.frames) for p in parts]

    def for_text(self, parts: Sequence[Tensor]) -> Sequence[Tensor]:
        """The same for the text, which has the last frame's timestep."""
        rows = self.text_frames
        return [part[:, -1:] if rows is None else gather_rows(part, rows) for part in parts]

    def lengths(self) -> list[tuple[Tensor, int]]:
        """Its tensors' dimensions that follow the clip's size or the caption's length."""
        tables = [(table, -3) for table in self.rotary or ()]
        tiles = [(table, -table.ndim) for table in self.tiles or ()]
        last = (self.frames, self.text_frames, self.visible, self.padding and self.padding.bias)
        found = [*tables, *tiles, *((x, -1) for x in last if x is not None)]
        return [(tensor, tensor.ndim + dim) for tensor, dim in found]


# Cross-attention's keys and values, [B, S, heads, D]: the text's, then those of an image.
TextKeys = tuple[Tensor, ...]

# How tensor parallelism treats a layer.
ParallelStyle = Literal[
    "column",  # a linear layer, cut by outputs
    "row",  # a linear layer, cut by inputs
    "wide_norm",  # a norm across all heads
    "head_norm",  # a norm within each head
    "gather",  # an identity after which all channels are needed
    "heads",  # an identity for a table [L, heads, ...] that must match this rank's heads
    "head_count",  # a diffusers attention layer, whose `heads` must count this rank's
]


def styles_of(block: nn.Module, plan: Mapping[str, ParallelStyle]) -> dict[str, ParallelStyle]:
    """A plan's patterns, by layer name."""
    names = [name for name, _ in block.named_modules()]
    return {name: own for name in names for glob, own in plan.items() if fnmatchcase(name, glob)}


class TokenSplit:
    """Which video tokens this rank computes. On one device, all of them."""

    def mine(self, tensor: Tensor, dim: int) -> Tensor:
        return tensor

    def whole(self, tokens: Tensor, total: int) -> Tensor:
        return tokens

    def gather(self, tokens: Tensor, total: int) -> Tensor:
        return tokens


class Block(nn.Module, ABC):
    tensor_parallel_plan: ClassVar[Mapping[str, ParallelStyle]]

    @abstractmethod
    def forward(
        self, video: Tensor, text: Tensor, time: Tensor, context: Context
    ) -> tuple[Tensor, Tensor | None]:
        """The new video states, and the new text states if the block changes them."""

    def text_keys(self, text: Tensor, context: Context) -> TextKeys | None:
        """If it only reads the text: what `forward` can take in its place at every step."""
        return None


# Runs a stage's blocks. Graph capture and the step cache each have their own.
BlockRunner = Callable[[Sequence[Block], Hidden, Context], Hidden]


def run_blocks(blocks: Sequence[Block], hidden: Hidden, context: Context) -> Hidden:
    for block in blocks:
        video, text = block(hidden.video, hidden.text, hidden.time, context)
        hidden = hidden._replace(video=video, text=hidden.text if text is None else text)
    return hidden


def _run_together(
    run: BlockRunner, blocks: Sequence[Block], batches: list[Hidden], contexts: Sequence[Context]
) -> list[Hidden]:
    if not blocks:
        return batches
    if len(batches) == 1:
        return [run(blocks, batches[0], contexts[0])]
    segments = Segments(batches, contexts)
    return segments.split(run(blocks, *segments.join(batches)), batches)


class Predictor(Model, ABC):
    """Parameters carry their diffusers names."""

    @abstractmethod
    def forward(self, inputs: Inputs | Hidden) -> Tensor | Tensors | Hidden:
        """The prediction, shaped like the latents; or what the next stage takes.

        A model with sound gets `audio` and `audio_timesteps` among its conditions, unless the clip
        is silent, and predicts `video` and `audio` by name.
        """


class BlockPredictor(Predictor, ABC):
    """A row of blocks, which can be streamed and whose memory can be planned."""

    @abstractmethod
    def parallel_styles(self, block: Any) -> dict[str, ParallelStyle]:
        """How tensor parallelism treats the layers of one of its blocks."""


class Transformer(BlockPredictor, ABC):
    """A predictor that can be cut into stages, by heads and by tokens."""

    block_lists: ClassVar[tuple[str, ...]] = ("transformer_blocks",)
    head_names: ClassVar[tuple[str, ...]]  # what `head` uses; all else but blocks is `embed`'s

    def __init__(self, patch: Shape) -> None:
        super().__init__()
        self.patch = patch
        self.split = TokenSplit()
        self.runner: BlockRunner = run_blocks
        self.sparsity = DENSE
        self._before = self._after = 0  # blocks on other stages

    @abstractmethod
    def embed(self, inputs: Inputs) -> Hidden: ...

    def context(self, hidden: Hidden) -> Context:
        return Context(math.prod(hidden.grid))

    @abstractmethod
    def head(self, hidden: Hidden, context: Context) -> Tensor:
        """One patch a token: [B, L, patch volume * channels], channels last."""

    def named_blocks(self) -> dict[str, Block]:
        return {
            f"{name}.{index}": block
            for name in self.block_lists
            for index, block in enumerate(getattr(self, name))
            if block is not None
        }

    def parallel_styles(self, block: Block) -> dict[str, ParallelStyle]:
        return styles_of(block, block.tensor_parallel_plan)

    def usual_lora_targets(self) -> set[str]:
        blocks = self.named_blocks().items()
        return {f"{place}.{name}" for place, own in blocks for name in self.parallel_styles(own)}

    def drop_blocks(self, names: Sequence[str]) -> None:
        for name in names:
            holder, index = name.split(".")
            getattr(self, holder).add_module(index, None)

    def keep_stage(self, blocks: range) -> None:
        """Drop what other pipeline stages own. The rest keeps its global names."""
        names = list(self.named_blocks())
        self.pre_process, self.post_process = blocks.start == 0, blocks.stop == len(names)
        self._before, self._after = blocks.start, len(names) - blocks.stop
        self.drop_blocks(names[: blocks.start] + names[blocks.stop :])
        for name in {name.partition(".")[0] for name, _ in self.named_parameters()}:
            needed = self.post_process if name in self.head_names else self.pre_process
            if not needed and name not in self.block_lists:
                delattr(self, name)

    def forward(self, inputs: Inputs | Hidden | Pack, runner: BlockRunner | None = None) -> Any:
        """For a `Pack`, it returns a `Pack` of what it would return for each batch."""
        given = inputs if isinstance(inputs, Pack) else [inputs]
        batches = [self._start(own) if isinstance(own, Inputs) else own for own in given]
        blocks: Sequence[Block] = self.own_blocks()
        run = runner or self.runner
        if batches[0].kept is not None:
            batches, blocks = self._route(run, blocks, batches)
        contexts = list(map(self._my_context, batches))
        batches = _run_together(run, blocks, batches, contexts)
        outputs = list(map(self._finish, batches, contexts)) if self.post_process else batches
        return Pack(outputs) if isinstance(inputs, Pack) else outputs[0]

    def _start(self, inputs: Inputs) -> Hidden:
        hidden, kept = self.embed(inputs), None
        if inputs.routing and self.training and torch.is_grad_enabled():
            order = torch.arange(math.prod(hidden.grid))
            # Under sparsity, runs of the kept tokens have to be tiles again.
            if self.sparsity.for_clip(len(order)).share:
                order = torch.from_numpy(tile_order(hidden.grid, self.sparsity.tile))
            kept = inputs.routing.choose(order)
        return hidden._replace(video=self.split.mine(hidden.video, 1), kept=kept)

    def _route(
        self, run: BlockRunner, blocks: Sequence[Block], batches: list[Hidden]
    ) -> tuple[list[Hidden], Sequence[Block]]:
        """Runs this stage's blocks up to the end of the route. Also returns those that are left."""
        route = routing.routed_blocks(self._before + len(blocks) + self._after)
        start, stop = (max(0, end - self._before) for end in (route.start, route.stop))
        if before := blocks[:start]:
            batches = _run_together(run, before, batches, list(map(self._my_context, batches)))
        if within := blocks[start:stop]:
            if batches[0].bypass is None:
                batches = [routing.leave(own, self.split) for own in batches]
            batches = _run_together(run, within, batches, list(map(self._my_context, batches)))
        if after := blocks[stop:]:
            batches = [routing.rejoin(own, self.split) for own in batches]
        return batches, after

    def _finish(self, hidden: Hidden, context: Context) -> Tensor:
        tokens = self.split.whole(self.head(hidden, context), context.tokens)
        sizes = zip(("t", "h", "w", "pt", "ph", "pw"), (*hidden.grid, *self.patch), strict=True)
        return rearrange(
            tokens, "b (t h w) (pt ph pw c) -> b c (t pt) (h ph) (w pw)", **dict(sizes)
        )

    def _my_context(self, hidden: Hidden) -> Context:
        context, mine, device = self.context(hidden), self.split.mine, hidden.video.device
        context = context._replace(grid=hidden.grid, conditions=hidden.conditions)
        if (kept := None if hidden.bypass is None else hidden.kept) is not None:
            context = context._replace(tokens=kept.shape[1])
            if context.visible is not None:  # the video's keys, if it has any, come first
                keys = context.tokens + hidden.text.shape[1]
                context = context._replace(visible=context.visible[..., -keys:].contiguous())

        def own_rows(table: Tensor) -> Tensor:
            return mine(table, 0) if kept is None else table[mine(kept, 1)]

        if context.rotary:
            context = context._replace(rotary=Rotary(*map(own_rows, context.rotary)))
        if (rows := hidden.time.shape[1]) > 1:
            tokens = torch.arange(math.prod(hidden.grid), device=device)
            frames = (tokens // math.prod(hidden.grid[1:])).clamp(max=rows - 1)
            context = context._replace(frames=own_rows(frames))
        grid = hidden.grid if kept is None else None
        sparsity = self.sparsity.for_clip(math.prod(hidden.grid))
        return context._replace(tiles=sparsity.tiles(context.tokens, grid, device))
