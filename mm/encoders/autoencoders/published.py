"""The families' own VAEs, from diffusers, with their latents normalised."""

from abc import abstractmethod
from inspect import signature
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from mm.common.files import read_json
from mm.config.values import Size
from mm.device import DTYPES, current
from mm.encoders.autoencoders.base import Autoencoder, AutoencoderConfig, DecodeNoise
from mm.nn.features import Visuals, normal_like
from mm.parts.config import load_frozen


class VaeConfig(AutoencoderConfig):
    neutral: ClassVar[frozenset[str]] = AutoencoderConfig.neutral | {"tiling"}
    typical_weights: ClassVar[int]
    by_frame: ClassVar[bool] = False  # it is an image model

    latent_channels: Size = 16
    temporal_factor: Size = 4
    spatial_factor: Size = 8
    tiling: bool = False
    sample: bool = True  # train on draws from the posterior, and not on its mean

    def typical_weight_count(self) -> int:
        return self.typical_weights

    @abstractmethod
    def statistics(self, vae: Any) -> tuple[Any, Any]:
        """The raw latents' mean and spread: one number, or one for each channel."""

    def build(self) -> Autoencoder:
        import diffusers

        folder, dtype = self.fetch("ae")[0].parent, DTYPES[self.dtype or "fp32"]
        vae = load_frozen(
            getattr(diffusers, self.published_as[0]), folder, dtype, current().torch_device
        )
        if self.tiling:
            vae.enable_tiling()
        wrapped = Vae(vae, *self.statistics(vae), self.sample, self.by_frame)
        return wrapped.to(current().torch_device).eval()

    def typical_architecture(self) -> dict[str, Any]:
        """Where the published model of this geometry differs from diffusers' defaults."""
        return {"latent_channels": self.latent_channels}

    def outline(self) -> Autoencoder:
        import diffusers

        kind = getattr(diffusers, self.published_as[0])
        file = self.location and self.location.cached_file("config.json")
        settings = read_json(file) if file else self.typical_architecture()
        known = signature(kind).parameters
        with torch.device("meta"):
            vae = kind(**{key: value for key, value in settings.items() if key in known})
            wrapped = Vae(vae, 0.0, 1.0, self.sample, self.by_frame)
        return wrapped.to(DTYPES[self.dtype or "fp32"]).eval()

    @property
    def always_tiles(self) -> bool:
        return self.tiling


def _geometry(channels: int, temporal: float, spatial: int) -> dict[str, Any]:
    return {
        "latent_channels": channels,
        "temporal_factor": int(temporal),
        "spatial_factor": spatial,
    }


