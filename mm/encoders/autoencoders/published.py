"""A VAE from diffusers, with its latents normalised."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from mm.common.text import read_json
from mm.config.keys import encoding, fixed
from mm.config.values import Size
from mm.device import current
from mm.encoders.autoencoders.base import Autoencoder, AutoencoderConfig, DecodeNoise
from mm.encoders.autoencoders.diffusers_model import DiffusersModelConfig
from mm.nn.features import Latents, normal_like


class PublishedVaeConfig(AutoencoderConfig, DiffusersModelConfig):
    typical_weights: ClassVar[int]
    by_frame: ClassVar[bool] = False  # it is an image model
    # Whether the layers between its convolutions keep that layout. Where they do not, it only
    # moves the conversions elsewhere, and takes more memory.
    keeps_channels_last: ClassVar[bool] = False

    latent_channels: Size = 16
    temporal_factor: Size = 4
    spatial_factor: Size = 8
    tiling: bool = encoding(False, "Encodes and decodes in tiles, to save memory.")
    sample: bool = fixed(True, "Trains on draws from the posterior, and not on its mean.")

    def typical_weight_count(self) -> int:
        return self.typical_weights

    @classmethod
    def read_published(cls, published: dict[str, Any]) -> dict[str, Any]:
        levels = len(published.get("block_out_channels", range(4)))
        spatial = published.get("spatial_compression_ratio", 2 ** (levels - 1))
        temporal = published.get("temporal_compression_ratio", 4)
        return geometry(published.get("latent_channels", 16), temporal, spatial)

    def statistics(self, vae: Any) -> tuple[Any, Any]:
        """The raw latents' mean and spread: one number, or one for each channel."""
        return 0.0, 1 / vae.config.scaling_factor

    def build(self) -> Autoencoder:
        vae = self.load_model("ae", self.torch_dtype)
        if self.tiling:
            vae.enable_tiling()
        if self.keeps_channels_last and current().prefers_channels_last:
            to_channels_last(vae)
        wrapped = Vae(vae, *self.statistics(vae), self.sample, self.by_frame)
        return wrapped.to(current().torch_device).eval()

    def typical_architecture(self) -> dict[str, Any]:
        """Where the published model of this geometry differs from diffusers' defaults."""
        return {"latent_channels": self.latent_channels}

    def outline(self) -> Autoencoder:
        file = not self.config and self.location and self.location.cached_file("config.json")
        settings = read_json(file) if file else self.config or self.typical_architecture()
        with torch.device("meta"):
            wrapped = Vae(self.create(settings), 0.0, 1.0, self.sample, self.by_frame)
        return wrapped.to(self.torch_dtype).eval()

    @property
    def always_tiles(self) -> bool:
        return self.tiling


def to_channels_last(model: nn.Module) -> None:
    """A convolution gives its result in the layout of its weights."""
    layouts = {4: torch.channels_last, 5: torch.channels_last_3d}
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Conv3d):
            weight = layer.weight
            weight.data = weight.data.contiguous(memory_format=layouts[weight.ndim])


def geometry(channels: int, temporal: float, spatial: int) -> dict[str, Any]:
    return {
        "latent_channels": channels,
        "temporal_factor": int(temporal),
        "spatial_factor": spatial,
    }


class Vae(Autoencoder):
    mean: Tensor
    std: Tensor

    def __init__(self, vae: Any, mean: Any, std: Any, spread: bool, by_frame: bool) -> None:
        super().__init__()
        self.vae = vae
        self.spread = spread
        self.by_frame = by_frame
        self.register_buffer("mean", torch.as_tensor(mean).float().reshape(-1, 1, 1, 1))
        self.register_buffer("std", torch.as_tensor(std).float().reshape(-1, 1, 1, 1))

    def _batched(self, clip: Tensor) -> Tensor:
        return (clip.transpose(0, 1) if self.by_frame else clip[None]).to(self.vae.dtype)

    def _single(self, batch: Tensor) -> Tensor:
        return (batch.transpose(0, 1) if self.by_frame else batch[0]).float()

    def encode(self, clip: Tensor) -> Latents:
        posterior = self.vae.encode(self._batched(clip)).latent_dist
        mean, logvar = self._single(posterior.mean), self._single(posterior.logvar)
        spread = {"logvar": logvar - 2 * self.std.log()} if self.spread else {}
        return Latents(mean=(mean - self.mean) / self.std, **spread)

    def decode(
        self, latents: Tensor, tiled: bool = False, noise: DecodeNoise | None = None
    ) -> Tensor:
        raw = latents * self.std + self.mean
        denoises = self.vae.config.get("timestep_conditioning")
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
