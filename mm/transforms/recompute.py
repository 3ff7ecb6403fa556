"""`train.recompute`: a block's activations are rebuilt in the backward pass."""

import logging
import math
import warnings
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from mm.config.values import Recompute
from mm.device import current
from mm.distributed.layout import Layout
from mm.nn import lora_linear, quantized
from mm.nn.block import Block
from mm.nn.wrapping import Forward, wrap_forward

# torch addresses both to the author of a selective policy, and neither is for a user to act on.
warnings.filterwarnings("ignore", "A saved_tensors_hooks context", FutureWarning)
logging.getLogger("torch._higher_order_ops.wrap").addFilter(
    lambda record: "context_fn is passed" not in record.getMessage()
)

Passes = Literal["all", "packed", "unpacked"]

_FEW_KEYS = 8  # queries for each key, from which attention is cheap to repeat, as it is to text


def waiting(blocks: int, layout: Layout) -> int:
    """How many of a rank's blocks wait for their backward pass. Without a pipeline the last one's
    comes at once, so recomputing or offloading it would save nothing."""
    return blocks - 1 if layout.pp_size == 1 else blocks


def uniform(mode: Recompute, blocks: int, layout: Layout) -> list[Recompute]:
    return [mode if index < waiting(blocks, layout) else "none" for index in range(blocks)]


def recompute_block(
    block: nn.Module, mode: Recompute, keep_attention: bool = False, passes: Passes = "all"
) -> None:
    """With `keep_attention`, `selective` also keeps attention over few keys."""
    if mode != "none":
        random = not isinstance(block, Block) and not getattr(block, "draws_nothing", False)
        wrap_forward(block, _recomputed, mode, keep_attention, random, passes)


def _recomputed(
    forward: Forward, mode: Recompute, keep_attention: bool, random: bool, passes: Passes
) -> Forward:
    options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": random}
    if mode == "selective":
        policy = partial(_save_expensive_outputs, keep_attention)
        options["context_fn"] = partial(create_selective_checkpoint_contexts, policy)

    def recomputed(*inputs: Any, **named: Any) -> Any:
        if passes == "all" or passes == ("unpacked" if inputs[4].segments is None else "packed"):
            # torch keeps named inputs to itself, where offloading could not reach them.
            by_place = partial(_with_names, forward, tuple(named)) if named else forward
            return checkpoint(by_place, *inputs, *named.values(), **options)
        return forward(*inputs, **named)

    return recomputed


def _with_names(forward: Forward, names: tuple[str, ...], *values: Any) -> Any:
    """The last values go by these names."""
    count = len(values) - len(names)
    return forward(*values[:count], **dict(zip(names, values[count:], strict=True)))


def _save_expensive_outputs(
    all_attention: bool, context: Any, operator: Any, *args: Any, **kwargs: Any
) -> CheckpointPolicy:
    """Keep what costs the most work for each stored value: attention over many keys, and a product
    that narrows, as a feed-forward's second layer and a LoRA's first factor do."""
    narrows = False
    if operator in (torch.ops.aten.addmm.default, torch.ops.aten.mm.default):
        inputs, outputs = _sizes(args[-1])
        narrows = inputs > 2 * outputs
    elif operator in (quantized.OPERATOR, *lora_linear.OPERATORS):
        narrows = args[0].shape[-1] > 2 * args[1].shape[0]
    attends = current().is_attention(operator)
    if narrows or (attends and (all_attention or _has_many_keys(*args[:2]))):
        return CheckpointPolicy.MUST_SAVE
    return CheckpointPolicy.PREFER_RECOMPUTE


def _has_many_keys(queries: Tensor, keys: Tensor) -> bool:
    return _FEW_KEYS * math.prod(_sizes(keys)) > math.prod(_sizes(queries))


def _sizes(tensor: Tensor) -> list[int]:
    """While compiling, those of the first call: comparing the symbols would compile again."""
    sizes: Any = tensor.shape
    return [size.node.hint if isinstance(size, torch.SymInt) else size for size in sizes]
