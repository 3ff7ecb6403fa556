"""What the frozen encoders take: their weights, their activations and their features."""

import math
from functools import cached_property, lru_cache

import torch

from mm.config.conditions import Kinds
from mm.config.values import Shape
from mm.device.cpu import HOST
from mm.encoders.autoencoders.base import AutoencoderConfig
from mm.encoders.autoencoders.published import PublishedVaeConfig
from mm.encoders.image import ClipVisionConfig
from mm.encoders.library import held_bytes
from mm.encoders.streaming import layers_of
from mm.families.spec import ModelSpec
from mm.planning.live_bytes import LiveBytes, shapes_only
from mm.planning.weights import decoded_bytes
from mm.weights.part import WeightedConfig


def _weight_bytes(part: WeightedConfig) -> float:
    """Its linear layers stay as its file has quantised them."""
    if isinstance(part, PublishedVaeConfig | ClipVisionConfig) and part.stored_formats():
        model = part.empty()
        return held_bytes(model, part.layer_formats(model), part.torch_dtype)
    return part.weight_count() * part.torch_dtype.itemsize


class EncoderMemory:
    """In bytes. The autoencoders and the image encoder count together, as `video`."""

    def __init__(self, spec: ModelSpec, precision: torch.dtype, on_host: bool = False) -> None:
        self.spec = spec
        self.precision = precision
        self.on_host = on_host

    def weights(self, video: bool, text: bool, stream_text: bool = False) -> float:
        """On the device, while they work."""
        size = self.video_weights if video else 0.0
        if text:
            size += self._streamed_text_weights if stream_text else self.text_weights
        return size

    def must_stream_text(self, usable: float) -> bool:
        """Whether the text encoders alone need more than these bytes of an accelerator."""
        return not self.on_host and self.text_weights + self.text_work > usable

    @cached_property
    def video_weights(self) -> float:
        parts = [
            part for part in (self.spec.ae, self.spec.image_encoder, self.spec.audio_ae) if part
        ]
        return sum(map(_weight_bytes, parts))

    @cached_property
    def text_weights(self) -> float:
        return sum(part.weight_bytes(self.precision) for part in self.spec.text_encoders)

    @cached_property
    def _streamed_text_weights(self) -> float:
        """Each encoder's largest layer, and all that is outside its layers."""
        sizes = []
        for part in self.spec.text_encoders:
            layers = [_bytes(layer) for layer in layers_of(part.outline_as_held(self.precision))]
            sizes.append(part.weight_bytes(self.precision) - sum(layers) + max(layers))
        return sum(sizes)

    @cached_property
    def text_work(self) -> float:
        """A layer's states in fp32, a few copies of its attention scores, and a decoded matrix."""
        sizes = []
        for part, width in zip(self.spec.text_encoders, self.spec.text_widths, strict=True):
            size = 4 * part.max_states * width * (32 + part.max_states / 16)
            if part.quantize or part.stored_formats():
                model = part.outline_as_held(self.precision)
                size += decoded_bytes(model, part.dtype_at(self.precision))
            sizes.append(size)
        return max(sizes)

    def prompt_work(self, shape: Shape, kinds: Kinds | None = None) -> float:
        """`text_work` with references. Their tokens keep no scores, as attention is fused."""
        shown = self.spec.shown_tokens(shape, kinds)
        return self.text_work + 32 * shown * max(self.spec.text_widths) * self.precision.itemsize

    def prompt(self, shape: Shape) -> float:
        """`caption`, with the states of the references that a training clip shows."""
        shown = self.spec.shown_tokens(shape)
        return self.caption + shown * sum(self.spec.text_widths) * self.precision.itemsize

    @cached_property
    def caption(self) -> float:
        """The bytes of the longest caption's states."""
        sizes = zip(self.spec.text_encoders, self.spec.text_widths, strict=True)
        return sum(e.max_states * width * e.dtype_at(self.precision).itemsize for e, width in sizes)

    def latents(self, shape: Shape) -> float:
        """A clip's mean and variance, and its conditions."""
        mean = math.prod(self.spec.latent_shape(shape))
        stored = self.spec.stored_shapes(shape).values()
        return 4 * (2 * mean + sum(map(math.prod, stored)))

    def entry(self, shape: Shape) -> float:
        """A clip in the store, with its conditions for every choice."""
        return self.latents(shape) * len(self.spec.conditioning.choices(shape[0]))

    def encoding(self, shape: Shape) -> float:
        return self._work(shape, decoding=False, tiled=self.spec.ae.always_tiles)

    def decoding(self, shape: Shape, tiled: bool) -> float:
        work = self._work(shape, decoding=True, tiled=tiled or self.spec.ae.always_tiles)
        return max(work, 5 * _pixels(shape))  # joining its pieces, and scaling the colours

    @cached_property
    def _tile(self) -> tuple[int, int] | None:
        return self.spec.ae.outline().tile

    def _work(self, shape: Shape, decoding: bool, tiled: bool) -> float:
        frames, height, width = shape
        if tiled and self._tile and (height > self._tile[0] or width > self._tile[1]):
            tile = (frames, min(height, self._tile[0]), min(width, self._tile[1]))
            # Besides one tile, it holds the clip or the overlapping tiles that are done.
            return self._whole(tile, decoding) + _pixels(shape) * (2 if decoding else 1)
        return self._whole(shape, decoding)

    def _whole(self, shape: Shape, decoding: bool) -> float:
        ae = self.spec.ae
        frames, height, width = shape
        first, later = ae.groups
        # An autoencoder that takes several latent frames at a time repeats itself at once.
        stride = later.frames * (ae.steady_after if later.latents == 1 else 1)
        if frames > (longest := first.frames + 2 * stride):
            half, full = (
                self._whole((n, height, width), decoding) for n in (longest - stride, longest)
            )
            return full + max(0, full - half) * (frames - longest) / stride
        return _trace(type(ae), ae.model_dump_json(), shape, decoding, self.on_host)


def _bytes(module: torch.nn.Module) -> int:
    return sum(weight.nbytes for weight in module.parameters())


def _pixels(shape: Shape) -> int:
    return 4 * 3 * math.prod(shape)


@lru_cache(maxsize=64)
def _trace(
    kind: type[AutoencoderConfig], settings: str, shape: Shape, decoding: bool, on_host: bool
) -> int:
    """The autoencoder's peak bytes. Cached, since tracing takes seconds."""
    ae = kind.model_validate_json(settings)
    outline = ae.outline()
    with shapes_only(), torch.no_grad():
        outline.to_empty(device=HOST)
        with LiveBytes(on_host) as live:
            if decoding:
                outline.decode(torch.empty(ae.latent_channels, *ae.latent_shape(shape)))
            else:
                outline.encode(torch.empty(3, *shape))
    return live.peak
