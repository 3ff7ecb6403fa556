"""Clips as they are decoded, for a recipe that trains on pixels."""

from mm.data.feeds.base import Feed
from mm.data.loader import Loaded, SampleReader, prefetch
from mm.data.order import order_of
from mm.data.splits import Clips
from mm.job import Job


class PixelFeed(Feed):
    def __init__(self, job: Job, data: Clips) -> None:
        train, workers = job.config.train, job.config.data.workers
        super().__init__(job, order_of(data.train, train.global_batch_size, train.seed))
        self.data, self._reader = data, SampleReader(data.train, train.seed)
        samples = (sample for batch in self._remaining() for sample in batch)
        ahead = max(2 * workers, train.micro_batch_size)
        self._loaded = prefetch(self._reader, samples, workers, ahead)
        self._held_out: list[Loaded] = []
        if data.held_out is not None:
            loaded = list(map(SampleReader(data.held_out, 0), self._share(data.held_out_samples)))
            data.note_failures([error for clip in loaded for error in clip.failures], data.held_out)
            self._held_out = [clip for clip in loaded if not clip.failures]

    def take(self, step: int) -> list[list[Loaded]]:
        batches = [[next(self._loaded) for _ in batch] for batch in self.own_batches(step)]
        self.names = [clip.name for batch in batches for clip in batch]
        self.data.note_failures([e for batch in batches for clip in batch for e in clip.failures])
        return batches

    def held_out(self) -> list[list[Loaded]]:
        return [[clip] for clip in self._held_out]

    def previewed(self, step: int) -> dict[str, list[Loaded]]:
        """By panel, and on the main rank only."""
        if not self.job.world.is_main:
            return {}
        panels = {"batch": list(map(self._reader, self.first_samples(step)))}
        if self.data.held_out is not None and self.config.preview:
            samples = self.data.held_out_samples[: self.config.preview.batch]
            panels["held-out"] = list(map(SampleReader(self.data.held_out, 0), samples))
        return panels
