"""The checks of a config's keys, and of whether its parts fit together."""

from mm.common.errors import UserError
from mm.config.sources import Tree
from mm.config.validation import validate
from mm.loading.config import Config
from mm.loading.data_defaults import named_shapes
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
    for shape, keys in named_shapes(config):
        spec.check_shape(shape, keys)


def check_stages(config: Config) -> None:
    """Each stage must be a size that the model takes, and no larger than the run's own."""
    data = config.data
    largest = [max(values) for values in zip(*data.all_shapes, strict=True)]
    for index, stage in enumerate(data.stages):
        names = [f"data.stages.{index}.{name}" for name in ("frames", "height", "width")]
        given = stage.frames, stage.height, stage.width
        for name, value, most in zip(names, given, largest, strict=True):
            if value and value > most:
                raise UserError(
                    f"{name}={value} is above the run's own {most}. Stages are the smaller sizes "
                    "that come first, so give the largest size in data itself."
                )
        if stage.frames == 1 < largest[0] and data.skip_stills:
            raise UserError(
                f"{names[0]}=1 would train on stills, which data.skip_stills leaves out: a model "
                f"that is given the first frame learns nothing from one. Use {data.shortest_clip}."
            )
        if not config.predictor:
            continue
        for shape in data.all_shapes:
            config.spec.check_shape(data.shape_in(stage, shape), names)
