"""What goes into a predictor, and what passes through it.

Shapes: B samples, L video tokens, S text tokens, D the model's width.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from mm.config.values import Shape
from mm.nn.features import VIDEO, Tensors, Text
from mm.nn.layers import Padding, Rotary
from mm.nn.modulation import gather_rows
from mm.nn.routing import Routing
from mm.nn.tiles import Tiles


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
        lora_masks: What `lora.dropout` drew, [B, layers, rank], for a pass that trains.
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
    lora_masks: Tensor | None = None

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
    skipping: bool | None = None  # the step cache's decision, once the first block has run
    lora_masks: Tensor | None = None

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


class Segmented(Protocol):
    """What attention and `lora.dropout` need of a pack."""

    has_dropout: bool

    def in_turn(
        self, block: Callable[..., Any], video: Tensor, text: Tensor, time: Tensor
    ) -> tuple[Tensor | None, ...]:
        """Calls a block's `forward` on each segment alone, and joins what it returns."""

    def each(
        self,
        attend: Callable[[Sequence[Tensor], Sequence[Tensor], "Context"], Sequence[Tensor]],
        video: Sequence[Tensor],
        text: Sequence[Tensor],
    ) -> list[Tensor]:
        """Calls `attend` on each segment's rows of these tensors, and joins what it returns."""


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
    time_rows: Tensor | None = None
    whole_frames: bool = False  # The tokens are all frames' in order, with a row for each frame.
    text_time_rows: Tensor | None = None  # the same for the text of a pack
    tiles: Tiles | None = None  # if attention is sparse
    segments: Segmented | None = None  # of a pack. They have the masks, grids and tiles.
    perturbed: bool = False  # This block is to skip its self-attention.
    isolated: bool = False  # The streams are not to attend to each other.
    lora_masks: Tensor | None = None  # Each segment of a pack has its own.

    def modulation_rows(self) -> Tensor | None:
        """The `rows` with which `mm.nn.modulation` applies parts of the time states to the video.

        Uncompiled, broadcasting over a frame spares a table of every token's row.
        """
        if not torch.compiler.is_compiling() and self.whole_frames:
            return None
        return self.time_rows

    def per_token(self, modulation: Tensor) -> Sequence[Tensor]:
        """From [B, rows, N, D], like `Hidden.time`, to N tensors that broadcast to the video."""
        return self.for_video(modulation.unbind(2))

    def for_video(self, parts: Sequence[Tensor]) -> Sequence[Tensor]:
        """From tensors [B, rows, D] to tensors that broadcast to the video's states."""
        if self.time_rows is None:
            return parts
        return [gather_rows(part, self.time_rows) for part in parts]

    def for_text(self, parts: Sequence[Tensor]) -> Sequence[Tensor]:
        """The same for the text, which has the last frame's timestep."""
        if self.text_time_rows is None:
            return [part[:, -1:] for part in parts]
        return [gather_rows(part, self.text_time_rows) for part in parts]

    def lengths(self) -> list[tuple[Tensor, int]]:
        """Its tensors' dimensions that follow the clip's size or the caption's length."""
        by_token = (*(self.rotary or ()), *self.token_tables.values())
        found = [(table, table.ndim - 3) for table in by_token]
        found += [(table, 0) for table in (*(self.tiles or ()), *self.tables.values())]
        rows = (
            self.time_rows,
            self.text_time_rows,
            self.visible,
            self.padding and self.padding.bias,
        )
        return found + [(table, table.ndim - 1) for table in rows if table is not None]
