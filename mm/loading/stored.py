"""A config that a run stored. It is complete, so nothing is looked up on disk or on the hub."""

from pathlib import Path

from mm.common.migrations import reading_config_of, with_implied_settings
from mm.config.sources import Tree
from mm.loading import defaults
from mm.loading.auto import choose_sparsity, without_auto
from mm.loading.checks import check_parts_fit, check_top_level
from mm.loading.config import Config
from mm.loading.data_defaults import complete_data
from mm.loading.published import PublishedConfigs
from mm.loading.recipe import schema_of
from mm.loading.sections import PartReader


def config_of(checkpoint: Path, tree: Tree) -> Config:
    """Load a checkpoint's own config. A key that is unknown then means a newer release."""
    with reading_config_of(checkpoint):
        return load_stored(tree)


def config_as_trained(checkpoint: Path, tree: Tree) -> Config:
    """The same, but it also reads the data exactly as the run's own release did."""
    return config_of(checkpoint, with_implied_settings(tree))


def load_stored(tree: Tree) -> Config:
    """The steps of `resolve` that read no files. The tree may hold the user's overrides too."""
    recipe = schema_of(tree, stored=True)
    tree, auto_sparsity = without_auto(tree, "predictor", "sparsity")
    tree = defaults.without_nulls(tree)
    config = check_top_level(tree, recipe)
    if "predictor" in recipe.sections:
        reader = PartReader(PublishedConfigs(None, frozenset()), read_published=False)
        predictor = reader.read_all(config, tree)
        complete_data(config, predictor)
        if predictor:
            check_parts_fit(config)
            defaults.complete_model(config)
            defaults.complete_lora(config)
    recipe.complete(config, read_published=False)
    if auto_sparsity:
        choose_sparsity(config)
    return config
