"""A small family of its own, trained from scratch on Wan's encoders. From this folder:

mm train wan2.1-t2v-1.3b data.path=clips predictor.model_id=small_dit:SmallDitConfig
"""

import math
from collections.abc import Sequence
from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor, nn

from mm import plugins
from mm.plugins import Context, Hidden, Inputs


class SmallDitConfig(plugins.TransformerConfig):
    family: ClassVar = plugins.Family(
        shape=(17, 128, 128),
        fps=8,
        guidance=3.0,
        ae="wan_vae",
        text_encoders=[{"model_id": "umt5", "max_length": 128}],
        diffusion={"model_id": "flow_matching"},
    )

    num_layers: int = 8
    num_attention_heads: int = 6
    attention_head_dim: int = 64
    in_channels: int = 16
    out_channels: int = 16
    text_dim: int = 4096

    @property
    def patch(self) -> tuple[int, int, int]:
        return 1, 2, 2

    def text_widths_needed(self, widths: Sequence[int | None]) -> dict[str, int | None]:
        return self.one_each(widths, "text_dim")

    def create(self) -> "SmallDit":
        return SmallDit(self)


def norm(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:])


class SmallBlock(plugins.Block):
    tensor_parallel_plan: ClassVar = plugins.SELF_AND_CROSS_PLAN  # by these layers' names

    def __init__(self, config: SmallDitConfig) -> None:
        super().__init__()
        sizes = (config.num_attention_heads, config.attention_head_dim, 1e-6)
        self.attn1, self.attn2 = plugins.SelfAttention(*sizes), plugins.CrossAttention(*sizes)
        self.ff = plugins.FeedForward(config.width, 4 * config.width)

    def forward(
        self, video: Tensor, text: Tensor, time: Tensor, context: Context
    ) -> tuple[Tensor, None]:
        shift, scale = context.per_token(time)
        video = video + self.attn1(norm(video) * (1 + scale) + shift, context)
        video = video + self.attn2(norm(video), text, context)
        return video + self.ff(norm(video) * (1 + scale) + shift), None


class SmallDit(plugins.Transformer):
    head_names: ClassVar = ("proj_out",)

    def __init__(self, config: SmallDitConfig) -> None:
        super().__init__(config.patch)
        self.width, volume = config.width, math.prod(config.patch)
        self.proj_in = nn.Linear(config.in_channels * volume, self.width)
        self.text_in = nn.Linear(config.text_dim, self.width)
        self.time_in = nn.Linear(self.width, 2 * self.width)
        blocks = (SmallBlock(config) for _ in range(config.num_layers))
        self.transformer_blocks = nn.ModuleList(blocks)
        self.proj_out = nn.Linear(self.width, config.out_channels * volume)

    def embed(self, inputs: Inputs) -> Hidden:
        (patches, grid), (text,) = plugins.patchify(inputs.latents, self.patch), inputs.text
        video = self.proj_in(patches)
        video = video + plugins.position_table(grid, self.width, video.device).to(video)
        time = self.time_in(plugins.timestep_embedding(inputs.timesteps, self.width))
        states, time = self.text_in(text.states.float()), time.float().unflatten(-1, (2, -1))
        return Hidden(video, states, time, grid, text_lengths=text.lengths)

    def context(self, hidden: Hidden) -> Context:
        # Padding is hidden, so that a sample's result does not depend on its batch.
        visible = plugins.visible_keys(hidden.text_lengths, hidden.text.shape[1])
        return Context(math.prod(hidden.grid), visible=visible)

    def head(self, hidden: Hidden, context: Context) -> Tensor:
        return self.proj_out(norm(hidden.video))
