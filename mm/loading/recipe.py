"""What loading a config asks of its recipe, and the importing of plug-ins."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from mm.common.errors import UserError
from mm.config.origins import flatten
from mm.config.registry import CONDITIONERS, OBJECTIVES, PREDICTORS, RECIPES, is_plugin
from mm.config.sources import Tree, merge
from mm.config.values import Section
from mm.loading.config import Config

MODEL_SECTIONS = (
    *("task", "from_pretrained", "ae", "text_encoder", "image_encoder", "predictor", "diffusion"),
    *("conditioner", "lora", "load_video_features", "load_text_features", "enable_encoder_dp"),
    *("encode_once", "audio_ae", "conditions"),
)


class Roles(NamedTuple):
    """A recipe's networks beside the predictor. With LoRA, they all share its frozen base.

    Attributes:
        frozen: Networks that keep the weights which the run starts from, without adapters.
        trained: Networks that start as the predictor does, and each have their own optimizer.
    """

    frozen: tuple[str, ...] = ()
    trained: tuple[str, ...] = ()


class Passes(NamedTuple):
    """How often a step runs a network on each of its micro-batches.

    Attributes:
        with_gradients: Forward passes that a backward pass follows.
        without_gradients: Forward passes alone, such as a teacher's.
    """

    with_gradients: float = 1
    without_gradients: float = 0

    def work(self, lora: bool, reached: float = 1.0) -> float:
        """The cost in forward passes. It is less with LoRA, whose base needs no gradients.

        `reached` is the share of the model that a backward pass goes through.
        """
        backward = reached if lora else 2 * reached
        return (1 + backward) * self.with_gradients + self.without_gradients


class RecipeSchema:
    """The defaults here suit a `TrainableModule`, whose constructor checks the options."""

    sections: ClassVar[tuple[str, ...]] = ("options",)  # of those that not every recipe reads
    Options: ClassVar[type[Section] | None] = None  # checks `options`, and has their defaults
    defaults: ClassVar[Mapping[str, Any]] = {}  # for keys that neither the user nor a preset set
    takes_pairs: ClassVar[bool] = False  # of a chosen clip and a rejected one
    needs_negative_prompt: ClassVar[bool] = False  # so that `mm encode` stores its states
    model_keys: ClassVar[tuple[str, ...]] = ()  # those of its own keys that name the model
    unused_hint: ClassVar[str] = ""  # ends the refusal of a section that it does not read
    # The default learning rates of a diffusion model that does not start from random weights.
    fine_tuning_lr: ClassVar[float] = 1e-5
    lora_lr: ClassVar[float] = 1e-4

    @classmethod
    def with_defaults(cls, tree: Tree) -> Tree:
        """Put the recipe's defaults beneath the user's keys. A stored config has them already."""
        return merge(merge({}, dict(cls.defaults)), tree) if cls.defaults else tree

    @classmethod
    def complete(cls, config: Config, read_published: bool) -> None:
        """The last step of loading: fill in what follows from the rest."""

    @classmethod
    def variant(cls, config: Config) -> "type[RecipeSchema]":
        """The class that trains this config, where one recipe has several."""
        return cls

    @classmethod
    def resume_identity(cls, config: Config) -> dict[str, object]:
        """What must not change when a run resumes, beyond what the keys' own rules say."""
        return {}

    @classmethod
    def parent_key(cls, config: Config) -> str:
        """The key that names the weights which a run starts from."""
        return "predictor.from_pretrained"

    @classmethod
    def roles(cls, config: Config) -> Roles:
        """The networks that it needs beside the predictor, which become `self.networks`."""
        return Roles()

    @classmethod
    def passes(cls, config: Config) -> Passes:
        """How often a step runs a network on each micro-batch."""
        return Passes()


def recipe_of(config: Config) -> type[RecipeSchema]:
    """For a config that the user gave, so that its recipe is imported."""
    kind = RECIPES.load(config.recipe)
    return kind.variant(config) if issubclass(kind, RecipeSchema) else RecipeSchema


class _StoredPlugin(RecipeSchema):
    """So that a run samples and exports without the code that trained it."""

    sections = (*MODEL_SECTIONS, "options")
    takes_pairs = True


def schema_of(tree: Tree, stored: bool) -> type[RecipeSchema]:
    if (name := tree.get("recipe", "sora")) in list(RECIPES):
        return RECIPES[name]
    if not (is_plugin(name) and (tree.get("from_pretrained") or tree.get("predictor"))):
        return RecipeSchema
    kind = _StoredPlugin if stored else RECIPES.load(name)
    return kind if issubclass(kind, RecipeSchema) else RecipeSchema


def refuse_unused(schema: type[RecipeSchema], config: Config, tree: Tree) -> None:
    """A section that this recipe would ignore is a mistake."""
    recipe = config.recipe
    used = {*schema.sections, "options"} if schema.Options else set(schema.sections)
    # A built-in recipe's own section has its name.
    for key in (*MODEL_SECTIONS, *RECIPES, "options"):
        if tree.get(key) and key not in used:
            hint = " The frozen autoencoder's section is ae." if key == "vae" else ""
            raise UserError(
                f"{key} has no effect with recipe={recipe}. Remove it.{hint}{schema.unused_hint}"
            )
    if config.data.pairs and not schema.takes_pairs:
        raise UserError(
            f"data.pairs: recipe={recipe} would train on the rejected clips too. Remove it. "
            "data.path_column=chosen reads the others alone."
        )
    if config.data.stages and "predictor" not in used:
        raise UserError(f"data.stages is for diffusion models, not recipe={recipe}. Remove it.")
    if config.preview and config.preview.prompts and "predictor" not in used:
        raise UserError(f"preview.prompts has no effect with recipe={recipe}.")


def import_parts(tree: Tree) -> None:
    """The plug-ins among the model's parts. `tree` must hold the user's own keys alone."""
    for registry in (PREDICTORS, OBJECTIVES, CONDITIONERS):
        for name in filter(is_plugin, flatten(tree).get(registry.key, ())):
            registry.load(name)
