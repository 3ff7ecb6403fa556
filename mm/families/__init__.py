"""Trainable predictors, by `model_id`."""

from mm.families.base import PredictorConfig
from mm.families.cogvideox import CogVideoXConfig
from mm.families.hunyuan import HunyuanConfig
from mm.families.ltx import LtxConfig
from mm.families.stable_diffusion import UNetConfig
from mm.families.wan import WanConfig

PREDICTORS: dict[str, type[PredictorConfig]] = {
    "wan": WanConfig,
    "cogvideox": CogVideoXConfig,
    "hunyuan_video": HunyuanConfig,
    "ltx_video": LtxConfig,
    "unet": UNetConfig,
}
