"""The checks of a config's keys, and of whether its parts fit together."""

from mm.common.errors import UserError
from mm.config.sources import Tree
from mm.config.validation import validate
from mm.loading.config import Config
from mm.loading.data_defaults import shape_keys
from mm.loading.recipe import RecipeSchema, refuse_unused
from mm.loading.sections import KINDS, PART_KEYS


def check_top_level(tree: Tree, recipe: type[RecipeSchema]) -> Config:
    """A config with every section but the model's parts, whose classes are not known yet."""
    sections = {key: value for key, value in tree.items() if key not in KINDS}
    config = validate(Config, sections, other_keys=PART_KEYS)
    refuse_unused(recipe, config, tree)
    if recipe.Options:
        config.options = validate(recipe.Options, config.options, "options").model_dump(mode="json")
    return config


def check_parts_fit(config: Config) -> None:
    """Check the encoders against the predictor, and the clips' shapes against both."""
    spec = config.spec
    spec.predictor.check_encoders(spec.ae, spec.text_encoders)
    if spec.image_encoder and spec.image_encoder.width not in (None, spec.predictor.image_width):
        raise UserError(
            f"image_encoder gives states {spec.image_encoder.width} wide, but the predictor takes "
            f"{spec.predictor.image_width}."
        )
    config.data.set_multiples(spec.multiples, spec.ae.groups[0].frames)
    for shape in config.data.shapes:
        spec.check_shape(shape, shape_keys(config, shape))
