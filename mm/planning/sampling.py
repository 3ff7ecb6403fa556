"""The settings with which one video fits a device."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch

from mm.common.files import GIB
from mm.common.progress import working
from mm.config.conditions import NO_KINDS, Kinds
from mm.config.values import Shape
from mm.device.memory import USABLE
from mm.families.capabilities import supports
from mm.loading import sampling_loras
from mm.loading.config import Config
from mm.loading.lora.updates import Beside, Update, kept_beside
from mm.media.references import ReferenceSets
from mm.parallel.experts import census
from mm.planning.encoders import EncoderMemory
from mm.planning.predictor import PredictorMemory
from mm.planning.settings import given
from mm.planning.upscaler import UpscalerMemory
from mm.planning.weights import Placement, Weights, place


class Video(NamedTuple):
    shape: Shape
    prompts: int  # on this rank; 0 to decode only
    cp: int = 1
    given: Kinds = NO_KINDS  # of condition, and `video` if that is the start
    references: ReferenceSets = ()  # as `ModelSpec` has them
    step_cache: float = 1


class SamplingSettings(NamedTuple):
    offload: bool = False
    batch_guidance: bool = True
    tiled_decoding: bool = False
    stream_blocks: int = 0
    stream_text_encoders: bool = False


class Limits(NamedTuple):
    memory_gb: float  # of the device
    usable_host: float = math.inf  # bytes

    @property
    def usable(self) -> float:
        """Bytes of the device."""
        return USABLE * self.memory_gb * GIB


class SamplingMemory:
    def __init__(
        self,
        config: Config,
        precision: torch.dtype,
        on_host: bool,
        from_files: bool = True,
        updates: Mapping[str, Sequence[Update]] = {},
        references: ReferenceSets = (),
    ) -> None:
        """`updates` are the adapters', by part."""
        self.config = config
        self.precision = precision
        self.on_host = on_host
        self._arguments = (precision, on_host, from_files, updates, references)
        shape = config.data.shapes[0]
        self._predictor = PredictorMemory(config, precision, shape, from_files, None, references)
        self.spec = self._predictor.spec
        self._encoders = EncoderMemory(self.spec, precision, on_host)
        self._upscaler = UpscalerMemory(config, precision)
        self._experts = census(config).total
        self._sampling_adapters = sampling_loras.device_bytes(config)
        self._text_adapters = 0
        self._decoded_change = 0.0
        by_layer = defaultdict[str, list[Beside]](list)
        for part, part_updates in updates.items():
            for name, kept in kept_beside(part_updates).items():
                if part.startswith("predictor"):
                    by_layer[name].append(kept)
                elif part.startswith("text_encoder"):
                    self._text_adapters += 4 * kept.factors + kept.matrix
        for name, by_expert in by_layer.items():
            self._count_beside(name, by_expert)

    def _count_beside(self, name: str, by_expert: Sequence[Beside]) -> None:
        """It counts with its layer's weight, since it is offloaded and streamed with that."""
        weights = self._predictor.weights.by_name
        weight = weights.get(name)
        if not weight or weight.frozen == 4 * weight.total:  # In fp32, the change is merged.
            return
        if name.removesuffix(".weight") in self._predictor.weights.projected:  # So it is there.
            return
        quantized = weight.frozen != self.precision.itemsize * weight.total
        itemsize = 4 if quantized else self.precision.itemsize
        size = max(kept.factors * itemsize + kept.matrix for kept in by_expert)
        weights[name] = weight._replace(frozen=weight.frozen + size)
        if any(kept.matrix for kept in by_expert):
            self._decoded_change = max(self._decoded_change, weight.total * self.precision.itemsize)

    def peak(self, video: Video, settings: SamplingSettings) -> float:
        encoders = self._encoders
        work = encoders.decoding(video.shape, settings.tiled_decoding)
        # Where a family always takes a condition, blank frames follow a given image.
        always = self.spec.needs_image or self.spec.conditioning.always
        if video.prompts and (video.given or always):
            still = video.given == {"first_frame"} and not always
            work = max(work, encoders.encoding((1, *video.shape[1:]) if still else video.shape))
            shapes = self.spec.reference_shapes(video.shape, video.given)
            work = max([work, *map(encoders.encoding, shapes)])
        parts = [(encoders.video_weights, work)]
        if video.prompts:
            predictor = (self._weights(settings.stream_blocks), self._denoising(video, settings))
            parts += [predictor] * (1 if settings.stream_blocks else self._experts)
            text = encoders.weights(False, True, settings.stream_text_encoders)
            text_work = encoders.prompt_work(video.shape, video.given)
            parts.append((text + self._text_adapters, text_work))
            # The upscaler is on an accelerator only while it works.
            staying = self._upscaler.weights if self.on_host else 0
            upscaling = self._upscaler.weights + self._upscaler.work(video.shape)
            parts.append((staying, upscaling - staying))
        if settings.offload and not self.on_host:
            return max(map(sum, parts))
        return sum(weights for weights, _ in parts) + max(work for _, work in parts)

    def host(self, settings: SamplingSettings) -> float:
        """The bytes of weights that wait on the host, if all parts are loaded at once."""
        size = float(self._upscaler.weights)
        if settings.stream_blocks:
            size += self._experts * self._placed(settings.stream_blocks).host
        elif settings.offload:
            size += self._experts * self._weights(0)
        if settings.offload:
            size += self._encoders.video_weights
        if settings.offload or settings.stream_text_encoders:
            size += self._encoders.text_weights
        return size

    def _placed(self, streamed: int) -> Placement:
        weights = self._predictor.weights
        return place(weights.blocks(1), Weights.sum(weights.ends), streamed, whole=True)

    def _weights(self, streamed: int) -> float:
        if not streamed:
            return Weights.sum(self._predictor.weights.by_name.values()).frozen
        placed = self._placed(streamed)
        copies = self._experts * placed.host if self.on_host else 0
        return placed.staying + placed.ring + copies

    def _denoising(self, video: Video, settings: SamplingSettings) -> float:
        batch = video.prompts if settings.batch_guidance else 1
        kinds = video.given & self.spec.conditioning.kinds | self.spec.conditioning.required
        forward = self._predictor.forward(video.shape, batch, kinds, frozen=True)
        # Each block's keys and values of the text are kept for all steps, unless blocks stream.
        text_keys = 0 if settings.stream_blocks else video.prompts * forward.text_keys
        rows = video.prompts + self.spec.diffusion.perturbed_passes
        states = forward.peak + forward.step_cache(video.step_cache, rows, batch)
        return states / video.cp + self._decoded_change + self._sampling_adapters + text_keys

    def pinned(self, video: Video, settings: SamplingSettings) -> float:
        """What the host has to hold even if the parts take turns: the streamed predictor."""
        if self.on_host or not (video.prompts and settings.stream_blocks):
            return 0
        return self._experts * self._placed(settings.stream_blocks).host

    def with_values(self, values: Mapping[str, Any]) -> "SamplingMemory":
        """For other formats of the weights, which change no trace."""
        changed = SamplingMemory(self.config.with_values(values), *self._arguments)
        changed._predictor.weights.model = self._predictor.weights.model
        changed._predictor.traces = self._predictor.traces
        return changed

    def stated(self, offload: bool | None) -> dict[str, Any]:
        """The settings that the user has chosen, by field."""
        values = given(self.config) | {"offload": offload}
        return {key: values[key] for key in SamplingSettings._fields if values.get(key) is not None}

    @working("Estimating the memory")
    def fit(self, video: Video, stated: dict[str, Any], limits: Limits) -> SamplingSettings | None:
        """The fastest settings that fit, keeping those that are stated."""
        for settings in self.candidates(stated):
            if self.peak(video, settings) > limits.usable:
                continue
            if self.pinned(video, settings) <= limits.usable_host:
                return self._streaming_least(video, settings, stated, limits.usable)
        return None

    def _streaming_least(
        self, video: Video, settings: SamplingSettings, stated: dict[str, Any], usable: float
    ) -> SamplingSettings:
        """A pass for each prompt brings the streamed blocks in twice a step. One pass for both
        has to stream more blocks, which is less to copy as long as they are not twice as many."""
        chosen = all(stated.get(key) is None for key in ("batch_guidance", "stream_blocks"))
        if settings.batch_guidance or not (chosen and supports(self.spec.predictor, "batching")):
            return settings
        most = min(2 * settings.stream_blocks - 1, self.spec.predictor.dimensions.blocks)
        batched = (
            settings._replace(batch_guidance=True, stream_blocks=count)
            for count in range(settings.stream_blocks + 1, most + 1)
        )
        return next((s for s in batched if self.peak(video, s) <= usable), settings)

    def candidates(self, stated: dict[str, Any]) -> Iterator[SamplingSettings]:
        """Two passes for guidance cost little, offloading and streaming more, and tiles change
        the picture."""
        counts = range(self.spec.predictor.dimensions.blocks + 1)
        streams = supports(self.spec.predictor, "stream_blocks") and not self.on_host
        order: dict[str, Any] = {
            "tiled_decoding": (False, True),
            "stream_text_encoders": (False,) if self.on_host else (False, True),
            "stream_blocks": counts if streams else (0,),
            "offload": (False, True),
            "batch_guidance": (True, False),
        }
        order |= {key: [stated[key]] for key in order if stated.get(key) is not None}
        if stated.get("stream_blocks") is True:
            order["stream_blocks"] = counts
        for values in product(*order.values()):
            yield SamplingSettings(**dict(zip(order, values, strict=True)))


def as_arguments(settings: SamplingSettings) -> list[str]:
    """The `mm sample` arguments that select these settings."""
    arguments = {
        "--offload": settings.offload,
        f"train.stream_blocks={settings.stream_blocks}": settings.stream_blocks,
        "stream_text_encoders=true": settings.stream_text_encoders,
        "sampling.batch_guidance=false": not settings.batch_guidance,
        "sampling.tiled_decoding=true": settings.tiled_decoding,
    }
    return [argument for argument, applies in arguments.items() if applies]
