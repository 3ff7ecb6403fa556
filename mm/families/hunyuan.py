"""HunyuanVideo: two-stream and then one-stream blocks of masked joint attention."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Annotated, Any, ClassVar, Self

import torch
import torch.nn.functional as F
from packaging.version import Version
from pydantic import Field, model_validator
from torch import Tensor, nn

from mm.common.errors import UserError
from mm.config.values import Amount, Count, Depth, Rate, Shape, Size
from mm.device import current
from mm.encoders.autoencoders.published import PublishedVaeConfig
from mm.encoders.text.base import TextEncoderConfig
from mm.families.base import Dimensions, Family, TransformerConfig
from mm.families.files.hunyuan import HunyuanFile, HunyuanVaeFile, LlamaFile
from mm.nn import attention, layers
from mm.nn.features import Text
from mm.nn.predictor import Block, Context, Hidden, Inputs, Transformer

_TIME_DIM, _EPS = 256, 1e-6


class HunyuanConfig(TransformerConfig):
    """The defaults are the published 13B model."""

    published_as: ClassVar = ("HunyuanVideoTransformer3DModel",)
    fixed: ClassVar = {"qk_norm": "rms_norm", "image_condition_type": None}
    ours: ClassVar = frozenset({"train_guidance"})
    family: ClassVar = Family(
        pipelines={"t2v": "HunyuanVideoPipeline"},
        shape=(129, 720, 1280),
        fps=24,
        guidance=6.0,
        ae="hunyuan_vae",
        text_encoders=[{"model_id": "llama"}, {"model_id": "clip"}],
        diffusion={"model_id": "flow_matching", "even_sigmas": True, "shift": 7.0},
        embedded_guidance=True,
        original_names={
            r"^(single_\w+\.\d+)\.(attn\.to_[qkv]|proj_mlp)$": r"\1.linear1",
            r"^(single_\w+\.\d+)\.proj_out$": r"\1.linear2",
            r"^(single_\w+\.\d+)\.norm\.linear$": r"\1.modulation.linear",
            r"^single_transformer_blocks": "single_blocks",
            r"^transformer_blocks": "double_blocks",
            r"^(double.*)\.attn\.to_[qkv]$": r"\1.img_attn_qkv",
            r"^(double.*)\.attn\.add_[qkv]_proj$": r"\1.txt_attn_qkv",
            r"^(double.*)\.attn\.to_out\.0$": r"\1.img_attn_proj",
            r"^(double.*)\.attn\.to_add_out$": r"\1.txt_attn_proj",
            r"^(double.*)\.ff\.": r"\1.img_mlp.",
            r"^(double.*)\.ff_context\.": r"\1.txt_mlp.",
            r"^(double.*)\.attn\.norm_([qk])$": r"\1.img_attn_\2_norm",
            r"^(double.*)\.attn\.norm_added_([qk])$": r"\1.txt_attn_\2_norm",
            r"^(single.*)\.attn\.norm_([qk])$": r"\1.\2_norm",
            r"^context_embedder\.token_refiner\.refiner_": "txt_in.individual_token_refiner.",
            r"^(txt_in.*)\.attn\.to_[qkv]$": r"\1.self_attn.qkv",
            r"^(txt_in.*)\.attn\.to_out\.0$": r"\1.self_attn.proj",
            r"^(txt_in.*)\.ff\.": r"\1.mlp.",
            r"^(txt_in.*)\.norm_out\.linear$": r"\1.adaLN_modulation.1",
            r"^context_embedder\.proj_in": "txt_in.input_embedder",
            r"^context_embedder\.time_text_embed\.timestep_embedder": "txt_in.t_embedder",
            r"^context_embedder\.time_text_embed\.text_embedder": "txt_in.c_embedder",
            r"^time_text_embed\.timestep_embedder": "time_in",
            r"^time_text_embed\.guidance_embedder": "guidance_in",
            r"^time_text_embed\.text_embedder": "vector_in",
            r"\.linear_1$": ".in_layer",  # ComfyUI knows the embedders only by its own names
            r"\.linear_2$": ".out_layer",
            r"^x_embedder": "img_in",
            r"^norm_out\.linear": "final_layer.adaLN_modulation.1",
            r"mlp\.net\.0\.proj$": "mlp.fc1",
            r"mlp\.net\.2$": "mlp.fc2",
            r"^(double.*)\.norm1\.linear$": r"\1.img_mod.linear",
            r"^(double.*)\.norm1_context\.linear$": r"\1.txt_mod.linear",
            r"^proj_out": "final_layer.linear",
        },
        other_spellings={
            r"fc1$": "0",
            r"fc2$": "2",
            r"(mod|modulation)\.linear$": r"\1.lin",
            r"q_norm$": "norm.query_norm",
            r"k_norm$": "norm.key_norm",
            r"(?<!c_embedder)\.in_layer$": ".mlp.0",
            r"(?<!c_embedder)\.out_layer$": ".mlp.2",
            r"c_embedder\.in_layer$": "c_embedder.linear_1",
            r"c_embedder\.out_layer$": "c_embedder.linear_2",
        },
        swapped_halves=("norm_out.linear",),
    )
    file_spec: ClassVar = HunyuanFile(family)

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
    train_guidance: Amount = 1.0  # the training target is the unguided velocity

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if sum(size // 2 * 2 for size in self.rope_axes_dim) != self.attention_head_dim:
            raise ValueError(
                "predictor.rope_axes_dim must be even and add up to attention_head_dim"
            )
        return self

    @property
    def patch(self) -> Shape:
        return (self.patch_size_t, self.patch_size, self.patch_size)

    @property
    def dimensions(self) -> Dimensions:
        blocks, ffn = self.num_layers + self.num_single_layers, int(self.width * self.mlp_ratio)
        return super().dimensions._replace(blocks=blocks, ffn_width=ffn)

    def scheduler_settings(self) -> Mapping[str, Any]:
        return {"sample_shift": self.family.diffusion["shift"]}

    def text_widths_needed(self, widths: Sequence[int | None]) -> dict[str, int | None]:
        return self.one_each(widths, "text_embed_dim", "pooled_projection_dim")

    def flops(self, tokens: int, text_tokens: int) -> int:
        (blocks, _, d, ffn), length = self.dimensions, tokens + text_tokens
        refiner = text_tokens * (self.text_embed_dim + self.num_refiner_layers * 12 * d)
        patches = tokens * math.prod(self.patch) * (self.in_channels + self.out_channels)
        return 2 * d * (blocks * length * (4 * d + 2 * ffn + 2 * length) + refiner + patches)

    def create(self) -> Transformer:
        return Hunyuan(self)


class _Modulations(nn.Module):
    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        self.linear, self.count = nn.Linear(width, count * width), count

    def forward(self, time: Tensor) -> Sequence[Tensor]:
        return self.linear(F.silu(time)).float().chunk(self.count, dim=-1)


def _joint(config: HunyuanConfig, two_streams: bool) -> attention.JointAttention:
    sizes = (config.num_attention_heads, config.attention_head_dim)
    norm = partial(layers.RMSNorm, eps=_EPS)
    return attention.JointAttention(*sizes, norm, text_weights=two_streams, output=two_streams)


class TwoStreamBlock(Block):
    tensor_parallel_plan: ClassVar = attention.JOINT_PLAN

    def __init__(self, config: HunyuanConfig) -> None:
        super().__init__()
        _, _, width, ffn = config.dimensions
        self.norm1, self.norm1_context = _Modulations(width, 6), _Modulations(width, 6)
        self.attn = _joint(config, two_streams=True)
        self.ff, self.ff_context = layers.FeedForward(width, ffn), layers.FeedForward(width, ffn)

    def forward(
        self, video: Tensor, text: Tensor, time: Tensor, context: Context
    ) -> tuple[Tensor, Tensor]:
        # Shift, scale and gate for attention, then the same for the feed-forward.
        v, t = self.norm1(time), self.norm1_context(time)
        normed = layers.modulate(video, v[0], v[1], _EPS), layers.modulate(text, t[0], t[1], _EPS)
        updates = self.attn(*normed, context)
        video = layers.add_gated(video, updates[0], v[2])
        text = layers.add_gated(text, updates[1], t[2])
        return (
            layers.add_gated(video, self.ff(layers.modulate(video, v[3], v[4], _EPS)), v[5]),
            layers.add_gated(text, self.ff_context(layers.modulate(text, t[3], t[4], _EPS)), t[5]),
        )


class OneStreamBlock(Block, layers.TokenWise):
    """Attention and the feed-forward run side by side, into one output layer."""

    # That layer's inputs are two tensors end to end, which a cut by rows would not line up with.
    tensor_parallel_plan: ClassVar = {
        **attention.JOINT_PLAN,
        "proj_mlp": "column",
        "proj_out": "column",
        "whole": "gather",
    }

    def __init__(self, config: HunyuanConfig) -> None:
        super().__init__()
        _, _, width, ffn = config.dimensions
        self.norm, self.attn = _Modulations(width, 3), _joint(config, two_streams=False)
        self.proj_mlp, self.proj_out = nn.Linear(width, ffn), nn.Linear(width + ffn, width)
        self.whole = nn.Identity()

    def forward(
        self, video: Tensor, text: Tensor, time: Tensor, context: Context
    ) -> tuple[Tensor, Tensor]:
        shift, scale, gate = self.norm(time)
        both, lengths = torch.cat([video, text], dim=1), [video.shape[1], text.shape[1]]
        normed = layers.modulate(both, shift, scale, _EPS)
        attended = torch.cat(self.attn(*normed.split(lengths, dim=1), context), dim=1)
        update = self.in_chunks(self._update, normed, attended)
        video, text = layers.add_gated(both, update, gate).split(lengths, dim=1)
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

    def forward(self, timesteps: Tensor, pooled: Tensor, guidance: float = 0.0) -> Tensor:
        with current().autocast(torch.float32):
            state = self.timestep_embedder(layers.timestep_embedding(timesteps, _TIME_DIM))
            if self.guidance_embedder:
                level = torch.full_like(timesteps, guidance) * 1000
                state = state + self.guidance_embedder(layers.timestep_embedding(level, _TIME_DIM))
            return state + self.text_embedder(pooled.float())


class _TextAttention(nn.Module):
    def __init__(self, heads: int, width: int) -> None:
        super().__init__()
        self.to_q, self.to_k, self.to_v = (nn.Linear(width, width) for _ in range(3))
        self.to_out, self.heads = nn.Sequential(nn.Linear(width, width)), heads

    def forward(self, x: Tensor, visible: Tensor | None) -> Tensor:
        q, k, v = (f(x).unflatten(-1, (self.heads, -1)) for f in (self.to_q, self.to_k, self.to_v))
        return self.to_out(current().attention(q, k, v, visible).flatten(2))


class _RefinerBlock(nn.Module):
    def __init__(self, heads: int, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = layers.LayerNorm(width, _EPS), layers.LayerNorm(width, _EPS)
        self.attn, self.norm_out = _TextAttention(heads, width), _Modulations(width, 2)
        self.ff = layers.FeedForward(width, 4 * width, nn.SiLU())

    def forward(self, x: Tensor, time: Tensor, visible: Tensor | None) -> Tensor:
        gate, ff_gate = self.norm_out(time)
        x = layers.add_gated(x, self.attn(self.norm1(x), visible), gate)
        return layers.add_gated(x, self.ff(self.norm2(x)), ff_gate)


class _Refiner(nn.Module):
    """Lets a causal language model's states see the whole caption."""

    def __init__(self, config: HunyuanConfig) -> None:
        super().__init__()
        _, heads, width, _ = config.dimensions
        self.time_text_embed = _TimeAndText(config.text_embed_dim, width)
        self.proj_in = nn.Linear(config.text_embed_dim, width)
        blocks = nn.ModuleList(
            _RefinerBlock(heads, width) for _ in range(config.num_refiner_layers)
        )
        self.token_refiner = nn.ModuleDict({"refiner_blocks": blocks})

    def forward(self, text: Text, timesteps: Tensor) -> Tensor:
        states, counts = text.states.float(), current().upload(torch.tensor(text.lengths))
        time = self.time_text_embed(timesteps, states.sum(1, keepdim=True) / counts[:, None, None])
        x, visible = self.proj_in(states), attention.visible_keys(text.lengths, states.shape[1])
        for block in self.token_refiner["refiner_blocks"].children():
            x = block(x, time, visible)
        return x


