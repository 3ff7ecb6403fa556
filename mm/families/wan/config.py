"""Wan 2.1 and 2.2: self-attention with 3D rotary positions, and cross-attention to text."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self, cast

import torch
import torch.nn.functional as F
from pydantic import Field, model_validator
from torch import Tensor, nn

from mm.common.errors import UserError, nearest
from mm.conditioning.base import Conditioner
from mm.config.values import Depth, PathOrHubId, Rate, Shape, Size
from mm.device import current
from mm.families.base import Dimensions, Expert, Family, ReadJson, TransformerConfig
from mm.families.wan.conditioners import GIVEN_FRAMES, MASK_CHANNELS, FirstFrame, first_frame_mask
from mm.families.wan.files import WanFile, expert_sources
from mm.nn import attention, layers
from mm.nn.features import Text
from mm.nn.predictor import Block, Context, Hidden, Inputs, TextKeys, Transformer
from mm.weights.location import PIPELINE_INDEX

_KEY_MULTIPLE = 8  # attention kernels like aligned lengths
_BOUNDARIES = (0.875, 0.9)  # of A14B's text-to-video and image-to-video models


class WanConfig(TransformerConfig):
    """The defaults are the 14B text-to-video model."""

    published_as: ClassVar = ("WanTransformer3DModel",)
    unused_weights: ClassVar = ("norm_added_q",)
    non_diffusers_keys: ClassVar = frozenset(
        {"absolute_positions", "fold_text_padding", "boundary_ratio", "expand_timesteps", "expert"}
        | {"low_noise_from_pretrained"}
    )
    ignored_on_resume: ClassVar = TransformerConfig.ignored_on_resume | {
        "fold_text_padding",
        "low_noise_from_pretrained",
    }
    limits: ClassVar = ()
    family: ClassVar = Family(
        pipelines={"t2v": "WanPipeline", "i2v": "WanImageToVideoPipeline"},
        shape=(81, 480, 832),
        fps=16,
        guidance=5.0,
        ae="wan_vae",
        text_encoders=[{"model_id": "umt5", "max_length": 512, "clean": True}],
        diffusion={"model_id": "flow_matching", "shift": 3.0},
        original_names={
            r"\.attn1\.": ".self_attn.",
            r"\.attn2\.": ".cross_attn.",
            r"to_([qkv])$": r"\1",
            r"to_out\.0$": "o",
            r"add_([kv])_proj$": r"\1_img",
            r"ffn\.net\.(\d).*": r"ffn.\1",
            r"condition_embedder\.(text|time)_embedder\.linear_1": r"\1_embedding.0",
            r"condition_embedder\.(text|time)_embedder\.linear_2": r"\1_embedding.2",
            r"condition_embedder\.time_proj": "time_projection.1",
            r"condition_embedder\.image_embedder\.ff\.net\.0\.proj": "img_emb.proj.1",
            r"condition_embedder\.image_embedder\.ff\.net\.2": "img_emb.proj.3",
            r"condition_embedder\.image_embedder\.norm1": "img_emb.proj.0",
            r"condition_embedder\.image_embedder\.norm2": "img_emb.proj.4",
            r"condition_embedder\.image_embedder\.pos_embed": "img_emb.emb_pos",
            r"norm_added_k$": "norm_k_img",
            r"\.norm2$": ".norm3",
            r"^proj_out": "head.head",
            r"^scale_shift_table": "head.modulation",
            r"scale_shift_table": "modulation",
        },
        image_layers=r"_img$|^img_emb_|_add_[kv]_proj$|_norm_added_k$|_image_embedder_",
    )
    file_spec: ClassVar = WanFile(family)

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
    expand_timesteps: bool = False  # TI2V: trained with a timestep for each token
    boundary_ratio: Annotated[float, Field(gt=0, lt=1)] | None = None  # A14B: between its experts
    expert: Literal["both", "high", "low"] = "both"
    low_noise_from_pretrained: PathOrHubId | None = None
    absolute_positions: bool = False  # small models trained from scratch need them
    fold_text_padding: bool = True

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
        two = self.low_noise_from_pretrained or self.subfolder in WanFile.expert_folders
        if two and not self.boundary_ratio:
            raise ValueError("two experts need an A14B preset, or predictor.boundary_ratio")
        return self

    @classmethod
    def read_pipeline(cls, read: ReadJson) -> dict[str, Any]:
        index = read(PIPELINE_INDEX)
        return {key: index[key] for key in ("boundary_ratio", "expand_timesteps") if index.get(key)}

    @classmethod
    def needs_own_preset(cls, name: str, in_preset: Any, in_weights: Any) -> bool:
        return name == "boundary_ratio" and (not in_preset or in_weights in _BOUNDARIES)

    def check_pipeline(self, index: dict[str, Any]) -> None:
        low = self.experts()[-1].config.location
        second = any(index.get("transformer_2") or ()) or (low and low.cached_file("config.json"))
        if index and self.boundary_ratio and not second:
            raise UserError(
                f"predictor.boundary_ratio={self.boundary_ratio} needs two experts, and "
                f"{self.from_pretrained} has one. Remove the setting, or the preset that makes it."
            )
        if index.get("boundary_ratio") and "boundary_ratio" not in self.model_fields_set:
            raise UserError(
                f"{self.from_pretrained} has two experts, but its {PIPELINE_INDEX} was out of "
                "reach when the config was read. It is here now: run the command again."
            )

    def check_published(self, key: str, published: dict[str, Any]) -> None:
        channels = published.get("in_channels", 16)
        if self._takes_frame_channels and channels == self.out_channels:
            image = " and the image attention layers" * bool(self.image_dim)
            raise UserError(
                f"{key}.in_channels={self.in_channels} is an image-to-video model, and the weights "
                f"at {self.location} are text-to-video: they lack {self.in_channels - channels} "
                f"input channels of patch_embedding{image}. Use I2V weights; or a text-to-video "
                "config with task=i2v, which gives the first frame as a clean latent; or "
                f"{key}.from_pretrained=null, to train from scratch."
            )
        super().check_published(key, published)

    def to_pipeline(self, frame_conditioned: bool) -> dict[str, Any]:
        if self.absolute_positions:
            raise UserError("diffusers' Wan has no predictor.absolute_positions.")
        expand = self.expand_timesteps or frame_conditioned
        return {"boundary_ratio": self.boundary_ratio, "expand_timesteps": expand}

    def experts(self) -> list[Expert]:
        if not self.boundary_ratio:
            return super().experts()
        high, low = expert_sources(self, self.low_noise_from_pretrained, self.expert)
        return [
            Expert(high, "", (self.boundary_ratio, 1.0), self.expert != "low", "high"),
            Expert(low, "_2", (0.0, self.boundary_ratio), self.expert != "high", "low"),
        ]

    def choose_expert(self, name: str) -> None:
        self.expert = "high" if name == "high" else "low"

    def scheduler_settings(self) -> Mapping[str, Any]:
        return {"sampler": "unipc"}

    def usual_clip(self, spatial_factor: int) -> tuple[Shape, float]:
        ti2v = spatial_factor == 16  # no other Wan has that autoencoder
        return ((121, 704, 1280), 24) if ti2v else super().usual_clip(spatial_factor)

    @property
    def _takes_frame_channels(self) -> bool:
        return self.in_channels > self.out_channels

    def conditioners(self) -> list[Conditioner]:
        ends, tokens = ("first_frame", "last_frame"), self.pos_embed_seq_len
        required = ends if tokens else ends[:1]
        published = required if self.image_dim else ends  # 2.2 follows a last frame, and 2.1 not
        frames = FirstFrame(
            required=required, published=published, image_width=self.image_dim, image_tokens=tokens
        )
        return [frames] if self._takes_frame_channels else []

    @property
    def knows_clean_frames(self) -> bool:
        return self.expand_timesteps and not self._takes_frame_channels

    @property
    def image_width(self) -> int | None:
        return self.image_dim

    @property
    def patch(self) -> Shape:
        return self.patch_size

    @property
    def dimensions(self) -> Dimensions:
        return super().dimensions._replace(ffn_width=self.ffn_dim)

    def channels_needed(self, latent_channels: int) -> dict[str, int]:
        extra = (MASK_CHANNELS + latent_channels) * self._takes_frame_channels
        return {"out_channels": latent_channels, "in_channels": latent_channels + extra}

    def text_widths_needed(self, widths: Sequence[int | None]) -> dict[str, int | None]:
        return {"text_dim": max(width or self.text_dim for width in widths)}

    def flops(self, tokens: int, text_tokens: int) -> int:
        d = self.width
        projections = tokens * (6 * d * d + 2 * d * self.ffn_dim) + text_tokens * 2 * d * d
        scores = 2 * tokens * (tokens + text_tokens) * d
        patches = tokens * d * math.prod(self.patch) * (self.in_channels + self.out_channels)
        embedders = text_tokens * d * (self.text_dim + d) + d * (self.freq_dim + 7 * d)
        return 2 * (self.num_layers * (projections + scores) + patches + embedders)

    def create(self) -> Transformer:
        return Wan(self)


class WanBlock(Block):
    tensor_parallel_plan: ClassVar = attention.SELF_AND_CROSS_PLAN

    def __init__(self, config: WanConfig) -> None:
        super().__init__()
        width, self.eps = config.width, config.eps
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
        modulation = context.per_token(self.scale_shift_table + time[:, :, :6])
        shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = modulation
        attended = self.attn1(layers.modulate(video, shift, scale, self.eps), context)
        video = layers.add_gated(video, attended, gate)
        video = video + self.attn2(self.norm2(video), text, context)
        widened = self.ffn(layers.modulate(video, ffn_shift, ffn_scale, self.eps))
        return layers.add_gated(video, widened, ffn_gate), None


class Conditions(nn.Module):
    def __init__(self, config: WanConfig) -> None:
        super().__init__()
        width, self.freq_dim = config.width, config.freq_dim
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
    block_lists: ClassVar = ("blocks",)
    head_names: ClassVar = ("scale_shift_table", "proj_out")

    def __init__(self, config: WanConfig) -> None:
        super().__init__(config.patch)
        self.config, width = config, config.width
        self.patch_embedding = layers.PatchEmbedding(config.in_channels, width, config.patch)
        self.condition_embedder = Conditions(config)
        self.blocks = nn.ModuleList(WanBlock(config) for _ in range(config.num_layers))
        self.scale_shift_table = nn.Parameter(torch.empty(1, 2, width))
        self.proj_out = nn.Linear(width, config.out_channels * math.prod(config.patch))

    def embed(self, inputs: Inputs) -> Hidden:
        latents, embedders = inputs.latents, self.condition_embedder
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
        width, full = self.config.text_dim, sum(text.max_length for text in texts)
        widened = [F.pad(t.states.float(), (0, width - t.states.shape[2])) for t in texts]
        states = torch.cat(widened, dim=1)
        used, rows = states.shape[1], full
        if self.config.fold_text_padding:
            rows = min(full, ((used + 1) // _KEY_MULTIPLE + 1) * _KEY_MULTIPLE)
        return F.pad(states, (0, 0, 0, rows - used)), full - rows + 1

    def context(self, hidden: Hidden) -> Context:
        heads, head_dim = self.config.num_attention_heads, self.config.attention_head_dim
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
        shift, scale = context.per_token(self.scale_shift_table + hidden.time[:, :, 6:])
        return self.proj_out(layers.modulate(hidden.video, shift, scale, self.config.eps))
