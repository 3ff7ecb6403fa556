"""`data.stages` applied to a dataset: which shapes each stretch of a run's steps has."""

import logging
from collections.abc import Iterable
from typing import NamedTuple

from mm.config.values import Shape
from mm.data.base import with_stages_total
from mm.data.dataset import Dataset
from mm.loading.config import Config

log = logging.getLogger(__name__)


class Stage(NamedTuple):
    steps: range
    shapes: list[Shape]

    def __str__(self) -> str:
        return f"steps {self.steps[0]} to {self.steps[-1]} at {describe_shapes(self.shapes)}"

    def as_json(self) -> dict[str, object]:
        return {"first_step": self.steps[0], "last_step": self.steps[-1], "sizes": self.shapes}


def describe_shapes(shapes: Iterable[Shape]) -> str:
    return ", ".join("x".join(map(str, shape)) for shape in shapes)


def by_stage(train: Dataset) -> list[Dataset]:
    """The data for each value of `DataConfig.stage_at`. The last is `train` itself."""
    return [*map(train.in_stage, train.config.stages), train]


def stages_of(config: Config, buckets: Iterable[Shape]) -> list[Stage]:
    """Those in which the run has steps, with the buckets' own size last. A plain run has none."""
    if not config.data.stages:
        return []
    data = with_stages_total(config).data
    buckets = list(buckets)
    sizes = [[data.shape_in(stage, bucket) for bucket in buckets] for stage in data.stages]
    stages = []
    done = 0
    for end, shapes in zip([*data.stage_ends, config.train.steps], [*sizes, buckets], strict=True):
        if steps := range(done + 1, min(end, config.train.steps) + 1):
            stages.append(Stage(steps, list(dict.fromkeys(shapes))))
        done = end
    return stages


def warn_if_unfinished(config: Config) -> None:
    if config.data.stages and (end := config.data.stage_ends[-1]) >= config.train.steps:
        log.warning(
            "data.stages last until step %d and the run ends at %d, so it never trains at its "
            "own size, at which it validates and samples.",
            *(end, config.train.steps),
        )
