"""Which clips each step trains on, and how they are assigned to ranks.

The order is a function of the seed, the data, the global batch size and the step. It has no
state, so a run resumes from its step number alone, on any layout.
"""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mm.common.seeding import derive, uniform
from mm.config.values import Shape
from mm.data.dataset import Dataset


class Sample(NamedTuple):
    step: int
    position: int  # in the global batch
    clip: int
    shape: Shape


MicroBatch = tuple[Sample, ...]


def shuffled(count: int, *keys: int | str) -> np.ndarray:
    # NumPy promises a stable stream only for raw bits, not for `permutation`.
    return np.argsort(np.random.PCG64(derive(*keys)).random_raw(count), kind="stable")


class Order:
    def __init__(
        self,
        shapes: Sequence[Shape],
        bucket: np.ndarray,
        batch_size: int,
        seed: int,
        mix: Sequence[tuple[np.ndarray, float]] = (),
        stride: int = 1,
        repeats: np.ndarray | int = 1,
    ) -> None:
        """`mix` holds each dataset's samples and weight. Without it, an epoch has every sample,
        as many times as `repeats` says. Sample i starts at clip i * `stride`."""
        self.shapes, self.bucket, self.mix, self.stride = shapes, bucket, mix, stride
        self.batch_size, self.seed = batch_size, seed
        self.repeats = np.broadcast_to(repeats, len(bucket))
        self.steps_per_epoch = math.ceil(int(self.repeats.sum()) / batch_size)
        self._epochs: dict[int, np.ndarray] = {}

    def samples(self, step: int) -> list[Sample]:
        epoch, index = divmod(step - 1, self.steps_per_epoch)
        if epoch not in self._epochs:  # keep its neighbour too, since prefetching runs ahead
            self._epochs = {e: batches for e, batches in self._epochs.items() if e == epoch - 1}
            self._epochs[epoch] = self._batches(epoch)
        drawn = enumerate(self._epochs[epoch][index].tolist())
        return [Sample(step, i, n * self.stride, self.shapes[self.bucket[n]]) for i, n in drawn]

    def _batches(self, epoch: int) -> np.ndarray:
        """[steps, batch size]. Batches hold one shape; what the buckets leave over is pooled."""
        draws = self._mixed(epoch) if self.mix else np.arange(len(self.bucket)).repeat(self.repeats)
        draws = draws[shuffled(len(draws), self.seed, "clips", epoch)]
        whole, rest = [], []
        buckets = self.bucket[draws]
        for index in sorted(range(len(self.shapes)), key=lambda i: math.prod(self.shapes[i])):
            clips = draws[buckets == index]
            cut = len(clips) - len(clips) % self.batch_size
            whole.append(clips[:cut])
            rest.append(clips[cut:])
        fillers = np.resize(draws, -len(draws) % self.batch_size)
        batches = np.concatenate([*whole, *rest, fillers]).reshape(-1, self.batch_size)
        return batches[shuffled(len(batches), self.seed, "batches", epoch)]

    def _mixed(self, epoch: int) -> np.ndarray:
        """Each dataset's share of an epoch, read on from its own endless shuffled stream."""
        total = self.steps_per_epoch * self.batch_size
        weights = np.array([weight for _, weight in self.mix])
        shares = weights / weights.sum() * total
        # A random phase rounds shares up or down in proportion, so a tiny weight still counts.
        ends = np.floor(np.cumsum(shares) + uniform(self.seed, "mix", epoch)).astype(int)
        ends[-1] = total
        draws = []
        for source, count in enumerate(np.diff(ends.clip(max=total), prepend=0)):
            clips = self.mix[source][0]
            laps, places = np.divmod(int(epoch * shares[source]) + np.arange(count), len(clips))
            for lap, chosen in zip(*_runs(laps, places), strict=True):
                draws.append(clips[shuffled(len(clips), self.seed, "lap", source, lap)[chosen]])
        return np.concatenate(draws)


def _runs(keys: np.ndarray, values: np.ndarray) -> tuple[list[int], list[np.ndarray]]:
    """Split values wherever their sorted keys change."""
    unique, starts = np.unique(keys, return_index=True)
    return unique.tolist(), np.split(values, starts[1:]) if len(keys) else []


def assign(samples: Sequence[Sample], ranks: int, micro_batch_size: int) -> list[list[MicroBatch]]:
    """Each rank's micro-batches. Ranks get equally many samples, and their pixel counts are
    balanced, largest sample first."""
    share = len(samples) // ranks
    by_rank: list[dict[Shape, list[Sample]]] = [{} for _ in range(ranks)]
    loads = [(0, rank, 0) for rank in range(ranks)]  # pixels, rank, samples
    for sample in sorted(samples, key=lambda sample: (-math.prod(sample.shape), sample.shape)):
        pixels, rank, count = heapq.heappop(loads)
        by_rank[rank].setdefault(sample.shape, []).append(sample)
        if count + 1 < share:
            heapq.heappush(loads, (pixels + math.prod(sample.shape), rank, count + 1))
    return [
        [
            tuple(alike[start : start + micro_batch_size])
            for alike in by_shape.values()
            for start in range(0, len(alike), micro_batch_size)
        ]
        for by_shape in by_rank
    ]


def order_of(dataset: Dataset, batch_size: int, seed: int) -> Order:
    weights = [source.weight for source in dataset.config.datasets]
    stride = dataset.config.clips_per_sample
    mix = [(np.flatnonzero(dataset.source[::stride] == i), w) for i, w in enumerate(weights) if w]
    mix = [(samples, weight) for samples, weight in mix if len(samples)]  # it may all validate
    repeats = dataset.repeats[::stride]
    return Order(dataset.shapes, dataset.bucket[::stride], batch_size, seed, mix, stride, repeats)


def fixed_samples(dataset: Dataset, most: int) -> list[Sample]:
    """Clips for a measurement: the same ones whatever the run's seed."""
    chosen = np.sort(shuffled(dataset.samples, "fixed")[:most])
    clips = (chosen * dataset.config.clips_per_sample).tolist()
    return [Sample(0, position, clip, dataset.shape(clip)) for position, clip in enumerate(clips)]


def clips_of(samples: Sequence[Sample], stride: int) -> MicroBatch:
    """Both clips of each pair. They have one place, and so one caption, timestep and noise."""
    return tuple(s._replace(clip=s.clip + n) for s in samples for n in range(stride))
