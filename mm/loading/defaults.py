"""The settings whose defaults follow from the model, and from what trains: all of it, or a LoRA."""

import logging
from pathlib import Path

from mm.common.errors import UserError, some
from mm.common.runs import is_checkpoint, names_checkpoint, split_ema
from mm.config.origins import flatten
from mm.config.schema import OPTIONAL_KEYS, LoraConfig
from mm.config.sources import Tree
from mm.families.base import Expert
from mm.families.spec import ModelSpec
from mm.loading.conditions import complete_conditions
from mm.loading.config import Config
from mm.loading.lora import locate, start
from mm.loading.recipe import recipe_of
from mm.loading.skipping import check_model
from mm.nn.lora import block_of, chosen_blocks, dropout_layers, targets
from mm.nn.model import Model

log = logging.getLogger(__name__)

_ROUNDING = 0.00501  # of a noise level that is written with two decimals


def without_nulls(tree: Tree, prefix: str = "") -> Tree:
    """For the keys in `OPTIONAL_KEYS`, null means the same as leaving them out."""
    return {
        key: without_nulls(value, f"{key}.") if isinstance(value, dict) and not prefix else value
        for key, value in tree.items()
        if value is not None or f"{prefix}{key}" not in OPTIONAL_KEYS
    }


def choose_expert(spec: ModelSpec, stated: frozenset[str]) -> None:
    """A noise range that lies within one expert's, up to rounding, means that expert."""
    experts = spec.predictor.experts()
    low, high = spec.diffusion.noise_range

    def share(expert: Expert) -> float:
        return min(high, expert.noise[1]) - max(low, expert.noise[0])

    main, rest = max(experts, key=share), min(experts, key=share)
    if main is rest or share(rest) > _ROUNDING or share(main) <= 0:
        return
    asked = f"diffusion.noise_range=[{low:.4g}, {high:.4g}] is the {main.name}-noise expert's"
    if not main.chosen:
        raise UserError(f"{asked}, but predictor.expert={rest.name}. Remove one of the two.")
    if rest.chosen and not ("predictor.expert" in stated and share(rest) > 0):
        setattr(spec.predictor, "expert", main.name)  # noqa: B010 (only such models have the key)
        log.info("%s, so only that one trains.", asked)


def complete_model(config: Config) -> None:
    """Settle the conditions and the decoding, and refuse what the model cannot do."""
    complete_conditions(config)
    check_model(config)
    spec = config.spec
    for expert in spec.predictor.experts():
        low, high = spec.diffusion.within(expert.noise)
        if expert.chosen and low >= high:
            raise UserError(
                "diffusion.noise_range leaves an expert no noise. Set predictor.expert."
            )
    if spec.ae.decodes_in_tiles and config.given("ae.tiling") is not False:
        config.sampling.tiled_decoding = config.sampling.tiled_decoding is not False


def complete_lora(config: Config) -> None:
    """Fill in the rank and alpha, and refuse targets that name no layer."""
    if lora := config.lora:
        _complete_size(lora)
        _check_layers(config.spec.predictor.build(), lora)


def _check_layers(model: Model, lora: LoraConfig) -> None:
    if not dropout_layers(model, lora) and lora.dropout:
        raise UserError(
            "lora.dropout is for the layers in the blocks, and lora.target_modules names none of "
            "those. Remove it."
        )


def _complete_size(lora: LoraConfig) -> None:
    if lora.type != "lokr":
        if lora.lokr_factor:
            raise UserError(f"lora.lokr_factor is for lora.type=lokr, and this is a {lora.type}.")
        lora.rank, lora.alpha = lora.sizes
        return
    if lora.rank or lora.alpha:
        log.warning(
            "A LoKr trains two whole factors, so lora.rank and lora.alpha have no effect. "
            "lora.lokr_factor sets its size."
        )
    lora.rank = lora.alpha = None


def complete_lora_from_start(config: Config) -> None:
    """The same, with the type, size and targets of `lora.from_pretrained` as the defaults."""
    lora, predictor = config.lora, config.spec.predictor
    name, expert = locate.split_expert((lora and lora.from_pretrained) or "")
    # A run under way does without the checkpoint that it started from.
    gone = names_checkpoint(name) and not is_checkpoint(split_ema(name)[0])
    if not (lora and lora.from_pretrained) or gone:
        complete_lora(config)
        return
    if (local := Path(name).expanduser()).exists():
        lora.from_pretrained = f"{local.absolute()}{expert and '@'}{expert}"
    adapters = start.adapters(lora.from_pretrained, predictor, log.warning).values()
    needed = {layer for adapter in adapters for layer in adapter}
    layers = predictor.build()
    if lora.blocks is not None:
        _check_blocks_cover(layers, lora, needed)
    if lora.target_modules is None and needed != set(targets(layers, None, lora.blocks)):
        # With `blocks`, all of those get the kinds of layer that the start adapts.
        kinds = {_within_block(layers, name) for name in needed} if lora.blocks else needed
        lora.target_modules = sorted(kinds)
    start.complete_type(lora, list(adapters), predictor, bool(config.given("lora.type")))
    _complete_size(lora)
    if left_out := sorted(needed - set(targets(layers, lora.target_modules, lora.blocks))):
        raise UserError(
            f"lora.target_modules leaves out {some(left_out, 3)} of {lora.from_pretrained}."
        )
    _check_layers(layers, lora)


def _within_block(model: Model, layer: str) -> str:
    block = block_of(model, layer)
    return layer.removeprefix(f"{block}.") if block else layer


def _check_blocks_cover(model: Model, lora: LoraConfig, needed: set[str]) -> None:
    assert lora.blocks is not None
    chosen = chosen_blocks(model, lora.blocks)
    homes = {name: block_of(model, name) for name in sorted(needed)}
    if left_out := [name for name, block in homes.items() if block and block not in chosen]:
        raise UserError(
            f"lora.blocks={lora.blocks} leaves out {some(left_out, 3)} of {lora.from_pretrained}, "
            "whose changes would be lost. Widen it, or give that adapter to both "
            "lora.training_adapters and sampling.loras instead, which keeps it frozen."
        )


def complete_training(config: Config, stated: frozenset[str]) -> None:
    if not (config.is_diffusion and config.predictor):
        return
    recipe, train = recipe_of(config), config.train
    if "train.lr" not in stated and "train.lr" not in flatten(recipe.defaults):
        # A preset's rate is for training all weights.
        preset_rate = config.given("train.lr")
        if config.lora:
            train.lr = max(preset_rate or 0, recipe.lora_lr)
        elif preset_rate is None and (config.spec.predictor.from_pretrained or config.distill):
            train.lr = recipe.fine_tuning_lr
        if train.min_lr > train.lr:
            raise UserError(f"train.min_lr={train.min_lr} is above train.lr={train.lr}.")
    # Adapters are small, and a LoRA's best checkpoint is often an early one.
    if config.lora and config.given("checkpoint.keep") is None:
        config.checkpoint.keep = 0
