"""Checks a tree against a schema, and words each failure for the person who wrote it."""

import inspect
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from pydantic import BaseModel, ValidationError, create_model

from mm.common.errors import UnknownSetting, UserError
from mm.config.keys import dotted_keys
from mm.config.schema import RawConfig
from mm.config.values import Section

Schema = TypeVar("Schema", bound=BaseModel)

_DATASET = "data.path."
# What other trainers call our keys.
_SYNONYMS = {
    "learning_rate": "train.lr",
    "batch_size": "train.global_batch_size",
    "gradient_accumulation_steps": "train.global_batch_size",
    "max_steps": "train.steps",
    "max_train_steps": "train.steps",
    "train_iters": "train.steps",
    "num_epochs": "train.epochs",
    "max_train_epochs": "train.epochs",
    "trigger_word": "data.trigger",
    "num_frames": "data.frames",
    "num_repeats": "data.path.repeats",
    "dataset_repeats": "data.path.repeats",
    "num_workers": "data.workers",
    "gradient_checkpointing": "train.recompute",
    "mixed_precision": "train.precision",
    "transformer": "predictor",
    "model": "from_pretrained",
}


def validate(
    schema: type[Schema], tree: Any, prefix: str = "", other_keys: Sequence[str] = ()
) -> Schema:
    """`prefix` is the tree's place in the config; `other_keys` widen the suggestions."""
    try:
        return schema.model_validate(tree)
    except ValidationError as failure:
        known = [
            *dotted_keys(schema, prefix and prefix + "."),
            *dotted_keys(RawConfig),
            *other_keys,
        ]
        errors = failure.errors()[:8]
        message = "\n".join(_explain(error, prefix, known) for error in errors)
        unknown = [
            _key_of(error, prefix)
            for error in errors
            if error["type"] in ("extra_forbidden", "literal_error")
        ]
        raise (UnknownSetting(message, unknown) if unknown else UserError(message)) from None


def validate_arguments(kind: type, values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Check and convert values by the annotations of a class's constructor."""
    constructor = inspect.unwrap(vars(kind).get("__init__", kind.__init__))  # type: ignore[misc]
    fields = {}
    hints = get_type_hints(constructor)
    for name, parameter in list(inspect.signature(constructor).parameters.items())[1:]:
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            default = ... if parameter.default is parameter.empty else parameter.default
            guess = type(default) if isinstance(default, int | float) else Any
            hint = hints.get(name, guess)
            if get_origin(hint) is tuple and len(get_args(hint)) == 1:  # often meant as any length
                hint = tuple[get_args(hint)[0], ...]  # type: ignore[misc]
            fields[name] = (hint, default)
    schema = create_model(kind.__name__, __base__=Section, **fields)  # type: ignore[call-overload]
    checked = validate(schema, values, prefix)
    return {name: getattr(checked, name) for name in values}


def _key_of(error: Mapping[str, Any], prefix: str) -> str:
    pieces = [str(piece) for piece in (prefix, *error["loc"])]
    return ".".join(piece for piece in pieces if piece and not piece.startswith("<"))


def _explain(error: Mapping[str, Any], prefix: str, known: list[str]) -> str:
    key = _key_of(error, prefix)
    value = error["input"]
    if error["type"] == "extra_forbidden":
        return f"Unknown key {key}.{_suggest(key, value, known)}"
    if error["type"] == "missing":
        return f"{key} is missing."
    if error["type"] == "model_type":
        inside = [name for name in dict.fromkeys(known) if name.rpartition(".")[0] == key]
        return f"{key} is a section, not a value. Set one of its keys: {', '.join(inside)}."
    message = error["msg"].removeprefix("Value error, ").replace("Input should", "should")
    if isinstance(value, dict) and error["type"] == "value_error":
        return f"{message}."  # a rule about a whole section names its own keys
    return f"{key}={str(value)[:60]}: {message}."


def _suggest(key: str, value: Any, known: list[str]) -> str:
    number = next(filter(str.isdecimal, key.split(".")), "0")
    key = ".".join(piece for piece in key.split(".") if not piece.isdecimal())
    section, _, name = key.rpartition(".")
    name = name.lower().replace("-", "_")
    known = [other for other in dict.fromkeys(known) if other != key]
    siblings = {k.rpartition(".")[2]: k for k in known if k.rpartition(".")[0] == section}
    # The keys of a validation's datasets are those of the data's, which are the likelier ones.
    known = [other for other in known if not other.startswith("validation.path.")]
    known.sort(key=lambda other: other.startswith(_DATASET))
    anywhere = {other.rpartition(".")[2]: other for other in reversed(known)}
    inner = next(iter(value)) if isinstance(value, dict) and value else None
    guesses = (
        [siblings[name]] if name in siblings else [],
        [other for other in known if other.rpartition(".")[2] == name],
        [_SYNONYMS[name]] if name in _SYNONYMS else [],
        [siblings[close] for close in get_close_matches(name, siblings, 1, 0.7)],
        [other for other in known if other.rpartition(".")[2] == inner],
        [anywhere[close] for close in get_close_matches(name, anywhere, 1, 0.7)],
    )
    if guess := next((guess for guess in guesses if guess), None):
        # A dataset's own key is offered only where no section has one of that name.
        if plain := [other for other in guess if not other.startswith(_DATASET)]:
            return f" Did you mean {' or '.join(plain[:3])}?"
        name = guess[0].removeprefix(_DATASET)
        return f" Did you mean {_DATASET}{number}.{name}? Each dataset has its {_DATASET}N.{name}."
    return f" The keys here are {', '.join(siblings)}."
