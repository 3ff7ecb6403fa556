"""The keys that `fast` sets to `auto`. Each is on only in a run from scratch that it suits."""

from mm.common.errors import UserError
from mm.config.sources import Tree
from mm.config.stages import StageConfig
from mm.families.capabilities import supports
from mm.loading.config import Config
from mm.loading.skipping import check_model, has_video_attention

_SPARSITY = 0.875
_STAGE = StageConfig(until=0.8, scale=0.5)
_FEWEST_STAGE_TOKENS = 512  # A stage has been measured at this size, and not below it.


def without_auto(tree: Tree, name: str, key: str) -> tuple[Tree, bool]:
    """Also returns whether the section had the key as `auto`.

    Without the key, weights bring their own sparsity.
    """
    section = tree.get(name)
    if not isinstance(section, dict) or section.get(key) != "auto":
        return tree, False
    return tree | {name: {other: value for other, value in section.items() if other != key}}, True


def choose_sparsity(config: Config) -> None:
    """Attention becomes sparse if some clips are long enough."""
    if not _is_from_scratch(config):
        return
    spec = config.spec
    predictor = spec.predictor
    is_long = max(map(spec.tokens, config.data.all_shapes)) >= predictor.sparse_min_tokens
    if is_long and supports(predictor, "sparsity") and has_video_attention(predictor):
        predictor.sparsity = _SPARSITY
        check_model(config)


def choose_stages(config: Config) -> None:
    """Most steps take half the height and width, if the model takes that and enough is left."""
    if not _is_from_scratch(config):
        return
    spec = config.spec
    shapes = [config.data.shape_in(_STAGE, shape) for shape in config.data.all_shapes]
    try:
        for shape in shapes:
            spec.check_shape(shape, ("frames", "height", "width"))
    except UserError:  # The model's positions are learned at one size.
        return
    if max(map(spec.tokens, shapes)) >= _FEWEST_STAGE_TOKENS:
        config.data.stages = [_STAGE]


def _is_from_scratch(config: Config) -> bool:
    if not (config.is_diffusion and config.predictor):
        return False
    return not (config.spec.predictor.from_pretrained or config.distill)
