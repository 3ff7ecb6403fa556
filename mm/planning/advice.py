"""When a job does not fit: why not, and the fewest changes that would make it."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from mm.common.files import GIB
from mm.common.progress import working
from mm.config.values import Shape
from mm.device.memory import USABLE
from mm.loading.config import Config
from mm.parallel.experts import census
from mm.parallel.layouts import can_stream, refusal, valid_layouts
from mm.planning.cluster import Cluster
from mm.planning.fit import MOST_CHUNKS, Estimate, fit_each, fits, leanest
from mm.planning.memory import TrainingMemory
from mm.planning.search import Change, Values, quantizing, remedies, smaller_shapes, smallest_sets
from mm.planning.settings import FLAGS, KEYS, as_overrides
from mm.planning.variants import SIZES, Variants

_RANK = 32
_PHASES = {
    "step": "a training step",
    "store": "filling the feature store",
    "encode": "encoding",
    "conditions": "encoding the conditions of the base's clips",
    "validation": "validation",
    "preview": "a preview",
    "upscale": "upscaling a preview",
    "decode": "decoding a preview",
}
# Keys that narrow the choice when they are set, with the values that leave it open.
_OPEN = dict.fromkeys((*KEYS.values(), *FLAGS)) | {"enable_encoder_dp": False}
_LEAN_WHEN_TRUE = {*FLAGS, KEYS["tiled_decoding"], KEYS["stream_text_encoders"]}


def shortage(closest: Estimate, cluster: Cluster) -> str:
    memory = closest.memory
    sentences = []
    if memory.peak > cluster.usable:
        parts = sorted(memory.phases[memory.phase].items(), key=lambda part: -part[1])
        large = [f"{n.replace('_', ' ')} {s / GIB:.3g}" for n, s in parts if s > memory.peak / 50]
        sentences.append(
            f"At best, {_PHASES[memory.phase]} needs about {memory.peak / GIB:.3g} GiB a device "
            f"({', '.join(large)}), and can use {USABLE:.0%} of {cluster.memory_gb:.3g}."
        )
    if (host := memory.host * cluster.local_devices) > cluster.usable_host:
        sentences.append(
            f"It needs about {host / GIB:.3g} GiB of the host's memory, and can use "
            f"{USABLE:.0%} of {cluster.host_gb:.3g}."
        )
    return " ".join(sentences)


@working("Looking for changes that would fit")
def advice(
    job: TrainingMemory, closest: Estimate, cluster: Cluster, others: Sequence[Estimate] = ()
) -> str:
    """`others` are for the further layouts that the command may take, which do not fit either."""
    lines = [" ".join(words) for words in _Adviser(job, [closest, *others], cluster).lines()]
    if enough := _enough_memory_gb(job, closest, cluster):
        lines.append(f"train.memory_gb={enough:g}, on a device that has as much")
    return "\n  ".join(["Any one of these would fit:", *lines]) if lines else "Free some of it."


class _Adviser:
    def __init__(self, job: TrainingMemory, failed: Sequence[Estimate], cluster: Cluster) -> None:
        self._job = job
        self._cluster = cluster
        self._failed = [estimate.layout for estimate in failed]
        # A LoRA or a smaller format can make a layout that streams the best one.
        streaming = islice(filter(can_stream, self._failed), 1)
        self._layouts = list(dict.fromkeys([self._failed[0], *streaming]))
        self._variants = Variants(job)

    def lines(self) -> Iterator[list[str]]:
        """First those that keep the result. The others open only the keys that they have to."""
        job, cluster = self._job, self._cluster
        opened = _openings(job)
        openings = [[{key: value}] for key, value in opened.items()]
        if values := next(self._smallest(openings, {}), None):
            chosen = fit_each(self._variants.exact(values), self._layouts, cluster)[0]
            yield as_overrides(_spelled_out(values, chosen))
            return
        others = [x for x in valid_layouts(job.config, cluster.devices) if x not in self._failed]
        if others and (other := fit_each(job, others, cluster)[0]).fits:
            yield [other.layout.overrides()]

        changes = _changes(job, whole_rows=any(layout.tp_size == 1 for layout in self._layouts))
        for values in remedies(changes, _smaller_clips(job), self._fits, self._may_fit, opened):
            changed = {key: value for key, value in values.items() if key not in opened}
            yield as_overrides(next(self._smallest(openings, changed), values))

    def _smallest(self, changes: Sequence[Change], base: Values) -> Iterator[Values]:
        return smallest_sets(changes, self._fits, self._may_fit, base)

    def _may_fit(self, values: Values, trace: bool = False) -> bool:
        job, cluster = self._variants.at_least(values, trace), self._cluster
        return any(fits(leanest(job, layout, cluster), cluster) for layout in self._layouts)

    def _fits(self, values: Values) -> bool:
        if not self._may_fit(values, trace=True):
            return False
        job, cluster = self._variants.exact(values), self._cluster
        valid = (layout for layout in self._layouts if not refusal(layout, job.config))
        return any(fits(leanest(job, layout, cluster), cluster) for layout in valid)


def _openings(job: TrainingMemory) -> Values:
    """The user's keys that rule out a saving which keeps the result, with values that allow it."""
    config, train = job.config, job.config.train
    already_lean = set(filter(config.given, _LEAN_WHEN_TRUE))
    if (train.feed_forward_chunks or 0) >= MOST_CHUNKS:
        already_lean.add(KEYS["feed_forward_chunks"])
    opened: Values = {
        key: free
        for key, free in _OPEN.items()
        if config.given(key) not in (None, free) and key not in already_lean
    }
    if train.pack_tokens:
        opened["train.pack_tokens"] = None
    if train.micro_batch_size > 1:
        opened["train.micro_batch_size"] = 1
    return opened


