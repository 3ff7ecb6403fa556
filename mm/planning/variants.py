"""A training job with some keys changed. It reuses every model and trace that they leave alone."""

import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, TypeVar

from mm.config.schema import LoraConfig
from mm.config.values import Recompute, Shape
from mm.planning.memory import TrainingMemory
from mm.planning.predictor import BlockBytes, ForwardBytes, Handoff, Traces
from mm.planning.search import Values

T = TypeVar("T")

SIZES = ("frames", "height", "width")
_DATA = ("data.", "validation.path.")  # The workload stands for these keys.

# The keys that each costly part of an estimate depends on, of those that advice changes.
_FROZEN = ("train.precision", "predictor.quantize", "predictor.expert")
_WEIGHTS = (*_FROZEN, "lora.rank", "train.optimizer")
_ENCODERS = ("train.precision", "text_encoder.quantize", "ae.tiling")
_PASSES = (
    *("train.precision", "lora.rank", "preserve.clip_shape"),
    *("train.micro_batch_size", "train.pack_tokens", "train.feed_forward_chunks"),
)


class Variants:
    def __init__(self, job: TrainingMemory) -> None:
        self._job = job
        self._parts: dict[Hashable, Any] = {}
        self._reusing(job, {})

    def exact(self, values: Values) -> TrainingMemory:
        return self._reusing(self._changed(values), values)

    def at_least(self, values: Values, trace: bool = False) -> TrainingMemory:
        """A lower bound, which traces no block for a smaller clip.

        Activations shrink no faster than the pixels or the tokens. Where the passes of the whole
        clip are not known yet, they count as nothing, unless `trace` is set.
        """
        whole = {key: value for key, value in values.items() if not key.startswith(_DATA)}
        if trace:
            self.exact(whole)
        job = self._reusing(self._changed(values), values, traces=False)
        if known := self._parts.get(_traces_key(self._job, whole)):
            small, large = job.workload.largest, self._job.workload.largest
            share = min(size(small) / size(large) for size in (math.prod, job.spec.tokens))
            job.predictor.traces = _scaled(known, share)
        else:
            job.predictor.traces = _scaled(self._job.predictor.traces, 0)
        job.predictor.decoded = 0  # Otherwise a smaller format could need more.
        return job

    def _changed(self, values: Values) -> TrainingMemory:
        workload = self._job.workload
        if any(key.startswith(_DATA) for key in values):
            clips = Counter[Shape]()
            for prefix, own in workload.by_keys.items():
                if f"{prefix}.frames" in values:
                    frames, height, width = (values[f"{prefix}.{name}"] for name in SIZES)
                    own = {(frames, height, width): sum(own.values())}
                clips.update(own)
            tokens = {shape: self._job.spec.tokens(shape) for shape in clips}
            workload = replace(workload, clips=clips, tokens={**workload.tokens, **tokens})
        keys = {key: value for key, value in values.items() if not key.startswith(_DATA)}
        if "lora.rank" in keys:
            keys["lora"] = LoraConfig(rank=keys.pop("lora.rank"))
        return TrainingMemory(self._job.config.with_values(keys), workload, self._job.on_host)

    def _reusing(self, job: TrainingMemory, values: Values, traces: bool = True) -> TrainingMemory:
        def first(keys: tuple[str, ...], part: T) -> T:
            return self._parts.setdefault(_key(keys, values), part)

        job.weights.model = self._job.weights.model
        job.weights.frozen_model = first(_FROZEN, job.weights.frozen_model)
        job.weights = job.predictor.weights = first(_WEIGHTS, job.weights)
        job.encoders = first(_ENCODERS, job.encoders)
        if traces:
            key = _traces_key(job, values)
            job.predictor.traces = self._parts.setdefault(key, job.predictor.traces)
        return job


def _key(keys: tuple[str, ...], values: Values) -> Hashable:
    return keys, tuple((key, values[key]) for key in keys if key in values)


def _traces_key(job: TrainingMemory, values: Values) -> Hashable:
    return _key(_PASSES, values), tuple(job.workload.clips)


def _scaled(traces: Traces, share: float) -> Traces:
    def blocks(chunks: int, mode: Recompute) -> list[BlockBytes]:
        return [
            BlockBytes(share * kept, cut, share * around, share * work)
            for kept, cut, around, work in traces.blocks(chunks, mode)
        ]

    def forward(shape: object, *arguments: Any) -> ForwardBytes:
        return ForwardBytes(0, 0, 0)

    def handoff() -> Handoff:
        return traces.handoff()._replace(split=0, whole=0)

    return Traces(blocks, forward, handoff)
