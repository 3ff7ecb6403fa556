"""HunyuanVideo 1.5's predictor, over diffusers' modules.

The image's states, the quotes and the caption are the text. What a sample lacks has no rows, where
diffusers pads and makes an L x L mask, which takes 2.5 GB a block at 480p.
"""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from mm.common.errors import UserError
from mm.device import current
from mm.nn.attention import JOINT_PLAN, VideoAttention
from mm.nn.diffusers_transformer import DiffusersBlock, DiffusersTransformer, split_heads
from mm.nn.layers import channels_last, counted, rotary_table
from mm.nn.states import Context, Hidden, Inputs

_CAPTION, _QUOTES, _IMAGE = range(3)  # the rows of `cond_type_embed`


class _JointProcessor:
    def __call__(
        self,
        attn: Any,
        video: Tensor,
        encoder_hidden_states: Tensor,
        attention_mask: Context,
        image_rotary_emb: tuple[Tensor, Tensor],
    ) -> tuple[Tensor, Tensor]:
        text, context = encoder_hidden_states, attention_mask
        q, k, v = split_heads(attn, video, attn.to_q, attn.to_k, attn.to_v)
        q = current().rotary(attn.norm_q(q), *image_rotary_emb)
        k = current().rotary(attn.norm_k(k), *image_rotary_emb)
        text_q, text_k, text_v = split_heads(
            attn, text, attn.add_q_proj, attn.add_k_proj, attn.add_v_proj
        )
        pairs = (q, attn.norm_added_q(text_q)), (k, attn.norm_added_k(text_k)), (v, text_v)
        attended = attn.attend([torch.cat(pair, dim=1) for pair in pairs], context).flatten(2)
        video, text = attended.split([video.shape[1], text.shape[1]], dim=1)
        return attn.to_out[0](video), attn.to_add_out(text)


class _CaptionProcessor:
    def __call__(self, attn: Any, caption: Tensor, **_: None) -> Tensor:
        q, k, v = split_heads(attn, caption, attn.to_q, attn.to_k, attn.to_v)
        return attn.to_out[0](current().attention(q, k, v).flatten(2))


class Hunyuan15Block(DiffusersBlock):
    tensor_parallel_plan: ClassVar = {**JOINT_PLAN, "attn": "head_count"}
    changes_text = True
    attn: Any

    def prepare(self) -> None:
        self.attn.set_processor(_JointProcessor())
        self.attn.attend = VideoAttention()
        # Layers are fused for ComfyUI in the order of their definition, and diffusers has q last.
        for name in ("add_k_proj", "add_v_proj"):
            self.attn.add_module(name, self.attn._modules.pop(name))

    def forward(
        self, video: Tensor, text: Tensor, time: Tensor, context: Context
    ) -> tuple[Tensor, Tensor]:
        return self.diffusers_forward(video, text, time[:, 0], context, context.rotary)


class Hunyuan15(DiffusersTransformer):
    block_class: ClassVar = Hunyuan15Block
    head_names: ClassVar = ("norm_out", "proj_out")

    def __init__(self, config: Any, model: Any) -> None:
        super().__init__(config, model)
        for block in model.context_embedder.token_refiner.refiner_blocks:
            block.attn.set_processor(_CaptionProcessor())

    def embed(self, inputs: Inputs) -> Hidden:
        latents, timesteps, layers = inputs.latents, inputs.timesteps, self.layers
        if timesteps.ndim > 1:
            raise UserError("HunyuanVideo 1.5 takes one timestep a clip, and not one a frame.")
        first = inputs.conditions.get("first", latents[:, :, :0])
        first = F.pad(first, (0, 0, 0, 0, 0, 0, 0, 1), value=1)  # This channel marks it as given.
        first = F.pad(first, (0, 0, 0, 0, 0, latents.shape[2] - first.shape[2]))
        video = layers.x_embedder(torch.cat([latents, first], dim=1))

        caption, quotes = (text.unpadded().float() for text in inputs.text)
        kinds = layers.cond_type_embed.weight
        text = [
            layers.context_embedder_2(quotes) + kinds[_QUOTES],
            layers.context_embedder(caption, timesteps) + kinds[_CAPTION],
        ]
        if "image" in inputs.conditions:
            image = layers.image_embedder(inputs.conditions["image"].float())
            text.insert(0, image + kinds[_IMAGE])
        frames, rows, columns = (n // p for n, p in zip(latents.shape[2:], self.patch, strict=True))
        time = layers.time_embed(timesteps)[:, None]
        return Hidden(video, torch.cat(text, dim=1), time, (frames, rows, columns))

    def context(self, hidden: Hidden) -> Context:
        rope = self.layers.rope
        pairs = tuple(width // 2 for width in rope.rope_dim)
        rotary = rotary_table(counted(hidden.grid), pairs, hidden.video.device, rope.theta)
        return Context(hidden.tokens, rotary)

    def head(self, hidden: Hidden, context: Context) -> Tensor:
        patches = self.layers.proj_out(self.layers.norm_out(hidden.video, hidden.time[:, 0]))
        return channels_last(patches, self.config.out_channels)
