"""LTX-2's autoencoder of video."""

from typing import Any, ClassVar

from mm.families.ltx.vae import LtxVaeConfig


class Ltx2VaeConfig(LtxVaeConfig):
    published_as: ClassVar = ("AutoencoderKLLTX2Video",)
    typical_weights: ClassVar = 1_222_000_000
    file_spec: ClassVar[Any] = None

    sample: bool = False
