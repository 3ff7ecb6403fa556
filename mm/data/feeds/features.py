"""Encoded clips and captions: the feature store, encoder DP, and encoders that wait on the host.

The ranks that share samples see one queue of micro-batches that runs on across steps. With encoder
DP, each of them encodes the next one in a round, and sends it to the first pipeline stage. That
stage passes a step's features to the later ones, so a recipe runs the same code on every stage.
"""

import math
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import fields, replace
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist

from mm.config.values import Shape
from mm.data.dataset import Dataset
from mm.data.feeds.base import Feed
from mm.data.loader import Loaded, SampleReader, held_out_draws, prefetch, with_latents, with_text
from mm.data.order import MicroBatch, Sample, clips_of, order_of
from mm.data.packs import Size, assign_packs
from mm.data.shares import is_mostly_stills
from mm.data.splits import Clips
from mm.data.store import Store, stored_parts
from mm.device import current
from mm.distributed.packing import CARRIER, pack, unpack
from mm.encoders.prompts import Prompt, States
from mm.families.flops import Flops
from mm.job import Job
from mm.loading.config import Config
from mm.loading.preserve import ClassCaptions, base_clip_shape, is_held
from mm.media.base import ClipError
from mm.nn.features import Features, Latents


def samples_ahead(config: Config, share: int) -> int:
    """How many the loader has ready, on a rank that takes `share` a step."""
    workers = config.data.workers
    return max(2 * workers, config.train.micro_batch_size, min(share, 8 * workers))


