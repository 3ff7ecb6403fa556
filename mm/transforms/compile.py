"""Recompute, offload and compilation, block by block.

Each replaces a block's `forward` in place. Names stay global, and FSDP2's hooks stay outside.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from mm.config.values import Recompute
from mm.device import current
from mm.nn.predictor import Block
from mm.storage.shards import is_distributed
from mm.transforms.offload import offloaded

Forward = Callable[..., Any]
# Kinds of block, batch sizes, masks and gradient modes multiply. Past this, torch runs eagerly.
_VARIANTS = 64
_FEW_KEYS = 8  # queries for each key, from which attention is cheap to repeat, as it is to text


def tune(
    blocks: Iterable[nn.Module],
    recompute: Recompute | Sequence[Recompute] | None,
    compile_blocks: bool | None,
    *,
    offload: int = 0,
    varying: bool = True,
) -> None:
    """`recompute` is one mode for all, or one a block. The first `offload` blocks keep their
    activations on the host. Lengths that are `varying` compile once."""
    for index, block in enumerate(blocks):
        mode = recompute if recompute is None or isinstance(recompute, str) else recompute[index]
        forward, ours = block.forward, isinstance(block, Block)
        # torch 2.13 fails on a compiled graph that both has DTensor weights and repeats attention.
        # So there, selective keeps all attention, and full recomputes around the graph.
        cut = bool(compile_blocks) and any(map(is_distributed, block.parameters()))
        if mode == "selective":
            forward = _recomputed(forward, not ours, partial(_keep_what_is_dear, cut))
        elif mode == "full" and not cut:
            forward = _recomputed(forward, not ours)
        if compile_blocks:
            torch._dynamo.config.recompile_limit = _VARIANTS
            forward = torch.compile(forward)  # blocks share their code, so it compiles once
            forward = _with_any_length(forward) if ours and varying else forward
        if mode == "full" and cut:
            forward = _recomputed(forward, not ours)
        block.forward = offloaded(forward, block) if index < offload else forward


def _recomputed(forward: Forward, random: bool, policy: Forward | None = None) -> Forward:
    options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": random}
    if policy:
        options["context_fn"] = partial(create_selective_checkpoint_contexts, policy)

    def recomputed(*inputs: Any, **named: Any) -> Any:
        return checkpoint(forward, *inputs, **options, **named)

    return recomputed


def _keep_what_is_dear(
    all_attention: bool, context: Any, operator: Any, *args: Any, **kwargs: Any
) -> CheckpointPolicy:
    """Keep what costs the most work for each stored value: attention over many keys, and the layer
    that narrows a feed-forward's states again."""
    narrows = operator is torch.ops.aten.addmm.default and args[2].shape[0] > 2 * args[2].shape[1]
    attends = current().is_attention(operator)
    if narrows or (attends and (all_attention or _FEW_KEYS * _size(args[1]) > _size(args[0]))):
        return CheckpointPolicy.MUST_SAVE
    return CheckpointPolicy.PREFER_RECOMPUTE


def _size(tensor: Tensor) -> int:
    """While compiling, that of the first call: comparing the symbols would compile again."""
    sizes: Any = tensor.shape
    return math.prod(size.node.hint if isinstance(size, torch.SymInt) else size for size in sizes)


def _with_any_length(forward: Forward) -> Forward:
    def marked(video: Tensor, text: Any, time: Tensor, context: Any) -> Any:
        # A block's first call must look like its later ones, which get fresh tensors.
        video = video.contiguous()
        lengths = [(video, 1), *((t, 1) for t in (text if isinstance(text, tuple) else [text]))]
        for tensor, dim in (*lengths, (time, 1), *context.lengths()):
            if tensor is not None and tensor.shape[dim] > 1:
                torch._dynamo.maybe_mark_dynamic(tensor, dim)
        return forward(video, text, time, context)

    return marked
