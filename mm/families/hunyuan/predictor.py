"""HunyuanVideo's predictor: two-stream and then one-stream blocks of masked joint attention.

With token_replace, the time states are [B, 2, D]: the first frame's, then those of all the rest.
"""

import math
from abc import ABC
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, ClassVar, Literal, Self

import torch
import torch.nn.functional as F
from pydantic import Field, model_validator
from torch import Tensor, nn

from mm.config.keys import fixed, free
from mm.config.values import Amount, Count, Depth, Rate, Shape, Size
from mm.device import current
from mm.families.base import Dimensions, TransformerConfig
from mm.families.hunyuan.conditioners import FRAME
from mm.nn import attention, layers
from mm.nn.block import Block
from mm.nn.features import Text
from mm.nn.modulation import add_gated, gather_rows
from mm.nn.states import Context, Hidden, Inputs
from mm.nn.transformer import Transformer

_TIME_DIM = 256
_EPS = 1e-6


class HunyuanSettings(TransformerConfig, ABC):
    """The keys, and the sizes that the layers take from them. `HunyuanConfig` completes it."""

    num_layers: Depth = 20
    num_single_layers: Annotated[Count, Field(le=1024)] = 40
    num_refiner_layers: Depth = 2
    num_attention_heads: Size = 24
    attention_head_dim: Size = 128
    mlp_ratio: Rate = 4.0
    in_channels: Size = 16
    out_channels: Size = 16
    patch_size: Size = 2
    patch_size_t: Size = 1
    text_embed_dim: Size = 4096
    pooled_projection_dim: Size = 768
    guidance_embeds: bool = True
    rope_theta: Rate = 256.0
    rope_axes_dim: tuple[Size, Size, Size] = (16, 56, 56)
    train_guidance: Amount = fixed(
        1.0, "The embedded guidance in training. At 1 it fits the unguided target."
    )
    true_cfg_scale: Amount | None = free(
        None, "Guidance against a negative prompt, beside the embedded guidance."
    )
    image_condition_type: Literal["token_replace", "latent_concat"] | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if sum(size // 2 * 2 for size in self.rope_axes_dim) != self.attention_head_dim:
            raise ValueError(
                "predictor.rope_axes_dim must be even and add up to attention_head_dim"
            )
        if self.replaces_frame and self.patch_size_t > 1:
            raise ValueError("predictor.image_condition_type=token_replace needs patch_size_t=1")
        return self

    @property
    def replaces_frame(self) -> bool:
        return self.image_condition_type == "token_replace"

    @property
    def patch(self) -> Shape:
        return (self.patch_size_t, self.patch_size, self.patch_size)

    @property
    def dimensions(self) -> Dimensions:
        blocks = self.num_layers + self.num_single_layers
        ffn = int(self.width * self.mlp_ratio)
        return super().dimensions._replace(blocks=blocks, ffn_width=ffn)


class _Modulations(nn.Module):
    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, count * width)
        self.count = count

    def forward(self, time: Tensor) -> Sequence[Tensor]:
        return self.linear(F.silu(time)).float().chunk(self.count, dim=-1)


def _by_frame(
    function: Callable[..., Tensor],
    states: Sequence[Tensor],
    modulations: Sequence[Tensor],
    context: Context,
) -> Tensor:
    """Gives the first frame's tokens their own modulations, if they have any.

    Whatever a rank holds of that frame is among its first tokens, so only a frame's worth needs a
    row for each token. A row for every one would take several times the states' memory.
    """
    # Rows with a batch dimension are routed or packed, and so come in any order.
    if context.time_rows is None or context.time_rows.ndim == 2:
        return function(*states, *context.for_video(modulations))
    rows = context.time_rows[: context.grid[1] * context.grid[2]]
    sizes = [len(rows), states[0].shape[1] - len(rows)]
    first, rest = zip(*(x.split(sizes, dim=1) for x in states), strict=True)
    pieces = [
        function(*first, *(gather_rows(part, rows) for part in modulations)),
        function(*rest, *(part[:, 1:] for part in modulations)),
    ]
    return torch.cat(pieces, dim=1)


def _with_text_rows(context: Context, text: Tensor, time: Tensor) -> Context:
    """For `_by_frame` on the video and the text end to end."""
    if context.time_rows is None or context.time_rows.ndim == 1:
        return context
    last = context.time_rows.new_full(text.shape[:2], time.shape[1] - 1)
    rows = last if context.text_time_rows is None else context.text_time_rows
    return context._replace(time_rows=torch.cat([context.time_rows, rows], dim=1))


def _modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return layers.modulate(x, shift, scale, _EPS)


def _joint(config: HunyuanSettings, two_streams: bool) -> attention.JointAttention:
    sizes = (config.num_attention_heads, config.attention_head_dim)
    norm = partial(layers.RMSNorm, eps=_EPS)
    return attention.JointAttention(*sizes, norm, text_weights=two_streams, output=two_streams)


