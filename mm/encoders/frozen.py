"""The frozen parts together: clips and captions in, features out."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch
from cachetools import LRUCache
from PIL import Image
from torch import Tensor

from mm.common.errors import UserError
from mm.common.files import MIB
from mm.config.values import Shape
from mm.device import current
from mm.device.cpu import HOST
from mm.encoders.autoencoders.audio import AudioAutoencoder
from mm.encoders.autoencoders.base import Autoencoder, AutoencoderConfig
from mm.encoders.image import ClipVision
from mm.encoders.streaming import LayerStream, host_weights_kept
from mm.encoders.text.base import TextEncoder
from mm.media.audio import Sound
from mm.nn.features import Latents

TEXT_CACHE_BYTES = 64 * MIB
_CONSTANT_CACHE_BYTES = 256 * MIB  # Wan's latents of 81 frames at 720p take 18 MiB.
IMAGE_TOKENS = 257  # CLIP's, and taken for any condition whose length varies


class Encoders:
    """Deliberately not a module, so `train()`, optimizers and checkpoints never reach it."""

    def __init__(
        self,
        ae: Autoencoder | None,
        text: list[TextEncoder],
        image: ClipVision | None = None,
        audio: AudioAutoencoder | None = None,
        stream_text: bool = False,
    ) -> None:
        """With `stream_text`, the text encoders were built on the host."""
        self.ae = ae
        self.text = text
        self.image = image
        self.audio = audio
        # Small datasets repeat their captions, and dropout repeats the empty one.
        # A caption's states may be a view of its padded ones, and then keep all of those.
        self._recent = LRUCache[str, tuple[Tensor, ...]](
            TEXT_CACHE_BYTES, lambda states: sum(x.untyped_storage().nbytes() for x in states)
        )
        # The latents of blank videos and of silence, by size. They wait on the host.
        self._constants = LRUCache[object, Tensor](_CONSTANT_CACHE_BYTES, lambda x: x.nbytes)
        self.offloaded = False
        self._movable_text = [LayerStream(encoder) if stream_text else encoder for encoder in text]

    def offload(self) -> None:
        """From now on, keep the weights on the host except inside `on_device`."""
        self.offloaded = True
        self._move_to(HOST)
        current().release_memory()

    @contextmanager
    def on_device(self, text: bool = True) -> Iterator[None]:
        """Without `text`, offloaded text encoders stay on the host."""
        if not self.offloaded:
            yield
            return
        try:
            with host_weights_kept(filter(None, (self.ae, self.image, self.audio, *self.text))):
                self._move_to(current().torch_device, text)
                yield
        finally:
            self.offload()

    def _move_to(self, device: torch.device, text: bool = True) -> None:
        for module in (self.ae, self.image, self.audio, *(self._movable_text if text else ())):
            if module is not None:
                module.to(device)

    @torch.no_grad()
    def encode_clip(self, clip: Tensor) -> Latents:
        """[3, T, H, W], as floats in -1..1 or as bytes."""
        assert self.ae is not None, "this model was built without its autoencoder"
        with current().autocast(torch.float32):
            return self.ae.encode(as_floats(current().upload(clip)))

    def encode_blank(self, shape: Shape) -> Tensor:
        """The mean latents of a video of zeros, which is encoded once for each size."""

        def encode() -> Tensor:
            return self.encode_clip(torch.zeros(3, *shape, device=current().torch_device))["mean"]

        return self._constant(("blank", shape), encode)

    def encode_silence(self, size: torch.Size, shape: tuple[int, ...]) -> Tensor:
        """`encode_audio` of zeros, which are encoded once for each size."""
        key = ("silence", size, shape)
        return self._constant(key, lambda: self.encode_audio(torch.zeros(size), shape))

    def _constant(self, key: object, encode: Callable[[], Tensor]) -> Tensor:
        if (latents := self._constants.get(key)) is None:
            latents = encode().to(HOST)
            with suppress(ValueError):  # larger than the whole cache
                self._constants[key] = latents
        return current().upload(latents)

    @torch.no_grad()
    def encode_image(self, picture: Image.Image | Tensor) -> Tensor:
        """A picture, or a frame: [3, 1, H, W] in -1..1."""
        assert self.image is not None, "this model has no image encoder"
        if isinstance(picture, Tensor):
            picture = as_picture(as_bytes(picture[:, 0]))
        with current().autocast(torch.float32):
            return self.image.encode(picture)

    @torch.no_grad()
    def encode_audio(self, samples: Tensor, shape: tuple[int, ...]) -> Tensor:
        assert self.audio is not None, "this model has no sound"
        with current().autocast(torch.float32):
            return self.audio.encode(current().upload(samples), shape)

    @torch.no_grad()
    def decode_audio(self, latents: Tensor) -> Sound:
        assert self.audio is not None, "this model has no sound"
        samples, rate = self.audio.decode(current().upload(latents))
        if not samples.isfinite().all():
            raise UserError("The sound has values that are not finite. Try train.precision=fp32.")
        return Sound(samples.numpy(force=True), rate)

    @torch.no_grad()
    def encode_caption(self, caption: str, pictures: Tensor | None = None) -> tuple[Tensor, ...]:
        """`pictures` are from a conditioner, for an encoder that reads them with the caption."""
        assert self.text, "this model was built without its text encoders"
        if pictures is not None or (states := self._recent.get(caption)) is None:
            with current().autocast(torch.float32):
                states = tuple(encoder.encode(caption, pictures) for encoder in self.text)
            if pictures is None:
                with suppress(ValueError):  # larger than the whole cache
                    self._recent[caption] = states
        return states


class ShapesOnly(Encoders):
    """Gives tensors on the meta device, and needs no weights."""

    def __init__(self, ae: AutoencoderConfig, image_shape: tuple[int, int]) -> None:
        super().__init__(None, [])
        self._config = ae
        self._image_shape = image_shape

    def encode_clip(self, clip: Tensor) -> Latents:
        _, frames, height, width = clip.shape
        return Latents(mean=self.encode_blank((frames, height, width)))

    def encode_blank(self, shape: Shape) -> Tensor:
        config = self._config
        return torch.empty(config.latent_channels, *config.latent_shape(shape), device="meta")

    def encode_image(self, picture: Image.Image | Tensor) -> Tensor:
        return torch.empty(self._image_shape, device="meta")


def as_bytes(pixels: Tensor) -> Tensor:
    return ((pixels + 1) * 127.5).round().to(torch.uint8)


def as_picture(pixels: Tensor) -> Image.Image:
    """From [3, H, W] bytes."""
    return Image.fromarray(pixels.permute(1, 2, 0).numpy(force=True))


def as_floats(clip: Tensor) -> Tensor:
    return clip / 127.5 - 1 if clip.dtype == torch.uint8 else clip
