"""Wan as a family: its defaults, its two experts and its conditions."""

from collections.abc import Sequence
from typing import Any, ClassVar

from mm.common.errors import UserError
from mm.conditioning.base import Conditioner
from mm.conditioning.clean_frames import CleanFrames
from mm.config.values import Shape
from mm.families.base import Expert
from mm.families.family import Family
from mm.families.predictor_weights import ReadJson
from mm.families.wan.conditioners import MASK_CHANNELS, FirstFrame
from mm.families.wan.files import WanStateDict, expert_sources
from mm.families.wan.predictor import Wan, WanSettings
from mm.nn.transformer import Transformer
from mm.weights.location import PIPELINE_INDEX


class WanConfig(WanSettings):
    """The defaults are the 14B text-to-video model."""

    published_as: ClassVar = ("WanTransformer3DModel",)
    unused_weights: ClassVar = ("norm_added_q",)
    non_diffusers_keys: ClassVar = frozenset(
        {"absolute_positions", "fold_text_padding", "boundary_ratio", "expand_timesteps", "expert"}
        | {"low_noise_from_pretrained"}
    )
    limits: ClassVar = ()
    family: ClassVar = Family(
        pipelines={"t2v": "WanPipeline", "i2v": "WanImageToVideoPipeline"},
        shape=(81, 480, 832),
        fps=16,
        guidance=5.0,
        ae="wan_vae",
        text_encoders=[{"model_id": "umt5", "max_length": 512, "clean": True}],
        diffusion={"model_id": "flow_matching", "shift": 3.0},
    )
    file_spec: ClassVar = WanStateDict()

    @classmethod
    def read_pipeline(cls, read: ReadJson) -> dict[str, Any]:
        index = read(PIPELINE_INDEX)
        return {key: index[key] for key in ("boundary_ratio", "expand_timesteps") if index.get(key)}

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
            image = " and the image attention layers" if self.image_dim else ""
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

    def usual_clip(self, spatial_factor: int) -> tuple[Shape, float]:
        ti2v = spatial_factor == 16  # no other Wan has that autoencoder
        return ((121, 704, 1280), 24) if ti2v else super().usual_clip(spatial_factor)

    @property
    def _takes_frame_channels(self) -> bool:
        return self.in_channels > self.out_channels

    def conditioners(self) -> list[Conditioner]:
        if not self._takes_frame_channels:
            clean = CleanFrames(published=("first_frame",) if self.expand_timesteps else ())
            return [clean] if self.patch[0] == 1 else []
        ends = ("first_frame", "last_frame")
        required = ends if self.pos_embed_seq_len else ends[:1]
        frames = FirstFrame(
            required=required,
            published=required if self.image_dim else ends,  # 2.2 follows a last frame, and 2.1 not
            image_width=self.image_dim,
            image_tokens=self.pos_embed_seq_len,
        )
        # Without kinds of its own, the second serves `diffusion.condition_frames` alone.
        return [frames, CleanFrames(kinds=())] if self.patch[0] == 1 else [frames]

    @property
    def image_width(self) -> int | None:
        return self.image_dim

    def channels_needed(self, latent_channels: int) -> dict[str, int]:
        extra = MASK_CHANNELS + latent_channels if self._takes_frame_channels else 0
        return {"out_channels": latent_channels, "in_channels": latent_channels + extra}

    def text_widths_needed(self, widths: Sequence[int | None]) -> dict[str, int | None]:
        return {"text_dim": max(width or self.text_dim for width in widths)}

    def create(self) -> Transformer:
        return Wan(self)
