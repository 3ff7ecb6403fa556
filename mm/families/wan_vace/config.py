"""Wan VACE: Wan, with more blocks that read a video and a mask and add hints to the others."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from mm.common.errors import UserError
from mm.conditioning.base import Conditioner
from mm.config.values import Count, Depth, Shape, Size
from mm.families.base import Dimensions
from mm.families.diffusers_config import DiffusersConfig
from mm.families.wan.config import WanConfig
from mm.families.wan_vace.conditioners import ReferencePicture, VideoAndMask
from mm.nn.attention import SELF_AND_CROSS_PLAN
from mm.nn.predictor import Inputs


class WanVaceConfig(DiffusersConfig):
    """The defaults are the 14B model."""

    published_as: ClassVar = ("WanVACETransformer3DModel",)
    unused_weights: ClassVar = ("norm_added_q",)
    fixed: ClassVar = {"image_dim": None, "added_kv_proj_dim": None}
    block_lists: ClassVar = ("vace_blocks", "blocks")
    tensor_parallel_plan: ClassVar = {**SELF_AND_CROSS_PLAN, "attn[12]": "head_count"}
    family: ClassVar = replace(
        WanConfig.family,
        pipelines=dict.fromkeys(("t2v", "i2v"), "WanVACEPipeline"),
        original_names={
            **WanConfig.family.original_names,
            r"\.proj_in$": ".before_proj",
            r"\.proj_out$": ".after_proj",
        },
    )

    num_layers: Depth = 40
    num_attention_heads: Size = 40
    attention_head_dim: Size = 128
    ffn_dim: Size = 13824
    in_channels: Size = 16
    out_channels: Size = 16
    patch_size: tuple[Size, Size, Size] = (1, 2, 2)
    text_dim: Size = 4096
    vace_layers: tuple[Count, ...] = tuple(range(0, 40, 5))  # the blocks that get a hint
    vace_in_channels: Size = 96

    def predict(self, model: Any, inputs: Inputs) -> Tensor:
        (text,), context = inputs.text, inputs.conditions["context"]
        if (reference := inputs.conditions.get("reference")) is not None:
            blank = (0, 0, 0, 0, 0, 0, 0, context.shape[1] - reference.shape[1])
            context = torch.cat([F.pad(reference, blank), context], dim=2)
        states = F.pad(text.states.float(), (0, 0, 0, text.max_length - text.states.shape[1]))
        return model(inputs.latents, inputs.timesteps, states, None, context).sample

    def conditioners(self) -> list[Conditioner]:
        return [VideoAndMask(), ReferencePicture()]

    def check_pipeline(self, index: dict[str, Any]) -> None:
        if index.get("boundary_ratio"):
            raise UserError(f"{self.from_pretrained} is a VACE with two experts, which mm lacks.")

    def check_autoencoder(self, latent_channels: int, spatial_factor: int) -> None:
        if self.vace_in_channels != (needed := 2 * latent_channels + spatial_factor**2):
            raise UserError(f"predictor.vace_in_channels should be {needed} for this autoencoder.")

    def text_widths_needed(self, widths: Sequence[int | None]) -> dict[str, int | None]:
        return self.one_each(widths, "text_dim")

    def shallow(self) -> Self:
        return self.model_copy(update={"num_layers": 1, "vace_layers": (0,)})

    @property
    def held_states(self) -> int:
        return len(self.vace_layers)

    @property
    def patch(self) -> Shape:
        return self.patch_size

    @property
    def dimensions(self) -> Dimensions:
        blocks = self.num_layers + len(self.vace_layers)
        return super().dimensions._replace(blocks=blocks, ffn_width=self.ffn_dim)

    def flops(self, tokens: int, text_tokens: int) -> int:
        d, channels = self.width, self.in_channels + self.out_channels + self.vace_in_channels
        block = tokens * d * (6 * d + 2 * self.ffn_dim) + 2 * text_tokens * d * d
        block += 2 * tokens * (tokens + text_tokens) * d
        hints = tokens * d * d * (len(self.vace_layers) + 1)
        ends = tokens * d * math.prod(self.patch) * channels + text_tokens * d * (self.text_dim + d)
        return 2 * (self.dimensions.blocks * block + hints + ends)
