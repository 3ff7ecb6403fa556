"""A transformer's block: what it declares, and how it is called."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, ClassVar, Literal

from torch import Tensor, nn

from mm.nn.states import Context, Hidden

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


class Block(nn.Module, ABC):
    """One layer of a transformer: the unit of sharding, recompute and compilation.

    Attributes:
        tensor_parallel_plan: How its layers are cut, by patterns of their names. The linear
            layers among them are also the default targets of a LoRA.
        streams: The names of the `Hidden.streams` that `forward` takes after `context`, and
            returns after the text. It gets None for one that is absent, and may return None for
            one that no later block needs.
        changes_text: Whether `forward` returns new text states. A LoRA then compiles one graph
            fewer.
        takes_any_time_rows: Whether its samples often differ in which tokens are clean, and it
            reads the time states only through `Context.modulation_rows`. One compiled graph then
            serves them all.
    """

    tensor_parallel_plan: ClassVar[Mapping[str, ParallelStyle]]
    streams: tuple[str, ...] = ()
    changes_text: ClassVar[bool] = False
    takes_any_time_rows: bool = False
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
