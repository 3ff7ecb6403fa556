"""Recompute, offload and compilation, block by block.

Each replaces a block's `forward` in place. Names stay global, and FSDP2's hooks stay outside.
"""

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
from mm.models.predictors.base import Block
from mm.parallel.offload import offloaded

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
        if mode in ("selective", "full"):
            forward = _recomputed(forward, selective=mode == "selective", random=not ours)
        if compile_blocks:
            torch._dynamo.config.recompile_limit = _VARIANTS
            forward = torch.compile(forward)  # blocks share their code, so it compiles once
            forward = _with_any_length(forward) if ours and varying else forward
        block.forward = offloaded(forward, block) if index < offload else forward


def _recomputed(forward: Forward, selective: bool, random: bool) -> Forward:
    options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": random}
    if selective:
        options["context_fn"] = partial(create_selective_checkpoint_contexts, _keep_what_is_dear)

    def recomputed(*inputs: Any, **named: Any) -> Any:
        return checkpoint(forward, *inputs, **options, **named)

    return recomputed


def _keep_what_is_dear(context: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    """Keep what costs the most work for each stored value: attention over many keys, and the layer
    that narrows a feed-forward's states again."""
    narrows = operator is torch.ops.aten.addmm.default and args[2].shape[0] > 2 * args[2].shape[1]
    if narrows or (
        current().is_attention(operator) and _FEW_KEYS * _size(args[1]) > _size(args[0])
    ):
        return CheckpointPolicy.MUST_SAVE
    return CheckpointPolicy.PREFER_RECOMPUTE


def _size(tensor: Tensor) -> int:
    """While compiling, that of the first call: comparing the symbols would compile again."""
    count: Any = tensor.numel()
    return count.node.hint if isinstance(count, torch.SymInt) else count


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
