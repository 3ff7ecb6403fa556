"""LTX-Video: one token a latent, rotary positions in seconds and pixels, masked cross-attention."""

import math
from abc import ABC
from typing import ClassVar, Self

import torch
import torch.nn.functional as F
from pydantic import model_validator
from torch import Tensor, nn

from mm.config.keys import fixed
from mm.config.values import Depth, Rate, Shape, Size
from mm.device import current
from mm.families.base import TransformerConfig
from mm.nn import attention, layers
from mm.nn.block import Block, TextKeys
from mm.nn.modulation import add_gated, scale_and_shift
from mm.nn.states import Context, Hidden, Inputs
from mm.nn.transformer import Transformer

_TIME_DIM = 256
# Positions run from -1 to 1 over these.
_FULL_SECONDS = 20
_FULL_PIXELS = 2048


class LtxSettings(TransformerConfig, ABC):
    """The keys, and the sizes that the layers take from them. `LtxConfig` completes it."""

    num_layers: Depth = 28
    num_attention_heads: Size = 32
    attention_head_dim: Size = 64
    cross_attention_dim: Size = 2048
    in_channels: Size = 128
    out_channels: Size = 128
    caption_channels: Size = 4096
    norm_eps: Rate = 1e-6
    causal_stride: Size | None = fixed(
        None,
        "From 0.9.5: the frames that positions count for each latent but the first.",
        pinned=True,
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.attention_head_dim % 2:
            raise ValueError("predictor.attention_head_dim must be even")
        if self.cross_attention_dim != self.width:
            raise ValueError(f"predictor.cross_attention_dim must be the width, {self.width}")
        return self

    @property
    def patch(self) -> Shape:
        return (1, 1, 1)


@layers.cached_table(8)
def _rotary(
    grid: Shape,
    latent_stride: tuple[float, float],
    causal_stride: int | None,
    heads: int,
    width: int,
    device: torch.device,
) -> layers.Rotary:
    """The angles run across all heads. They reach 15,000 radians, where fp32's rounding is part
    of what the weights learned, so unlike the other families' these are not more precise."""
    seconds, pixels = latent_stride
    spans = ((seconds, _FULL_SECONDS), (pixels, _FULL_PIXELS), (pixels, _FULL_PIXELS))
    axes = [
        torch.arange(n).float() * step / full for n, (step, full) in zip(grid, spans, strict=True)
    ]
    if causal_stride:
        frames = ((torch.arange(grid[0]) - 1) * causal_stride + 1).clamp(min=0)
        axes[0] = frames.float() * (seconds / causal_stride) / _FULL_SECONDS
    rates = 10_000.0 ** torch.linspace(0, 1, width // 6) * math.pi / 2
    angles = (rates[:, None] * (torch.cartesian_prod(*axes)[:, None] * 2 - 1)).flatten(1)
    angles = F.pad(angles, (width // 2 - angles.shape[1], 0)).unflatten(1, (heads, -1))
    return layers.Rotary(*(layers.constant(t, device) for t in (angles.cos(), angles.sin())))


class LtxBlock(Block):
    tensor_parallel_plan: ClassVar = attention.SELF_AND_CROSS_PLAN
    takes_any_time_rows = True

    def __init__(self, config: LtxSettings) -> None:
        super().__init__()
        sizes = (config.num_attention_heads, config.attention_head_dim, 1e-5)
        self.eps = config.norm_eps
        self.scale_shift_table = nn.Parameter(torch.empty(6, config.width))
        self.attn1 = attention.SelfAttention(*sizes)
        self.attn2 = attention.CrossAttention(*sizes)
        self.ff = layers.FeedForward(config.width, 4 * config.width)

    def _modulate(self, x: Tensor, shift: Tensor, scale: Tensor, rows: Tensor | None) -> Tensor:
        normed = F.rms_norm(x.float(), x.shape[-1:], eps=self.eps)
        return scale_and_shift(normed, shift, scale, rows).to(x.dtype)

    def text_keys(self, text: Tensor, context: Context) -> TextKeys:
        return self.attn2.keys(text, context)

    def forward(
        self, video: Tensor, text: Tensor | TextKeys, time: Tensor, context: Context
    ) -> tuple[Tensor, None]:
        modulation = (self.scale_shift_table + time[:, :, :6]).unbind(2)
        shift, scale, gate, ff_shift, ff_scale, ff_gate = modulation
        rows = context.modulation_rows()
        attended = self.attn1(self._modulate(video, shift, scale, rows), context)
        video = add_gated(video, attended, gate, rows)
        video = video + self.attn2(video, text, context)
        widened = self.ff(self._modulate(video, ff_shift, ff_scale, rows))
        return add_gated(video, widened, ff_gate, rows), None


class _TimeEmbedding(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.emb = layers.named(timestep_embedder=layers.Mlp(_TIME_DIM, width, nn.SiLU()))
        self.linear = nn.Linear(width, 6 * width)

    def forward(self, timesteps: Tensor) -> Tensor:
        with current().autocast(torch.float32):
            state = self.emb(layers.timestep_embedding(timesteps, _TIME_DIM))
            return layers.modulation_and_embedding(state, self.linear)


class Ltx(Transformer):
    head_names: ClassVar = ("scale_shift_table", "proj_out")

    def __init__(self, config: LtxSettings) -> None:
        super().__init__(config.patch)
        self.config = config
        width = config.width
        self.proj_in = nn.Linear(config.in_channels, width)
        self.time_embed = _TimeEmbedding(width)
        self.caption_projection = layers.Mlp(config.caption_channels, width, nn.GELU("tanh"))
        self.transformer_blocks = nn.ModuleList(LtxBlock(config) for _ in range(config.num_layers))
        self.scale_shift_table = nn.Parameter(torch.empty(2, width))
        self.proj_out = nn.Linear(width, config.out_channels)

    def embed(self, inputs: Inputs) -> Hidden:
        (text,) = inputs.text
        tokens, grid = layers.patchify(inputs.latents, self.patch)
        states = self.caption_projection(text.states.float())
        time = self.time_embed(inputs.timesteps)
        return Hidden(
            self.proj_in(tokens),
            states,
            time,
            grid,
            text_lengths=text.lengths,
            latent_stride=inputs.latent_stride,
        )

    def context(self, hidden: Hidden) -> Context:
        sizes = (self.config.causal_stride, self.config.num_attention_heads, self.config.width)
        return Context(
            math.prod(hidden.grid),
            _rotary(hidden.grid, hidden.latent_stride, *sizes, hidden.video.device),
            visible=attention.visible_keys(hidden.text_lengths, hidden.text.shape[1]),
        )

    def head(self, hidden: Hidden, context: Context) -> Tensor:
        shift, scale = (self.scale_shift_table + hidden.time[:, :, 6:]).unbind(2)
        rows = context.modulation_rows()
        return self.proj_out(layers.modulate(hidden.video, shift, scale, 1e-6, rows))
