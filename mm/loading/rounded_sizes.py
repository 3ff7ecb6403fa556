"""`data.round_sizes`: each dataset's own sizes, as the nearest that the model takes."""

import logging

from mm.common.errors import UserError, some
from mm.config.datasets import DatasetConfig
from mm.config.values import Shape
from mm.loading.config import Config
from mm.loading.data_defaults import takes_one_size

log = logging.getLogger(__name__)


def round_sizes(config: Config) -> None:
    """Frames round down, so that no clip becomes too short. Sides round to the nearest."""
    if not (config.data.round_sizes and config.predictor):
        return
    spec = config.spec
    config.data.set_multiples(spec.multiples, spec.ae.groups[0].frames)
    changes: dict[str, None] = {}
    for path in (config.data.path, config.validation and config.validation.path):
        for dataset in path if isinstance(path, list) else []:
            for old, new in _round(config, dataset):
                changes[f"{'x'.join(map(str, old))} to {'x'.join(map(str, new))}"] = None
    if changes:
        log.info("To fit the model, data.round_sizes changes %s.", some(list(changes), 3))


def _round(config: Config, dataset: DatasetConfig) -> list[tuple[Shape, Shape]]:
    """Returns the shapes that changed, each before and after."""
    if not dataset.has_sizes:
        return []
    before = config.data.sized_for(dataset).shapes
    after = [_fitting(config, shape) for shape in before]
    if dataset.buckets and isinstance(dataset.buckets, list):
        dataset.buckets = list(dict.fromkeys(after))
    else:
        dataset.frames = dataset.frames and after[0][0]
        dataset.height = dataset.height and after[0][1]
        dataset.width = dataset.width and after[0][2]
        if takes_one_size(config):
            dataset.buckets = []
    return [(old, new) for old, new in zip(before, after, strict=True) if old != new]


def _fitting(config: Config, shape: Shape) -> Shape:
    data, spec = config.data, config.spec
    frames, height, width = shape
    step, rows, columns = data.multiples
    if takes_one_size(config):
        usual, height, width = data.shapes[0]
        frames = usual if frames > 1 else 1
    else:
        height = max(1, round(height / rows)) * rows
        width = max(1, round(width / columns)) * columns
    if spec.predictor.family.stills_only:
        return 1, height, width
    if frames == 1 and _takes(config, (1, height, width)):
        return 1, height, width
    return max(data.shortest_clip, frames - (frames - data.first_frames) % step), height, width


def _takes(config: Config, shape: Shape) -> bool:
    try:
        config.spec.check_shape(shape, ("frames", "height", "width"))
    except UserError:
        return False
    return True
