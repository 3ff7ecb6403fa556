"""`preserve`: which jobs hold a LoRA to its base, in which steps, and on which captions."""

import logging

from mm.common.errors import UserError
from mm.common.triggers import has_trigger_word, with_class_word
from mm.loading.config import Config
from mm.loading.recipe import Passes, recipe_of

log = logging.getLogger(__name__)


def complete_preserve(config: Config) -> None:
    """A run stores the weight as a number, and so keeps it whatever the default becomes."""
    preserve = config.preserve
    if preserve.weight is None:
        preserve.weight = 1.0 if preserve.class_word else 0.0


def check_preserve(config: Config) -> None:
    preserve = config.preserve
    if not preserve.weight:
        if preserve.class_word and "preserve.weight" not in config.stated_keys():
            log.warning("This run keeps its preserve.weight=0, so preserve.class_word is not used.")
        return
    if "preserve" not in recipe_of(config).sections or config.data.pairs:
        what = f"recipe={config.recipe}{' on pairs' if config.data.pairs else ''}"
        raise UserError(f"preserve.weight does not work with {what}. Set preserve.weight=0.")
    if not config.lora:
        raise UserError(
            "preserve.weight holds a LoRA to its frozen base, and here all weights train. Set "
            "lora.rank, or preserve.weight=0."
        )
    if not preserve.class_word:
        return
    if not (triggers := triggers_of(config)):
        raise UserError(
            "preserve.class_word takes the trigger's place in a caption, and the data has no "
            "trigger. Set data.trigger, or remove preserve.class_word."
        )
    for trigger in triggers:
        if has_trigger_word(preserve.class_word.casefold(), trigger.casefold()):
            raise UserError(
                f"preserve.class_word has the trigger {trigger}, so the LoRA would be kept from "
                "learning it. Give the subject's kind, such as dog, or remove the key."
            )


def triggers_of(config: Config) -> list[str]:
    datasets = config.data.datasets or [config.data]
    words = ((dataset.trigger or "").strip() for dataset in datasets)
    return list(dict.fromkeys(word for word in words if word.strip(" ,")))


class ClassCaptions:
    """Gives a caption with the class word in the place of every dataset's trigger."""

    def __init__(self, config: Config) -> None:
        self.triggers = triggers_of(config)
        self.word = (config.preserve.class_word or "").strip()

    def __call__(self, caption: str) -> str | None:
        """None if it has no trigger."""
        return with_class_word(caption, self.triggers, self.word)


def is_held(config: Config, step: int) -> bool:
    """Whether a step also holds the model to its base. Each expert counts its own steps.

    The first such step is the second, since a new adapter changes nothing in its first.
    """
    if not config.preserve.weight:
        return False
    experts = sum(1 for expert in config.spec.predictor.experts() if expert.chosen)
    turn = (step - 1) // experts + 1
    return (turn - 2) % config.preserve.every == 0


def step_passes(config: Config, step: int | None = None) -> Passes:
    """The recipe's passes with those of `preserve`: in one step, or else in the mean of all."""
    trained, plain = recipe_of(config).passes(config)
    held = 0.0
    if step is None and config.preserve.weight:
        held = 1 / config.preserve.every
    elif step is not None and is_held(config, step):
        held = 1.0
    return Passes(trained + held, plain + held)