class Hunyuan(Transformer):
    block_lists: ClassVar = ("transformer_blocks", "single_transformer_blocks")
    head_names: ClassVar = ("norm_out", "proj_out")

    def __init__(self, config: HunyuanConfig) -> None:
        super().__init__(config.patch)
        self.config, width = config, config.width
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
        (text, pooled), (patches, grid) = inputs.text, layers.patchify(inputs.latents, self.patch)
        guidance = self.config.train_guidance if inputs.guidance is None else inputs.guidance
        time = self.time_text_embed(inputs.timesteps, pooled.states[:, :1], guidance)
        refined = self.context_embedder(text, inputs.timesteps)
        return Hidden(self.x_embedder(patches), refined, time, grid, text_lengths=text.lengths)

    def context(self, hidden: Hidden) -> Context:
        config, tokens = self.config, math.prod(hidden.grid)
        axes, pairs = layers.counted(hidden.grid), tuple(size // 2 for size in config.rope_axes_dim)
        return Context(
            tokens,
            layers.rotary_table(axes, pairs, hidden.video.device, config.rope_theta),
            visible=attention.visible_keys(hidden.text_lengths, hidden.text.shape[1], tokens),
        )

    def head(self, hidden: Hidden, context: Context) -> Tensor:
        scale, shift = self.norm_out(hidden.time)
        patches = self.proj_out(layers.modulate(hidden.video, shift, scale, _EPS))
        return layers.channels_last(patches, self.config.out_channels)


class HunyuanVaeConfig(PublishedVaeConfig):
    published_as: ClassVar = ("AutoencoderKLHunyuanVideo",)
    typical_weights: ClassVar = 246_000_000
    file_spec: ClassVar = HunyuanVaeFile()
    decodes_in_tiles: ClassVar = True


class LlamaConfig(TextEncoderConfig):
    """The caption inside an instruction, whose states are cut off."""

    published_as: ClassVar = ("llama",)
    architecture: ClassVar = "LlamaModel"
    unused_weights: ClassVar = ("lm_head.",)
    weights_per_squared_width: ClassVar = 447
    file_spec: ClassVar = LlamaFile()

    max_length: Size = 256
    skip_layers: Count = 2

    def check_library(self) -> None:
        import transformers

        if Version(transformers.__version__).release < (5, 22):
            raise UserError(
                f"HunyuanVideo needs transformers 5.22 or newer, and this is "
                f"{transformers.__version__}, whose Llama tokenizer drops the spaces from prompts. "
                "Upgrade it, and encode any stored captions again."
            )

    @staticmethod
    def _template() -> dict[str, Any]:
        from diffusers.pipelines.hunyuan_video.pipeline_hunyuan_video import DEFAULT_PROMPT_TEMPLATE

        return DEFAULT_PROMPT_TEMPLATE

    def prepare(self, caption: str) -> str:
        return self._template()["template"].format(super().prepare(caption))

    @property
    def lead_in(self) -> int:
        return self._template()["crop_start"]

    def states(self, model: Any, ids: Tensor, length: int) -> Tensor:
        layers = model(ids, output_hidden_states=True, use_cache=False).hidden_states
        return layers[-1 - self.skip_layers][0, self.lead_in :]
