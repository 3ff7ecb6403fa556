"""Stable Diffusion's autoencoder, as published and as it can be trained."""

from collections.abc import Iterator
from itertools import product
from typing import Annotated, Any, ClassVar

from pydantic import Field
from torch import Tensor

from mm.config.values import Size
from mm.encoders.autoencoders.published import PublishedVaeConfig, geometry
from mm.encoders.autoencoders.trainable import (
    SEARCHED_CHANNELS,
    SEARCHED_DEPTHS,
    Architecture,
    VaeSettings,
)
from mm.families.stable_diffusion.files import KlVaeFile
from mm.families.stable_diffusion.vae_warm_start import warm_start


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
    published_as = "AutoencoderKL"
    by_frame = True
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
        return warm_start(vae, source)

    def measured(self, mean: Tensor, std: Tensor) -> dict[str, Any]:
        """One factor and no shift, since that is all that Stable Diffusion's pipeline applies."""
        return {"scaling_factor": (mean.square() + std.square()).mean().rsqrt().item()}

    def candidates(self) -> Iterator[dict[str, Any]]:
        for levels, width, depth, z in product(
            range(2, 7), (32, 64, 96, 128, 192), SEARCHED_DEPTHS, SEARCHED_CHANNELS
        ):
            widths = [width * min(2**level, 4) for level in range(levels)]
            yield {"block_out_channels": widths, "layers_per_block": depth, "latent_channels": z}
