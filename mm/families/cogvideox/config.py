"""CogVideoX as a family: its defaults, its condition and the clips that it can take."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from mm.common.errors import UserError
from mm.conditioning.base import Conditioner
from mm.config.values import Shape
from mm.families.cogvideox.conditioners import NoisedFrame
from mm.families.cogvideox.files import CogVideoXStateDict
from mm.families.cogvideox.predictor import TABLE_STRIDE, CogVideoX, CogVideoXSettings
from mm.families.family import Family
from mm.nn.transformer import Transformer


class CogVideoXConfig(CogVideoXSettings):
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
    )
    file_spec: ClassVar = CogVideoXStateDict()

    @classmethod
    def read_published(cls, published: dict[str, Any]) -> dict[str, Any]:
        stride = published.get("temporal_compression_ratio", TABLE_STRIDE)
        if published.get("use_learned_positional_embeddings") and stride != TABLE_STRIDE:
            raise UserError(
                f"predictor: learned positions with temporal_compression_ratio={stride} are not "
                f"supported, only with {TABLE_STRIDE}."
            )
        return super().read_published(published)

    def check_published(self, key: str, published: dict[str, Any]) -> None:
        """To version 1.5 these are only default sizes, and its uploads differ in them."""
        sizes = {"sample_frames", "sample_height", "sample_width"} if self.patch_size_t else set()
        super().check_published(key, published | self.model_dump(include=sizes))

    def conditioners(self) -> list[Conditioner]:
        return [NoisedFrame()] if self.takes_frame else []

    def channels_needed(self, latent_channels: int) -> dict[str, int]:
        inputs = 2 * latent_channels if self.takes_frame else latent_channels
        return {"out_channels": latent_channels, "in_channels": inputs}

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

    def create(self) -> Transformer:
        return CogVideoX(self)
