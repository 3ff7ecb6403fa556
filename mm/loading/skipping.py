"""Packing, sparsity and routing, checked against what the model and the recipe can take."""

from collections.abc import Iterable

from mm.common.errors import UserError
from mm.config.sources import Tree
from mm.families.base import PredictorConfig
from mm.families.capabilities import CAPABILITIES, require, supports
from mm.loading.config import Config
from mm.loading.recipe import Roles, recipe_of
from mm.nn.attention import VideoAttention
from mm.nn.routing import routed_blocks

_OFF = {"predictor.sparsity": "0", "train.pack_tokens": "null", "train.token_routing": "0"}
_AUTO_SPARSITY = 0.875


def without_auto_sparsity(tree: Tree) -> tuple[Tree, bool]:
    """Also returns whether the tree had it. Without the key, weights bring their own sparsity."""
    section = tree.get("predictor")
    if not isinstance(section, dict) or section.get("sparsity") != "auto":
        return tree, False
    others = {key: value for key, value in section.items() if key != "sparsity"}
    return tree | {"predictor": others}, True


def choose_sparsity(config: Config) -> None:
    """`auto` is sparse only from scratch, and only if some clips are long enough."""
    if not (config.is_diffusion and config.predictor):
        return
    spec = config.spec
    predictor = config.spec.predictor
    from_scratch = not (predictor.from_pretrained or config.distill)
    longest = max(map(spec.tokens, config.data.shapes))
    wanted = from_scratch and longest >= predictor.sparse_min_tokens
    if wanted and supports(predictor, "sparsity") and _has_video_attention(predictor):
        predictor.sparsity = _AUTO_SPARSITY
        check_model(config)


def check_model(config: Config) -> None:
    train = config.train
    predictor = config.spec.predictor
    for capability in ("sparsity", "routing", "packing"):
        if value := config.given(key := CAPABILITIES[capability]):
            require(predictor, capability, f"{key}={value}")
    if config.preview and (step_cache := config.preview.step_cache) != 1:
        require(predictor, "step_cache", f"preview.step_cache={step_cache:g}")
    if predictor.sparsity and not _has_video_attention(predictor):
        _refuse(config, "A model whose blocks have no SelfAttention", ["predictor.sparsity"])
    if train.cuda_graph:
        _refuse(config, "train.cuda_graph", _OFF)
    if config.spec.diffusion.keeps_guidance:
        _refuse(config, "diffusion.distilled_guidance", ["train.pack_tokens"])
    if train.token_routing and not routed_blocks(predictor.dimensions.blocks):
        _refuse(config, "A model of one block", ["train.token_routing"])


def _has_video_attention(predictor: PredictorConfig) -> bool:
    """A plug-in that calls an attention kernel itself would stay dense."""
    return any(isinstance(layer, VideoAttention) for layer in predictor.build().modules())


def check_recipe(config: Config) -> None:
    """Another network would have to see the same packs and routes."""
    if not config.is_diffusion or recipe_of(config).roles(config) != Roles():
        _refuse(config, f"recipe={config.recipe}", ["train.pack_tokens", "train.token_routing"])


def _refuse(config: Config, what: str, keys: Iterable[str]) -> None:
    if used := [key for key in keys if config.given(key)]:
        off = " ".join(f"{key}={_OFF[key]}" for key in used)
        raise UserError(f"{what} does not work with {' or '.join(used)}. Set {off}.")