class TwoStreamBlock(Block):
    tensor_parallel_plan: ClassVar = attention.JOINT_PLAN
    changes_text = True

    def __init__(self, config: HunyuanSettings) -> None:
        super().__init__()
        _, _, width, ffn = config.dimensions
        self.norm1 = _Modulations(width, 6)
        self.norm1_context = _Modulations(width, 6)
        self.attn = _joint(config, two_streams=True)
        self.ff = layers.FeedForward(width, ffn)
        self.ff_context = layers.FeedForward(width, ffn)

    def forward(
        self, video: Tensor, text: Tensor, time: Tensor, context: Context
    ) -> tuple[Tensor, Tensor]:
        shift, scale, gate, ff_shift, ff_scale, ff_gate = self.norm1(time)
        text_shift, text_scale, text_gate, *text_ff = context.for_text(self.norm1_context(time))
        normed = _by_frame(_modulate, [video], [shift, scale], context)
        update, text_update = self.attn(normed, _modulate(text, text_shift, text_scale), context)
        video = _by_frame(add_gated, [video, update], [gate], context)
        text = add_gated(text, text_update, text_gate)

        update = self.ff(_by_frame(_modulate, [video], [ff_shift, ff_scale], context))
        video = _by_frame(add_gated, [video, update], [ff_gate], context)
        text_shift, text_scale, text_gate = text_ff
        text_update = self.ff_context(_modulate(text, text_shift, text_scale))
        return video, add_gated(text, text_update, text_gate)


class OneStreamBlock(Block, layers.TokenWise):
    """Attention and the feed-forward run side by side, into one output layer."""

    # That layer's inputs are two tensors end to end, which a cut by rows would not line up with.
    tensor_parallel_plan: ClassVar = {
        **attention.JOINT_PLAN,
        "proj_mlp": "column",
        "proj_out": "column",
        "whole": "gather",
    }

    def __init__(self, config: HunyuanSettings) -> None:
        super().__init__()
        _, _, width, ffn = config.dimensions
        self.norm = _Modulations(width, 3)
        self.attn = _joint(config, two_streams=False)
        self.proj_mlp = nn.Linear(width, ffn)
        self.proj_out = nn.Linear(width + ffn, width)
        self.whole = nn.Identity()

    def forward(
        self, video: Tensor, text: Tensor, time: Tensor, context: Context
    ) -> tuple[Tensor, Tensor]:
        shift, scale, gate = self.norm(time)
        both = torch.cat([video, text], dim=1)
        lengths = [video.shape[1], text.shape[1]]
        wider = _with_text_rows(context, text, time)
        normed = _by_frame(_modulate, [both], [shift, scale], wider)
        attended = torch.cat(self.attn(*normed.split(lengths, dim=1), context), dim=1)
        update = self.in_chunks(self._update, normed, attended)
        both = _by_frame(add_gated, [both, update], [gate], wider)
        video, text = both.split(lengths, dim=1)
        return video, text

    def _update(self, normed: Tensor, attended: Tensor) -> Tensor:
        widened = current().gelu(self.proj_mlp(normed))
        joined = torch.cat([self.whole(attended), self.whole(widened)], dim=2)
        return self.whole(self.proj_out(joined))


class _TimeAndText(nn.Module):
    def __init__(self, text_width: int, width: int, guidance: bool = False) -> None:
        super().__init__()
        self.timestep_embedder = layers.Mlp(_TIME_DIM, width, nn.SiLU())
        self.text_embedder = layers.Mlp(text_width, width, nn.SiLU())
        self.guidance_embedder = layers.Mlp(_TIME_DIM, width, nn.SiLU()) if guidance else None

    def forward(
        self, timesteps: Tensor, pooled: Tensor, guidance: float = 0.0, clean: bool = False
    ) -> Tensor:
        """With `clean`, the state for timestep zero comes first. It knows of no guidance."""
        with current().autocast(torch.float32):
            state = self.timestep_embedder(layers.timestep_embedding(timesteps, _TIME_DIM))
            if self.guidance_embedder:
                level = torch.full_like(timesteps, guidance) * 1000
                state = state + self.guidance_embedder(layers.timestep_embedding(level, _TIME_DIM))
            if clean:
                zero = layers.timestep_embedding(torch.zeros_like(timesteps), _TIME_DIM)
                state = torch.cat([self.timestep_embedder(zero), state], dim=1)
            return state + self.text_embedder(pooled.float())


