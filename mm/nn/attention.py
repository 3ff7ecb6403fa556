"""The attention layers that the predictors share."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from mm.device import current
from mm.nn.block import ParallelStyle, TextKeys
from mm.nn.layers import RMSNorm, Rotary
from mm.nn.sparse import sparse_attention
from mm.nn.states import Context

Rows = Sequence[Tensor]  # each is [B, tokens, heads, D]


class VideoAttention(nn.Module):
    """The one seam through which attention reaches video tokens other than a token's own.

    The context says whether it is dense or sparse. This class is for one device, and context
    parallelism swaps it for a subclass.
    """

    def forward(
        self, qkv: Sequence[Tensor], context: Context, visible: Tensor | None = None
    ) -> Tensor:
        """Attention among the video's tokens and any others, such as the text's.

        Args:
            qkv: Each is [B, tokens, heads, D]: this rank's share of the video's tokens, and then
                all of the others.
            context: The block's context.
            visible: False for the keys that are padding, [B, 1, 1, all keys].
        """
        if context.tiles is not None:
            return sparse_attention(qkv, context.tiles, visible)
        q, k, v = qkv
        return current().attention(q, k, v, visible)

    def from_stream(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        """Attention from a stream that every rank has whole to the video, which is split."""
        return current().attention(q, k, v)


def visible_keys(lengths: Sequence[int], rows: int, before: int = 0) -> Tensor | None:
    """The mask for `Context.visible`, which hides the text's padding: [B, 1, 1, before + rows].

    Args:
        lengths: Each caption's length.
        rows: How many rows the text has with its padding.
        before: How many keys, all visible, come before the text's.

    Returns:
        None if nothing is padded, since attention is faster without a mask.
    """
    if min(lengths) == rows:
        return None
    mask = torch.arange(before + rows) < before + torch.tensor(lengths)[:, None]
    return current().upload(mask[:, None, None])


def _apart(
    attend: Callable[[Rows, Rows, Context], Rows], video: Rows, text: Rows, context: Context
) -> Rows:
    """Keeps the samples of a pack from attending to each other."""
    if context.segments is None:
        return attend(video, text, context)
    return context.segments.each(attend, video, text)


class _WideNormed(nn.Module):
    """q and k are normalised across all heads together.

    The three projections are separate, since one fused product is no faster.
    """

    def __init__(self, heads: int, head_dim: int, eps: float) -> None:
        super().__init__()
        width, self.head_dim = heads * head_dim, head_dim
        self.to_q, self.to_k, self.to_v = (nn.Linear(width, width) for _ in range(3))
        self.to_out = nn.Sequential(nn.Linear(width, width))
        self.norm_q, self.norm_k = (RMSNorm(width, eps) for _ in range(2))

    def by_head(self, *tensors: Tensor) -> list[Tensor]:
        return [tensor.unflatten(-1, (-1, self.head_dim)) for tensor in tensors]


class SelfAttention(_WideNormed):
    """Attention among the video's tokens, [B, L, D], with the context's rotary positions if any.

    It is where context parallelism, sparsity and packing step in.
    """

    def __init__(self, heads: int, head_dim: int, eps: float) -> None:
        super().__init__(heads, head_dim, eps)
        self.attend, self.my_heads = VideoAttention(), nn.Identity()

    def forward(self, x: Tensor, context: Context) -> Tensor:
        q, k, v = self.by_head(self.norm_q(self.to_q(x)), self.norm_k(self.to_k(x)), self.to_v(x))
        if context.rotary is not None:
            cos, sin = self.my_heads(context.rotary.cos), self.my_heads(context.rotary.sin)
            q, k = current().rotary(q, cos, sin), current().rotary(k, cos, sin)
        (attended,) = _apart(self._attend, (q, k, v), (), context)
        return self.to_out(attended.flatten(2))

    def _attend(self, qkv: Rows, _: Rows, context: Context) -> Rows:
        return [self.attend(qkv, context)]


class CrossAttention(_WideNormed):
    """Attention from the video's tokens, [B, L, D], to the text's, [B, S, D].

    It hides the keys that `Context.visible` hides. With `image`, it adds a second attention to
    the states that `context.conditions["image"]` holds.
    """

    def __init__(self, heads: int, head_dim: int, eps: float, image: bool = False) -> None:
        super().__init__(heads, head_dim, eps)
        if image:
            width = heads * head_dim
            self.add_k_proj, self.add_v_proj = nn.Linear(width, width), nn.Linear(width, width)
            self.norm_added_k = RMSNorm(width, eps)

    def keys(self, text: Tensor, context: Context) -> TextKeys:
        keys = self.by_head(self.norm_k(self.to_k(text)), self.to_v(text))
        return (*keys, *self._image_keys(context))

    def _image_keys(self, context: Context) -> Rows:
        if (image := context.conditions.get("image")) is None:
            return []
        return self.by_head(self.norm_added_k(self.add_k_proj(image)), self.add_v_proj(image))

    def forward(self, x: Tensor, text: Tensor | TextKeys, context: Context) -> Tensor:
        query = self.by_head(self.norm_q(self.to_q(x)))
        keys = text if isinstance(text, tuple) else self.keys(text, context)
        (attended,) = _apart(self._attend, query, keys, context)
        return self.to_out(attended.flatten(2))

    def _attend(self, query: Rows, keys: Rows, context: Context) -> Rows:
        (q,), (k, v, *image) = query, keys
        if context.padding is not None:
            attended = context.padding.attend(q, k, v)
        else:
            attended = current().attention(q, k, v, context.visible)
        # In a pack, only the segments' contexts have an image.
        if image_keys := image or self._image_keys(context):
            attended = attended + current().attention(q, *image_keys)
        return [attended]


# For a block with `attn1` (self-attention), `attn2` (cross-attention) and `ff` or `ffn`.
SELF_AND_CROSS_PLAN: Mapping[str, ParallelStyle] = {
    "attn?.to_[qkv]": "column",
    "attn?.add_[kv]_proj": "column",
    "attn?.norm_*": "wide_norm",
    "attn?.to_out.0": "row",
    "attn1.my_heads": "heads",
    "ff*.net.0.proj": "column",
    "ff*.net.2": "row",
}


class JointAttention(nn.Module):
    """Over video and text together, with q and k normalised within each head."""

    def __init__(
        self,
        heads: int,
        head_dim: int,
        norm: Callable[[int], nn.Module],
        *,
        bias: bool = True,
        text_weights: bool = False,
        output: bool = True,
    ) -> None:
        super().__init__()
        width, self.head_dim, self.text_weights = heads * head_dim, head_dim, text_weights
        self.to_q, self.to_k, self.to_v = (nn.Linear(width, width, bias) for _ in range(3))
        self.norm_q, self.norm_k = norm(head_dim), norm(head_dim)
        self.to_out = nn.Sequential(nn.Linear(width, width)) if output else nn.Identity()
        if text_weights:
            self.add_q_proj, self.add_k_proj, self.add_v_proj, self.to_add_out = (
                nn.Linear(width, width) for _ in range(4)
            )
            self.norm_added_q, self.norm_added_k = norm(head_dim), norm(head_dim)
        self.attend = VideoAttention()

    def forward(self, video: Tensor, text: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        shared = (self.to_q, self.to_k, self.to_v, self.norm_q, self.norm_k)
        for_text = shared
        if self.text_weights:
            projections = (self.add_q_proj, self.add_k_proj, self.add_v_proj)
            for_text = (*projections, self.norm_added_q, self.norm_added_k)
        qkv = self._qkv(video, shared, context.rotary), self._qkv(text, for_text, None)
        video, text = _apart(self._attend, *qkv, context)
        return self.to_out(video), (self.to_add_out if self.text_weights else self.to_out)(text)

    def _attend(self, video: Rows, text: Rows, context: Context) -> Rows:
        qkv = [torch.cat(pair, dim=1) for pair in zip(video, text, strict=True)]
        lengths = [video[0].shape[1], text[0].shape[1]]
        return self.attend(qkv, context, context.visible).flatten(2).split(lengths, 1)

    def _qkv(self, x: Tensor, layers: Sequence[nn.Module], rotary: Rotary | None) -> list[Tensor]:
        q, k, v = (layer(x).unflatten(-1, (-1, self.head_dim)) for layer in layers[:3])
        q, k = layers[3](q), layers[4](k)
        if rotary is not None:
            q, k = current().rotary(q, *rotary), current().rotary(k, *rotary)
        return [q.to(v.dtype), k.to(v.dtype), v]


JOINT_PLAN: Mapping[str, ParallelStyle] = {
    "attn*.to_[qkv]": "column",
    "attn*.add_[qkv]_proj": "column",
    "attn*.norm_*": "head_norm",
    "attn*.to_out.0": "row",
    "attn*.to_add_out": "row",
    "ff*.net.0.proj": "column",
    "ff*.net.2": "row",
}
