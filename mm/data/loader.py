"""Turning planned samples into pixels and captions, ahead of time and in the background."""

from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from mm.common.seeding import derive, uniform
from mm.conditioning.given import PICTURES
from mm.config.conditions import Kinds
from mm.config.values import Shape
from mm.data.condition_files import read_condition_file
from mm.data.dataset import Dataset
from mm.data.order import Sample
from mm.data.store import Store
from mm.device import current
from mm.device.cpu import HOST
from mm.encoders.frozen import Encoders
from mm.families.spec import ModelSpec
from mm.media.audio import read_audio
from mm.media.base import ClipError, Framing
from mm.media.clips import channels_first, read_frames
from mm.nn.features import AUDIO, Features, Latents, Tensors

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
    kinds: Kinds = field(default_factory=Kinds)  # of condition, which it has drawn
    files: Tensors = field(default_factory=dict)  # their pixels, and its audio, unless stored

    def on_device(self) -> "Loaded":
        upload, video = current().upload, self.video
        video = video.each(upload) if isinstance(video, Latents) else upload(video)
        return replace(self, video=video, text=self.text and tuple(map(upload, self.text)))


class SampleReader:
    """Every choice about a sample comes from (seed, step, position)."""

    def __init__(
        self, dataset: Dataset, seed: int, store: Store | None = None, spec: ModelSpec | None = None
    ) -> None:
        """Without a `spec`, samples have neither conditions nor sound."""
        self.dataset, self.config, self.seed, self.store = dataset, dataset.config, seed, store
        self.spec = spec

    def __call__(self, sample: Sample) -> Loaded:
        key, failures = derive(self.seed, sample.step, sample.position), []
        for clip in self._candidates(sample.clip, key):
            kinds = self._draw(key, sample.shape, self.dataset.condition_files(clip))
            try:
                video, files = self._video(clip, key, kinds)
            except ClipError as error:
                failures.append(error)
            else:
                media, captions = self.dataset[clip]
                name, caption, weight, read = media.name, self._caption(captions, key), 1.0, clip
                break
        else:
            kinds, files, read = self.spec.conditioning.required if self.spec else Kinds(), {}, None
            name, caption, weight = failures[0].name, "", 0.0
            video = self._blank(sample.shape, kinds)
        stored = self.store and self.store.text
        text = self.store.read_text(caption, read, kinds) if self.store and stored else None
        return Loaded(name, video, caption, text, key, weight, failures, kinds, files)

    def _draw(self, key: int, shape: Shape, files: Collection[str]) -> Kinds:
        return self.spec.conditioning.draw(key, shape[0], files) if self.spec else Kinds()

    def _video(self, clip: int, key: int, kinds: Kinds) -> tuple[Tensor | Latents, Tensors]:
        if error := self.dataset.unreadable.get(clip):
            raise ClipError(error.name, error.reason)
        if self.store and self.store.video:
            return self.store.read_video(clip, kinds), {}
        return read_sample(self.dataset, clip, self._framing(clip, key), kinds, self.spec)

    def _blank(self, shape: Shape, kinds: Kinds) -> Tensor | Latents:
        if not (self.spec and self.store and self.store.video):
            return torch.zeros(3, *shape, dtype=torch.uint8)
        ae, outline = self.spec.ae, self.spec.outline(shape, kinds)
        zeros = {name: torch.zeros_like(t, device=HOST) for name, t in outline.items()}
        return Latents(mean=torch.zeros(ae.latent_channels, *ae.latent_shape(shape)), **zeros)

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
        if self.config.pairs:  # another clip was never compared with its partner
            return
        alike = np.flatnonzero(self.dataset.bucket == self.dataset.bucket[clip])
        alike = alike[alike != clip]
        for attempt in range(min(_STAND_INS, len(alike))):
            index = derive(key, "stand-in", attempt) % len(alike)
            yield int(alike[index])
            alike = np.delete(alike, index)


def with_latents(loaded: Loaded, spec: ModelSpec, encoders: Encoders) -> Loaded:
    """On the device, and encoded unless it was read from the store."""
    if isinstance(video := (loaded := loaded.on_device()).video, Latents):
        return loaded
    video = spec.encode(video, encoders, [loaded.kinds], loaded.files)
    return replace(loaded, video=spec.conditioning.select(video, loaded.kinds))


def with_text(loaded: Loaded, encoders: Encoders) -> Features:
    """Its latents come first, since a text encoder may read their pictures."""
    video = loaded.video
    assert isinstance(video, Latents)
    text = loaded.text or encoders.encode_caption(loaded.caption, video.get(PICTURES))
    return Features(video, text, loaded.seed, loaded.weight)


def held_out_draws(loaded: Loaded, features: Features, draws: int) -> list[Features]:
    """A validation's samples of one clip, on the host. A stand-in does not count."""
    features = features.each(lambda tensor: tensor.to(HOST))
    weight = float(not loaded.failures)
    return [replace(features, seed=derive(features.seed, n), weight=weight) for n in range(draws)]


def read_sample(
    dataset: Dataset, clip: int, framing: Framing, kinds: Kinds, spec: ModelSpec | None
) -> tuple[Tensor, Tensors]:
    """A clip's pixels; and by name, those of its files of these kinds, and its audio."""
    media, named = dataset[clip].media, dataset.condition_files(clip)
    pixels = channels_first(read_frames(media, framing))
    files = {}
    for kind in sorted(kinds & set(named)):
        try:
            files[kind] = read_condition_file(kind, named[kind], framing)
        except ClipError as error:
            reason = dataset.listing.pairing.explain(int(dataset.rows[clip]), kind, error.reason)
            raise ClipError(media.name, reason) from None
    moving = "reference" in files and files["reference"].shape[1] > 1
    if spec and moving and not spec.conditioning.reference_videos:
        reason = f"it is a video, and {spec.predictor.model_id} takes a picture as reference"
        raise ClipError(named["reference"].name, reason)
    if spec and (ae := spec.audio_ae) and framing.frames > 1:
        samples = read_audio(media, framing, ae.sample_rate, ae.channels)
        files |= {} if samples is None else {AUDIO: torch.from_numpy(samples)}
    return pixels, files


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
