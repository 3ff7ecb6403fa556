"""A key's field holds its description, and says whether it may change when a run resumes.

    lr: Amount = tunable(1e-4, "The learning rate.")

A plain pydantic field is `fixed`. A subclass that declares a key again, only to give it another
default or type, keeps its base's description and rule.
"""

import json
from collections.abc import Iterator
from enum import StrEnum
from functools import cache
from typing import Any, NamedTuple, TypeVar, get_args

from pydantic import BaseModel, Field

Value = TypeVar("Value")


class Resume(StrEnum):
    """What happens when a resumed run is given another value for a key."""

    FIXED = "fixed"
    ENCODING = "encoding"
    TUNABLE = "tunable"
    FREE = "free"
    PER_JOB = "per job"


class Key(NamedTuple):
    description: str = ""
    resume: Resume = Resume.FIXED
    # A part's keys are read from its weights and presets again on a resume, unless they are pinned.
    pinned: bool = False
    by_device: bool = False  # each job's device chooses it again, unless the user ever stated it


def fixed(default: Value, description: str = "", *, pinned: bool = False) -> Value:
    """Declare a key that defines the run, so that a resume with another value is refused.

    In a model's part, `pinned` marks a key that the weights do not determine. A resumed run keeps
    its value even if a preset or the family's default has changed since.
    """
    return _field(default, Key(description, Resume.FIXED, pinned))


def encoding(default: Value, description: str = "") -> Value:
    """Declare a key with which an encoder gives other features.

    A resume with another value needs `data.on_change=continue`.
    """
    return _field(default, Key(description, Resume.ENCODING, pinned=True))


def tunable(default: Value, description: str = "", *, by_device: bool = False) -> Value:
    """Declare a key that affects learning. A resume may change it, and logs the change."""
    return _field(default, Key(description, Resume.TUNABLE, pinned=True, by_device=by_device))


def free(default: Value, description: str = "", *, pinned: bool = False) -> Value:
    """Declare a key that does not affect learning. A resume may change it without a word."""
    return _field(default, Key(description, Resume.FREE, pinned))


def per_job(default: Value, description: str = "") -> Value:
    """Declare a key that describes one job or machine. A resume does not keep the run's value."""
    return _field(default, Key(description, Resume.PER_JOB))


def _field(default: Any, key: Key) -> Any:
    rule = {"resume": key.resume.value, "pinned": key.pinned, "by_device": key.by_device}
    return Field(default, description=key.description or None, json_schema_extra=dict(rule))


@cache
def declared_keys(schema: type[BaseModel]) -> dict[str, Key]:
    """Each key of a section by name, with what it inherits from the section's bases."""
    keys = dict.fromkeys(schema.model_fields, Key())
    for base in reversed(schema.__mro__):
        fields = base.model_fields if issubclass(base, BaseModel) else {}
        for name in fields.keys() & keys.keys():
            description = fields[name].description or keys[name].description
            rule: Any = fields[name].json_schema_extra
            if isinstance(rule, dict) and "resume" in rule:
                keys[name] = Key("", Resume(rule["resume"]), rule["pinned"], rule["by_device"])
            keys[name] = keys[name]._replace(description=description)
    return keys


def default_as_text(schema: type[BaseModel], name: str) -> str:
    """A key's default as an override would give it, or nothing if it has none."""
    field = schema.model_fields[name]
    value = None if field.is_required() else field.get_default(call_default_factory=True)
    if value in (None, [], {}, ()):
        return ""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def names_with(schema: type[BaseModel], *rules: Resume) -> set[str]:
    """The names of the section's keys that have one of these rules."""
    return {name for name, key in declared_keys(schema).items() if key.resume in rules}


def dotted_keys(schema: type[BaseModel], prefix: str = "") -> dict[str, Key]:
    """Every key under a schema, by its dotted name. A section comes before its own keys."""
    found = {}
    for name, key in declared_keys(schema).items():
        found[prefix + name] = key
        for section in sections_in(schema.model_fields[name].annotation):
            found |= dotted_keys(section, f"{prefix}{name}.")
    return found


def sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    """The sections that a field of this type may hold."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from sections_in(argument)
