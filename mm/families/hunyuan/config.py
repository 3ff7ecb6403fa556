"""HunyuanVideo, from text and from a first frame: its settings and its encoders."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

import torch
from packaging.version import Version
from pydantic import Field, model_validator
from torch import Tensor

from mm.common.errors import UserError
from mm.conditioning.base import Conditioner
from mm.config.values import Amount, Count, Depth, Rate, Shape, Size
from mm.encoders.autoencoders.published import PublishedVaeConfig
from mm.encoders.text.base import TextEncoderConfig
from mm.families.base import Dimensions, Family, TransformerConfig
from mm.families.hunyuan.conditioners import FRAME, ShownFrame
from mm.families.hunyuan.files import (
    ORIGINAL_NAMES,
    OTHER_SPELLINGS,
    HunyuanFile,
    HunyuanVaeFile,
    LlamaFile,
)
from mm.families.hunyuan.predictor import Hunyuan
from mm.nn.features import VIDEO, Tensors
from mm.nn.predictor import Transformer
from mm.weights.naming import FileSpec

_FRAME_IN_NOISE = 0.001  # the first frame's share of what sampling starts from


class HunyuanConfig(TransformerConfig):
    """The defaults are the published 13B model."""

    published_as: ClassVar = ("HunyuanVideoTransformer3DModel",)
    fixed: ClassVar = {"qk_norm": "rms_norm"}
    non_diffusers_keys: ClassVar = frozenset({"train_guidance", "true_cfg_scale"})
    ignored_on_resume: ClassVar = TransformerConfig.ignored_on_resume | {"true_cfg_scale"}
    limits: ClassVar = ()
    family: ClassVar = Family(
        pipelines={"t2v": "HunyuanVideoPipeline", "i2v": "HunyuanVideoImageToVideoPipeline"},
        shape=(129, 720, 1280),
        fps=24,
        guidance=6.0,
        ae="hunyuan_vae",
        text_encoders=[{"model_id": "llama"}, {"model_id": "clip"}],
        diffusion={"model_id": "flow_matching", "even_sigmas": True, "shift": 7.0},
        embedded_guidance=True,
        original_names=ORIGINAL_NAMES,
        other_spellings=OTHER_SPELLINGS,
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
    true_cfg_scale: Amount | None = None  # against a negative prompt, beside the embedded guidance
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

    @classmethod
    def read_published(cls, published: dict[str, Any]) -> dict[str, Any]:
        """No weight tells text-to-video from token_replace, and older configs lack the key."""
        return super().read_published({"image_condition_type": None} | published)

    @property
    def replaces_frame(self) -> bool:
        return self.image_condition_type == "token_replace"

    def conditioners(self) -> list[Conditioner]:
        return [ShownFrame(replaces=self.replaces_frame)] if self.image_condition_type else []

    @property
    def clean_kinds(self) -> tuple[str, ...]:
        return ()  # no frame but token_replace's first has a timestep of its own

    @property
    def embeds_guidance(self) -> bool:
        return self.guidance_embeds or not self.image_condition_type

    def cfg_scale(self, guidance: float) -> float:
        return super().cfg_scale(guidance) if self.true_cfg_scale is None else self.true_cfg_scale

    @property
    def other_components(self) -> tuple[str, ...]:
        return ("image_processor",) if self.image_condition_type else ()

    def diffusion_defaults(self, stated: Collection[str]) -> Mapping[str, Any]:
        own = {"sample_guidance": 1.0} if self.image_condition_type else {}
        return {**self.family.diffusion, **own}

    def text_defaults(self) -> Sequence[Mapping[str, Any]]:
        llava = {"model_id": "llava", "interleave": 4 if self.replaces_frame else 2}
        usual = self.family.text_encoders
        return [llava, *usual[1:]] if self.image_condition_type else usual

    def check_text_encoders(self, model_ids: Sequence[str]) -> None:
        if (model_ids[0] == "llava") != bool(self.image_condition_type):
            raise UserError(
                f"text_encoder.0 is {model_ids[0]}, but HunyuanVideo takes llava if and only if it "
                "is an image-to-video model. Start from the preset of its kind."
            )

    def check_shape(self, shape: Shape, spatial_factor: int, names: Sequence[str]) -> None:
        if self.replaces_frame and shape[0] == 1:
            raise UserError(f"{names[0]}=1 leaves nothing to generate: the first frame is given.")

    def channels_needed(self, latent_channels: int) -> dict[str, int]:
        extra = (latent_channels + 1) * (self.image_condition_type == "latent_concat")
        return {"out_channels": latent_channels, "in_channels": latent_channels + extra}

    def draw_noise(
        self, shapes: Mapping[str, Sequence[int]], conditions: Tensors, generator: torch.Generator
    ) -> Tensors:
        noise = super().draw_noise(shapes, conditions, generator)[VIDEO]
        frame = conditions.get(FRAME)
        return {VIDEO: noise if frame is None else noise.lerp(frame.to(noise), _FRAME_IN_NOISE)}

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


class HunyuanVaeConfig(PublishedVaeConfig):
    published_as: ClassVar = ("AutoencoderKLHunyuanVideo",)
    typical_weights: ClassVar = 246_000_000
    file_spec: ClassVar = HunyuanVaeFile()
    decodes_in_tiles: ClassVar = True


class LlamaConfig(TextEncoderConfig):
    """The caption inside an instruction, whose states are cut off."""

    published_as: ClassVar = ("llama",)
    architecture: ClassVar = "LlamaModel"
    unused_weights: ClassVar[tuple[str, ...]] = ("lm_head.",)
    weights_per_squared_width: ClassVar = 447
    file_spec: ClassVar[FileSpec] = LlamaFile()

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
