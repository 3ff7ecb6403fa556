"""Turning planned samples into pixels and captions, ahead of time and in the background."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from mm.common.seeding import derive, uniform
from mm.conditioning.given import PICTURES, Row
from mm.config.conditions import FRAME_KINDS, NO_KINDS, REFERENCE_SLOTS, Kinds
from mm.config.values import Shape
from mm.data.condition_files import read_condition_file
from mm.data.dataset import Dataset
from mm.data.loss_masks import latent_weights, read_loss_mask
from mm.data.order import Sample
from mm.data.references import read_references, reference_framing
from mm.data.sound import read_sound
from mm.data.store import Store
from mm.device import current
from mm.device.cpu import HOST
from mm.encoders.frozen import Encoders
from mm.families.spec import ModelSpec
from mm.loading.preserve import ClassCaptions
from mm.media.base import ClipError, Framing, Media
from mm.media.clips import channels_first, read_frames
from mm.media.references import ReferenceFile, probe_reference
from mm.nn.features import AUDIO, NOTHING, Features, Latents, Tensors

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
    row: Row = field(default_factory=dict)
    start: float = 0.0  # the time of its first frame in its file
    loss_weight: float = 1.0  # its dataset's
    # The latents' weights in the loss, [1, t, h, w]. Without a model, it is the mask's bytes.
    loss_mask: Tensor | None = None
    class_caption: str | None = None  # for `preserve`, if its caption has a trigger
    class_text: tuple[Tensor, ...] | None = None  # stored states

    def on_device(self) -> "Loaded":
        upload = current().upload
        video = self.video.each(upload) if isinstance(self.video, Latents) else upload(self.video)
        text = self.text and tuple(map(upload, self.text))
        loss_mask = None if self.loss_mask is None else upload(self.loss_mask)
        class_text = self.class_text and tuple(map(upload, self.class_text))
        return replace(self, video=video, text=text, loss_mask=loss_mask, class_text=class_text)


class SampleReader:
    """Every choice about a sample comes from (seed, step, position)."""

    def __init__(
        self, dataset: Dataset, seed: int, store: Store | None = None, spec: ModelSpec | None = None
    ) -> None:
        """Without a `spec`, samples have neither conditions nor sound."""
        self.dataset = dataset
        self.config = dataset.config
        self.seed = seed
        self.store = store
        self.spec = spec

    def __call__(self, sample: Sample, class_captions: ClassCaptions | None = None) -> Loaded:
        key = derive(self.seed, sample.step, sample.position)
        failures: list[ClipError] = []
        for clip in self._candidates(sample.clip, key):
            try:
                return self._read(clip, key, failures, class_captions)
            except ClipError as error:
                failures.append(error)
        kinds = self.spec.conditioning.required if self.spec else NO_KINDS
        video = self._blank(sample.shape, kinds)
        return Loaded(failures[0].name, video, "", self._text(""), key, 0.0, failures, kinds)

    def _read(
        self, clip: int, key: int, failures: list[ClipError], class_captions: ClassCaptions | None
    ) -> Loaded:
        dataset = self.dataset
        if error := dataset.unreadable.get(clip):
            raise ClipError(error.name, error.reason)
        media, captions = dataset[clip]
        framing = self._framing(clip, key)
        kinds = NO_KINDS
        if self.spec:
            kinds = self.spec.conditioning.draw(key, framing.frames, dataset.named_kinds(clip))
        video: Tensor | Latents
        if self.store and self.store.video:
            video, files = self.store.read_video(clip, kinds), NOTHING
        else:
            video, files = read_sample(dataset, clip, framing, kinds, self.spec)
        has_sound = AUDIO in (video if isinstance(video, Latents) else files)
        loss_mask = read_loss_mask(dataset, clip, framing, has_sound)
        if self.spec and loss_mask is not None:
            loss_mask = latent_weights(loss_mask, framing.frames, self.spec.ae)
        written = captions[derive(key, "caption") % len(captions)]
        is_dropped = uniform(key, "dropout") < self.config.caption_dropout
        caption = "" if is_dropped else written
        text = self._text(caption, clip, kinds)
        loaded = Loaded(media.name, video, caption, text, key, 1.0, failures, kinds, files)
        if class_captions and (class_caption := class_captions(written)) is not None:
            loaded.class_caption = "" if is_dropped else class_caption
            loaded.class_text = self._text(loaded.class_caption, clip, kinds)
        return replace(
            loaded,
            row=dataset.row(clip),
            start=media.span.start + framing.start,
            loss_weight=dataset.loss_weight(clip),
            loss_mask=loss_mask,
        )

    def _text(
        self, caption: str, clip: int | None = None, kinds: Kinds = NO_KINDS
    ) -> tuple[Tensor, ...] | None:
        if self.store and self.store.text:
            return self.store.read_text(caption, clip, kinds)
        return None

    def _blank(self, shape: Shape, kinds: Kinds) -> Tensor | Latents:
        """Black pixels; or zero latents, if there is no autoencoder or no row to encode."""
        is_stored = self.store and self.store.video
        if not (self.spec and (is_stored or kinds.difference(FRAME_KINDS))):
            return torch.zeros(3, *shape, dtype=torch.uint8)
        outline = self.spec.outline(shape, kinds)
        zeros = {name: torch.zeros_like(tensor, device=HOST) for name, tensor in outline.items()}
        return Latents(mean=torch.zeros(self.spec.latent_shape(shape)), **zeros)

    def _framing(self, clip: int, key: int) -> Framing:
        framing = Framing(*self.dataset.shape(clip), self.config.rate)
        if self.dataset.window(clip) == "random":
            spare = self.dataset.seconds[clip] - framing.frames / framing.fps
            framing = framing._replace(start=max(0.0, spare) * uniform(key, "window"))
        if self.config.crop == "random":
            framing = framing._replace(crop=uniform(key, "crop"))
        return framing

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
    loaded = loaded.on_device()
    if isinstance(loaded.video, Latents):
        return loaded
    video = spec.encode(
        loaded.video, encoders, [loaded.kinds], loaded.files, loaded.row, loaded.start
    )
    return replace(loaded, video=spec.conditioning.select(video, loaded.kinds))


def with_text(loaded: Loaded, encoders: Encoders) -> Features:
    """Its latents come first, since a text encoder may read their pictures."""
    video = loaded.video
    assert isinstance(video, Latents)
    pictures = video.get(PICTURES)
    text = loaded.text or encoders.encode_caption(loaded.caption, pictures)
    features = Features(
        video, text, loaded.seed, loaded.weight, loaded.loss_mask, loss_weight=loaded.loss_weight
    )
    if (caption := loaded.class_caption) is not None:
        features.class_text = loaded.class_text or encoders.encode_caption(caption, pictures)
    return features


def held_out_draws(loaded: Loaded, features: Features, draws: int) -> list[Features]:
    """A validation's samples of one clip, on the host. A stand-in does not count."""
    features = features.each(lambda tensor: tensor.to(HOST))
    weight = float(not loaded.failures)
    return [replace(features, seed=derive(features.seed, n), weight=weight) for n in range(draws)]


