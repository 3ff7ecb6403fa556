"""The clip size and rate that a config leaves out."""

from mm.config.registry import PREDICTORS
from mm.config.shapes import check_model_size
from mm.config.values import Shape
from mm.families.base import PredictorConfig
from mm.families.config import Config


def shape_keys(config: Config, shape: Shape) -> list[str]:
    prefix = f"data.buckets {list(shape)}: " if config.data.listed_buckets else "data."
    return [prefix + name for name in ("frames", "height", "width")]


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
    for shape in data.shapes:
        check_model_size(shape, shape_keys(config, shape))
