"""Context parallelism. Ranks hold different tokens. To attend, neighbours trade tokens for heads
(Ulysses), and where the ranks do not divide the heads, such groups form a ring.

Shares may differ by one token, so nothing is padded or masked. A rank's weight gradients cover
its own tokens; FSDP2's reduction adds them up.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from einops import rearrange
from torch import Tensor
from torch.distributed._functional_collectives import (
    AsyncCollectiveTensor,
    all_to_all_single_autograd,
)

from mm.common.errors import UserError
from mm.distributed.layout import ulysses_and_ring
from mm.nn.attention import VideoAttention
from mm.nn.sparse import sparse_attention
from mm.nn.states import Context
from mm.nn.token_split import TokenSplit
from mm.nn.transformer import Transformer
from mm.transforms.ring import ring_attention


def split_tokens(predictor: Transformer, group: dist.ProcessGroup | None) -> None:
    """Without a group, or with one of a single rank, the predictor runs whole."""
    shared = group if group is not None and group.size() > 1 else None
    predictor.split = _Shares(shared) if shared else TokenSplit()
    seams = [name for name, layer in predictor.named_modules() if isinstance(layer, VideoAttention)]
    if shared and predictor.row_blocks() and not seams:
        raise UserError(
            f"parallel.cp needs the blocks of {type(predictor).__name__} to mix video tokens "
            "through SelfAttention or VideoAttention, and they have neither."
        )
    for name in seams:
        predictor.set_submodule(name, _Shared(shared) if shared else VideoAttention())


def shares(tokens: int, ranks: int) -> list[int]:
    return [(tokens + rank) // ranks for rank in range(ranks)]


def all_to_all(x: Tensor, receive: list[int], send: list[int], group: Any) -> Tensor:
    """Along the first dimension. Unlike dist's, it compiles and has a gradient."""
    received = all_to_all_single_autograd(x.contiguous(), receive, send, group)
    return received.wait() if isinstance(received, AsyncCollectiveTensor) else received


class _Shared(VideoAttention):
    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__()
        self.group, self.ranks, self.rank = group.group_name, group.size(), group.rank()

    def forward(
        self, qkv: Sequence[Tensor], context: Context, visible: Tensor | None = None
    ) -> Tensor:
        ulysses, ring = ulysses_and_ring(qkv[0].shape[2], self.ranks)
        place, lengths = self.rank // ulysses, shares(context.tokens, self.ranks)
        # A tile may choose any other, so sparse attention has no use for a ring. Each group takes
        # all of the tokens instead, and answers its part of the tiles.
        sparse = context.tiles is not None
        peers = range(self.ranks) if sparse else range(place * ulysses, (place + 1) * ulysses)
        qkv = [x.to(qkv[2].dtype) for x in qkv]
        if len(peers) > 1:
            qkv = self._by_heads(qkv, ulysses, peers, lengths)
        if ring == 1:
            attended = super().forward(qkv, context, visible)
        elif context.tiles is not None:
            attended = sparse_attention(qkv, context.tiles, visible, (place, ring))
        else:
            held = [sum(lengths[at : at + ulysses]) for at in range(0, self.ranks, ulysses)]
            visible = None if visible is None else visible[..., -qkv[1].shape[1] :]
            attended = ring_attention(*qkv, visible, self.group, ulysses, held)[0]
        return self._by_tokens(attended, ulysses, peers, lengths) if len(peers) > 1 else attended

    def from_stream(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        """Every rank answers all of the stream's few queries, as the video's keys go round."""
        lengths = shares(context.tokens, self.ranks)
        return ring_attention(q.to(v.dtype), k.to(v.dtype), v, None, self.group, 1, lengths)[0]

    def _by_heads(
        self, qkv: Sequence[Tensor], ulysses: int, peers: range, lengths: list[int]
    ) -> Sequence[Tensor]:
        """From this rank's tokens with all heads, to its peers' tokens with its own heads."""
        share = lengths[self.rank]
        joined = torch.stack(list(qkv))  # one exchange instead of three
        joined = rearrange(joined, "three b l (u h) d -> u l three b h d", u=ulysses)
        sent = joined[:, :share].expand(len(peers) // ulysses, *[-1] * joined.ndim).flatten(0, 2)
        rows = self._exchange(sent, peers, lengths, [share] * self.ranks)
        if joined.shape[1] > share:  # Every rank has all of the text, and only takes its heads.
            rows = torch.cat([rows, joined[self.rank % ulysses, share:]])
        return rows.permute(1, 2, 0, 3, 4).unbind()

    def _by_tokens(
        self, attended: Tensor, ulysses: int, peers: range, lengths: list[int]
    ) -> Tensor:
        """The way back. Each peer gets all of the text, and the groups' parts add up."""
        rows, peer_lengths = attended.transpose(0, 1), lengths[peers.start : peers.stop]
        if text := len(rows) - sum(peer_lengths):
            *pieces, last = rows.split([*peer_lengths, text])
            rows = torch.cat([part for piece in pieces for part in (piece, last)])
        sizes = [length + text for length in lengths]
        rows = self._exchange(rows, peers, [sizes[self.rank]] * self.ranks, sizes)
        parts = rearrange(
            rows, "(g u l) b h d -> g b l (u h) d", g=len(peers) // ulysses, u=ulysses
        )
        return parts.sum(0).to(parts.dtype) if len(parts) > 1 else parts.squeeze(0)

    def _exchange(self, rows: Tensor, peers: range, receive: list[int], send: list[int]) -> Tensor:
        """With `peers` alone, but through the one process group."""
        receive, send = (
            [size if rank in peers else 0 for rank, size in enumerate(sizes)]
            for sizes in (receive, send)
        )
        return all_to_all(rows, receive, send, self.group)


class _Shares(TokenSplit):
    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group, self.ranks, self.rank = group.group_name, group.size(), group.rank()

    def mine(self, tensor: Tensor, dim: int) -> Tensor:
        return tensor.split(shares(tensor.shape[dim], self.ranks), dim)[self.rank].contiguous()

    def whole(self, tokens: Tensor, total: int) -> Tensor:
        """Every rank computes the same loss from this, and back-propagates into its own part."""
        parts = list(self.gather(tokens.detach(), total).split(shares(total, self.ranks), 1))
        parts[self.rank] = tokens
        return torch.cat(parts, dim=1)

    def gather(self, tokens: Tensor, total: int) -> Tensor:
        sizes = shares(total, self.ranks)
        copies = tokens.transpose(0, 1).repeat(self.ranks, 1, 1)
        gathered = all_to_all(copies, sizes, [sizes[self.rank]] * self.ranks, self.group)
        return gathered.transpose(0, 1)

    def once(self, tensor: Tensor) -> Tensor:
        """The value stays as it is, and each rank back-propagates an equal part of the gradient."""
        return tensor.detach() + (tensor - tensor.detach()) / self.ranks
