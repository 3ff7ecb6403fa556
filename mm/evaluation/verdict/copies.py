"""Whether a video copies a clip that its model trained on."""

from collections.abc import Sequence

import torch
from torch import Tensor

_COPY = 1 / 3  # of the distance at which real clips lie from their nearest training clip
_MOST_COMPARED = 64  # real clips that give that distance


class TrainingClips:
    """It is made from thumbnails: of the training clips and stills, and of any held-out ones."""

    def __init__(self, trained: Sequence[Tensor], held_out: Sequence[Tensor]) -> None:
        lengths = sorted({len(clip) for clip in trained})
        self._by_length = [
            torch.stack([clip for clip in trained if len(clip) == length]).float()
            for length in lengths
        ]
        if held_out:
            usual = [self._distances(clip).min() for clip in held_out[:_MOST_COMPARED]]
        else:  # The nearest of all is the clip itself.
            usual = [self._distances(clip).kthvalue(2).values for clip in trained[:_MOST_COMPARED]]
        self._limit = _COPY * torch.stack(usual).median()

    def is_copied_by(self, video: Tensor) -> bool:
        return bool(self._distances(video).min() < self._limit)

    def _distances(self, video: Tensor) -> Tensor:
        """Root mean squares of the pixels' differences. A still meets its nearest frame."""
        found = []
        for clips in self._by_length:
            squares = (clips - video.float()).square().mean((2, 3))
            found.append(squares.mean(1) if clips.shape[1] == len(video) else squares.amin(1))
        return torch.cat(found).sqrt()
