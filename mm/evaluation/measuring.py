"""Reading clips alike, whoever made them, and measuring each once."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from mm import device
from mm.common.errors import UserError
from mm.data.dataset import Dataset
from mm.data.loss_masks import read_loss_mask
from mm.device.cpu import HOST
from mm.evaluation.features import FeatureModel, TextModel, pixel_changes, thumbnails
from mm.evaluation.likeness import Subject, within_mask
from mm.evaluation.options import Options
from mm.evaluation.samples import version_of, versions_by_kind
from mm.evaluation.sound import sound_measures
from mm.evaluation.speed import speed
from mm.evaluation.workspace import Workspace
from mm.media.base import ClipError, Framing, Media
from mm.media.clips import read_frames
from mm.media.writing import write_video

Measures = dict[str, Tensor]
Job = TypeVar("Job")


class Row(NamedTuple):
    """A dataset's clip or still."""

    dataset: Dataset
    clip: int

    @property
    def media(self) -> Media:
        return self.dataset[self.clip].media


class Measurer:
    """Every public method but `shown` is collective."""

    def __init__(self, options: Options, framing: Framing, space: Workspace) -> None:
        self._framing = framing
        self._space = space
        self._features = FeatureModel(options.features)
        self._text = TextModel(options.text_model) if options.text_model else None
        self._features(np.zeros((*framing[:3], 3), np.uint8))  # so that it fails before sampling
        self._subject: Subject | None = None

    def __call__(
        self, task: str, clips: Sequence[Media], prompts: Sequence[str] = ()
    ) -> list[Measures | ClipError]:
        """With `prompts`, also how well each clip fits its own."""
        return self._share(task, self._measure, list(zip_longest(clips, prompts)))

    def take_subject(self, rows: Sequence[Row]) -> list[Measures]:
        """From now on every clip gets its `likeness` to the readable ones, which are returned."""
        found = self._share("subject", self._measure_row, rows)
        readable = [
            (row, measures)
            for row, measures in zip(rows, found, strict=True)
            if not isinstance(measures, ClipError)
        ]
        if not readable:
            return []
        versions = self._space.world.on_main(lambda: [self._key_of(row) for row, _ in readable])
        self._subject = subject = Subject([measures for _, measures in readable], versions)
        return [measures | subject.likeness(measures) for _, measures in readable]

    def thumbnails_of(self, rows: Sequence[Row]) -> list[Tensor]:
        """Of the readable ones, framed like the videos. A shorter clip counts as a still."""

        def read(row: Row) -> Tensor | None:
            framing = self._framing
            if row.dataset.seconds[row.clip] <= (framing.frames - 1) / framing.fps:
                framing = framing._replace(frames=1)
            key = ["thumbnails", version_of(row.media), framing, self._features.identity]
            if not (found := self._space.recall(key)):
                try:
                    clip = read_frames(row.media, framing)
                except ClipError:
                    return None
                found = self._space.keep(key, {"thumbnails": thumbnails(clip)})
            return found["thumbnails"]

        return [found for found in self._space.share("copies", read, rows) if found is not None]

    def shown(self, media: Media) -> Path:
        """A real clip as it was measured, in a form that browsers play."""
        if not (path := self._space.video(version_of(media), self._framing)).exists():
            write_video(path, read_frames(media, self._framing), self._framing.fps)
        return path

    def _share(
        self, task: str, measure: Callable[[Job], Measures], jobs: Sequence[Job]
    ) -> list[Measures | ClipError]:
        def attempt(job: Job) -> Measures | ClipError:
            try:
                return measure(job)
            except ClipError as error:
                return error

        try:
            return self._space.share(task, attempt, jobs)
        finally:  # the next video model may need all of the device
            for model in filter(None, (self._features, self._text)):
                model.to(HOST)
            device.free_unused()

    def _measure(self, job: tuple[Media, str | None]) -> Measures:
        media, prompt = job
        text = self._text if prompt is not None else None
        key: list[object] = [version_of(media), self._framing, self._features.identity]
        key += [text.identity, prompt] if text else []
        key += [self._subject.identity] if self._subject else []
        if found := self._space.recall(key):
            return found
        clip = read_frames(media, self._framing)
        found = self._features(clip) | pixel_changes(clip)
        if self._subject:
            found |= self._subject.likeness(found) | _for_the_verdict(clip, media, self._framing)
        if text:
            found |= text(clip, prompt)
        del found["patches"], found["colours"]
        return self._keep(key, found, media)

    def _measure_row(self, row: Row) -> Measures:
        if found := self._space.recall(key := self._key_of(row)):
            return found
        framing = self._own_framing(row)
        clip = read_frames(row.media, framing)
        found = self._features(clip) | _for_the_verdict(clip, row.media, framing)
        mask = read_loss_mask(row.dataset, row.clip, framing)
        if mask is not None and mask.any():
            found |= within_mask(found, mask)
        return self._keep(key, found, row.media)

    def _key_of(self, row: Row) -> list[object]:
        files = versions_by_kind(row.dataset.named_files(row.clip))
        framing = self._own_framing(row)
        return ["subject", version_of(row.media), files, framing, self._features.identity]

    def _own_framing(self, row: Row) -> Framing:
        """In the proportions in which it trains, since another crop may lose the subject."""
        frames, height, width = row.dataset.shape(row.clip)
        framing = self._framing
        scale = min(framing.height, framing.width) / min(height, width)
        frames = 1 + int((frames - 1) / row.dataset.config.rate * framing.fps + 1e-6)
        size = round(height * scale), round(width * scale)
        return Framing(min(frames, framing.frames), *size, framing.fps)

    def _keep(self, key: object, found: Measures, media: Media) -> Measures:
        if not all(value.isfinite().all() for value in found.values()):
            raise UserError(f"--features: the features of {media.name} are not finite.")
        return self._space.keep(key, found)


def _for_the_verdict(clip: np.ndarray, media: Media, framing: Framing) -> Measures:
    found = {"thumbnails": thumbnails(clip)}
    if len(clip) > 1:
        found |= {"speed": speed(clip, framing.fps), **sound_measures(media, framing)}
    return found