def read_sample(
    dataset: Dataset, clip: int, framing: Framing, kinds: Kinds, spec: ModelSpec | None
) -> tuple[Tensor, Tensors]:
    """A clip's pixels; and by name, those of its files of these kinds, and its audio."""
    media = dataset[clip].media
    named = dataset.condition_files(clip)
    if lacking := sorted(kinds.difference(FRAME_KINDS, dataset.named_kinds(clip))):
        raise ClipError(media.name, f"no {lacking[0]}: the model needs it, and the row has none")
    pixels = channels_first(read_frames(media, framing))
    files: dict[str, Tensor] = {}
    references = [named[slot] for slot in REFERENCE_SLOTS if slot in named]
    if spec and "reference" in kinds:
        if spec.conditioning.several:
            files = _read_several(spec, references, framing, media.name)
            kinds -= {"reference"}
        elif len(references) > 1:  # An evaluation lists them all if any of its models takes them.
            reason = f"it has {len(references)} references, and {spec.predictor.model_id} takes one"
            raise ClipError(media.name, reason)
    for kind in sorted(kinds & set(named)):
        try:
            files[kind] = read_condition_file(kind, named[kind], framing)
        except ClipError as error:
            reason = dataset.listing.pairing.explain(int(dataset.rows[clip]), kind, error.reason)
            raise ClipError(media.name, reason) from None
    moving = "reference" in kinds and files["reference"].shape[1] > 1
    if spec and moving and not spec.conditioning.reference_videos:
        reason = f"it is a video, and {spec.predictor.model_id} takes a picture as reference"
        raise ClipError(named["reference"].name, reason)
    if spec and (ae := spec.audio_ae) and framing.frames > 1:
        samples = read_sound(dataset, clip, framing, ae)
        if samples is not None:
            files[AUDIO] = torch.from_numpy(samples)
    return pixels, files


def _read_several(
    spec: ModelSpec, references: Sequence[Media], framing: Framing, clip: str
) -> dict[str, Tensor]:
    framing = reference_framing(spec, framing)
    try:
        files = [ReferenceFile(media, probe_reference(media), framing) for media in references]
        return read_references(spec, files, framing)
    except ClipError as error:
        raise ClipError(clip, f"bad reference: {error.name}: {error.reason}") from None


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
