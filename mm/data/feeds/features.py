"""Each step's encoded micro-batches for this rank: encoder DP, the feature cache and offload.

The ranks that share samples see one queue of micro-batches that runs on across steps. In a round
each of them encodes the next one and hands it to the first stage. The cache holds only what the
step number implies, so a checkpoint needs nothing from it.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import islice

import torch
import torch.distributed as dist

from mm.config.schema import Config
from mm.config.values import Shape
from mm.data.loader import Loaded, SampleReader, prefetch
from mm.data.order import MicroBatch, assign, order_of
from mm.device import current
from mm.distributed.mesh import Mesh
from mm.distributed.packing import CARRIER, pack, unpack
from mm.encoders.frozen import Encoders
from mm.media.base import ClipError
from mm.nn.features import Features, Visuals


@dataclass
class StepData:
    micro_batches: list[list[Features]] = field(default_factory=list)  # empty after the first stage
    shapes: list[Shape] = field(default_factory=list)  # of the whole global batch
    names: list[str] = field(default_factory=list)  # of the clips that this rank read
    failures: list[ClipError] = field(default_factory=list)


def _on_device(loaded: Loaded) -> Loaded:
    upload, video = current().upload, loaded.video
    video = video.each(upload) if isinstance(video, Visuals) else upload(video)
    return replace(loaded, video=video, text=loaded.text and tuple(map(upload, loaded.text)))


def features_of(loaded: Loaded, encoders: Encoders) -> Features:
    """Whatever was not read from the store is encoded."""
    loaded = _on_device(loaded)
    video = (
        loaded.video if isinstance(loaded.video, Visuals) else encoders.encode_clip(loaded.video)
    )
    text = loaded.text or encoders.encode_caption(loaded.caption)
    return Features(video, text, loaded.seed, loaded.weight)


def with_fillers(batches: list[list[Features]], count: int) -> list[list[Features]]:
    """Every rank must run as many forward passes as the busiest one."""
    filler = [replace(sample, weight=0.0) for sample in batches[-1][:1]]
    return batches + [filler] * (count - len(batches))


def samples_ahead(config: Config, share: int) -> int:
    """How many the loader has ready, on a rank that takes `share` a step."""
    workers = config.data.workers
    return max(2 * workers, config.train.micro_batch_size, min(share, 8 * workers))


class Feed:
    def __init__(
        self, config: Config, reader: SampleReader, mesh: Mesh, encoders: Encoders, first_step: int
    ) -> None:
        self.config, self.mesh, self.encoders = config, mesh, encoders
        layout, train, workers = mesh.layout, config.train, config.data.workers
        self._order = order_of(reader.dataset, train.global_batch_size, train.seed)
        self._hands = lru_cache(maxsize=64)(self._deal)
        shared = config.enable_encoder_dp and layout.ranks > layout.dp
        self._group = self.mesh.group_along("pp", "cp", "tp") if shared else None
        self._encodes = shared or self.mesh.pp_rank == 0
        self._cache: deque[list[Features]] = deque()
        self._notes: defaultdict[int, StepData] = defaultdict(StepData)

        self._jobs = self._my_jobs(first_step)
        samples = (sample for job in self._my_jobs(first_step) for sample in job)
        share = train.global_batch_size // layout.dp
        self._ahead = min(share, max(train.micro_batch_size, 4))
        self._loaded = prefetch(reader, samples, workers, samples_ahead(config, share))
        self._uploaded: deque[Loaded] = deque()
        if config.encoder_offload_interval > 1:
            encoders.offload()

    def close(self) -> None:
        self._loaded.close()

    def take(self, step: int) -> StepData:
        hands = self._hands(step)
        mine = len(hands[self.mesh.dp_rank])
        if self._encodes and len(self._cache) < mine:
            self._refill(step)
        data = self._notes.pop(step, StepData())
        data.shapes = [sample.shape for hand in hands for job in hand for sample in job]
        batches = [self._cache.popleft() if self._encodes else [] for _ in range(mine)]
        count = self.mesh.layout.forward_count(max(len(hand) for hand in hands))
        data.micro_batches = with_fillers(batches, count)
        return data

    def upload_ahead(self) -> None:
        """Start copying the next samples while the device is busy with this step."""
        if self._encodes and current().accelerator:
            wanted = max(0, self._ahead - len(self._uploaded))
            self._uploaded.extend(map(_on_device, islice(self._loaded, wanted)))

    def _next(self) -> Loaded:
        return self._uploaded.popleft() if self._uploaded else next(self._loaded)

    def _deal(self, step: int) -> list[list[MicroBatch]]:
        samples = self._order.samples(step)
        return assign(samples, self.mesh.layout.dp, self.config.train.micro_batch_size)

    def _my_jobs(self, first_step: int) -> Iterator[MicroBatch]:
        steps = range(first_step, self.config.train.steps + 1)
        queue = (job for step in steps for job in self._hands(step)[self.mesh.dp_rank])
        return islice(queue, self._group.rank(), None, self._group.size()) if self._group else queue

    def _refill(self, step: int) -> None:
        interval = self.config.encoder_offload_interval
        steps = range(step, min(step + interval, self.config.train.steps + 1))
        needed = sum(len(self._hands(later)[self.mesh.dp_rank]) for later in steps)
        with self.encoders.on_device():
            while len(self._cache) < needed:
                job = next(self._jobs, ())  # the last round may have fewer jobs than ranks
                batch = [self._encode(sample.step, self._next()) for sample in job]
                self._cache.extend(self._exchange(batch, self._group) if self._group else [batch])

    def _encode(self, step: int, loaded: Loaded) -> Features:
        self._notes[step].names.append(loaded.name)
        self._notes[step].failures += loaded.failures
        return features_of(loaded, self.encoders)

    def _exchange(self, batch: list[Features], group: dist.ProcessGroup) -> list[list[Features]]:
        """Everyone's batch, in the queue's order. Later stages only get placeholders."""
        ranks, device = group.size(), current().torch_device
        receivers = ranks // self.mesh.layout.pp  # the first stage's ranks come first
        packed = pack([(s.video, s.text, s.seed, s.weight, s.mask) for s in batch]).flatten()
        sizes = torch.zeros(ranks, dtype=torch.int64, device=device)
        sizes[group.rank()] = len(packed)
        dist.all_reduce(sizes, group=group)
        incoming = sizes.tolist() if self.mesh.pp_rank == 0 else [0] * ranks
        outgoing = [len(packed)] * receivers + [0] * (ranks - receivers)
        received = torch.empty(sum(incoming), dtype=CARRIER, device=device)
        dist.all_to_all_single(received, packed.repeat(receivers), incoming, outgoing, group)
        parts = [unpack(part) if len(part) else () for part in received.split(incoming)]
        return [[Features(Visuals(*video), *rest) for video, *rest in part] for part in parts]
