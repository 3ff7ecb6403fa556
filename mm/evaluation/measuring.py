"""Reading clips alike, whoever made them, and measuring each once."""

from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path

import numpy as np
from torch import Tensor

from mm import device
from mm.common.errors import UserError
from mm.device.cpu import HOST
from mm.evaluation.features import FeatureModel, TextModel, pixel_changes
from mm.evaluation.options import Options
from mm.evaluation.samples import version_of
from mm.evaluation.workspace import Workspace
from mm.media.base import ClipError, Framing, Media
from mm.media.clips import read_frames
from mm.media.writing import write_video

Measures = dict[str, Tensor]


class Measurer:
    def __init__(self, options: Options, framing: Framing, space: Workspace) -> None:
        self._framing, self._space = framing, space
        self._features = FeatureModel(options.features)
        self._text = TextModel(options.text_model) if options.text_model else None
        self._features(np.zeros((*framing[:3], 3), np.uint8))  # so that it fails before sampling

    def __call__(
        self, task: str, clips: Sequence[Media], prompts: Sequence[str] = ()
    ) -> list[Measures | ClipError]:
        """Collective. With `prompts`, also how well each clip fits its own."""
        jobs = list(zip_longest(clips, prompts))
        try:
            return self._space.share(task, self._measure, jobs)
        finally:  # the next video model may need all of the device
            for model in filter(None, (self._features, self._text)):
                model.to(HOST)
            device.free_unused()

    def _measure(self, job: tuple[Media, str | None]) -> Measures | ClipError:
        (media, prompt), text = job, self._text if job[1] is not None else None
        key: list[object] = [version_of(media), self._framing, self._features.identity]
        key += [text.identity, prompt] if text else []
        if found := self._space.recall(key):
            return found
        try:
            clip = read_frames(media, self._framing)
        except ClipError as error:
            return error
        found = self._features(clip) | pixel_changes(clip) | (text(clip, prompt) if text else {})
        if not all(value.isfinite().all() for value in found.values()):
            raise UserError(f"--features: the features of {media.name} are not finite.")
        return self._space.keep(key, found)

    def shown(self, media: Media) -> Path:
        """A real clip as it was measured, in a form that browsers play."""
        if not (path := self._space.video(version_of(media), self._framing)).exists():
            write_video(path, read_frames(media, self._framing), self._framing.fps)
        return path
