"""Stable Diffusion 1 and 2: diffusers' own UNet, which trains data-parallel only."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import product
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from mm.common.errors import UserError, first_line
from mm.config.values import Depth, Rate, Shape, Size
from mm.encoders.autoencoders import kl_warm_start
from mm.encoders.autoencoders.published import PublishedVaeConfig, geometry
from mm.encoders.autoencoders.trainable import (
    SEARCHED_CHANNELS,
    SEARCHED_DEPTHS,
    Architecture,
    VaeSettings,
)
from mm.families.base import Dimensions, Family, PredictorConfig
from mm.families.capabilities import NO_ROW_OF_BLOCKS
from mm.families.stable_diffusion.files import KlVaeFile, UNetFile
from mm.nn.predictor import Hidden, Inputs, Predictor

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
        splittable=False,
        kohya_keys=True,
    )
    file_spec: ClassVar = UNetFile()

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

    def flops(self, tokens: int, text_tokens: int) -> int:
        return _flops(self.model_dump_json(), math.isqrt(tokens), text_tokens)

    def create(self) -> "UNet":
        return UNet(self)


@lru_cache
def _flops(settings: str, side: int, text_tokens: int) -> int:
    """Counted by torch on the meta device, for a square picture of the same area."""
    from torch.utils.flop_counter import FlopCounterMode

    config = UNetConfig.model_validate_json(settings)
    with torch.device("meta"), torch.no_grad():
        unet, latents = config.create(), torch.zeros(1, config.in_channels, side, side)
        with FlopCounterMode(display=False) as counter:
            unet.run(
                latents, torch.zeros(1), torch.zeros(1, text_tokens, config.cross_attention_dim)
            )
    return counter.get_total_flops()


class UNet(Predictor):
    def __init__(self, config: UNetConfig) -> None:
        from diffusers import UNet2DConditionModel

        super().__init__()
        try:
            unet = UNet2DConditionModel.from_config(config.to_published())
        except ValueError as error:
            raise UserError(f"predictor: {first_line(error)}") from None
        # Its layers become ours, so that their names gain no prefix.
        self._modules, self.run = unet._modules, unet.forward
        # Without dropout, recompute need not read the random state, which a CUDA graph forbids.
        for block in self.own_blocks():
            block.draws_nothing = True

    def named_blocks(self) -> Mapping[str, nn.Module]:
        kinds = ("ResnetBlock2D", "Transformer2DModel")
        return {name: m for name, m in self.named_modules() if _kind(m) in kinds}

    def usual_lora_targets(self) -> set[str]:
        return {name for name, _ in self.named_modules() if ".transformer_blocks." in name}

    def forward(self, inputs: Inputs | Hidden) -> Tensor:
        assert isinstance(inputs, Inputs)
        text = inputs.text[0].states.float()
        return self.run(inputs.latents[:, :, 0], inputs.timesteps, text).sample[:, :, None]


def _kind(module: nn.Module) -> str:
    return type(module).__name__.removeprefix("FSDP")  # sharding subclasses a module


class KlVaeConfig(PublishedVaeConfig):
    published_as: ClassVar = ("AutoencoderKL",)
    typical_weights: ClassVar = 84_000_000
    file_spec: ClassVar = KlVaeFile()
    by_frame: ClassVar = True

    latent_channels: Size = 4
    temporal_factor: Annotated[int, Field(ge=1, le=1)] = 1

    @classmethod
    def read_published(cls, published: dict[str, Any]) -> dict[str, Any]:
        levels = len(published.get("block_out_channels", [64]))
        return geometry(published.get("latent_channels", 4), 1, 2 ** (levels - 1))

    def typical_architecture(self) -> dict[str, Any]:
        return {**KlVaeFile.sizes[0], **super().typical_architecture()}

    def statistics(self, vae: Any) -> tuple[Any, Any]:
        return vae.config.shift_factor or 0.0, 1 / vae.config.scaling_factor


class KlVaeArchitecture(Architecture):
    published_as, by_frame = "AutoencoderKL", True
    block = "ResnetBlock2D"
    defaults: ClassVar = {
        "block_out_channels": [128, 256, 512, 512],
        "layers_per_block": 2,
        "latent_channels": 4,
    }
    statistics = ("latents_mean", "latents_std", "scaling_factor", "shift_factor")

    def geometry(self, settings: VaeSettings) -> tuple[int, int, int]:
        return settings["latent_channels"], 1, 2 ** (len(settings["block_out_channels"]) - 1)

    def implied(self, settings: VaeSettings) -> dict[str, Any]:
        levels = len(settings["block_out_channels"])
        return {
            "down_block_types": ["DownEncoderBlock2D"] * levels,
            "up_block_types": ["UpDecoderBlock2D"] * levels,
        }

    def warm_start(self, vae: Any, source: Any) -> list[str]:
        return kl_warm_start.warm_start(vae, source)

    def measured(self, mean: Tensor, std: Tensor) -> dict[str, Any]:
        """One factor and no shift, since that is all that Stable Diffusion's pipeline applies."""
        return {"scaling_factor": (mean.square() + std.square()).mean().rsqrt().item()}

    def candidates(self) -> Iterator[dict[str, Any]]:
        for levels, width, depth, z in product(
            range(2, 7), (32, 64, 96, 128, 192), SEARCHED_DEPTHS, SEARCHED_CHANNELS
        ):
            widths = [width * min(2**level, 4) for level in range(levels)]
            yield {"block_out_channels": widths, "layers_per_block": depth, "latent_channels": z}
