"""CogVideoX 2B, 5B and 1.5: text and video share weights and attend jointly, with no mask."""

import math
from abc import ABC
from collections.abc import Sequence
from functools import partial
from typing import ClassVar, Self

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import model_validator
from torch import Tensor, nn

from mm.common.errors import UserError
from mm.config.values import Depth, Rate, Shape, Size
from mm.device import current
from mm.families.base import TransformerConfig
from mm.families.cogvideox.conditioners import FRAME
from mm.nn import attention, layers
from mm.nn.block import Block
from mm.nn.modulation import add_gated
from mm.nn.states import Context, Hidden, Inputs
from mm.nn.transformer import Transformer

TABLE_STRIDE = 4  # frames for each one in the learned table
_MOTION = 2.0  # what the authors always give the ofs embedding


class CogVideoXSettings(TransformerConfig, ABC):
    """The keys, and the sizes that the layers take from them. `CogVideoXConfig` completes it."""

    num_layers: Depth = 30
    num_attention_heads: Size = 30
    attention_head_dim: Size = 64
    in_channels: Size = 16
    out_channels: Size = 16
    time_embed_dim: Size = 512
    text_embed_dim: Size = 4096
    patch_size: Size = 2
    patch_size_t: Size | None = None
    patch_bias: bool = True
    attention_bias: bool = True
    norm_eps: Rate = 1e-5
    sample_frames: Size = 49
    sample_height: Size = 60
    sample_width: Size = 90
    max_text_seq_length: Size = 226
    spatial_interpolation_scale: Rate = 1.875
    temporal_interpolation_scale: Rate = 1.0
    use_rotary_positional_embeddings: bool = False
    use_learned_positional_embeddings: bool = False  # 5B I2V
    ofs_embed_dim: Size | None = None  # 1.5 I2V

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.attention_head_dim if self.use_rotary_positional_embeddings else self.width) % 16:
            raise ValueError("predictor.attention_head_dim must be a multiple of 16")
        if self.patch_size_t and not self.use_rotary_positional_embeddings:
            raise ValueError("predictor.patch_size_t needs use_rotary_positional_embeddings=true")
        rotary_by_frame = self.use_rotary_positional_embeddings and not self.patch_size_t
        if self.use_learned_positional_embeddings and not rotary_by_frame:
            raise ValueError(
                "predictor.use_learned_positional_embeddings needs "
                "use_rotary_positional_embeddings=true, and no patch_size_t"
            )
        if self.ofs_embed_dim not in (None, self.time_embed_dim):
            raise ValueError("predictor.ofs_embed_dim must equal predictor.time_embed_dim")
        return self

    @property
    def patch(self) -> Shape:
        return (self.patch_size_t or 1, self.patch_size, self.patch_size)

    @property
    def takes_frame(self) -> bool:
        return self.in_channels > self.out_channels

    @property
    def table_grid(self) -> Shape:
        """The tokens that the learned positions are for."""
        rows, columns = self.sample_height // self.patch_size, self.sample_width // self.patch_size
        return (self.sample_frames - 1) // TABLE_STRIDE + 1, rows, columns


