"""HunyuanVideo's autoencoder."""

from typing import ClassVar

from mm.encoders.autoencoders.published import PublishedVaeConfig
from mm.families.hunyuan.files import (
    HunyuanVaeFile,
)


class HunyuanVaeConfig(PublishedVaeConfig):
    published_as: ClassVar = ("AutoencoderKLHunyuanVideo",)
    typical_weights: ClassVar = 246_000_000
    file_spec: ClassVar = HunyuanVaeFile()
    decodes_in_tiles: ClassVar = True
