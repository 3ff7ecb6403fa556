"""HunyuanVideo as a family, from text and from a first frame."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

import torch

from mm.common.errors import UserError
from mm.conditioning.base import Conditioner
from mm.config.values import Shape
from mm.encoders.autoencoders.base import AutoencoderConfig
from mm.encoders.text.base import TextEncoderConfig
from mm.families.family import Family
from mm.families.hunyuan.conditioners import FRAME, ShownFrame
from mm.families.hunyuan.files import (
    SHIFT,
    HunyuanStateDict,
)
from mm.families.hunyuan.predictor import Hunyuan, HunyuanSettings
from mm.nn.features import VIDEO, Tensors
from mm.nn.transformer import Transformer

_FRAME_IN_NOISE = 0.001  # the first frame's share of what sampling starts from


class HunyuanConfig(HunyuanSettings):
    """The defaults are the published 13B model."""

    published_as: ClassVar = ("HunyuanVideoTransformer3DModel",)
    fixed: ClassVar = {"qk_norm": "rms_norm"}
    non_diffusers_keys: ClassVar = frozenset({"train_guidance", "true_cfg_scale"})
    limits: ClassVar = ()
    family: ClassVar = Family(
        pipelines={"t2v": "HunyuanVideoPipeline", "i2v": "HunyuanVideoImageToVideoPipeline"},
        shape=(129, 720, 1280),
        fps=24,
        guidance=6.0,
        ae="hunyuan_vae",
        text_encoders=[{"model_id": "llama"}, {"model_id": "clip"}],
        diffusion={"model_id": "flow_matching", "even_sigmas": True, "shift": SHIFT},
    )
    file_spec: ClassVar = HunyuanStateDict()

    @classmethod
    def read_published(cls, published: dict[str, Any]) -> dict[str, Any]:
        """No weight tells text-to-video from token_replace, and older configs lack the key."""
        return super().read_published({"image_condition_type": None} | published)

    def conditioners(self) -> list[Conditioner]:
        return [ShownFrame(replaces=self.replaces_frame)] if self.image_condition_type else []

    @property
    def embeds_guidance(self) -> bool:
        return self.guidance_embeds or not self.image_condition_type

    def cfg_scale(self, guidance: float) -> float:
        return super().cfg_scale(guidance) if self.true_cfg_scale is None else self.true_cfg_scale

    def diffusion_defaults(self, stated: Collection[str]) -> Mapping[str, Any]:
        if self.image_condition_type:
            return {**self.family.diffusion, "sample_guidance": 1.0}
        return self.family.diffusion

    def text_defaults(self) -> Sequence[Mapping[str, Any]]:
        llava = {"model_id": "llava", "interleave": 4 if self.replaces_frame else 2}
        usual = self.family.text_encoders
        return [llava, *usual[1:]] if self.image_condition_type else usual

    def check_encoders(
        self, ae: AutoencoderConfig, text_encoders: Sequence[TextEncoderConfig]
    ) -> None:
        super().check_encoders(ae, text_encoders)
        model_id = text_encoders[0].model_id
        if (model_id == "llava") != bool(self.image_condition_type):
            raise UserError(
                f"text_encoder.0 is {model_id}, but HunyuanVideo takes llava if and only if it "
                "is an image-to-video model. Start from the preset of its kind."
            )

    def check_shape(self, shape: Shape, spatial_factor: int, names: Sequence[str]) -> None:
        if self.replaces_frame and shape[0] == 1:
            raise UserError(f"{names[0]}=1 leaves nothing to generate: the first frame is given.")

    def channels_needed(self, latent_channels: int) -> dict[str, int]:
        extra = latent_channels + 1 if self.image_condition_type == "latent_concat" else 0
        return {"out_channels": latent_channels, "in_channels": latent_channels + extra}

    def draw_noise(
        self, shapes: Mapping[str, Sequence[int]], conditions: Tensors, generator: torch.Generator
    ) -> Tensors:
        noise = super().draw_noise(shapes, conditions, generator)[VIDEO]
        frame = conditions.get(FRAME)
        return {VIDEO: noise if frame is None else noise.lerp(frame.to(noise), _FRAME_IN_NOISE)}

    def text_widths_needed(self, widths: Sequence[int | None]) -> dict[str, int | None]:
        return self.one_each(widths, "text_embed_dim", "pooled_projection_dim")

    def create(self) -> Transformer:
        return Hunyuan(self)
