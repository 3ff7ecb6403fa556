"""LTX-2's attention over diffusers' layers, for the predictor and the text connectors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mm.device import current
from mm.nn.layers import Rotary

# From q, k and v to the attended values. Each is [B, tokens, heads, head width].
Kernel = Callable[[Tensor, Tensor, Tensor], Tensor]


def by_token(tables: Sequence[Tensor], heads: int) -> Rotary:
    """From diffusers' cosines and sines for one sample, to [L, heads, channel pairs] each."""
    if tables[0].ndim == 4:  # The `split` type has the heads first.
        return Rotary(*(table[0].transpose(0, 1).contiguous() for table in tables))
    return Rotary(*(table[0, :, ::2].unflatten(1, (heads, -1)).contiguous() for table in tables))


def _rotate(states: Tensor, rotary: Rotary, rope_type: str) -> Tensor:
    """A pair is two adjacent channels, or for `split` one from each half of a head."""
    cos, sin = rotary
    states = states.unflatten(2, (cos.shape[-2], -1))
    if rope_type == "interleaved":
        return current().rotary(states, cos, sin).flatten(2)
    first, second = states.float().chunk(2, dim=3)
    halves = first * cos - second * sin, second * cos + first * sin
    return torch.cat([half.to(states.dtype) for half in halves], dim=3).flatten(2)


def attend(
    layer: Any, states: Tensor, source: Tensor, kernel: Kernel | None, *rotaries: Rotary
) -> Tensor:
    """Runs one of diffusers' `LTX2Attention` layers.

    Args:
        layer: The layer, whose own processor is not used.
        states: The tokens that attend, [B, L, width].
        source: The tokens that they attend to.
        kernel: What mixes the values. Without one, each token keeps its own, as STG needs.
        rotaries: The positions of `states` and of `source`, if they have any.
    """
    heads = (-1, layer.head_dim)
    values = layer.to_v(source).unflatten(2, heads)
    if kernel is not None:
        q = layer.norm_q(layer.to_q(states))
        k = layer.norm_k(layer.to_k(source))
        if rotaries:
            q = _rotate(q, rotaries[0], layer.rope_type)
            k = _rotate(k, rotaries[1], layer.rope_type)
        values = kernel(q.unflatten(2, heads), k.unflatten(2, heads), values)
    if layer.to_gate_logits is not None:
        values = values * (2 * layer.to_gate_logits(states).sigmoid())[..., None]
    return layer.to_out[0](values.flatten(2))


def connector_attention(
    layer: Any, states: Tensor, source: None, mask: Tensor, tables: Sequence[Tensor], _: None
) -> Tensor:
    """The attention processor of the text connectors, which get one caption at a time."""
    rotary = by_token(tables, layer.heads)

    def kernel(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return current().attention(q, k, v, mask == 0)  # diffusers' mask is added to the scores.

    return attend(layer, states, states, kernel, rotary, rotary)
