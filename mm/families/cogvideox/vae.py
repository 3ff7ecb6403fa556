"""CogVideoX's autoencoder."""

from typing import ClassVar

from mm.encoders.autoencoders.published import PublishedVaeConfig
from mm.families.cogvideox.files import CogVideoXVaeFile


class CogVideoXVaeConfig(PublishedVaeConfig):
    published_as: ClassVar = ("AutoencoderKLCogVideoX",)
    typical_weights: ClassVar = 216_000_000
    file_spec: ClassVar = CogVideoXVaeFile()
