"""Stable Diffusion 1 and 2 as a family of image models."""

from collections.abc import Sequence
from typing import Any, ClassVar

from mm.config.values import Depth, Rate, Shape, Size
from mm.families.base import Dimensions, PredictorConfig
from mm.families.capabilities import NO_ROW_OF_BLOCKS
from mm.families.family import Family
from mm.families.stable_diffusion.files import UNetStateDict
from mm.families.stable_diffusion.predictor import UNet

_UNUSED_OPTIONS = (
    *("addition_embed_type", "class_embed_type", "num_class_embeds", "encoder_hid_dim"),
    *("time_cond_proj_dim", "time_embedding_dim", "time_embedding_act_fn", "timestep_post_act"),
    *("cross_attention_norm", "mid_block_only_cross_attention"),
)


class UNetConfig(PredictorConfig):
    """The defaults are Stable Diffusion 1.5."""

    published_as: ClassVar = ("UNet2DConditionModel",)
    fixed: ClassVar = {
        **dict.fromkeys(_UNUSED_OPTIONS),
        "act_fn": "silu",
        "center_input_sample": False,
        "downsample_padding": 1,
        "flip_sin_to_cos": True,
        "freq_shift": 0,
        "mid_block_scale_factor": 1,
        "mid_block_type": "UNetMidBlock2DCrossAttn",
        "only_cross_attention": False,
        "resnet_out_scale_factor": 1,
        "resnet_time_scale_shift": "default",
        "time_embedding_type": "positional",
    }
    limits: ClassVar = (NO_ROW_OF_BLOCKS,)
    family: ClassVar = Family(
        pipelines={"t2v": "StableDiffusionPipeline"},
        shape=(1, 512, 512),
        fps=1,
        guidance=7.5,
        ae="kl_vae",
        text_encoders=[{"model_id": "clip", "output": "tokens"}],
        diffusion={
            "model_id": "discrete",
            "prediction_type": "epsilon",
            "rescale_betas_zero_snr": False,
            "snr_shift_scale": 1.0,
        },
        component="unet",
        stills_only=True,
    )
    file_spec: ClassVar = UNetStateDict()

    block_out_channels: list[Size] = [320, 640, 1280, 1280]  # noqa: RUF012
    down_block_types: list[str] = ["CrossAttnDownBlock2D"] * 3 + ["DownBlock2D"]
    up_block_types: list[str] = ["UpBlock2D"] + ["CrossAttnUpBlock2D"] * 3
    layers_per_block: Depth = 2
    transformer_layers_per_block: Depth | list[Depth] = 1
    attention_head_dim: Size | list[Size] = 8
    cross_attention_dim: Size = 768
    in_channels: Size = 4
    out_channels: Size = 4
    norm_num_groups: Size = 32
    norm_eps: Rate = 1e-5
    use_linear_projection: bool = False
    upcast_attention: bool | None = False
    sample_size: Size | None = 64

    def to_pipeline(self, frame_conditioned: bool) -> dict[str, Any]:
        absent = {name: [None, None] for name in ("safety_checker", "feature_extractor")}
        return absent | {"requires_safety_checker": False}

    def usual_clip(self, spatial_factor: int) -> tuple[Shape, float]:
        side = (self.sample_size or 64) * spatial_factor
        return (1, side, side), self.family.fps

    @property
    def patch(self) -> Shape:
        return (1, 1, 1)

    @property
    def dimensions(self) -> Dimensions:
        return Dimensions(blocks=1, heads=1, width=64, ffn_width=256)  # nothing to divide

    def text_widths_needed(self, widths: Sequence[int | None]) -> dict[str, int | None]:
        return self.one_each(widths, "cross_attention_dim")

    def create(self) -> UNet:
        return UNet(self.to_published())
