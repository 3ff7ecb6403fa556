"""A whole sample: one stage, or a smaller first one that is upscaled, noised again and refined."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from mm.common.progress import Progress, silent
from mm.config.values import Shape
from mm.device import current
from mm.encoders.autoencoders.base import Autoencoder
from mm.families.ltx2.upscaler import KEY, Upscaler
from mm.families.ltx2.vae import Ltx2VaeConfig
from mm.loading.config import Config
from mm.nn.features import VIDEO, Tensors
from mm.objectives.flow import FlowMatching
from mm.sampling.denoise import Forward, SampleInputs, Settings, sample_latents

log = logging.getLogger(__name__)

# Takes a stage's number, from 0, and gives its forward pass for as long as that stage runs.
Passes = Callable[[int], AbstractContextManager[Forward]]


class Stages:
    """The shapes and settings that it is given are those of the final video."""

    def __init__(self, config: Config) -> None:
        """`config` has the device's defaults."""
        self._config = config
        self._spec = spec = config.spec
        self._sampling = sampling = config.sampling
        self._specs = [spec]
        self._announced = set[tuple[int, int]]()
        if sampling.upscaler:
            assert isinstance(spec.diffusion, FlowMatching)
            self._specs.append(replace(spec, diffusion=spec.diffusion.for_refining(sampling)))

    @property
    def is_two(self) -> bool:
        return len(self._specs) == 2

    @cached_property
    def upscaler(self) -> Upscaler:
        assert self._sampling.upscaler and isinstance(self._spec.ae, Ltx2VaeConfig)
        return Upscaler(self._sampling.upscaler, self._spec.ae, self._config.dtype)

    def check(self) -> None:
        """Fetch the upscaler's files and check them, so that no first stage runs in vain."""
        if self.is_two:
            self.upscaler.config.fetch(KEY)

    def digest(self) -> str | None:
        """Of the upscaler's weights."""
        return self.upscaler.config.weights_digest() if self.is_two else None

    def each(self, settings: Settings) -> list[Settings]:
        """Every stage's settings."""
        if not self.is_two:
            return [settings]
        first = settings._replace(shape=self.first_shape(settings.shape))
        second = settings._replace(
            steps=len(self._sampling.refine_sigmas) - 1,
            guidance=self._sampling.refine_guidance,
            strength=self._refining_strength(first),
            refining=True,
        )
        return [first, second]

    def prompts(self, settings: Settings) -> list[int]:
        """How many prompts each stage runs."""
        stages = zip(self.each(settings), self._specs, strict=True)
        return [stage.prompts(spec) for stage, spec in stages]

    def first_shape(self, shape: Shape) -> Shape:
        """A side that does not divide is rounded up, and cropped again after the upscaler."""
        spec, scale = self._spec, self.upscaler.config.scale
        multiple = spec.ae.spatial_factor * getattr(spec.predictor, "reference_downscale", 1)
        height, width = (math.ceil(side / scale / multiple) * multiple for side in shape[1:])
        return shape[0], height, width

    def uncropped_size(self, shape: Shape) -> tuple[int, ...]:
        """The height and width that the first stage has once it is upscaled."""
        scale = self.upscaler.config.scale
        return tuple(round(side * scale) for side in self.first_shape(shape)[1:])

    def for_refining(self, conditions: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """As in the authors' pipelines, control and reference videos guide the first stage only."""
        in_context = self._spec.conditioning.needs_adapter
        return {name: tensor for name, tensor in conditions.items() if name not in in_context}

    def shrink_pixels(self, pixels: Tensor, shape: Shape) -> Tensor:
        """From [C, T, H, W] that covers the final video, at any resolution, to what covers the
        first stage at that resolution. What is cropped later repeats the edges."""
        _, height, width = shape
        rows, columns = pixels.shape[2:]
        _, first_height, first_width = self.first_shape(shape)
        whole_height, whole_width = self.uncropped_size(shape)
        right = whole_width * columns // width - columns
        below = whole_height * rows // height - rows
        padded = F.pad(pixels, (0, right, 0, below), mode="replicate")
        size = (first_height * rows // height, first_width * columns // width)
        return F.interpolate(padded, size, mode="bilinear", antialias=True)

    @torch.no_grad()
    def shrink_latents(self, conditions: Tensors, shape: Shape, ae: Autoencoder) -> Tensors:
        """The first stage's conditions, where only those of the final size are at hand."""
        shrunk = dict(conditions)
        for name, tensor in conditions.items():
            if tensor.ndim != 4:
                continue
            tensor = current().upload(tensor)
            if len(tensor) == self._spec.ae.latent_channels:
                with current().autocast(torch.float32):
                    pixels = ae.decode(tensor, bool(self._sampling.tiled_decoding)).clamp(-1, 1)
                    shrunk[name] = ae.encode(self.shrink_pixels(pixels, shape))["mean"]
            else:  # a mask over the latents
                shrunk[name] = self.shrink_pixels(tensor.float(), shape).round()
        return shrunk

    def sample(
        self,
        passes: Passes,
        samples: Sequence[Sequence[SampleInputs]],
        settings: Settings,
        progress: Progress = silent,
    ) -> list[Tensors]:
        """Each sample's latents by stream. A sample has its inputs for every stage."""
        latents: list[Tensors] = []
        for index, stage in enumerate(self.each(settings)):
            inputs = [by_stage[index] for by_stage in samples]
            if stage.refining:
                inputs = [
                    sample._replace(start=self._upscaled(streams, stage.shape))
                    for sample, streams in zip(inputs, latents, strict=True)
                ]
            with passes(index) as forward, current().sage_attention(self._sampling.sage_attention):
                latents = sample_latents(self._specs[index], forward, inputs, stage, progress)
        return latents

    def _refining_strength(self, first: Settings) -> float:
        """A given video gets no more noise in the second stage than it got in the first."""
        if not first.skipped:
            return 1.0
        diffusion = self._spec.diffusion
        assert isinstance(diffusion, FlowMatching)
        levels = diffusion.noise_levels(first.steps, self._spec.tokens(first.shape))
        highest = levels[min(first.skipped, len(levels) - 2)]
        refining = self._sampling.refine_sigmas[:-1]
        kept = max(len([level for level in refining if level <= highest]), 1)
        return min((kept + 0.5) / len(refining), 1.0)  # Its number of steps is rounded down.

    def _upscaled(self, streams: Tensors, shape: Shape) -> Tensors:
        size = shape[1:]
        if self.uncropped_size(shape) != size and size not in self._announced:
            self._announced.add(size)
            log.info(
                "The first stage was rounded up to %dx%d, and is cropped to %dx%d once upscaled.",
                *self.first_shape(shape)[1:],
                *size,
            )
        _, rows, columns = self._spec.ae.latent_shape(shape)
        return {**streams, VIDEO: self.upscaler(streams[VIDEO])[..., :rows, :columns]}
