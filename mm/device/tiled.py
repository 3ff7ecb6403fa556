"""Attention from each tile of queries to some tiles of keys, in two ways.

q is [B, heads, tiles, size, D], and k and v are alike but for their number of tiles. `chosen` is
[B, heads, q's tiles, kept]. `visible` is [B, k's tiles, size], or None if every key is.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

import mm.device

# Values of the keys that are gathered at a time: what a processor's cache holds, or what keeps
# an accelerator busy.
_CHUNK = {False: 1 << 21, True: 1 << 24}


def _chunks(
    k: Tensor, v: Tensor, chosen: Tensor, visible: Tensor | None
) -> Iterator[tuple[slice, Tensor, tuple[Tensor, Tensor, Tensor | None]]]:
    """Each head's tile is a sample of one head. Yields a run of them, the key tiles that they
    read, and the keys, values and mask."""
    batch, heads, count, size, width = k.shape
    starts = torch.arange(batch * heads, device=k.device).view(batch, heads, 1, 1) * count
    wanted = (chosen + starts).flatten(0, 2)
    k, v = k.flatten(0, 2), v.flatten(0, 2)
    if visible is not None and visible.is_cpu and visible.all():  # A mask would only slow it down.
        visible = None
    visible = None if visible is None else visible.repeat_interleave(heads, 0).flatten(0, 1)
    length = wanted.shape[1] * size
    step = max(torch.get_num_threads() * k.is_cpu, _CHUNK[not k.is_cpu] // (length * width), 1)
    for start in range(0, len(wanted), step):
        tiles = wanted[rows := slice(start, start + step)].flatten()
        keys, values = (x.index_select(0, tiles).view(-1, length, 1, width) for x in (k, v))
        mask = None if visible is None else visible[tiles].view(-1, 1, 1, length)
        yield rows, tiles, (keys, values, mask)


def _as_samples(x: Tensor) -> Tensor:
    return x.flatten(0, 2)[:, :, None]


# One operator, so that the compiler and selective recompute do not look into its loop.
@torch.library.custom_op("mm::tile_attention", mutates_args=())
def gathered(
    q: Tensor, k: Tensor, v: Tensor, chosen: Tensor, visible: Tensor | None
) -> tuple[Tensor, Tensor]:
    """By the fused kernel, on copies of the chosen tiles. Also returns the log-sum-exp."""
    out, lse = empty_results(q)
    queries, here = _as_samples(q), mm.device.current()
    for rows, _, keys in _chunks(k, v, chosen, visible):
        _as_samples(out)[rows], _as_samples(lse)[rows] = here.attention_forward(
            queries[rows], *keys
        )
    return out, lse


@gathered.register_fake
def empty_results(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """For attention's output and log-sum-exp."""
    return q.new_empty(q.shape), q.new_empty(q.shape[:-1], dtype=torch.float32)


@torch.library.custom_op("mm::tile_gradients", mutates_args=())
def _gradients(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    chosen: Tensor,
    visible: Tensor | None,
    out: Tensor,
    lse: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """The copies are many times the keys, so they are made again and not kept."""
    dq, dk, dv = q.new_empty(q.shape), *(k.new_zeros(k.shape, dtype=torch.float32) for _ in "kv")
    grad, q, out, lse = map(_as_samples, (grad, q, out, lse))
    for rows, tiles, keys in _chunks(k, v, chosen, visible):
        _as_samples(dq)[rows], *pieces = mm.device.current().attention_backward(
            grad[rows], out[rows], lse[rows], q[rows], *keys
        )
        for total, piece in zip((dk, dv), pieces, strict=True):
            total.flatten(0, 2).index_add_(0, tiles, piece.reshape(-1, *k.shape[3:]).float())
    return dq, dk.to(k.dtype), dv.to(v.dtype)


_gradients.register_fake(lambda grad, *inputs: tuple(x.new_empty(x.shape) for x in inputs[:3]))
gathered.register_autograd(
    lambda ctx, grad, _: (*_gradients(grad, *ctx.saved_tensors), None, None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs, *output),
)


def _flags(chosen: Tensor, visible: Tensor | None, count: int, size: int) -> tuple[Tensor, Tensor]:
    """For each tile of queries, which of `count` tiles it chose; and the visible keys."""
    picked = chosen.new_zeros(*chosen.shape[:3], count, dtype=torch.bool).scatter(3, chosen, True)
    seen = picked.new_ones(len(picked), count, size)
    return picked, seen if visible is None else seen.copy_(visible)


# An operator, since flex_attention's mask can only read tensors that the compiler has not fused.
_stored_flags = torch.library.custom_op("mm::tile_flags", _flags, mutates_args=())
_stored_flags.register_fake(_flags)


def block_mask(chosen: Tensor, visible: Tensor | None, count: int, size: int) -> Any:
    from torch.nn.attention.flex_attention import BlockMask

    picked, seen = _stored_flags(chosen, visible, count, size)

    def lists(tiles: Tensor) -> tuple[Tensor, Tensor]:
        flags = tiles.int()
        return flags.sum(3).int(), flags.argsort(dim=3, descending=True, stable=True).int()

    def attends(sample: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        # Uncompiled, flex_attention reads this alone and not the lists.
        shown = seen[sample, key // size, key % size]
        return picked[sample, head, query // size, key // size] & shown

    whole = seen.all(2)[:, None, None]  # the kernel asks `attends` only of the others
    return BlockMask.from_kv_blocks(*lists(picked & ~whole), *lists(picked & whole), size, attends)


def block_sparse(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    chosen: Tensor,
    visible: Tensor | None,
    options: dict[str, int] | None = None,
) -> Tensor:
    """By flex_attention, which reads the chosen tiles where they are. `options` tune its kernel."""
    flex: Any = _flex if torch.compiler.is_compiling() else _compiled_flex()
    out = flex(*(x.flatten(2, 3) for x in (q, k, v)), chosen, visible, q.shape[3], options)
    return out.unflatten(2, q.shape[2:4])


def _flex(
    q: Tensor, k: Tensor, v: Tensor, chosen: Tensor, visible: Tensor | None, size: int, options: Any
) -> Any:
    from torch.nn.attention.flex_attention import flex_attention

    mask = block_mask(chosen, visible, k.shape[2] // size, size)
    return flex_attention(q, k, v, block_mask=mask, kernel_options=options)


@cache
def _compiled_flex() -> Any:
    return torch.compile(_flex)
