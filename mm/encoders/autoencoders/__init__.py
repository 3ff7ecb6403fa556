"""Frozen autoencoders, by `model_id`."""

from mm.encoders.autoencoders import published
from mm.encoders.autoencoders.base import AutoencoderConfig
from mm.encoders.autoencoders.pixels import PixelsConfig

AUTOENCODERS: dict[str, type[AutoencoderConfig]] = {
    "wan_vae": published.WanVaeConfig,
    "cogvideox_vae": published.CogVideoXVaeConfig,
    "hunyuan_vae": published.HunyuanVaeConfig,
    "ltx_vae": published.LtxVaeConfig,
    "kl_vae": published.KlVaeConfig,
    "pixels": PixelsConfig,
}
