"""The settings that no recipe can train a predictor with."""

from mm.common.errors import UserError
from mm.data.store import stored_parts
from mm.loading.config import Config
from mm.loading.recipe import Roles
from mm.loading.stages import check_student
from mm.parallel.experts import require_one_trained
from mm.planning.settings import storable


def check_predictor(config: Config, roles: Roles) -> None:
    config.spec.check_libraries()
    check_student(config)
    config.spec.predictor.check_training()
    if config.spec.predictor.dtype not in (None, "fp32"):
        raise UserError(
            "predictor.dtype is for sampling. Set train.precision=bf16: trained weights then "
            "stay in fp32, and a LoRA's frozen base is kept in bf16."
        )
    for key in ("predictor.quantize", "train.stream_blocks"):
        if config.given(key) and config.recipe == "sora" and not config.lora:
            raise UserError(
                f"{key} is for weights that do not train, and here all of them do. Remove it, "
                "or train a LoRA."
            )
    if roles != Roles():
        require_one_trained(config, f"recipe={config.recipe}")
    if roles.trained and config.lora and config.train.cuda_graph:
        raise UserError(
            f"train.cuda_graph cannot switch to the {roles.trained[0]}'s adapter. Remove it."
        )


def check_store(config: Config) -> None:
    if stored_parts(config) and not config.data.cache_dir:
        raise UserError(
            "load_video_features and load_text_features need data.cache_dir, the folder that "
            "mm encode fills. Set it, or set both to false."
        )
    only_text = config.load_text_features and not config.load_video_features
    if only_text and config.spec.conditioning.shown:
        raise UserError(
            "This model reads each caption together with the clip's frames, so "
            "load_text_features needs load_video_features too."
        )
    if config.encode_once and not storable(config):
        raise UserError(
            "encode_once=true has nothing to store. Leave load_video_features and "
            "load_text_features out: it sets them itself."
        )
