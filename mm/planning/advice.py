"""When a job does not fit: why not, and the nearest changes that would make it."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from mm.common.files import GIB
from mm.config.schema import LoraConfig
from mm.config.values import Shape
from mm.device.memory import USABLE
from mm.parallel.layout import Layout, valid_layouts
from mm.planning.cluster import Cluster
from mm.planning.fit import Estimate, fit, fit_each
from mm.planning.memory import TrainingMemory
from mm.planning.settings import KEYS, as_overrides
from mm.planning.workload import Workload

_RANK = 32
_PHASES = {
    "step": "a training step",
    "store": "filling the feature store",
    "encode": "encoding",
    "validation": "validation",
    "preview": "a preview",
    "decode": "decoding a preview",
}
# Keys that tie the planner's hands when they are set.
_BINDING = (*KEYS.values(), "load_video_features", "load_text_features", "enable_encoder_dp")


def shortage(closest: Estimate, cluster: Cluster) -> str:
    memory = closest.memory
    if memory.peak <= cluster.usable:
        return (
            f"It needs about {closest.host / GIB:.3g} GiB of the host's memory, and can use "
            f"{USABLE:.0%} of {cluster.host_gb:.3g}."
        )
    parts = sorted(memory.phases[memory.phase].items(), key=lambda part: -part[1])
    large = [f"{n.replace('_', ' ')} {s / GIB:.3g}" for n, s in parts if s > memory.peak / 50]
    return (
        f"At best, {_PHASES[memory.phase]} needs about {memory.peak / GIB:.3g} GiB a device "
        f"({', '.join(large)}), and can use {USABLE:.0%} of {cluster.memory_gb:.3g}."
    )


def advice(job: TrainingMemory, closest: Estimate, cluster: Cluster) -> str:
    lines = [f"\n  {' '.join(words)}" for words in _remedies(job, closest.layout, cluster)]
    if closest.memory.peak > cluster.usable:
        enough = math.ceil(100 * closest.memory.peak / USABLE / GIB) / 100
        lines.append(f"\n  train.memory_gb={enough:g}, on a device that has as much")
    return "Any one of these would fit:" + "".join(lines) if lines else "Free some of it."


def _remedies(job: TrainingMemory, layout: Layout, cluster: Cluster) -> Iterator[list[str]]:
    config = job.config

    def attempt(values: dict[str, Any], workload: Workload = job.workload) -> Estimate | None:
        changed = TrainingMemory(config.with_values(values), workload, job.on_host)
        return estimate if (estimate := fit(changed, layout, cluster)).fits else None

    # Each change builds on those that keep the result as it is.
    same: dict[str, Any] = {}
    stored = {key for key in _BINDING if key.startswith("load_") and config.given(key)}
    if own := [key for key in _BINDING if config.given(key) is not None and key not in stored]:
        singles = [[key] for key in own] if len(own) > 1 else []
        for keys in (*singles, own):
            if attempt(same := dict.fromkeys(keys)):
                yield as_overrides({k: False if k == "enable_encoder_dp" else None for k in keys})
                return
        same.pop("enable_encoder_dp", None)
    if config.train.micro_batch_size > 1:
        same["train.micro_batch_size"] = 1
        if attempt(same):
            yield as_overrides(same)
            return
    if (other := fit_each(job, [layout, *valid_layouts(config, cluster.devices)], cluster)[0]).fits:
        yield [other.layout.overrides()]

    if not config.lora and attempt(same | {"lora": LoraConfig(rank=_RANK)}):
        yield as_overrides(same | {"lora.rank": _RANK})
    if config.train.precision == "fp32" and attempt(same | {"train.precision": "bf16"}):
        yield as_overrides(same | {"train.precision": "bf16"})
    if config.preview and attempt(same | {"preview": None}):
        yield as_overrides(same | {"preview": None})
    for shape in _smaller(job):
        clips = {shape: sum(job.workload.clips.values())}
        if attempt(same, replace(job.workload, clips=clips)):
            sizes = dict(zip(("data.frames", "data.height", "data.width"), shape, strict=True))
            yield as_overrides(
                same | ({"data.buckets": None} if config.data.buckets else {}) | sizes
            )
            return


def _smaller(job: TrainingMemory) -> Iterator[Shape]:
    """Shorter clips, and then smaller frames too."""
    spec, (frames, *sides) = job.spec, job.workload.largest
    steps = [spec.ae.spatial_factor * patch for patch in spec.predictor.patch[1:]]
    shapes = []
    for length, scale in ((0.6, 1), (0.4, 1), (0.4, 0.7), (0.2, 0.5)):
        count = int((frames - 1) * length) // spec.ae.temporal_factor * spec.ae.temporal_factor
        height, width = (max(1, int(s * scale) // n) * n for s, n in zip(sides, steps, strict=True))
        shapes.append((count + 1, height, width))
    return (shape for shape in dict.fromkeys(shapes) if shape != job.workload.largest)
