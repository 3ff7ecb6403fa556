"""The settings with which one video fits a device."""

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import torch

from mm.common.errors import UserError
from mm.common.files import GIB
from mm.config.values import Shape
from mm.device.memory import USABLE
from mm.families.config import Config
from mm.planning.encoders import EncoderMemory
from mm.planning.predictor import PredictorMemory, Weights
from mm.planning.settings import given


class Video(NamedTuple):
    shape: Shape
    prompts: int  # on this rank; 0 to decode only
    cp: int = 1
    from_image: bool = False


class SamplingSettings(NamedTuple):
    offload: bool = False
    batch_guidance: bool = True
    tiled_decoding: bool = False


class SamplingMemory:
    def __init__(self, config: Config, precision: torch.dtype, on_host: bool) -> None:
        self.config, self.precision, self.on_host = config, precision, on_host
        self.spec = config.spec
        self._encoders = EncoderMemory(self.spec, precision, on_host)
        self._predictor = PredictorMemory(config, precision, config.data.shapes[0])

    def peak(self, video: Video, settings: SamplingSettings) -> float:
        encoders = self._encoders
        work = self._encoders.decoding(video.shape, settings.tiled_decoding)
        if video.from_image:
            whole = self.spec.needs_image  # blank frames follow the image
            work = max(work, encoders.encoding(video.shape if whole else (1, *video.shape[1:])))
        parts = [(encoders.video_weights, work)]
        if video.prompts:
            weights = Weights.sum(self._predictor.weights.values()).frozen_bytes(self.precision)
            experts = [(weights, self._denoising(video, settings))]
            parts += experts * len(self.spec.predictor.experts())
            parts.append((encoders.text_weights, encoders.text_work))
        if settings.offload and not self.on_host:
            return max(map(sum, parts))
        return sum(weights for weights, _ in parts) + max(work for _, work in parts)

    def _denoising(self, video: Video, settings: SamplingSettings) -> float:
        batch = video.prompts if settings.batch_guidance else 1
        size = self.spec.predictor.dimensions
        # Each block's keys and values of the text are kept for all steps.
        text = 2 * size.blocks * size.width * sum(e.max_length for e in self.spec.text_encoders)
        forward = self._predictor.forward(video.shape, batch) / video.cp
        return forward + video.prompts * text * self.precision.itemsize

    def fit(self, video: Video, offload: bool | None, memory_gb: float) -> SamplingSettings:
        """The fastest settings that fit, keeping any that the user set."""
        own = given(self.config) | ({} if offload is None else {"offload": offload})
        usable, closest = USABLE * memory_gb * GIB, math.inf
        for settings in _candidates(own):
            if (peak := self.peak(video, settings)) <= usable:
                return settings
            closest = min(closest, peak)
        free = (s for s in _candidates({}) if self.peak(video, s) <= usable)
        remedy = "Lower --frames, --height or --width"
        if other := next(free, None):
            remedy = f"It would fit with {' '.join(as_arguments(other))}"
        raise UserError(
            f"A video of {'x'.join(map(str, video.shape))} needs about {closest / GIB:.3g} GiB, "
            f"and can use {USABLE:.0%} of {memory_gb:.3g}. {remedy}; or, if the device has that "
            f"much, set train.memory_gb={math.ceil(100 * closest / USABLE / GIB) / 100:g}."
        )


def _candidates(own: dict[str, bool]) -> Iterator[SamplingSettings]:
    """Two passes for guidance cost little, offloading more, and tiles change the picture."""
    order = {
        "tiled_decoding": (False, True),
        "offload": (False, True),
        "batch_guidance": (True, False),
    }
    for values in product(*([own[key]] if key in own else usual for key, usual in order.items())):
        yield SamplingSettings(**dict(zip(order, values, strict=True)))


def as_arguments(settings: SamplingSettings) -> list[str]:
    """The `mm sample` arguments that select these settings."""
    return [
        *["--offload"] * settings.offload,
        *["sampling.batch_guidance=false"] * (not settings.batch_guidance),
        *["sampling.tiled_decoding=true"] * settings.tiled_decoding,
    ]