class _TextAttention(nn.Module):
    def __init__(self, heads: int, width: int) -> None:
        super().__init__()
        self.to_q, self.to_k, self.to_v = (nn.Linear(width, width) for _ in range(3))
        self.to_out = nn.Sequential(nn.Linear(width, width))
        self.heads = heads

    def forward(self, x: Tensor, visible: Tensor | None) -> Tensor:
        q, k, v = (f(x).unflatten(-1, (self.heads, -1)) for f in (self.to_q, self.to_k, self.to_v))
        return self.to_out(current().attention(q, k, v, visible).flatten(2))


class _RefinerBlock(nn.Module):
    def __init__(self, heads: int, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = layers.LayerNorm(width, _EPS), layers.LayerNorm(width, _EPS)
        self.attn = _TextAttention(heads, width)
        self.norm_out = _Modulations(width, 2)
        self.ff = layers.FeedForward(width, 4 * width, nn.SiLU())

    def forward(self, x: Tensor, time: Tensor, visible: Tensor | None) -> Tensor:
        gate, ff_gate = self.norm_out(time)
        x = add_gated(x, self.attn(self.norm1(x), visible), gate)
        return add_gated(x, self.ff(self.norm2(x)), ff_gate)


class _Refiner(nn.Module):
    """Lets a causal language model's states see the whole caption."""

    def __init__(self, config: HunyuanSettings) -> None:
        super().__init__()
        _, heads, width, _ = config.dimensions
        self.time_text_embed = _TimeAndText(config.text_embed_dim, width)
        self.proj_in = nn.Linear(config.text_embed_dim, width)
        blocks = nn.ModuleList(
            _RefinerBlock(heads, width) for _ in range(config.num_refiner_layers)
        )
        self.token_refiner = nn.ModuleDict({"refiner_blocks": blocks})

    def forward(self, text: Text, timesteps: Tensor) -> Tensor:
        states = text.states.float()
        counts = current().upload(torch.tensor(text.lengths))
        time = self.time_text_embed(timesteps, states.sum(1, keepdim=True) / counts[:, None, None])
        x = self.proj_in(states)
        visible = attention.visible_keys(text.lengths, states.shape[1])
        for block in self.token_refiner["refiner_blocks"].children():
            x = block(x, time, visible)
        return x


class Hunyuan(Transformer):
    block_lists: ClassVar = ("transformer_blocks", "single_transformer_blocks")
    head_names: ClassVar = ("norm_out", "proj_out")

    def __init__(self, config: HunyuanSettings) -> None:
        super().__init__(config.patch)
        self.config = config
        width = config.width
        self.x_embedder = layers.named(
            proj=layers.PatchEmbedding(config.in_channels, width, config.patch)
        )
        self.context_embedder = _Refiner(config)
        self.time_text_embed = _TimeAndText(
            config.pooled_projection_dim, width, config.guidance_embeds
        )
        self.transformer_blocks = nn.ModuleList(
            TwoStreamBlock(config) for _ in range(config.num_layers)
        )
        singles = (OneStreamBlock(config) for _ in range(config.num_single_layers))
        self.single_transformer_blocks = nn.ModuleList(singles)
        self.norm_out = _Modulations(width, 2)
        self.proj_out = nn.Linear(width, config.out_channels * math.prod(config.patch))

    def embed(self, inputs: Inputs) -> Hidden:
        config = self.config
        latents = inputs.latents
        text, pooled = inputs.text
        if config.image_condition_type == "latent_concat":
            frame = F.pad(inputs.conditions[FRAME], (0, 0, 0, 0, 0, 0, 0, 1), value=1)  # its mask
            blank = (0, 0, 0, 0, 0, latents.shape[2] - 1)
            latents = torch.cat([latents, F.pad(frame, blank)], dim=1)
        patches, grid = layers.patchify(latents, self.patch)
        timesteps = inputs.timesteps.reshape(len(latents), -1)[:, -1]
        guidance = config.train_guidance if inputs.guidance is None else inputs.guidance
        time = self.time_text_embed(
            timesteps, pooled.states[:, :1], guidance, config.replaces_frame
        )
        refined = self.context_embedder(text, timesteps)
        return Hidden(self.x_embedder(patches), refined, time, grid, text_lengths=text.lengths)

    def context(self, hidden: Hidden) -> Context:
        config = self.config
        tokens = math.prod(hidden.grid)
        axes = layers.counted(hidden.grid)
        pairs = tuple(size // 2 for size in config.rope_axes_dim)
        return Context(
            tokens,
            layers.rotary_table(axes, pairs, hidden.video.device, config.rope_theta),
            visible=attention.visible_keys(hidden.text_lengths, hidden.text.shape[1], tokens),
        )

    def head(self, hidden: Hidden, context: Context) -> Tensor:
        scale, shift = self.norm_out(hidden.time[:, -1:])
        patches = self.proj_out(layers.modulate(hidden.video, shift, scale, _EPS))
        return layers.channels_last(patches, self.config.out_channels)