class WanVaeConfig(VaeConfig):
    published_as: ClassVar = ("AutoencoderKLWan",)
    typical_weights: ClassVar = 127_000_000

    @classmethod
    def read_published(cls, published: dict[str, Any]) -> dict[str, Any]:
        temporal, spatial = (published.get(f"scale_factor_{n}") for n in ("temporal", "spatial"))
        return _geometry(published.get("z_dim", 16), temporal or 4, spatial or 8)

    def typical_weight_count(self) -> int:
        return 705_000_000 if self.spatial_factor == 16 else self.typical_weights

    def typical_architecture(self) -> dict[str, Any]:
        wan_2_2 = {"base_dim": 160, "decoder_base_dim": 256, "is_residual": True, "patch_size": 2}
        wan_2_2 |= {"in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}
        return {"z_dim": self.latent_channels, **(wan_2_2 if self.spatial_factor == 16 else {})}

    def statistics(self, vae: Any) -> tuple[Any, Any]:
        return vae.config.latents_mean, vae.config.latents_std


class CogVideoXVaeConfig(VaeConfig):
    published_as: ClassVar[tuple[str, ...]] = ("AutoencoderKLCogVideoX",)
    typical_weights: ClassVar[int] = 216_000_000

    @classmethod
    def read_published(cls, published: dict[str, Any]) -> dict[str, Any]:
        levels = len(published.get("block_out_channels", range(4)))
        spatial = published.get("spatial_compression_ratio", 2 ** (levels - 1))
        temporal = published.get("temporal_compression_ratio", 4)
        return _geometry(published.get("latent_channels", 16), temporal, spatial)

    def statistics(self, vae: Any) -> tuple[Any, Any]:
        return 0.0, 1 / vae.config.scaling_factor


class HunyuanVaeConfig(CogVideoXVaeConfig):
    published_as: ClassVar = ("AutoencoderKLHunyuanVideo",)
    typical_weights: ClassVar = 246_000_000
    decodes_in_tiles: ClassVar = True


class LtxVaeConfig(VaeConfig):
    published_as: ClassVar = ("AutoencoderKLLTXVideo",)
    typical_weights: ClassVar = 419_000_000

    latent_channels: Size = 128
    temporal_factor: Size = 8
    spatial_factor: Size = 32

    @classmethod
    def read_published(cls, published: dict[str, Any]) -> dict[str, Any]:
        halvings = 2 ** sum(published.get("spatio_temporal_scaling", [3]))
        return _geometry(
            published.get("latent_channels", 128),
            published.get("temporal_compression_ratio")
            or published.get("patch_size_t", 1) * halvings,
            published.get("spatial_compression_ratio") or published.get("patch_size", 4) * halvings,
        )

    def statistics(self, vae: Any) -> tuple[Any, Any]:
        return vae.latents_mean, vae.latents_std / vae.config.scaling_factor


class KlVaeConfig(VaeConfig):
    published_as: ClassVar = ("AutoencoderKL",)
    typical_weights: ClassVar = 84_000_000
    by_frame: ClassVar = True

    latent_channels: Size = 4
    temporal_factor: Annotated[int, Field(ge=1, le=1)] = 1

    @classmethod
    def read_published(cls, published: dict[str, Any]) -> dict[str, Any]:
        levels = len(published.get("block_out_channels", [64]))
        return _geometry(published.get("latent_channels", 4), 1, 2 ** (levels - 1))

    def typical_architecture(self) -> dict[str, Any]:
        return super().typical_architecture() | {
            "block_out_channels": [128, 256, 512, 512],
            "down_block_types": ["DownEncoderBlock2D"] * 4,
            "up_block_types": ["UpDecoderBlock2D"] * 4,
            "layers_per_block": 2,
            "sample_size": 512,
        }

    def statistics(self, vae: Any) -> tuple[Any, Any]:
        return vae.config.shift_factor or 0.0, 1 / vae.config.scaling_factor


class Vae(Autoencoder):
    mean: Tensor
    std: Tensor

    def __init__(self, vae: Any, mean: Any, std: Any, spread: bool, by_frame: bool) -> None:
        super().__init__()
        self.vae, self.spread, self.by_frame = vae, spread, by_frame
        self.register_buffer("mean", torch.as_tensor(mean).float().reshape(-1, 1, 1, 1))
        self.register_buffer("std", torch.as_tensor(std).float().reshape(-1, 1, 1, 1))

    def _batched(self, clip: Tensor) -> Tensor:
        return (clip.transpose(0, 1) if self.by_frame else clip[None]).to(self.vae.dtype)

    def _single(self, batch: Tensor) -> Tensor:
        return (batch.transpose(0, 1) if self.by_frame else batch[0]).float()

    def encode(self, clip: Tensor) -> Visuals:
        posterior = self.vae.encode(self._batched(clip)).latent_dist
        mean, logvar = self._single(posterior.mean), self._single(posterior.logvar)
        return Visuals(
            (mean - self.mean) / self.std, logvar - 2 * self.std.log() if self.spread else None
        )

    def decode(
        self, latents: Tensor, tiled: bool = False, noise: DecodeNoise | None = None
    ) -> Tensor:
        raw, denoises = latents * self.std + self.mean, self.vae.config.get("timestep_conditioning")
        if denoises and noise:
            raw = raw.lerp(normal_like(raw, noise.generator), noise.scale)
        raw = self._batched(raw)
        noise_level = [raw.new_full((1,), noise.timestep if noise else 0)] if denoises else []
        usual = self.vae.use_tiling
        self.vae.use_tiling = usual or tiled  # for this call alone, so that no latent is tiled
        try:
            return self._single(self.vae.decode(raw, *noise_level).sample)
        finally:
            self.vae.use_tiling = usual

    @property
    def tile(self) -> tuple[int, int]:
        if self.by_frame:
            return (self.vae.tile_sample_min_size,) * 2
        return self.vae.tile_sample_min_height, self.vae.tile_sample_min_width
