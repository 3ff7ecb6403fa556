"""LTX-Video's autoencoder."""

from typing import Any, ClassVar

from mm.config.values import Size
from mm.encoders.autoencoders.published import PublishedVaeConfig, geometry
from mm.families.ltx.files import LtxVaeFile


class LtxVaeConfig(PublishedVaeConfig):
    published_as: ClassVar = ("AutoencoderKLLTXVideo",)
    typical_weights: ClassVar = 419_000_000
    file_spec: ClassVar = LtxVaeFile()
    runs_in_bf16: ClassVar = True

    latent_channels: Size = 128
    temporal_factor: Size = 8
    spatial_factor: Size = 32

    @classmethod
    def read_published(cls, published: dict[str, Any]) -> dict[str, Any]:
        halvings = 2 ** sum(published.get("spatio_temporal_scaling", [3]))
        return geometry(
            published.get("latent_channels", 128),
            published.get("temporal_compression_ratio")
            or published.get("patch_size_t", 1) * halvings,
            published.get("spatial_compression_ratio") or published.get("patch_size", 4) * halvings,
        )

    def statistics(self, vae: Any) -> tuple[Any, Any]:
        return vae.latents_mean, vae.latents_std / vae.config.scaling_factor
