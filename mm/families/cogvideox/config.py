"""CogVideoX 2B, 5B and 1.5: text and video share weights and attend jointly, with no mask."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import model_validator
from torch import Tensor, nn

from mm.common.errors import UserError
from mm.conditioning.base import Conditioner
from mm.config.values import Depth, Rate, Shape, Size
from mm.device import current
from mm.families.base import Family, TransformerConfig
from mm.families.cogvideox.conditioners import FRAME, NoisedFrame
from mm.families.cogvideox.files import CogVideoXFile
from mm.nn import attention, layers
from mm.nn.predictor import Block, Context, Hidden, Inputs, Transformer

_TABLE_STRIDE = 4  # frames for each one in the learned table
_MOTION = 2.0  # what the authors always give the ofs embedding


class CogVideoXConfig(TransformerConfig):
    """The defaults are the 2B model."""

    published_as: ClassVar = ("CogVideoXTransformer3DModel",)
    fixed: ClassVar = {
        "flip_sin_to_cos": True,
        "freq_shift": 0,
        "activation_fn": "gelu-approximate",
        "timestep_activation_fn": "silu",
        "norm_elementwise_affine": True,
    }
    limits: ClassVar = ()
    family: ClassVar = Family(
        pipelines={"t2v": "CogVideoXPipeline", "i2v": "CogVideoXImageToVideoPipeline"},
        shape=(49, 480, 720),
        fps=8,
        guidance=6.0,
        ae="cogvideox_vae",
        text_encoders=[{"model_id": "t5", "max_length": 226, "padding": "kept"}],
        diffusion={"model_id": "discrete"},
        frames_first=True,
        samples_video_latents=True,
        original_names={  # ComfyUI's own
            r"^transformer_blocks": "blocks",
            r"attn1\.to_out\.0$": "attn_out",
            r"attn1\.(to_)?": "",
            r"ff\.net\.0\.proj$": "ff_proj",
            r"ff\.net\.2$": "ff_out",
            r"^(time|ofs)_embedding\.": r"\1_embedding_",
        },
    )
    file_spec: ClassVar = CogVideoXFile(family)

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

    @classmethod
    def read_published(cls, published: dict[str, Any]) -> dict[str, Any]:
        stride = published.get("temporal_compression_ratio", _TABLE_STRIDE)
        if published.get("use_learned_positional_embeddings") and stride != _TABLE_STRIDE:
            raise UserError(
                f"predictor: learned positions with temporal_compression_ratio={stride} are not "
                f"supported, only with {_TABLE_STRIDE}."
            )
        return super().read_published(published)

    def check_published(self, key: str, published: dict[str, Any]) -> None:
        """To version 1.5 these are only default sizes, and its uploads differ in them."""
        sizes = {"sample_frames", "sample_height", "sample_width"} if self.patch_size_t else set()
        super().check_published(key, published | self.model_dump(include=sizes))

    @property
    def patch(self) -> Shape:
        return (self.patch_size_t or 1, self.patch_size, self.patch_size)

    @property
    def takes_frame(self) -> bool:
        return self.in_channels > self.out_channels

    def conditioners(self) -> list[Conditioner]:
        return [NoisedFrame()] if self.takes_frame else []

    @property
    def clean_kinds(self) -> tuple[str, ...]:
        return ()  # all frames share one timestep

    def channels_needed(self, latent_channels: int) -> dict[str, int]:
        inputs = latent_channels * (1 + self.takes_frame)
        return {"out_channels": latent_channels, "in_channels": inputs}

    @property
    def table_grid(self) -> Shape:
        """The tokens that the learned positions are for."""
        rows, columns = self.sample_height // self.patch_size, self.sample_width // self.patch_size
        return (self.sample_frames - 1) // _TABLE_STRIDE + 1, rows, columns

    def check_shape(self, shape: Shape, spatial_factor: int, names: Sequence[str]) -> None:
        (_, *size), _ = self.usual_clip(spatial_factor)
        for name, given, needed in zip(names[1:], shape[1:], size, strict=True):
            if self.use_learned_positional_embeddings and given != needed:
                raise UserError(
                    f"{name}={given}, but this model has learned its positions at one size. "
                    f"Use {needed}."
                )

    def usual_clip(self, spatial_factor: int) -> tuple[Shape, float]:
        height, width = self.sample_height * spatial_factor, self.sample_width * spatial_factor
        return (self.sample_frames, height, width), 16 if self.patch_size_t else 8

    def text_defaults(self) -> Sequence[Mapping[str, Any]]:
        if self.use_rotary_positional_embeddings and not self.use_learned_positional_embeddings:
            return self.family.text_encoders
        # diffusers' table of absolute positions is built for exactly this length.
        return [{**self.family.text_encoders[0], "max_length": self.max_text_seq_length}]

    def text_widths_needed(self, widths: Sequence[int | None]) -> dict[str, int | None]:
        return self.one_each(widths, "text_embed_dim")

    def flops(self, tokens: int, text_tokens: int) -> int:
        d, length = self.width, tokens + text_tokens
        ends = (
            tokens * math.prod(self.patch) * (self.in_channels + self.out_channels)
            + text_tokens * self.text_embed_dim
        )
        return 2 * d * (self.num_layers * length * (12 * d + 2 * length) + ends)

    def create(self) -> Transformer:
        return CogVideoX(self)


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

    def __init__(self, config: CogVideoXConfig, count: int) -> None:
        super().__init__()
        self.linear = nn.Linear(config.time_embed_dim, count * config.width)
        self.norm, self.count = layers.LayerNorm(config.width, config.norm_eps), count

    def modulations(self, time: Tensor, context: Context) -> Sequence[Tensor]:
        """Shift, scale and gate for the video, then the same for the text."""
        parts = self.linear(F.silu(time)).float().chunk(self.count, dim=-1)
        return [*context.for_video(parts[:3]), *context.for_text(parts[3:])]

    def forward(self, x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
        return torch.addcmul(shift, self.norm(x.float()), 1 + scale).to(x.dtype)


class CogVideoXBlock(Block):
    tensor_parallel_plan: ClassVar = attention.JOINT_PLAN

    def __init__(self, config: CogVideoXConfig) -> None:
        super().__init__()
        sizes = (config.num_attention_heads, config.attention_head_dim)
        norm = partial(layers.LayerNorm, eps=1e-6)
        self.norm1, self.norm2 = _AdaptiveNorm(config, 6), _AdaptiveNorm(config, 6)
        self.attn1 = attention.JointAttention(*sizes, norm, bias=config.attention_bias)
        self.ff = layers.FeedForward(config.width, 4 * config.width)

    def forward(
        self, video: Tensor, text: Tensor, time: Tensor, context: Context
    ) -> tuple[Tensor, Tensor]:
        m = self.norm1.modulations(time, context)
        updates = self.attn1(self.norm1(video, *m[:2]), self.norm1(text, *m[3:5]), context)
        video = layers.add_gated(video, updates[0], m[2])
        text = layers.add_gated(text, updates[1], m[5])
        m = self.norm2.modulations(time, context)
        video = layers.add_gated(video, self.ff(self.norm2(video, *m[:2])), m[2])
        return video, layers.add_gated(text, self.ff(self.norm2(text, *m[3:5])), m[5])


class _Embedders(nn.Module):
    def __init__(self, config: CogVideoXConfig) -> None:
        super().__init__()
        channels, width, patch = config.in_channels, config.width, config.patch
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

    def __init__(self, config: CogVideoXConfig) -> None:
        super().__init__(config.patch)
        self.config, width = config, config.width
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
        config, latents = self.config, inputs.latents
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
        table, rows = self.patch_embed.pos_embedding.detach(), self.config.max_text_seq_length
        for_text = F.pad(table[:, :rows], (0, 0, 0, text.shape[1] - rows))
        return video + table[:, rows:].to(video), text + for_text.to(text)

    def context(self, hidden: Hidden) -> Context:
        config, rotary = self.config, None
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
