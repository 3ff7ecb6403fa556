"""Wan 2.1 and 2.2: self-attention with 3D rotary positions, and cross-attention to text."""

import math
from abc import ABC
from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, Self, cast

import torch
import torch.nn.functional as F
from pydantic import Field, model_validator
from torch import Tensor, nn

from mm.common.errors import nearest
from mm.config.keys import fixed, free
from mm.config.values import Depth, PathOrHubId, Rate, Shape, Size
from mm.device import current
from mm.families.base import Dimensions, TransformerConfig
from mm.families.wan.conditioners import GIVEN_FRAMES, first_frame_mask
from mm.families.wan.files import WanStateDict
from mm.nn import attention, layers
from mm.nn.block import Block, TextKeys
from mm.nn.features import Text
from mm.nn.modulation import add_gated
from mm.nn.states import Context, Hidden, Inputs
from mm.nn.transformer import Transformer

_KEY_MULTIPLE = 8  # attention kernels like aligned lengths


class WanSettings(TransformerConfig, ABC):
    """The keys, and the sizes that the layers take from them. `WanConfig` completes it."""

    num_layers: Depth = 40
    num_attention_heads: Size = 40
    attention_head_dim: Size = 128
    ffn_dim: Size = 13824
    in_channels: Size = 16
    out_channels: Size = 16
    patch_size: tuple[Size, Size, Size] = (1, 2, 2)
    text_dim: Size = 4096
    freq_dim: Size = 256
    cross_attn_norm: bool = True
    eps: Rate = 1e-6
    image_dim: Size | None = None
    added_kv_proj_dim: Size | None = None
    pos_embed_seq_len: Size | None = None  # FLF2V: the image states of its first and last frame
    expand_timesteps: bool = fixed(
        False, "The weights take a timestep for each token, as TI2V does.", pinned=True
    )
    boundary_ratio: Annotated[float, Field(gt=0, lt=1)] | None = fixed(
        None, "The noise level between A14B's two experts.", pinned=True
    )
    expert: Literal["both", "high", "low"] = fixed(
        "both", "Which of two experts trains.", pinned=True
    )
    low_noise_from_pretrained: PathOrHubId | None = free(
        None, "The low-noise expert's own file or folder."
    )
    absolute_positions: bool = fixed(
        False, "Adds positions to the tokens, which a small model from scratch needs."
    )
    fold_text_padding: bool = free(
        True, "One row with a bias stands in for the text's padding, exactly."
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name in ("attention_head_dim", "freq_dim"):
            if (value := getattr(self, name)) % 2:
                raise ValueError(f"predictor.{name}={value} must be even. Use {nearest(value, 2)}")
        if self.added_kv_proj_dim != (self.image_dim and self.width):
            raise ValueError(
                f"predictor.image_dim and predictor.added_kv_proj_dim={self.width} go together"
            )
        if self.pos_embed_seq_len and not self.image_dim:
            raise ValueError("predictor.pos_embed_seq_len needs predictor.image_dim")
        if self.expert != "both" and not self.boundary_ratio:
            raise ValueError(f"predictor.expert={self.expert}, but this model has no experts")
        two = self.low_noise_from_pretrained or self.subfolder in WanStateDict.expert_folders
        if two and not self.boundary_ratio:
            raise ValueError("two experts need an A14B preset, or predictor.boundary_ratio")
        return self

    @property
    def patch(self) -> Shape:
        return self.patch_size

    @property
    def dimensions(self) -> Dimensions:
        return super().dimensions._replace(ffn_width=self.ffn_dim)


class WanBlock(Block):
    tensor_parallel_plan: ClassVar = attention.SELF_AND_CROSS_PLAN

    def __init__(self, config: WanSettings) -> None:
        super().__init__()
        width = config.width
        self.eps = config.eps
        self.takes_any_time_rows = config.expand_timesteps
        sizes = (config.num_attention_heads, config.attention_head_dim, config.eps)
        self.scale_shift_table = nn.Parameter(torch.empty(1, 6, width))
        self.attn1 = attention.SelfAttention(*sizes)
        self.attn2 = attention.CrossAttention(*sizes, image=bool(config.image_dim))
        self.norm2 = layers.LayerNorm(width, self.eps) if config.cross_attn_norm else nn.Identity()
        self.ffn = layers.FeedForward(width, config.ffn_dim)

    def text_keys(self, text: Tensor, context: Context) -> TextKeys:
        return self.attn2.keys(text, context)

    def forward(
        self, video: Tensor, text: Tensor | TextKeys, time: Tensor, context: Context
    ) -> tuple[Tensor, None]:
        modulation = (self.scale_shift_table + time[:, :, :6]).unbind(2)
        shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = modulation
        rows = context.modulation_rows()
        attended = self.attn1(layers.modulate(video, shift, scale, self.eps, rows), context)
        video = add_gated(video, attended, gate, rows)
        video = video + self.attn2(self.norm2(video), text, context)
        widened = self.ffn(layers.modulate(video, ffn_shift, ffn_scale, self.eps, rows))
        return add_gated(video, widened, ffn_gate, rows), None


class Conditions(nn.Module):
    def __init__(self, config: WanSettings) -> None:
        super().__init__()
        width = config.width
        self.freq_dim = config.freq_dim
        self.time_embedder = layers.Mlp(config.freq_dim, width, nn.SiLU())
        self.time_proj = nn.Linear(width, 6 * width)
        self.text_embedder = layers.Mlp(config.text_dim, width, nn.GELU(approximate="tanh"))
        if image := config.image_dim:
            self.image_embedder = layers.named(
                norm1=layers.LayerNorm(image),
                ff=layers.FeedForward(image, image, nn.GELU(), outputs=width),
                norm2=layers.LayerNorm(width),
            )
            if tokens := config.pos_embed_seq_len:
                self.image_embedder.pos_embed = nn.Parameter(torch.empty(1, tokens, image))


class Wan(Transformer):
    """Wan 2.1's and 2.2's transformer, under diffusers' names.

    A subclass may add layers in `__init__`, and change the `Hidden` that `embed` returns.
    """

    block_lists: ClassVar[tuple[str, ...]] = ("blocks",)
    head_names: ClassVar = ("scale_shift_table", "proj_out")

    def __init__(self, config: WanSettings) -> None:
        super().__init__(config.patch)
        self.config = config
        width = config.width
        self.patch_embedding = layers.PatchEmbedding(config.in_channels, width, config.patch)
        self.condition_embedder = Conditions(config)
        self.blocks = nn.ModuleList(WanBlock(config) for _ in range(config.num_layers))
        self.scale_shift_table = nn.Parameter(torch.empty(1, 2, width))
        self.proj_out = nn.Linear(width, config.out_channels * math.prod(config.patch))

    def embed(self, inputs: Inputs) -> Hidden:
        latents = inputs.latents
        embedders = self.condition_embedder
        if "condition" in inputs.conditions:
            given = inputs.conditions.get(GIVEN_FRAMES, first_frame_mask(latents))
            given = given.expand(len(latents), -1, *latents.shape[2:])
            latents = torch.cat([latents, given, inputs.conditions["condition"]], dim=1)
        patches, grid = layers.patchify(latents, self.patch)
        video = self.patch_embedding(patches)
        if self.config.absolute_positions:
            video = video + layers.position_table(grid, self.config.width, video.device).to(video)
        text, repeats = self._padded(inputs.text)
        image = inputs.conditions.get("image")
        if self.config.pos_embed_seq_len:
            positions = embedders.image_embedder.pos_embed
            image = inputs.conditions["image"].float() + cast(Tensor, positions)
        embedded = {} if image is None else {"image": embedders.image_embedder(image.float())}
        with current().autocast(torch.float32):  # bf16 cannot tell nearby timesteps apart
            features = layers.timestep_embedding(inputs.timesteps, embedders.freq_dim)
            time = layers.modulation_and_embedding(
                embedders.time_embedder(features), embedders.time_proj
            )
        return Hidden(
            video, embedders.text_embedder(text), time, grid, repeats, conditions=embedded
        )

    def _padded(self, texts: Sequence[Text]) -> tuple[Tensor, int]:
        """Wan pads text with zero rows and attends to them, so they cannot be masked.

        They are identical keys, though, and two can stand for the rest. Cross-attention has no
        positions, so several encoders' states simply follow each other.
        """
        width = self.config.text_dim
        full = sum(text.max_length for text in texts)
        widened = [F.pad(t.states.float(), (0, width - t.states.shape[2])) for t in texts]
        states = torch.cat(widened, dim=1)
        used = states.shape[1]
        rows = full
        if self.config.fold_text_padding:
            rows = min(full, ((used + 1) // _KEY_MULTIPLE + 1) * _KEY_MULTIPLE)
        return F.pad(states, (0, 0, 0, rows - used)), full - rows + 1

    def context(self, hidden: Hidden) -> Context:
        heads = self.config.num_attention_heads
        head_dim = self.config.attention_head_dim
        spatial = head_dim // 6
        pairs = (head_dim // 2 - 2 * spatial, spatial, spatial)
        query = (*hidden.video.shape[:2], heads, head_dim)
        padding = None
        if self.config.fold_text_padding:  # even with nothing to fold, so that one graph serves all
            padding = layers.Padding.plan(query, hidden.text.shape[1], hidden.text_repeats)
        return Context(
            math.prod(hidden.grid),
            layers.rotary_table(layers.counted(hidden.grid), pairs, hidden.video.device),
            padding,
        )

    def head(self, hidden: Hidden, context: Context) -> Tensor:
        shift, scale = (self.scale_shift_table + hidden.time[:, :, 6:]).unbind(2)
        rows = context.modulation_rows()
        return self.proj_out(layers.modulate(hidden.video, shift, scale, self.config.eps, rows))
