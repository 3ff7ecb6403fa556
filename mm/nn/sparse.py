"""Trainable sparse attention, after arXiv 2505.13389, without its gated coarse output.

The tiles' mean queries and keys choose, for each head and tile, the tiles that it attends to. The
choice has no gradient. What follows the grid's tokens, such as text, sound or a reference, is never
skipped, as a query or as a key.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mm.device import current
from mm.nn.tiles import Tiles


def sparse_attention(
    qkv: Sequence[Tensor],
    tiles: Tiles,
    visible: Tensor | None = None,
    part: tuple[int, int] = (0, 1),
) -> Tensor:
    """Each is [B, L + text, heads, D]. With `part` (i, n), only the i-th of n shares of the tiles
    is answered, and the text only in the first. The rest gets zeros, so that the parts add up."""
    q, k, v = (x.to(qkv[2].dtype) for x in qkv)
    (count, size), tokens = tiles.order.shape, len(tiles.places)
    text = q.shape[1] - tokens
    first, last = (count * index // part[1] for index in (part[0], part[0] + 1))
    queries, keys, values = (_in_tiles(x[:, :tokens] if text else x, tiles) for x in (q, k, v))
    real = (torch.arange(count * size, device=q.device) < tokens).view(count, size)
    chosen = choose(queries, keys, real, len(tiles.slots))[:, :, first:last]
    seen = real.expand(len(q), -1, -1)
    if text:  # as further tiles, which all choose
        more = -(-text // size)
        rows = torch.arange(more * size, device=q.device).view(more, size)
        order = rows.clamp(max=text - 1)
        keys = torch.cat([keys, _text_in_tiles(k[:, tokens:], order)], dim=2)
        values = torch.cat([values, _text_in_tiles(v[:, tokens:], order)], dim=2)
        shown = (rows < text).expand(len(q), -1, -1)
        shown = shown if visible is None else shown & visible[:, 0, 0, tokens + order]
        seen = torch.cat([seen, shown], dim=1)
        always = torch.arange(count, count + more, device=q.device)
        chosen = torch.cat([chosen, always.expand(*chosen.shape[:3], -1)], dim=3)
    # Compiled, the lengths are symbols, and asking would give the two answers a graph each.
    padded = torch.compiler.is_compiling() or bool(text or tokens < count * size)
    attended = current().tile_attention(
        queries[:, :, first:last], keys, values, chosen, seen if padded else None
    )
    if part[1] > 1:
        attended = F.pad(attended, (0, 0, 0, 0, first, count - last))
    in_order = attended.flatten(2, 3).transpose(1, 2)
    video = _Reorder.apply(in_order, 1, tiles.places, tiles.order.flatten(), real.view(-1, 1, 1))
    if not text:
        return video
    answered = current().attention(q[:, tokens:], k, v, visible)
    return torch.cat([video, answered if part[0] == 0 else answered * 0], dim=1)


def choose(queries: Tensor, keys: Tensor, real: Tensor, kept: int) -> Tensor:
    """[B, heads, tiles, kept], from [B, heads, tiles, size, D]. A tile always keeps itself."""
    with current().autocast(torch.float32):
        weights = (real / real.sum(1, keepdim=True))[..., None]
        q, k = ((x.detach() * weights).sum(3) for x in (queries, keys))
        itself = torch.eye(len(real), dtype=torch.bool, device=real.device)
        return (q @ k.mT).masked_fill(itself, torch.inf).topk(kept).indices


def _in_tiles(x: Tensor, tiles: Tiles) -> Tensor:
    """From [B, L, heads, D] to [B, heads, tiles, size, D].

    The repeats that fill the last tile are hidden as keys and dropped as queries, so they have no
    gradient to add to their token's.
    """
    ordered = _Reorder.apply(x.transpose(1, 2), 2, tiles.order.flatten(), tiles.places, None)
    return ordered.unflatten(2, tiles.order.shape)


def _text_in_tiles(x: Tensor, order: Tensor) -> Tensor:
    return x.transpose(1, 2).index_select(2, order.flatten()).unflatten(2, order.shape)


class _Reorder(torch.autograd.Function):
    """`index_select`, whose gradient is selected by the inverse order. Autograd would use atomic
    additions, which the compiler cannot fuse. `taken` marks the inputs that reach the output."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, dim: int, order: Tensor, inverse: Tensor, taken: Tensor | None
    ) -> Tensor:
        ctx.dim = dim
        ctx.save_for_backward(inverse, taken)
        return x.index_select(dim, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inverse, taken = ctx.saved_tensors
        grad = grad.index_select(ctx.dim, inverse)
        return grad if taken is None else grad * taken, None, None, None, None
