"""The real clips of an evaluation: the held-out ones with their prompts, and those that trained."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mm.common.errors import UserError
from mm.common.memo import digest_of
from mm.common.progress import Progress
from mm.config.data import DataConfig
from mm.data.dataset import Dataset
from mm.data.order import shuffled
from mm.data.scanning import bucketed, scan
from mm.data.splits import marked_rows
from mm.distributed.world import World
from mm.evaluation.models import Model
from mm.evaluation.options import MAX_PROMPTS, MAX_VIDEOS, Options
from mm.media.base import Framing, Media
from mm.sampling.files import read_prompts

USUAL_PROMPTS = 32
_SIDE = 256  # the shorter one, at which clips are measured
_SEEDS_APART = 1_000_000  # between two samples of a prompt


class Prompt(NamedTuple):
    text: str
    seeds: list[int]
    clip: int  # the held-out one that gives its conditions
    group: int  # that clip's, if the text is its caption; else one of its own

    @property
    def is_caption(self) -> bool:
        return self.group == self.clip


def needs_whole_clips(models: Sequence[Model], held: Dataset) -> bool:
    """A still can start a video or be its reference, but it gives no control or last frame."""
    given = {kind for model in models for kind in model.given_kinds(held.condition_counts())}
    return not given <= {"first_frame", "reference"}


def common_framing(models: Sequence[Model], held: Dataset) -> Framing:
    """The first model's proportions and rate, for as long as the shortest video lasts.

    It is shortened until half of the real clips last that long, unless a model is given a whole
    clip's worth of control or mask.
    """
    sizes = [(model.pipeline.config.data.shapes[0], model.pipeline.fps) for model in models]
    (_, height, width), fps = sizes[0]
    seconds = min((frames - 1) / rate for (frames, _, _), rate in sizes)
    frames = 1 + math.floor(seconds * fps + 1e-6)
    lengths = held.seconds[held.seconds > 0]
    if len(lengths) and not needs_whole_clips(models, held):
        frames = min(frames, math.ceil(float(np.median(lengths)) * fps - 1e-6))
    scale = min(1, _SIDE / min(height, width))
    return Framing(frames, round(height * scale), round(width * scale), fps)


class Scanner:
    """Collective. Each dataset is listed once."""

    def __init__(self, index: Path, world: World, progress: Progress) -> None:
        self.world = world
        self._index = index
        self._progress = progress
        self._held_out: dict[str, Dataset] = {}

    def scan(self, data: DataConfig, **options: Any) -> Dataset:
        return scan(data, self.world, self._progress, index=self._index, **options)

    def held_out(self, model: Model, others: Sequence[Model] = ()) -> Dataset:
        """The rows that are marked so, or else all, as training's validation reads them.

        It has the condition files that the model or any of the others takes.
        """
        data = model.config.held_out
        kinds = sorted(
            {kind for compared in (model, *others) for kind in compared.config.file_kinds}
        )
        assert data
        if (
            key := digest_of(data.model_dump(mode="json"), data.multiples, kinds)
        ) not in self._held_out:
            try:
                found = self.scan(data, validating=True, condition_kinds=kinds)
                if found.listing.held_out.any():
                    found = marked_rows(data, found.listing)
                found.announce("Held out")
            except UserError as error:
                raise UserError(str(error).replace("data.path:", "--data:")) from None
            self._held_out[key] = found
        return self._held_out[key]


def unmarked_rows(held: Dataset) -> Dataset:
    return bucketed(held.config, held.listing, ~held.listing.held_out)


def real_clips(held: Dataset, framing: Framing, most: int) -> list[int]:
    """In a fixed random order, so that asking for more only adds to them."""
    order = shuffled(len(held), "fixed")
    return order[_lasting(held, framing)[order]][:most].tolist()


def _lasting(dataset: Dataset, framing: Framing) -> np.ndarray:
    return (dataset.seconds > (framing.frames - 1) / framing.fps) | (framing.frames == 1)


def prompts_for(held: Dataset, clips: Sequence[int], options: Options) -> list[Prompt]:
    """Those of `--prompts`, or else the clips' captions."""
    if options.prompts:
        texts = read_prompts(options.prompts, options.overrides)[: options.max_prompts]
        return as_prompts(texts, held, clips, options)
    texts = [held[clip].captions[0] for clip in clips[: options.max_prompts or USUAL_PROMPTS]]
    return [p._replace(group=p.clip) for p in as_prompts(texts, held, clips, options)]


def _seeds_of(index: int, options: Options) -> list[int]:
    """Sample 0 of prompt i has the seed that `mm sample --prompts` gives line i."""
    return [options.seed + index + _SEEDS_APART * n for n in range(options.samples)]


def as_prompts(
    texts: Sequence[str], held: Dataset, clips: Sequence[int], options: Options
) -> list[Prompt]:
    """The clips come round in turn to give the conditions."""
    if len(texts) > MAX_PROMPTS or len(texts) * options.samples > MAX_VIDEOS:
        raise UserError(
            f"{len(texts)} prompts with --samples {options.samples} are above the limits of "
            f"{MAX_PROMPTS} prompts and {MAX_VIDEOS} videos. Lower --max-prompts."
        )
    return [
        Prompt(text, _seeds_of(index, options), clips[index % len(clips)], len(held) + index)
        for index, text in enumerate(texts)
    ]


def training_clips(
    datasets: Sequence[Dataset], framing: Framing, most: int
) -> tuple[list[Media], list[str]]:
    """Those that are searched for copies, and notes."""
    found, notes, whole = dict[Media, None](), [], True
    for dataset in datasets:  # they may list the same files
        order = shuffled(len(dataset), "copies")
        order = order[_lasting(dataset, framing)[order]]
        found |= dict.fromkeys(dataset[clip].media for clip in order[:most].tolist())
        whole &= len(order) <= most
    every = list(found)
    clips = [every[index] for index in shuffled(len(every), "copies")[:most]]
    if most and (len(every) > most or not whole):
        notes.append(f"Only {most} training clips are searched for copies. Raise --train-clips.")
    return clips, notes
