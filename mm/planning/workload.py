"""What a plan has to know of a job's data."""

import math
import os
import shutil
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mm.config.values import Shape
from mm.data.dataset import Dataset
from mm.data.references import heaviest_references
from mm.data.shares import is_mostly_stills
from mm.data.stages import Stage, by_stage, stages_of
from mm.data.store import INDEX
from mm.loading.config import Config
from mm.media.references import ReferenceSets

_DISK_SHARE = 0.5  # of the free space; checkpoints need the rest


def store_folder(config: Config) -> Path:
    return Path(config.data.cache_dir or Path(config.train.output_dir, "features"))


def _room(folder: Path) -> float:
    existing = next(path for path in (folder, *folder.parents) if os.access(path, os.F_OK))
    return _DISK_SHARE * shutil.disk_usage(existing).free if os.access(existing, os.W_OK) else 0


def _most_held_out(config: Config) -> int:
    return config.validation.max_clips * config.data.clips_per_sample if config.validation else 0


def _counts(datasets: Sequence[Dataset]) -> Counter[Shape]:
    return sum((Counter(dataset.counts()) for dataset in datasets), Counter[Shape]())


def _by_keys(datasets: Sequence[Dataset]) -> dict[str, Counter[Shape]]:
    """Clips that validate in the training data's buckets have no keys, and are left out."""
    train = datasets[0]
    found = defaultdict[str, Counter[Shape]](Counter)
    for dataset in datasets:
        section = "data" if dataset.listing is train.listing else "validation"
        for index, source in enumerate(dataset.sources):
            if source.has_sizes:
                found[f"{section}.path.{index}"].update(dataset.counts(index))
            elif section == "data" or not train.config.has_own_sizes:
                found["data"].update(dataset.counts(index))
    return {prefix: clips for prefix, clips in found.items() if clips}


@dataclass(frozen=True)
class Workload:
    clips: Mapping[Shape, int]  # how many of each shape; 0 where the data was not read
    held_out: int = 0
    repeats: bool = True  # whether clips come up more than once
    disk: float = math.inf  # bytes that a feature store can have
    references: ReferenceSets = ()  # as `ModelSpec` has them
    stages: Sequence[Stage] = ()
    in_stages: Mapping[Shape, int] = field(default_factory=dict)  # `clips`, at the smaller sizes
    tokens: Mapping[Shape, int] = field(default_factory=dict)  # of those shapes
    # `clips` again, by the prefix of the keys that set their sizes.
    by_keys: Mapping[str, Mapping[Shape, int]] = field(default_factory=dict)
    mostly_stills: bool = False

    @classmethod
    def of(cls, config: Config, datasets: Sequence[Dataset], done: int = 0) -> "Workload":
        """`datasets` are the training data, and then any validation data."""
        train = config.train
        folder = store_folder(config)
        held_out = min(len(datasets[-1]), _most_held_out(config))
        # A run that has filled its own store goes on with it.
        filled = done > 0 and not config.data.cache_dir and (folder / INDEX).exists()
        repeats = filled or (train.steps - done) * train.global_batch_size > datasets[0].samples
        disk = math.inf if filled else _room(folder)
        references = heaviest_references(config.spec, datasets)
        stages = stages_of(config, datasets[0].counts())
        in_stages = _counts(by_stage(datasets[0])[:-1])
        clips = _counts(datasets)
        tokens = {shape: config.spec.tokens(shape) for shape in (*clips, *in_stages)}
        by_keys = _by_keys(datasets)
        stills = is_mostly_stills(datasets[0])
        return cls(
            clips, held_out, repeats, disk, references, stages, in_stages, tokens, by_keys, stills
        )

    @classmethod
    def assumed(cls, config: Config) -> "Workload":
        """Without the data: every bucket is used, and the clips repeat."""
        stages = stages_of(config, config.data.all_shapes)
        clips = dict.fromkeys(config.data.all_shapes, 0)
        in_stages = dict.fromkeys(config.data.stage_shapes, 0)
        tokens = {shape: config.spec.tokens(shape) for shape in (*clips, *in_stages)}
        sizings = config.data.sizings.items()
        return cls(
            clips,
            _most_held_out(config),
            stages=stages,
            in_stages=in_stages,
            tokens=tokens,
            by_keys={prefix: dict.fromkeys(sizing.shapes, 0) for prefix, sizing in sizings},
            mostly_stills=all(frames == 1 for frames, _, _ in clips),
        )

    @property
    def at_all_sizes(self) -> Mapping[Shape, int]:
        clips = Counter(self.clips)
        clips.update(self.in_stages)
        return clips

    @property
    def largest(self) -> Shape:
        return max(self.clips, key=self._size)

    def largest_under(self, prefix: str) -> Shape:
        return max(self.by_keys[prefix], key=self._size)

    @property
    def smallest(self) -> Shape:
        return min(self.at_all_sizes, key=self._size)

    @property
    def extremes(self) -> set[Shape]:
        """An autoencoder that takes a few frames at a time peaks on the largest frames."""
        return {
            self.largest,
            max(self.clips, key=math.prod),
            max(self.clips, key=lambda s: (s[0] > 1, s[1] * s[2], s[0])),
            max(self.clips, key=lambda s: (s[1] * s[2], s[0])),
        }

    def _size(self, shape: Shape) -> tuple[int, int]:
        """A large still can have more tokens than a small clip, and yet fewer pixels."""
        return self.tokens.get(shape, 0), math.prod(shape)