class FeatureFeed(Feed):
    def __init__(self, job: Job, data: Clips) -> None:
        config = job.config
        train = job.config.train
        layout = job.mesh.layout
        super().__init__(job, order_of(data.train, train.global_batch_size, train.seed))
        self.data = data
        self.spec = config.spec
        # Tracing must come before any loader thread starts.
        shapes = {shape: None for dataset in data.by_stage for shape in dataset.counts()}
        if base_clip := base_clip_shape(config, is_mostly_stills(data.train)):
            shapes[base_clip] = None
        self.flops = Flops(self.spec, train.token_routing, shapes)
        self._first = self.mesh.pp_rank == 0
        self._readers = [self._reader(dataset, train.seed) for dataset in data.by_stage]
        held_out = None if data.held_out is None else self._reader(data.held_out, 0)
        shared = config.enable_encoder_dp and layout.ranks > layout.dp_size
        self._group = self.mesh.sample_group() if shared else None
        self.reader = self._readers[-1]  # at the run's own size
        self._encodes = shared or self._first
        self.encoders = self.spec.build_encoders(
            config.dtype,
            video=self._encodes and not config.load_video_features,
            text=self._encodes and not config.load_text_features,
        )
        self._held_out = self._encode_held_out(held_out) if held_out else []
        if config.encoder_offload_interval > 1:
            self.encoders.offload()

        self._class_captions = ClassCaptions(config)
        self._cache: deque[list[Features]] = deque()
        self._names = defaultdict[int, list[str]](list)  # by step, as are the failures
        self._failures = defaultdict[int, list[ClipError]](list)
        self._queue = self._to_encode()
        share = train.global_batch_size // layout.dp_size
        self._ahead = min(share, max(train.micro_batch_size, 4))
        samples = (sample for batch in self._to_encode() for sample in batch)
        ahead = samples_ahead(config, share)
        self._loaded = prefetch(self._load, samples, config.data.workers, ahead)
        self._uploaded: deque[Loaded] = deque()

    def take(self, step: int) -> list[list[Features]]:
        mine = len(self.own_batches(step))
        if self._encodes and len(self._cache) < mine:
            self._refill(step)
        self.names = self._names.pop(step, [])
        self.data.note_failures(self._failures.pop(step, []))
        batches = [self._cache.popleft() if self._encodes else [] for _ in range(mine)]
        batches = list(map(self._to_stages, batches))
        return self._with_fillers(batches, max(map(len, self.rank_batches(step))))

    def samples(self, step: int) -> list[Sample]:
        dataset = self._reader_at(step).dataset
        return [s._replace(shape=dataset.shape(s.clip)) for s in self.order.samples(step)]

    def shapes(self, step: int) -> list[Shape]:
        return list(self._reader_at(step).dataset.counts())

    def upload_ahead(self) -> None:
        """Start copying the next samples while the device is busy with this step."""
        if self._encodes and current().accelerator:
            count = max(0, self._ahead - len(self._uploaded))
            self._uploaded.extend(map(Loaded.on_device, islice(self._loaded, count)))

    def held_out(self) -> list[list[Features]]:
        return [self._to_stages([s.each(current().upload) for s in b]) for b in self._held_out]

    def read(
        self, reader: SampleReader, samples: Sequence[Sample], text: bool = True
    ) -> list[tuple[Features, Loaded | None]]:
        """Samples out of turn, with their captions' states or without.

        Only the first stage gets what was read, too.
        """
        if not samples:
            return []
        if not self._first:
            return [(features, None) for features in self._to_stages([])]
        loaded = list(map(reader, samples))
        encode = self._encode if text else self._encode_without_text
        with self.encoders.on_device(text):
            batch = list(map(encode, loaded))
        return list(zip(self._to_stages(batch), loaded, strict=True))

    def encode_captions(self, captions: Sequence[str]) -> list[States]:
        return self.encode_prompts(list(map(Prompt, captions)))

    def encode_prompts(self, prompts: Sequence[Prompt]) -> list[States]:
        """Give them all at once, since a call may have to build the text encoders."""
        states = self._states(prompts) if self._first else None
        return list(self.mesh.from_stage(0, states))

    def _assign(self, step: int) -> list[list[MicroBatch]]:
        if not (most := self.config.train.pack_tokens):
            return super()._assign(step)
        samples = self.samples(step)
        layout = self.mesh.layout
        return assign_packs(samples, layout.dp_size, most, self._size, layout.forward_count)

    def _size(self, shape: Shape) -> Size:
        return Size(self.flops(shape), self.spec.sequence_length(shape))

    def _states(self, prompts: Sequence[Prompt]) -> list[States]:
        """From the encoders or the store. If neither has them, encoders are built just for this."""
        encoders = self.encoders
        store = self.reader.store
        found: dict[Hashable, States] = {}
        lacking = []
        for key, prompt in {prompt.key: prompt for prompt in prompts}.items():
            if store and store.text and prompt.is_plain and store.text_path(prompt.text).exists():
                found[key] = tuple(map(current().upload, store.read_text(prompt.text)))
            else:
                lacking.append(prompt)
        if lacking:
            if not encoders.text:  # They stream, since the plan has no room for them on the device.
                spec = replace(self.spec, stream_text_encoders=current().accelerator)
                encoders = spec.build_encoders(self.config.dtype, video=False, text=True)
            with encoders.on_device():
                found |= {prompt.key: prompt.encode(encoders) for prompt in lacking}
        return [found[prompt.key] for prompt in prompts]

    def _reader(self, dataset: Dataset, seed: int) -> SampleReader:
        job = self.job
        store = None
        if stored_parts(job.config):
            store = Store(job.config, dataset, job.digests)
            store.identify_clips(job.world, job.progress)
            store.require_complete(job.world)
        return SampleReader(dataset, seed, store, self.spec)

    def _reader_at(self, step: int) -> SampleReader:
        return self._readers[self.config.data.stage_at(step)]

    def _load(self, sample: Sample) -> Loaded:
        class_captions = self._class_captions if is_held(self.config, sample.step) else None
        return self._reader_at(sample.step)(sample, class_captions)

    def _encode(self, loaded: Loaded) -> Features:
        return with_text(with_latents(loaded, self.spec, self.encoders), self.encoders)

    def _encode_without_text(self, loaded: Loaded) -> Features:
        video = with_latents(loaded, self.spec, self.encoders).video
        assert isinstance(video, Latents)
        return Features(video, (), loaded.seed, loaded.weight)

    def _encode_held_out(self, reader: SampleReader) -> list[list[Features]]:
        """Once, and kept on the host. Later stages get empty batches."""
        assert self.config.validation
        samples = self.data.held_out_samples
        draws = self.config.validation.draws
        mine = self._share(samples)
        failures = []
        batches: list[list[Features]] = [] if self._first else [[]]
        for sample in mine or samples[:1] if self._first else ():
            clips = list(map(reader, clips_of([sample], self.order.stride)))
            failures += [error for loaded in clips for error in loaded.failures]
            drawn = (held_out_draws(loaded, self._encode(loaded), draws) for loaded in clips)
            for batch in zip(*drawn, strict=True):
                batches.append(list(batch) if mine else _as_fillers(batch))
        self.data.note_failures(failures, reader.dataset)
        return self._with_fillers(batches, self._largest_share(len(samples)) * draws)

    def _with_fillers(self, batches: list[list[Features]], most: int) -> list[list[Features]]:
        """Every rank must run as many forward passes as the busiest one."""
        filler = _as_fillers(batches[-1][: self.order.stride])
        return batches + [filler] * (self.mesh.layout.forward_count(most) - len(batches))

    def _to_encode(self) -> Iterator[MicroBatch]:
        queue = self._remaining()
        group = self._group
        return islice(queue, group.rank(), None, group.size()) if group else queue

    def _refill(self, step: int) -> None:
        interval = self.config.encoder_offload_interval
        steps = range(step, min(step + interval, self.config.train.steps + 1))
        needed = sum(len(self.own_batches(later)) for later in steps)
        with self.encoders.on_device():
            while len(self._cache) < needed:
                # The last round may have fewer micro-batches than ranks.
                batch = [self._encode_next(sample) for sample in next(self._queue, ())]
                self._cache.extend(self._exchange(batch, self._group) if self._group else [batch])

    def _encode_next(self, sample: Sample) -> Features:
        loaded = self._uploaded.popleft() if self._uploaded else next(self._loaded)
        self._names[sample.step].append(loaded.name)
        self._failures[sample.step] += loaded.failures
        index = (sample.step - 1) * self.order.batch_size + sample.position
        return replace(self._encode(loaded), index=index, shrunk=self._shrunk(sample))

    def _shrunk(self, sample: Sample) -> tuple[float, float] | None:
        if (final := self.data.train.shape(sample.clip)) == sample.shape:
            return None
        area = math.prod(sample.shape[1:]) / math.prod(final[1:])
        return self.spec.tokens(sample.shape) / self.spec.tokens(final) / area, area

    def _to_stages(self, batch: list[Features]) -> list[Features]:
        return _from_tree(self.mesh.from_stage(0, _as_tree(batch)))

    def _exchange(self, batch: list[Features], group: dist.ProcessGroup) -> list[list[Features]]:
        """Everyone's batch, in the queue's order. Later stages get empty ones."""
        ranks = group.size()
        device = current().torch_device
        receivers = ranks // self.mesh.layout.pp_size  # the first stage's ranks come first
        packed = pack(_as_tree(batch)).flatten()
        sizes = torch.zeros(ranks, dtype=torch.int64, device=device)
        sizes[group.rank()] = len(packed)
        dist.all_reduce(sizes, group=group)
        incoming = sizes.tolist() if self._first else [0] * ranks
        outgoing = [len(packed)] * receivers + [0] * (ranks - receivers)
        received = torch.empty(sum(incoming), dtype=CARRIER, device=device)
        dist.all_to_all_single(received, packed.repeat(receivers), incoming, outgoing, group)
        return [_from_tree(unpack(part) if len(part) else ()) for part in received.split(incoming)]


def _as_fillers(samples: Sequence[Features]) -> list[Features]:
    return [replace(sample, weight=0.0) for sample in samples]


def _as_tree(batch: list[Features]) -> list[Any]:
    return [[getattr(sample, field.name) for field in fields(Features)] for sample in batch]


def _from_tree(tree: Sequence[Any]) -> list[Features]:
    return [Features(Latents(video), *rest) for video, *rest in tree]
