"""MiniMax H3's autoencoders: of video, 17 frames at a time, and of sound, a channel at a time."""

import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import cycle, islice
from typing import Annotated, Any, ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from mm.common.errors import UserError
from mm.config.values import Size
from mm.device import current
from mm.encoders.autoencoders.audio import AudioAutoencoder, AudioAutoencoderConfig
from mm.encoders.autoencoders.base import Autoencoder, DecodeNoise, Group
from mm.encoders.autoencoders.published import PublishedVaeConfig, Vae, geometry
from mm.families.minimax_h3.vae_files import AudioVaeFile, UnfoldedWeights, VideoVaeFile
from mm.nn.features import Latents
from mm.weights.naming import Settings
from mm.weights.quantization import Format
from mm.weights.single_file import SingleFileWeights
from mm.weights.stored import open_stored

SOUND_RATE = 40  # latents a second
FRAMES_OF_LATENTS = (1, 4, 4, 4, 4)  # in each chunk of a clip
_FIRST = Group(5, 2)
_CHUNK = Group(17, 5)
_CHUNKING = {"clip_length": 17, "token_drop": 3}
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # mean and spread of colours in 0..1


class MiniMaxH3VaeConfig(PublishedVaeConfig):
    published_as: ClassVar = ("AutoencoderKLMiniMaxH3",)
    typical_weights: ClassVar = 2_604_000_000
    file_spec: ClassVar = VideoVaeFile()

    latent_channels: Size = 24
    temporal_factor: Annotated[int, Field(ge=4, le=4)] = 4
    spatial_factor: Size = 16
    tiling: bool = True  # its authors always tile, in encoding too

    @classmethod
    def read_published(cls, published: dict[str, Any]) -> dict[str, Any]:
        for key, value in _CHUNKING.items():
            if published.get(key, value) != value:
                raise UserError(f"ae: {key}={published[key]} is not supported, only {value}.")
        temporal = math.prod(published.get("temporal_downsample_factors", [4]))
        spatial = math.prod(published.get("spatial_downsample_factors", [16]))
        return geometry(published.get("latent_channels", 24), temporal, spatial)

    @property
    def groups(self) -> tuple[Group, Group]:
        return _FIRST, _CHUNK

    def frames_of_latents(self, frames: int) -> list[int]:
        """Chunks are cut from the clip's start, so the short one comes last."""
        count = self.latent_shape((frames, 0, 0))[0]
        return list(islice(cycle(FRAMES_OF_LATENTS), count))

    def statistics(self, vae: Any) -> tuple[Any, Any]:
        return vae.config.latents_mean, vae.config.latents_std

    def build(self) -> Autoencoder:
        return ChunkedVae(super().build(), self.tiling).to(current().torch_device)

    def outline(self) -> Autoencoder:
        return ChunkedVae(super().outline(), self.tiling)


class ChunkedVae(Vae):
    colours: Tensor

    def __init__(self, plain: Autoencoder, tiling: bool) -> None:
        assert isinstance(plain, Vae)
        super().__init__(plain.vae, plain.mean, plain.std, plain.spread, by_frame=False)
        self.vae.use_tiling = tiling
        self.register_buffer("colours", torch.tensor(_IMAGENET).view(2, 3, 1, 1, 1))

    def encode(self, clip: Tensor) -> Latents:
        mean, spread = self.colours
        return super().encode(((clip + 1) / 2 - mean) / spread)

    def decode(
        self, latents: Tensor, tiled: bool = False, noise: DecodeNoise | None = None
    ) -> Tensor:
        mean, spread = self.colours
        # The decoder needs a whole chunk, so a still or five frames are held and cut off again.
        count = latents.shape[1]
        frames = None
        if (lacking := _FIRST.latents + _CHUNK.latents - count) > 0:
            latents = torch.cat([latents, *[latents[:, -1:]] * lacking], dim=1)
            frames = sum(FRAMES_OF_LATENTS[:count])
        clip = super().decode(latents, tiled, noise)[:, :frames]
        return clip.mul_(2 * spread).add_(2 * mean - 1)

    def rounded(self, latents: Tensor) -> Tensor:
        """As if they had been fp16 before they were normalised."""
        return ((latents * self.std + self.mean).half().float() - self.mean) / self.std


class MiniMaxH3AudioConfig(AudioAutoencoderConfig):
    """Its latents are [2, N, C]: the left channel's, and the right one's."""

    published_as: ClassVar = ("AutoencoderKLMiniMaxH3Audio",)
    file_spec: ClassVar = AudioVaeFile()

    sample_rate: Annotated[int, Field(ge=100, le=384_000)] = 32_000
    channels: Annotated[int, Field(ge=2, le=2)] = 2
    latent_channels: Size = 32

    @classmethod
    def read_published(cls, published: dict[str, Any]) -> dict[str, Any]:
        return {
            "sample_rate": SOUND_RATE * math.prod(published.get("encoder_rates", [800])),
            "latent_channels": published.get("latent_channels", 32),
        }

    def typical_weight_count(self) -> int:
        return 151_000_000

    def latent_shape(self, seconds: float) -> tuple[int, ...]:
        return self.channels, max(1, round(seconds * SOUND_RATE)), self.latent_channels

    def create(self, settings: Settings) -> Any:
        with _without_deprecation():
            return super().create(settings)

    def file_weights(self) -> SingleFileWeights:
        file = open_stored(self.location.weight_files()) if self.location else None
        if not file or any(name.endswith(".weight_g") for name in file.names):
            return super().file_weights()
        return UnfoldedWeights(file, self.file_spec, self.file_settings(), self.tensor_shapes())

    def stored_formats(self) -> Mapping[str, Format]:
        """The model reads its layers' weights itself, so none stays quantised."""
        return {}

    def build(self) -> AudioAutoencoder:
        with _without_deprecation():
            vae = self.load_model("audio_ae", self.torch_dtype)
        return MonoVae(vae).to(current().torch_device).eval()


@contextmanager
def _without_deprecation() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*weight_norm` is deprecated")
        yield


class MonoVae(AudioAutoencoder):
    mean: Tensor
    std: Tensor

    def __init__(self, vae: Any) -> None:
        super().__init__()
        self.vae = vae
        self.register_buffer("mean", torch.tensor(vae.config.latents_mean or 0.0))
        self.register_buffer("std", torch.tensor(vae.config.latents_std or 1.0))

    def encode(self, samples: Tensor, shape: tuple[int, ...]) -> Tensor:
        samples = F.pad(samples, (0, shape[1] * self.vae.hop_length - samples.shape[1]))
        raw = self.vae.encode(samples[:, None]).latent_dist.mode()
        return (raw.float().transpose(1, 2) - self.mean) / self.std

    def decode(self, latents: Tensor) -> tuple[Tensor, int]:
        raw = (latents * self.std + self.mean).transpose(1, 2)
        return self.vae.decode(raw).sample[:, 0].float(), self.vae.config.sampling_rate
