"""A plug-in family over diffusers' Wan modules, written from the manual against public names."""

from typing import ClassVar

import torch
import torch.nn.functional as F

from mm import plugins
from mm.plugins import Context, Hidden


class Config(plugins.DiffusersConfig):
    published_as: ClassVar = ("WanTransformer3DModel",)
    family: ClassVar = plugins.WanConfig.family

    num_layers: int = 30
    num_attention_heads: int = 12
    attention_head_dim: int = 128
    ffn_dim: int = 8960
    in_channels: int = 16
    out_channels: int = 16
    text_dim: int = 4096

    @property
    def patch(self):
        return 1, 2, 2

    @property
    def dimensions(self):
        return super().dimensions._replace(ffn_width=self.ffn_dim)

    def text_widths_needed(self, widths):
        return self.one_each(widths, "text_dim")

    def create(self):
        return OverWan(self, self.diffusers_model())


def rotate(heads, cos, sin):
    first, second = heads.unflatten(-1, (-1, 2)).unbind(-1)
    turned = torch.stack([first * cos - second * sin, first * sin + second * cos], -1)
    return turned.flatten(-2).to(heads.dtype)


def self_attention(attn, video, _text, _mask, context):
    q, k = attn.norm_q(attn.to_q(video)), attn.norm_k(attn.to_k(video))
    q, k, v = (x.unflatten(-1, (attn.heads, -1)) for x in (q, k, attn.to_v(video)))
    cos, sin = context.token_tables["cos"], context.token_tables["sin"]
    attended = attn.attend((rotate(q, cos, sin), rotate(k, cos, sin), v), context)
    return attn.to_out[0](attended.flatten(2))


class Block(plugins.DiffusersBlock):
    tensor_parallel_plan: ClassVar = {**plugins.SELF_AND_CROSS_PLAN, "attn?": "head_count"}

    def prepare(self):
        self.attn1.set_processor(self_attention)
        self.attn1.attend = plugins.VideoAttention()

    def forward(self, video, text, time, context):
        return self.diffusers_forward(video, text, time[:, 0], context), None


class OverWan(plugins.DiffusersTransformer):
    block_class: ClassVar = Block
    block_lists: ClassVar = ("blocks",)
    head_names: ClassVar = ("scale_shift_table", "proj_out")

    def embed(self, inputs):
        (caption,) = inputs.text
        text = F.pad(caption.states.float(), (0, 0, 0, caption.max_length - max(caption.lengths)))
        video = self.layers.patch_embedding(inputs.latents)
        embedded, time, text, _ = self.layers.condition_embedder(inputs.timesteps, text)
        return Hidden(
            video.flatten(2).mT,
            text,
            time.unflatten(1, (1, 6, -1)),
            tuple(video.shape[2:]),
            conditions={"embedded": embedded},
        )

    def context(self, hidden):
        sizes = (size * patch for size, patch in zip(hidden.grid, self.patch, strict=True))
        tables = self.layers.rope(hidden.video.new_empty(0, 0, *sizes))
        cos, sin = (table[0, ..., ::2].float() for table in tables)
        return Context(hidden.tokens, token_tables={"cos": cos, "sin": sin})

    def head(self, hidden, context):
        layers = self.layers
        shift, scale = (layers.scale_shift_table + hidden.conditions["embedded"][:, None]).chunk(
            2, 1
        )
        return layers.proj_out(layers.norm_out(hidden.video) * (1 + scale) + shift)
