"""From what the user wrote to a complete, checked config. No weights are read here.

`load_config` and `resolve` list the steps in their order. Each step is a function of a neighbouring
module, and none of them calls back into this one.
"""

from pathlib import Path

from mm.common.errors import UserError
from mm.common.runs import is_run
from mm.config.origins import flatten
from mm.config.sources import ConfigSource, Tree, merge_sources
from mm.loading import defaults, parent
from mm.loading.auto import choose_sparsity, choose_stages, without_auto
from mm.loading.checks import check_parts_fit, check_stages, check_top_level
from mm.loading.config import Config
from mm.loading.data_defaults import complete_buckets, complete_data
from mm.loading.exported import apply_exported
from mm.loading.own_encoders import check_own_encoders
from mm.loading.preserve import complete_preserve
from mm.loading.published import PublishedConfigs
from mm.loading.recipe import import_parts, schema_of
from mm.loading.rounded_sizes import round_sizes
from mm.loading.sampling import complete_sampling
from mm.loading.sections import PartReader
from mm.loading.single_files import check_files
from mm.weights.location import Location


def load_config(*sources: ConfigSource) -> Config:
    """Merge the sources into one complete, checked config. No weights are downloaded or loaded.

    Args:
        *sources: Names of presets, paths of JSON or YAML files, mappings, loaded configs,
            `dotted.key=value` overrides, and lists of these. The overrides apply last, in their
            order. The others merge left to right.

    Returns:
        The config, in which each key is an attribute, such as `config.train.lr`. What the sources
        leave out comes from the config files of `from_pretrained`, or from the family's defaults.
        Settings that depend on the device stay None until a job starts.

    Raises:
        UserError: If a key is unknown or the result could not train. The message names the key.
    """
    tree, stated = merge_sources(sources)
    import_parts(tree)
    config = resolve(tree, stated)
    if config.data.stages:
        check_stages(config)
    defaults.complete_training(config, stated)
    complete_preserve(config)
    complete_sampling(config, stated)
    # A run that is under way may have best checkpoints to keep from when it did validate.
    if config.checkpoint.keep_best and not (
        config.validation or is_run(Path(config.train.output_dir))
    ):
        raise UserError(
            "checkpoint.keep_best needs validation.path, which may be a prepared data.path."
        )
    config.record_stated(stated)
    return config


def resolve(tree: Tree, stated: frozenset[str] | None = None) -> Config:
    """Complete a merged tree. `stated` are the user's keys, if others came from a preset."""
    stated = frozenset(flatten(tree)) if stated is None else stated
    recipe = schema_of(tree, stored=False)
    tree, auto_sparsity = without_auto(tree, "predictor", "sparsity")
    tree, auto_stages = without_auto(tree, "data", "stages")
    tree = parent.inherit(recipe.with_defaults(tree), stated)
    tree = defaults.without_nulls(tree)
    config = check_top_level(tree, recipe)
    if "predictor" in recipe.sections:
        _resolve_model(config, tree, stated)
    recipe.complete(config, read_published=True)
    if auto_sparsity:
        choose_sparsity(config)
    if auto_stages:
        choose_stages(config)
    return config


def _resolve_model(config: Config, tree: Tree, stated: frozenset[str]) -> None:
    # Read each part: the family's defaults, then its published config, then the user's keys.
    pipeline = None
    if config.from_pretrained:
        pipeline = Location.parse(config.from_pretrained, "from_pretrained")
        config.from_pretrained = pipeline.root
    files = PublishedConfigs(pipeline, stated)
    files.check_index()
    predictor = PartReader(files, read_published=True).read_all(config, tree)
    if predictor:
        apply_exported(config, files)
    files.warn_of_unread()
    complete_data(config, predictor)
    if predictor:
        round_sizes(config)
        # Check the parts against each other, and against the weights that they name.
        check_parts_fit(config)
        parent.check_architecture(predictor)
        check_own_encoders(config, tree, files)
        defaults.choose_expert(config.spec, stated)
        check_files(config, predictor, stated)
        # Fill in what follows from the whole model.
        defaults.complete_model(config)
        defaults.complete_lora_from_start(config)
    complete_buckets(config, stated)
