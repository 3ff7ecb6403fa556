"""`train.compile`, block by block."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from mm.nn.block import Block
from mm.nn.gradients import trains
from mm.nn.states import Context
from mm.nn.wrapping import Forward, wrap_forward

# Kinds of block, batch sizes, masks and gradient modes multiply. Past this, torch runs eagerly.
_VARIANTS = 64
_uncompiled = ContextVar("uncompiled", default=False)


def compile_block(block: nn.Module, any_length: bool = True) -> None:
    """With `any_length`, one graph serves all sizes of clip and caption."""
    from torch._inductor import config as inductor

    torch._dynamo.config.recompile_limit = _VARIANTS
    # At real sizes on a GPU, this fusion leaves a modulation table's gradient partly unwritten.
    inductor.triton.mix_order_reduction = False
    wrap_forward(block, _compiled, torch.compile)
    if any_length and isinstance(block, Block):
        wrap_forward(block, _with_dynamic_lengths)


def share_first_graph(blocks: Iterable[Block]) -> None:
    """Lets the first block of a row that trains use the graph of those like it.

    Under a LoRA its inputs take no gradients, unlike theirs. Computing those anyway costs a few
    products a step, where another graph costs a minute or more of compiling.
    """
    trained = [block for block in blocks if trains(block)]
    alike = [block for block in trained if type(block) is type(trained[0])]
    if len(alike) > 1:
        for block in alike:  # A graph serves one class, so all of them get the wrapper.
            wrap_forward(block, _with_input_gradients)


@contextmanager
def uncompiled() -> Iterator[None]:
    """Inside, blocks run as they are written. Attention kernels that need the compiler keep it."""
    token = _uncompiled.set(True)
    try:
        yield
    finally:
        _uncompiled.reset(token)


def _compiled(forward: Forward, compiler: Callable[[Forward], Forward]) -> Forward:
    compiled = compiler(forward)

    def run(*inputs: Any, **named: Any) -> Any:
        return (forward if _uncompiled.get() else compiled)(*inputs, **named)

    return run


def _with_input_gradients(forward: Forward) -> Forward:
    def tracked(states: Tensor | None) -> Tensor | None:
        if states is None or states.requires_grad or not torch.is_grad_enabled():
            return states
        return states.detach().requires_grad_()

    def run(
        block: Block, video: Tensor, text: Any, time: Tensor, context: Context, *streams: Any
    ) -> Any:
        text = tracked(text) if block.changes_text else text
        return forward(block, tracked(video), text, time, context, *map(tracked, streams))

    return run


def _with_dynamic_lengths(forward: Forward) -> Forward:
    def marked(
        block: Block, video: Tensor, text: Any, time: Tensor, context: Context, *streams: Any
    ) -> Any:
        # A block's first call must look like its later ones, which get fresh tensors.
        video = video.contiguous()
        streams = tuple(None if states is None else states.contiguous() for states in streams)
        if block.takes_any_time_rows:
            time, context = _with_time_rows(video, time, context)
        texts = text if isinstance(text, tuple) else [text]
        lengths = [(states, 1) for states in (video, *texts, time, *streams) if states is not None]
        for tensor, dim in (*lengths, *context.lengths()):
            if tensor.shape[dim] > 1:
                torch._dynamo.maybe_mark_dynamic(tensor, dim)
        return forward(block, video, text, time, context, *streams)

    return marked


def _with_time_rows(video: Tensor, time: Tensor, context: Context) -> tuple[Tensor, Context]:
    """Gives samples with and without clean tokens one form, and so one graph.

    A kernel looks a row up for next to nothing. A row's gradient takes atomic additions, though,
    so a single timestep whose embedder trains stays as it is.
    """
    rows = context.time_rows
    if rows is None and time.requires_grad:
        return time, context
    if rows is None:
        rows = video.new_zeros((), dtype=torch.long)
    if time.shape[1] == 1:  # The compiler would take a length of one as fixed.
        time = torch.cat([time, time], dim=1)
    rows = rows.expand(video.shape[:2]).clone(memory_format=torch.contiguous_format)
    return time, context._replace(time_rows=rows)
