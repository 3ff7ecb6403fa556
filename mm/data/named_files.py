"""What a job says, before it starts, about the files that go with its clips."""

import logging
import os
from collections import defaultdict

import numpy as np

from mm.common.errors import UserError
from mm.config.conditions import LOSS_MASK
from mm.data.dataset import Dataset
from mm.data.sources.namesakes import MASKLABEL, masklabel_of
from mm.loading.config import Config

log = logging.getLogger(__name__)

_SEARCHED_CLIPS = 1000  # the first of each dataset, so that little of its index is read


def require_matches(dataset: Dataset) -> None:
    """Refuse a key that asks for files by their clips' names, and finds none."""
    sources = defaultdict[tuple[str, str], list[int]](list)  # by the kind and the complaint
    for index, source in enumerate(dataset.sources):
        for kind, folder in source.file_folders.items():
            complaint = (
                f"data.{kind}_dir: no file in {folder} is named as a clip is. For a.mp4 it must be "
                "a picture, a video or a folder called a, with any suffix."
            )
            sources[kind, complaint].append(index)
        if source.masklabel:
            complaint = f"data.masklabel=true, but no clip has a {MASKLABEL} beside it."
            sources[LOSS_MASK, complaint].append(index)
    listing = dataset.listing
    for (kind, complaint), indices in sources.items():
        if not listing.pairing.names(kind)[np.isin(listing.source, indices)].any():
            raise UserError(complaint)


def announce_loss_masks(config: Config, dataset: Dataset) -> None:
    """Say how many clips have one. A recipe that cannot apply them is refused."""
    if not config.data.use_loss_masks:
        return
    masked = dataset.listing.pairing.names(LOSS_MASK)[dataset.rows]
    count = int(masked.sum())
    if config.vae or config.distill:
        if count:
            raise UserError(
                f"{count} clip(s) have a loss mask, which recipe={config.recipe} cannot apply. To "
                "train on their whole pictures, set data.use_loss_masks=false."
            )
        return
    if count:
        others = " The others train on their whole pictures." if count < len(dataset) else ""
        log.info("%d of %d clips have a loss mask.%s", count, len(dataset), others)
    labels = (
        masklabel_of(dataset[clip].media)
        for index, source in enumerate(dataset.sources)
        if source.masklabel is None
        for clip in np.flatnonzero(~masked & (dataset.source == index))[:_SEARCHED_CLIPS].tolist()
    )
    if label := next(filter(os.path.exists, labels), None):
        log.warning(
            "OneTrainer's masks, such as %s, are not used. To make them loss masks, set "
            "data.masklabel=true.",
            label,
        )
