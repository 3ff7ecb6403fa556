"""Sparse attention written out as dense attention under a mask."""

import math

import torch
import torch.nn.functional as F

from mm.device import current
from mm.nn.sparse import sparse_attention
from mm.nn.tiles import Sparsity, tile_order


def mask_of(q, k, grid, tile, kept):
    """[B, heads, L, L], one tile at a time."""
    members = torch.from_numpy(tile_order(grid, tile)).split(math.prod(tile))
    mask = torch.zeros(len(q), q.shape[2], math.prod(grid), math.prod(grid), dtype=torch.bool)
    for sample in range(len(q)):
        for head in range(q.shape[2]):
            means = torch.stack([k[sample, own, head].mean(0) for own in members])
            for index, own in enumerate(members):
                ranked = (means @ q[sample, own, head].mean(0)).argsort(descending=True).tolist()
                for other in [index, *(n for n in ranked if n != index)][:kept]:
                    mask[sample, head, own[:, None], members[other]] = True
    return mask


def assert_matches_dense(grid, tile, text, dtype=torch.float32, parts=1, width=8, grads=True):
    tokens, sparsity, generator = math.prod(grid), Sparsity(0.6, tile), torch.manual_seed(0)
    *qkv, slope = torch.randn(4, 2, tokens + text, 3, width, generator=generator).to(dtype)
    lengths = torch.tensor([tokens + text, tokens + text // 2])
    visible = (torch.arange(tokens + text) < lengths[:, None])[:, None, None]

    exact = [x.double().requires_grad_() for x in qkv]
    kept = math.ceil(0.4 * math.ceil(tokens / math.prod(tile)))
    mask = F.pad(mask_of(*exact[:2], grid, tile, kept), (0, text, 0, text), value=True)
    assert not mask.all()
    expected = F.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in exact), attn_mask=mask & visible
    ).transpose(1, 2)
    expected = [expected, *torch.autograd.grad(expected, exact, slope.double())]

    here = current()
    ours = [here.upload(x).requires_grad_(grads) for x in qkv]
    tiles = sparsity.tiles(tokens, grid, here.torch_device)
    visible = here.upload(visible) if text else None
    got = [sum(sparse_attention(ours, tiles, visible, (n, parts)) for n in range(parts))]
    got += torch.autograd.grad(got[0], ours, here.upload(slope)) if grads else ()
    for own, right in zip(got, expected, strict=False):
        error = (own.cpu() - right).norm() / right.norm()
        assert error < (1e-5 if dtype == torch.float32 else 2 * torch.finfo(dtype).eps)