@layers.cached_table(8)
def _absolute(grid: Shape, width: int, scales: tuple[float, float], device: torch.device) -> Tensor:
    """[L, width]: sines then cosines, of the frame, then the column, then the row."""
    positions = np.indices(grid).reshape(3, -1) / [[scales[0]], [scales[1]], [scales[1]]]
    features = []
    for axis, pairs in ((0, width // 8), (2, 3 * width // 16), (1, 3 * width // 16)):
        angles = np.outer(positions[axis], layers.frequencies(pairs))
        features += [np.sin(angles), np.cos(angles)]
    return layers.constant(np.hstack(features), device)


def _fitted(grid: Shape, rows: int, columns: int) -> layers.Axes:
    """Version 1.0 scales any picture to fit the grid that it was trained on, and centres it."""
    _, height, width = grid
    scale = min(rows / height, columns / width)
    axes = [layers.counted(grid)[0]]
    for count, full in ((height, rows), (width, columns)):
        size = round(scale * count)
        start = round((full - size) / 2)
        axes.append(tuple(np.linspace(start, (start + size) * (count - 1) / count, count).tolist()))
    return tuple(axes)


class _AdaptiveNorm(nn.Module):
    """A layer norm, and `count` modulations of it from the timestep."""

    def __init__(self, config: CogVideoXSettings, count: int) -> None:
        super().__init__()
        self.linear = nn.Linear(config.time_embed_dim, count * config.width)
        self.norm = layers.LayerNorm(config.width, config.norm_eps)
        self.count = count

    def modulations(self, time: Tensor, context: Context) -> Sequence[Tensor]:
        """Shift, scale and gate for the video, then the same for the text."""
        parts = self.linear(F.silu(time)).float().chunk(self.count, dim=-1)
        return [*context.for_video(parts[:3]), *context.for_text(parts[3:])]

    def forward(self, x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
        return torch.addcmul(shift, self.norm(x.float()), 1 + scale).to(x.dtype)


class CogVideoXBlock(Block):
    tensor_parallel_plan: ClassVar = attention.JOINT_PLAN
    changes_text = True

    def __init__(self, config: CogVideoXSettings) -> None:
        super().__init__()
        sizes = (config.num_attention_heads, config.attention_head_dim)
        norm = partial(layers.LayerNorm, eps=1e-6)
        self.norm1, self.norm2 = _AdaptiveNorm(config, 6), _AdaptiveNorm(config, 6)
        self.attn1 = attention.JointAttention(*sizes, norm, bias=config.attention_bias)
        self.ff = layers.FeedForward(config.width, 4 * config.width)

    def forward(
        self, video: Tensor, text: Tensor, time: Tensor, context: Context
    ) -> tuple[Tensor, Tensor]:
        shift, scale, gate, text_shift, text_scale, text_gate = self.norm1.modulations(
            time, context
        )
        update, text_update = self.attn1(
            self.norm1(video, shift, scale), self.norm1(text, text_shift, text_scale), context
        )
        video = add_gated(video, update, gate)
        text = add_gated(text, text_update, text_gate)

        shift, scale, gate, text_shift, text_scale, text_gate = self.norm2.modulations(
            time, context
        )
        video = add_gated(video, self.ff(self.norm2(video, shift, scale)), gate)
        text_update = self.ff(self.norm2(text, text_shift, text_scale))
        return video, add_gated(text, text_update, text_gate)


class _Embedders(nn.Module):
    def __init__(self, config: CogVideoXSettings) -> None:
        super().__init__()
        channels = config.in_channels
        width = config.width
        patch = config.patch
        self.proj: nn.Module
        if config.patch_size_t:
            self.proj = nn.Linear(channels * math.prod(patch), width)
        else:
            self.proj = layers.PatchEmbedding(channels, width, patch[1:], config.patch_bias)
        self.text_proj = nn.Linear(config.text_embed_dim, width)
        if config.use_learned_positional_embeddings:
            rows = config.max_text_seq_length + math.prod(config.table_grid)
            self.pos_embedding = nn.Parameter(torch.empty(1, rows, width))


class CogVideoX(Transformer):
    head_names: ClassVar = ("norm_final", "norm_out", "proj_out")

    def __init__(self, config: CogVideoXSettings) -> None:
        super().__init__(config.patch)
        self.config = config
        width = config.width
        self.patch_embed = _Embedders(config)
        self.time_embedding = layers.Mlp(width, config.time_embed_dim, nn.SiLU())
        if ofs := config.ofs_embed_dim:
            self.ofs_embedding = layers.Mlp(ofs, ofs, nn.SiLU())
        blocks = (CogVideoXBlock(config) for _ in range(config.num_layers))
        self.transformer_blocks = nn.ModuleList(blocks)
        self.norm_final = layers.LayerNorm(width, config.norm_eps)
        self.norm_out = _AdaptiveNorm(config, 2)
        self.proj_out = nn.Linear(width, config.out_channels * math.prod(config.patch))

    def embed(self, inputs: Inputs) -> Hidden:
        config = self.config
        latents = inputs.latents
        if config.takes_frame:
            blank = (0, 0, 0, 0, 0, latents.shape[2] - 1)
            latents = torch.cat([latents, F.pad(inputs.conditions[FRAME], blank)], dim=1)
        patches, grid = layers.patchify(latents, self.patch)
        video = self.patch_embed.proj(patches)
        text = self.patch_embed.text_proj(inputs.text[0].states.float())
        learned = config.use_learned_positional_embeddings
        if learned and grid[1:] != config.table_grid[1:]:
            raise UserError("This model takes one height and width. Remove data.buckets.")
        if learned and grid == config.table_grid:
            video, text = self._with_learned_positions(video, text)
        elif learned or not config.use_rotary_positional_embeddings:  # as diffusers falls back
            scales = (config.temporal_interpolation_scale, config.spatial_interpolation_scale)
            video = video + _absolute(grid, config.width, scales, video.device).to(video)
        with current().autocast(torch.float32):
            time = self.time_embedding(layers.timestep_embedding(inputs.timesteps, config.width))
            if config.ofs_embed_dim:
                motion = torch.full_like(inputs.timesteps, _MOTION)
                features = layers.timestep_embedding(motion, config.ofs_embed_dim)
                time = time + self.ofs_embedding(features)
        return Hidden(video, text, time, grid)

    def _with_learned_positions(self, video: Tensor, text: Tensor) -> tuple[Tensor, Tensor]:
        """The table stays as it is, as it does in the authors' fine-tuning."""
        table = self.patch_embed.pos_embedding.detach()
        rows = self.config.max_text_seq_length
        for_text = F.pad(table[:, :rows], (0, 0, 0, text.shape[1] - rows))
        return video + table[:, rows:].to(video), text + for_text.to(text)

    def context(self, hidden: Hidden) -> Context:
        config = self.config
        rotary = None
        if config.use_rotary_positional_embeddings:
            trained = (
                side // config.patch_size for side in (config.sample_height, config.sample_width)
            )
            axes = (
                layers.counted(hidden.grid)
                if config.patch_size_t
                else _fitted(hidden.grid, *trained)
            )
            unit = config.attention_head_dim // 16
            rotary = layers.rotary_table(axes, (2 * unit, 3 * unit, 3 * unit), hidden.video.device)
        return Context(math.prod(hidden.grid), rotary)

    def head(self, hidden: Hidden, context: Context) -> Tensor:
        normed = self.norm_out(
            self.norm_final(hidden.video), *self.norm_out.modulations(hidden.time, context)
        )
        return layers.channels_last(self.proj_out(normed), self.config.out_channels)
