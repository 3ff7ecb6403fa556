"""Packing, sparsity and routing, checked against what the model and the recipe can take."""

from collections.abc import Iterable

from mm.common.errors import UserError
from mm.families.base import PredictorConfig
from mm.families.capabilities import CAPABILITIES, require
from mm.loading.config import Config
from mm.loading.preserve import check_preserve
from mm.loading.recipe import Roles, recipe_of
from mm.nn.attention import VideoAttention
from mm.nn.routing import routed_blocks

_OFF = {"predictor.sparsity": "0", "train.pack_tokens": "null", "train.token_routing": "0"}


def check_model(config: Config) -> None:
    train = config.train
    predictor = config.spec.predictor
    for capability in ("sparsity", "routing", "packing"):
        if value := config.given(key := CAPABILITIES[capability]):
            require(predictor, capability, f"{key}={value}")
    if config.preview and (step_cache := config.preview.step_cache) != 1:
        require(predictor, "step_cache", f"preview.step_cache={step_cache:g}")
    if predictor.sparsity and not has_video_attention(predictor):
        _refuse(config, "A model whose blocks have no SelfAttention", ["predictor.sparsity"])
    if train.cuda_graph:
        _refuse(config, "train.cuda_graph", _OFF)
    if config.spec.diffusion.keeps_guidance:
        _refuse(config, "diffusion.distilled_guidance", ["train.pack_tokens"])
    if train.token_routing and not routed_blocks(predictor.dimensions.blocks):
        _refuse(config, "A model of one block", ["train.token_routing"])


def has_video_attention(predictor: PredictorConfig) -> bool:
    """A plug-in that calls an attention kernel itself would stay dense."""
    return any(isinstance(layer, VideoAttention) for layer in predictor.build().modules())


def check_recipe(config: Config) -> None:
    """Refuse what the recipe cannot train with."""
    check_preserve(config)
    # Another network would have to see the same packs and routes.
    if not config.is_diffusion or recipe_of(config).roles(config) != Roles():
        _refuse(config, f"recipe={config.recipe}", ["train.pack_tokens", "train.token_routing"])


def _refuse(config: Config, what: str, keys: Iterable[str]) -> None:
    if used := [key for key in keys if config.given(key)]:
        off = " ".join(f"{key}={_OFF[key]}" for key in used)
        raise UserError(f"{what} does not work with {' or '.join(used)}. Set {off}.")
