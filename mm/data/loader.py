"""Turning planned samples into pixels and captions, ahead of time and in the background."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from mm.common.seeding import derive, uniform
from mm.config.values import Shape
from mm.data.dataset import Dataset
from mm.data.order import Sample
from mm.data.store import Store
from mm.media.base import ClipError, Framing
from mm.media.clips import channels_first, read_frames
from mm.nn.features import Latents

In = TypeVar("In")
Out = TypeVar("Out")
_STAND_INS = 8


@dataclass
class Loaded:
    name: str
    video: Tensor | Latents  # [3, T, H, W] bytes, or stored latents
    caption: str  # empty when dropped
    text: tuple[Tensor, ...] | None  # stored states
    seed: int
    weight: float  # zero if neither the clip nor any stand-in could be read
    failures: list[ClipError]  # the trainer acts on these, so that all ranks stop together


class SampleReader:
    """Every choice about a sample comes from (seed, step, position)."""

    def __init__(self, dataset: Dataset, seed: int, store: Store | None = None) -> None:
        self.dataset, self.config, self.seed, self.store = dataset, dataset.config, seed, store

    def __call__(self, sample: Sample) -> Loaded:
        key, failures = derive(self.seed, sample.step, sample.position), []
        for clip in self._candidates(sample.clip, key):
            try:
                video = self._video(clip, key)
            except ClipError as error:
                failures.append(error)
            else:
                media, captions = self.dataset[clip]
                name, caption, weight = media.name, self._caption(captions, key), 1.0
                break
        else:
            name, video, caption, weight = failures[0].name, self._blank(sample.shape), "", 0.0
        text = self.store.read_text(caption) if self.store and self.store.text else None
        return Loaded(name, video, caption, text, key, weight, failures)

    def _video(self, clip: int, key: int) -> Tensor | Latents:
        if error := self.dataset.unreadable.get(clip):
            raise ClipError(error.name, error.reason)
        if self.store and self.store.video:
            return self.store.read_video(clip)
        return channels_first(read_frames(self.dataset[clip].media, self._framing(clip, key)))

    def _blank(self, shape: Shape) -> Tensor | Latents:
        if self.store and self.store.video:
            spec = self.store.config.spec
            mean = (spec.ae.latent_channels, *spec.ae.latent_shape(shape))
            shapes = {"mean": mean, **spec.stored_shapes(shape, varying=1)}
            return Latents({name: torch.zeros(size) for name, size in shapes.items()})
        return torch.zeros(3, *shape, dtype=torch.uint8)

    def _framing(self, clip: int, key: int) -> Framing:
        framing = Framing(*self.dataset.shape(clip), self.config.rate)
        if self.config.window == "random":
            spare = self.dataset.seconds[clip] - framing.frames / framing.fps
            framing = framing._replace(start=max(0.0, spare) * uniform(key, "window"))
        if self.config.crop == "random":
            framing = framing._replace(crop=uniform(key, "crop"))
        return framing

    def _caption(self, captions: list[str], key: int) -> str:
        if uniform(key, "dropout") < self.config.caption_dropout:
            return ""
        return captions[derive(key, "caption") % len(captions)]

    def _candidates(self, clip: int, key: int) -> Iterable[int]:
        """The clip, then stand-ins of the same shape, so that no rank's plan has to change."""
        yield clip
        alike = np.flatnonzero(self.dataset.bucket == self.dataset.bucket[clip])
        alike = alike[alike != clip]
        for attempt in range(min(_STAND_INS, len(alike))):
            index = derive(key, "stand-in", attempt) % len(alike)
            yield int(alike[index])
            alike = np.delete(alike, index)


def prefetch(
    work: Callable[[In], Out], items: Iterable[In], workers: int, ahead: int
) -> Generator[Out, None, None]:
    """`map`, with up to `ahead` results prepared in threads.

    Decoders release the GIL, so threads scale; and unlike processes they copy no index, need no
    shared memory, and cannot outlive a killed job.
    """
    if workers == 0:
        yield from map(work, items)
        return
    items = iter(items)
    pool = ThreadPoolExecutor(workers, thread_name_prefix="mm-loader")
    try:
        pending: deque[Future[Out]] = deque(pool.submit(work, x) for x in islice(items, ahead))
        while pending:
            oldest = pending.popleft()
            pending.extend(pool.submit(work, item) for item in islice(items, 1))
            yield oldest.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
