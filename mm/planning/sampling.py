"""The settings with which one video fits a device."""

import math
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from itertools import product
from typing import Any, NamedTuple

import torch

from mm.common.errors import UserError
from mm.common.files import GIB
from mm.config.conditions import NO_KINDS, Kinds
from mm.config.values import Shape
from mm.device.memory import USABLE
from mm.loading.config import Config
from mm.loading.lora.updates import Beside, Update, kept_beside
from mm.planning.encoders import EncoderMemory
from mm.planning.predictor import PredictorMemory, Weights
from mm.planning.settings import given
from mm.planning.streaming import place


class Video(NamedTuple):
    shape: Shape
    prompts: int  # on this rank; 0 to decode only
    cp: int = 1
    given: Kinds = NO_KINDS  # of condition, and `video` if that is the start


class SamplingSettings(NamedTuple):
    offload: bool = False
    batch_guidance: bool = True
    tiled_decoding: bool = False
    stream_blocks: int = 0


class SamplingMemory:
    def __init__(
        self,
        config: Config,
        precision: torch.dtype,
        on_host: bool,
        from_files: bool = True,
        updates: Mapping[str, Sequence[Update]] = {},
    ) -> None:
        """`updates` are the adapters', by part."""
        self.config, self.precision, self.on_host = config, precision, on_host
        self.spec = config.spec
        self._encoders = EncoderMemory(self.spec, precision, on_host)
        self._predictor = PredictorMemory(config, precision, config.data.shapes[0], from_files)
        beside = {part: kept_beside(own) for part, own in updates.items()}
        experts = [own for part, own in beside.items() if part.startswith("predictor")]
        text = [own for part, own in beside.items() if part.startswith("text_encoder")]
        self._text_adapters = sum(4 * k.factors + k.matrix for own in text for k in own.values())
        self._decoded_change = 0.0
        for name in {name for own in experts for name in own}:
            self._count_beside(name, [own[name] for own in experts if name in own])

    def _count_beside(self, name: str, by_expert: Sequence[Beside]) -> None:
        """It counts with its layer's weight, since it is offloaded and streamed with that."""
        weight = self._predictor.weights.get(name)
        if not weight or weight.frozen == 4 * weight.total:  # one in fp32 takes the change in
            return
        quantized = weight.frozen != self.precision.itemsize * weight.total
        itemsize = 4 if quantized else self.precision.itemsize
        size = max(kept.factors * itemsize + kept.matrix for kept in by_expert)
        self._predictor.weights[name] = weight._replace(frozen=weight.frozen + size)
        if any(kept.matrix for kept in by_expert):
            self._decoded_change = max(self._decoded_change, weight.total * self.precision.itemsize)

    def peak(self, video: Video, settings: SamplingSettings) -> float:
        encoders = self._encoders
        work = self._encoders.decoding(video.shape, settings.tiled_decoding)
        whole = self.spec.needs_image or any(one.always for one in self.spec.conditioning.media)
        if video.prompts and (video.given or whole):  # there, blank frames follow an image
            whole = whole or video.given != {"first_frame"}
            work = max(work, encoders.encoding(video.shape if whole else (1, *video.shape[1:])))
        parts = [(encoders.video_weights, work)]
        if video.prompts:
            experts = 1 if settings.stream_blocks else len(self.spec.predictor.experts())
            weights = self._weights(settings.stream_blocks)
            parts += [(weights, self._denoising(video, settings))] * experts
            parts.append((encoders.text_weights + self._text_adapters, encoders.text_work))
        if settings.offload and not self.on_host:
            return max(map(sum, parts))
        return sum(weights for weights, _ in parts) + max(work for _, work in parts)

    def _weights(self, streamed: int) -> float:
        if not streamed:
            return Weights.sum(self._predictor.weights.values()).frozen
        blocks, ends = self._predictor.block_weights(1), Weights.sum(self._predictor.end_weights)
        placed = place(blocks, ends, streamed, whole=True)
        copies = self.on_host * len(self.spec.predictor.experts()) * placed.host
        return placed.staying + placed.ring + copies

    def _denoising(self, video: Video, settings: SamplingSettings) -> float:
        batch = video.prompts if settings.batch_guidance else 1
        size = self.spec.predictor.dimensions
        # Each block's keys and values of the text are kept for all steps, unless blocks stream.
        text = 2 * size.blocks * size.width * sum(e.max_states for e in self.spec.text_encoders)
        text *= not settings.stream_blocks and "pp" in self.spec.predictor.layouts
        kinds = video.given & self.spec.conditioning.kinds | self.spec.conditioning.required
        forward = self._predictor.forward(video.shape, batch, kinds) / video.cp
        return forward + self._decoded_change + video.prompts * text * self.precision.itemsize

    def fit(self, video: Video, offload: bool | None, memory_gb: float) -> SamplingSettings:
        """The fastest settings that fit, keeping any that the user set."""
        own = given(self.config) | ({} if offload is None else {"offload": offload})
        usable, closest = USABLE * memory_gb * GIB, math.inf
        for settings in self._candidates(own):
            if (peak := self.peak(video, settings)) <= usable:
                return settings
            closest = min(closest, peak)
        free = (s for s in self._candidates({}) if self.peak(video, s) <= usable)
        remedy = "Lower --frames, --height or --width"
        if other := next(free, None):
            remedy = f"It would fit with {' '.join(as_arguments(other))}"
        elif self._fits_with_less_text(video, usable):
            remedy = "It would fit with text_encoder.quantize=int8"
        raise UserError(
            f"A video of {'x'.join(map(str, video.shape))} needs about {closest / GIB:.3g} GiB, "
            f"and can use {USABLE:.0%} of {memory_gb:.3g}. {remedy}; or, if the device has that "
            f"much, set train.memory_gb={math.ceil(100 * closest / USABLE / GIB) / 100:g}."
        )

    def _fits_with_less_text(self, video: Video, usable: float) -> bool:
        lean, config = copy(self), self.config.with_values({"text_encoder.quantize": "int8"})
        lean._encoders = EncoderMemory(config.spec, self.precision, self.on_host)
        return any(lean.peak(video, settings) <= usable for settings in self._candidates({}))

    def _candidates(self, own: dict[str, Any]) -> Iterator[SamplingSettings]:
        """Two passes for guidance cost little, offloading and streaming more, and tiles change
        the picture."""
        predictor = self.spec.predictor
        streams = predictor.family.splittable and not self.on_host
        order: dict[str, Any] = {
            "tiled_decoding": (False, True),
            "stream_blocks": range(predictor.dimensions.blocks * streams + 1),
            "offload": (False, True),
            "batch_guidance": (True, False),
        }
        order |= {key: [own[key]] for key in order if own.get(key) is not None}
        if own.get("stream_blocks") is True:
            order["stream_blocks"] = range(predictor.dimensions.blocks + 1)
        for values in product(*order.values()):
            yield SamplingSettings(**dict(zip(order, values, strict=True)))


def as_arguments(settings: SamplingSettings) -> list[str]:
    """The `mm sample` arguments that select these settings."""
    return [
        *["--offload"] * settings.offload,
        *[f"train.stream_blocks={settings.stream_blocks}"] * bool(settings.stream_blocks),
        *["sampling.batch_guidance=false"] * (not settings.batch_guidance),
        *["sampling.tiled_decoding=true"] * settings.tiled_decoding,
    ]