def _changes(job: TrainingMemory, whole_rows: bool) -> list[Change]:
    """Those that change the result. Tensor parallelism cuts the rows that quantising scales."""
    config, spec = job.config, job.spec
    keeps_text = not (spec.text_encoders[0].quantize or config.load_text_features)
    changes: list[tuple[object, Change]] = [
        (not config.lora, [{"lora.rank": _RANK}]),
        (whole_rows, quantizing(spec)),
        (keeps_text, [{"text_encoder.quantize": "int8"}]),
        (whole_rows and config.train.optimizer == "adamw", [{"train.optimizer": "adamw8bit"}]),
        (census(config).trained > 1, [{"predictor.expert": "low"}]),
        (config.train.precision == "fp32", [{"train.precision": "bf16"}]),
        (hasattr(config.ae, "tiling") and not spec.ae.always_tiles, [{"ae.tiling": True}]),
        (config.preview, [{"preview": None}]),
        (job.base_clip, _smaller_base_clips(job)),
    ]
    return [change for applies, change in changes if applies and change]


def _smaller_base_clips(job: TrainingMemory) -> Change:
    shapes = smaller_shapes(job.spec, job.base_clip) if job.base_clip else []
    return [{"preserve.clip_shape": shape} for shape in shapes if shape[0] > 1]


def _smaller_clips(job: TrainingMemory) -> Change:
    """The largest samples shrink, and so do those of other datasets that would then be larger."""
    spec, workload = job.spec, job.workload
    degrees = []
    for target in smaller_shapes(spec, workload.largest):
        values: Values = {}
        for prefix in workload.by_keys:
            own = workload.largest_under(prefix)
            shapes = [own, *smaller_shapes(spec, own)]
            shape = next((s for s in shapes if spec.tokens(s) <= spec.tokens(target)), shapes[-1])
            if shape != own:
                values |= _resized(job.config, prefix, shape)
        degrees.append(values)
    return degrees


def _resized(config: Config, prefix: str, shape: Shape) -> Values:
    data = config.held_out if prefix.startswith("validation") else config.data
    assert data
    sizing = data.sizings.get(prefix.replace("validation", "data"), data)
    values: Values = {}
    if sizing.buckets:  # Automatic ones stay, which stated sizes would switch off.
        values[f"{prefix}.buckets"] = None if sizing.listed_buckets else sizing.buckets
    return values | {f"{prefix}.{name}": side for name, side in zip(SIZES, shape, strict=True)}


def _spelled_out(values: Values, estimate: Estimate) -> Values:
    """In place of null, the value that was then chosen."""
    chosen = {"train.recompute": estimate.most_recompute} | estimate.chosen
    return {key: chosen.get(key, value) for key, value in values.items()}


def _enough_memory_gb(job: TrainingMemory, closest: Estimate, cluster: Cluster) -> float | None:
    """The smallest device with which the job fits this host too, to a hundredth of a GiB."""

    def enough(hundredths: int) -> bool:
        larger = replace(cluster, memory_gb=hundredths / 100)
        return fits(leanest(job, closest.layout, larger), larger)

    # The device would never have to hold more than it does now, and all that is on the host.
    peak = closest.memory.peak
    least = math.ceil(100 * peak / USABLE / GIB)
    most = math.ceil(100 * (peak + closest.memory.host) / USABLE / GIB)
    if enough(least):
        return least / 100
    return bisect_left(range(most), True, least, key=enough) / 100 if enough(most) else None
