"""Wan's autoencoders, as published and as they can be trained."""

from collections.abc import Iterator
from itertools import product
from typing import Any, ClassVar

from torch import Tensor

from mm.common.errors import UserError
from mm.encoders.autoencoders.published import PublishedVaeConfig, geometry
from mm.encoders.autoencoders.trainable import (
    SEARCHED_CHANNELS,
    SEARCHED_DEPTHS,
    Architecture,
    VaeSettings,
)
from mm.families.wan.files import WanVaeFile


class WanVaeConfig(PublishedVaeConfig):
    published_as: ClassVar = ("AutoencoderKLWan",)
    typical_weights: ClassVar = 127_000_000
    steady_after: ClassVar = 2  # It takes one group at a time, and caches two frames.
    file_spec: ClassVar = WanVaeFile()
    keeps_channels_last: ClassVar = True

    @classmethod
    def read_published(cls, published: dict[str, Any]) -> dict[str, Any]:
        temporal, spatial = (published.get(f"scale_factor_{n}") for n in ("temporal", "spatial"))
        return geometry(published.get("z_dim", 16), temporal or 4, spatial or 8)

    def typical_weight_count(self) -> int:
        return 705_000_000 if self.spatial_factor == 16 else self.typical_weights

    def typical_architecture(self) -> dict[str, Any]:
        version_2_1, version_2_2 = WanVaeFile.sizes
        published = version_2_2 if self.spatial_factor == 16 else version_2_1
        return {**published, "z_dim": self.latent_channels}

    def statistics(self, vae: Any) -> tuple[Any, Any]:
        return vae.config.latents_mean, vae.config.latents_std


class WanVaeArchitecture(Architecture):
    published_as = "AutoencoderKLWan"
    by_frame = False
    block = "WanResidualBlock"
    block_caches = 2
    defaults: ClassVar = {"base_dim": 96, "z_dim": 16, "dim_mult": [1, 2, 4, 4]}
    statistics = ("latents_mean", "latents_std", "scale_factor_spatial", "temperal_downsample")

    def geometry(self, settings: VaeSettings) -> tuple[int, int, int]:
        if (levels := len(settings["dim_mult"])) < 3:
            raise UserError("vae.architecture.dim_mult needs 3 levels or more.")
        return settings["z_dim"], 4, 2 ** (levels - 1) * (settings.get("patch_size") or 1)

    def implied(self, settings: VaeSettings) -> dict[str, Any]:
        # diffusers encodes in chunks of four frames, so time is always halved twice.
        channels = 3 * (settings.get("patch_size") or 1) ** 2
        return {
            "temperal_downsample": [False] * (len(settings["dim_mult"]) - 3) + [True, True],
            "scale_factor_spatial": self.geometry(settings)[2],
            "scale_factor_temporal": 4,
            "in_channels": channels,
            "out_channels": channels,
        }

    def measured(self, mean: Tensor, std: Tensor) -> dict[str, Any]:
        return {"latents_mean": mean.tolist(), "latents_std": std.tolist()}

    def candidates(self) -> Iterator[dict[str, Any]]:
        widths = (8, 16, 32, 48, 64, 96, 128, 160)
        for levels, width, depth, z in product(
            (3, 4, 5), widths, SEARCHED_DEPTHS, SEARCHED_CHANNELS
        ):
            sizes = {"base_dim": width, "dim_mult": [1, 2, 4, 4, 4][:levels]}
            yield sizes | {"num_res_blocks": depth, "z_dim": z}
