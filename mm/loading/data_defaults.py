"""The clip size, rate and buckets that a config leaves out."""

from collections.abc import Collection, Iterator

from mm.common.errors import UserError
from mm.config.data import DataConfig
from mm.config.datasets import automatic_buckets
from mm.config.registry import PREDICTORS
from mm.config.shapes import check_model_size
from mm.config.values import Shape
from mm.families.base import PredictorConfig
from mm.loading.config import Config

_SIDES = ("frames", "height", "width")


def shape_keys(config: Config, shape: Shape) -> list[str]:
    prefix = f"data.buckets {list(shape)}: " if config.data.listed_buckets else "data."
    return [prefix + name for name in _SIDES]


def named_shapes(config: Config) -> Iterator[tuple[Shape, list[str]]]:
    """The shapes of `data` and then of each dataset with its own, with the keys of their sides."""
    data = config.data
    for shape in data.shapes:
        yield shape, shape_keys(config, shape)
    yield from _own_shapes(data, "data")
    if held_out := config.held_out:
        yield from _own_shapes(held_out, "validation")


def _own_shapes(data: DataConfig, section: str) -> Iterator[tuple[Shape, list[str]]]:
    for index, dataset in enumerate(data.datasets):
        for shape in data.sized_for(dataset).shapes if dataset.has_sizes else ():
            prefix = f"{section}.path.{index}."
            if dataset.buckets and isinstance(dataset.buckets, list):
                prefix += f"buckets {list(shape)}: "
            yield shape, [prefix + name for name in _SIDES]


def complete_data(config: Config, predictor: PredictorConfig | None) -> None:
    data, wan = config.data, PREDICTORS["wan"].family  # applies when data is checked with no model
    usual, fps = wan.shape, wan.fps
    if predictor:
        usual, fps = predictor.usual_clip(config.spec.ae.spatial_factor)
    frames, height, width = data.listed_buckets[0] if data.listed_buckets else usual
    data.frames = data.frames or frames
    data.height = data.height or height
    data.width = data.width or width
    data.fps = data.fps or fps
    for shape, keys in named_shapes(config):
        check_model_size(shape, keys)


def complete_buckets(config: Config, stated: Collection[str]) -> None:
    """What the user does not state of a clip's size and length comes from the data.

    Stills get no bucket if the model has nothing to learn from them. This is not for a stored
    config, in which null means one size, and that stills train.
    """
    data = config.data
    if config.predictor and data.skip_stills is None:
        data.skip_stills = "first_frame" in config.spec.conditioning.required
    if "data.buckets" in stated or data.listed_buckets:
        return
    if "buckets" not in data.model_fields_set and not takes_one_size(config):
        data.buckets = "auto"
    size = data.auto_size and not ("data.height" in stated or "data.width" in stated)
    length = data.auto_length and "data.frames" not in stated
    data.buckets = automatic_buckets(size=size, length=length)


def takes_one_size(config: Config) -> bool:
    """Such a model has learned its positions, for one length too."""
    if not config.predictor:
        return False
    spec = config.spec
    frames, height, width = config.data.shapes[0]
    taller = frames, height + spec.multiples[1], width
    try:
        spec.predictor.check_shape(taller, spec.ae.spatial_factor, shape_keys(config, taller))
    except UserError:
        return True
    return False
