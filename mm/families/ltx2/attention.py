"""LTX-2's attention over diffusers' `LTX2Attention`, in the predictor and the text connectors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mm.device import current
from mm.nn.layers import Rotary


def by_token(tables: Sequence[Tensor], heads: int, dtype: torch.dtype) -> Rotary:
    """From diffusers' cosines and sines for one sample, to [L, heads, channel pairs] each."""
    if tables[0].ndim == 4:  # The `split` type has the heads first.
        tables = [table[0].transpose(0, 1) for table in tables]
    else:
        tables = [table[0, :, ::2].unflatten(1, (heads, -1)) for table in tables]
    return Rotary(*(table.to(dtype).contiguous() for table in tables))


def _rotate(states: Tensor, rotary: Rotary, rope_type: str) -> Tensor:
    """A pair is two adjacent channels, or for `split` one from each half of a head."""
    cos, sin = rotary
    states = states.unflatten(2, (cos.shape[-2], -1))
    if rope_type == "interleaved":
        return current().rotary(states, cos, sin).flatten(2)
    # Written without joining the halves, so that both passes fuse into the norm's kernels.
    halves = states.unflatten(3, (2, -1))
    signs = torch.arange(-1, 2, 2, dtype=sin.dtype, device=sin.device)[:, None]
    turned = torch.addcmul(halves * cos[..., None, :], halves.flip(3), sin[..., None, :] * signs)
    return turned.to(states.dtype).flatten(2)


def values(layer: Any, source: Tensor) -> Tensor:
    return layer.to_v(source).unflatten(2, (-1, layer.head_dim))


def project(layer: Any, states: Tensor, source: Tensor, *rotaries: Rotary) -> list[Tensor]:
    """q from `states`, and k and v from `source`, each [B, tokens, heads, head width].

    `rotaries` are the positions of the two, if they have any.
    """
    q = layer.norm_q(layer.to_q(states))
    k = layer.norm_k(layer.to_k(source))
    if rotaries:
        q = _rotate(q, rotaries[0], layer.rope_type)
        k = _rotate(k, rotaries[1], layer.rope_type)
    return [*(x.unflatten(2, (-1, layer.head_dim)) for x in (q, k)), values(layer, source)]


def output(layer: Any, states: Tensor, attended: Tensor) -> Tensor:
    """From LTX-2.3 on, the states that attended also give each head a gate."""
    if layer.to_gate_logits is not None:
        attended = attended * (2 * layer.to_gate_logits(states).sigmoid())[..., None]
    return layer.to_out[0](attended.flatten(2))


def connector_attention(
    layer: Any, states: Tensor, source: None, mask: Tensor, tables: Sequence[Tensor], _: None
) -> Tensor:
    """The attention processor of the text connectors, which get one caption at a time."""
    rotary = by_token(tables, layer.heads, torch.float32)
    q, k, v = project(layer, states, states, rotary, rotary)
    visible = mask == 0  # diffusers' mask is added to the scores.
    return output(layer, states, current().attention(q, k, v, visible))
