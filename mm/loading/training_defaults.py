"""The training settings whose defaults depend on what trains: all weights, or a LoRA."""

from mm.common.errors import UserError
from mm.config.origins import flatten
from mm.loading.config import Config
from mm.loading.recipe import recipe_of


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
