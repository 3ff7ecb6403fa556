"""Ulysses context parallelism. Ranks hold different tokens, and trade them for heads to attend.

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

from mm.device import current
from mm.nn.attention import VideoAttention
from mm.nn.predictor import Context, TokenSplit, Transformer


def split_tokens(predictor: Transformer, group: dist.ProcessGroup | None) -> None:
    """Without a group, or with one of a single rank, the predictor runs whole."""
    shared = group if group is not None and group.size() > 1 else None
    predictor.split = _Shares(shared) if shared else TokenSplit()
    for name, module in list(predictor.named_modules()):
        if isinstance(module, VideoAttention):
            predictor.set_submodule(name, _Ulysses(shared) if shared else VideoAttention())


def shares(tokens: int, ranks: int) -> list[int]:
    return [(tokens + rank) // ranks for rank in range(ranks)]


def _all_to_all(x: Tensor, receive: list[int], send: list[int], group: Any) -> Tensor:
    """Along the first dimension. Unlike dist's, it compiles and has a gradient."""
    received = all_to_all_single_autograd(x.contiguous(), receive, send, group)
    return received.wait() if isinstance(received, AsyncCollectiveTensor) else received


class _Ulysses(VideoAttention):
    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__()
        self.group, self.ranks, self.rank = group.group_name, group.size(), group.rank()

    def forward(
        self, qkv: Sequence[Tensor], context: Context, text: int = 0, visible: Tensor | None = None
    ) -> Tensor:
        tokens, ranks, own = context.tokens, self.ranks, qkv[0].shape[1] - text
        theirs, mine = shares(tokens, ranks), [own] * ranks
        joined = torch.stack([x.to(qkv[2].dtype) for x in qkv])  # one exchange instead of three
        joined = rearrange(joined, "three b l (r h) d -> r l three b h d", r=ranks)
        rows = _all_to_all(joined[:, :own].flatten(0, 1), theirs, mine, self.group)
        if text:  # every rank has all of the text, and only needs to take its heads
            rows = torch.cat([rows, joined[self.rank, own:]])
        q, k, v = rows.permute(1, 2, 0, 3, 4).unbind()
        rows = current().attention(q, k, v, visible).transpose(0, 1)
        if text:  # and gets all of it back
            pieces = rows[:tokens].split(theirs)
            rows = torch.cat([part for piece in pieces for part in (piece, rows[tokens:])])
        sizes = [own + text] * ranks, [share + text for share in theirs]
        return rearrange(
            _all_to_all(rows, *sizes, self.group), "(r l) b h d -> b l (r h) d", r=ranks
        )


class _Shares(TokenSplit):
    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group, self.ranks, self.rank = group.group_name, group.size(), group.rank()

    def mine(self, tensor: Tensor, dim: int) -> Tensor:
        return tensor.split(shares(tensor.shape[dim], self.ranks), dim)[self.rank].contiguous()

    def whole(self, tokens: Tensor, total: int) -> Tensor:
        """Every rank computes the same loss from this, and back-propagates into its own part."""
        sizes = shares(total, self.ranks)
        copies = tokens.detach().transpose(0, 1).repeat(self.ranks, 1, 1)
        gathered = _all_to_all(copies, sizes, [sizes[self.rank]] * self.ranks, self.group)
        parts = list(gathered.transpose(0, 1).split(sizes, 1))
        parts[self.rank] = tokens
        return torch.cat(parts, dim=1)
