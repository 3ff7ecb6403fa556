"""Writes docs/keys.md from the schema. Run it after changing a key: python ci/keys_reference.py"""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel

from mm.config.data import DataConfig
from mm.config.datasets import DatasetConfig
from mm.config.keys import Key, declared_keys, default_as_text, sections_in
from mm.loading.config import Config
from mm.loading.sections import KINDS

PAGE = Path(__file__).parent.parent / "docs/keys.md"
INTRODUCTION = """\
# Keys

<!-- Written by ci/keys_reference.py. Edit the keys' fields, and run it again. -->

Every config key. [Config](config.md) says how files, presets and overrides combine. A preset or
the weights may set another default than the one here. A key with no default is off, or is chosen
by `mm` as its row or its section's page says.

The last column says what happens when a run [resumes](training.md#resuming) with another value:

| Resume | Another value |
|---|---|
| fixed | Is refused |
| encoding | Is refused unless `data.on_change=continue`, since the samples would differ |
| tunable | Is used, and a warning lists it |
| free | Is used. Other weights or other clips are still refused |
| per job | Is used. These keys alone do not keep the run's value when they are left out |
"""
# The pages that explain each section. These sections come first, in this order.
EXPLAINED_IN = {
    "data": "[Data](data.md)",
    "train": "[Training](training.md), [Devices](devices.md), [Memory](memory.md) and "
    "[Doing less work](fast.md)",
    "lora": "[LoRA](lora.md)",
    "conditions": "[Conditions](conditions.md)",
    "parallel": "[Parallel layouts](parallel.md)",
    **dict.fromkeys(
        ("checkpoint", "ema", "validation", "preview", "logging"), "[Training](training.md)"
    ),
    "sampling": "[Memory](memory.md)",
    **dict.fromkeys(("distill", "dpo", "vae"), "[Recipes](recipes.md)"),
    "predictor": "[Models](models.md)",
    "diffusion": "[Sampling](sampling.md)",
}


def choices(annotation: Any) -> Iterator[str]:
    if get_origin(annotation) is Literal:
        yield from (f"`{value}`" for value in get_args(annotation))
    else:
        for argument in get_args(annotation):
            yield from choices(argument)


def meaning(schema: type[BaseModel], name: str, key: Key) -> str:
    listed = ", ".join(dict.fromkeys(choices(schema.model_fields[name].annotation)))
    return f"{key.description} Choices: {listed}." if listed else key.description


def default(schema: type[BaseModel], name: str) -> str:
    text = default_as_text(schema, name)
    return text and f"`{text}`"


def table(headings: list[str], rows: list[list[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in rows]
    return "\n".join([f"| {' | '.join(headings)} |", "|---" * len(headings) + "|", *lines, ""])


def section_table(schema: type[BaseModel], prefix: str, left_out: set[str]) -> str:
    rows = [
        [f"`{prefix}{name}`", default(schema, name), meaning(schema, name, key), key.resume.value]
        for name, key in declared_keys(schema).items()
        if name not in left_out
    ]
    return table(["Key", "Default", "Meaning", "Resume"], rows)


def part_table(section: str) -> str:
    """A row for each described key, with the kinds of part that have it."""
    registry = KINDS[section].registry
    defaults: dict[tuple[str, str, str], dict[str, str]] = defaultdict(dict)
    for model_id, schema in registry.items():
        for name, key in declared_keys(schema).items():
            if key.description:
                row = (name, meaning(schema, name, key), key.resume.value)
                defaults[row][model_id] = "" if name == "model_id" else default(schema, name)
    rows = []
    for (name, text, resume), by_model in defaults.items():
        values = set(by_model.values())
        models = ", ".join(f"`{model_id}`" for model_id in by_model)
        if name != "model_id" and len(by_model) == len(registry):
            models = "all"
        value = values.pop() if len(values) == 1 else "the model's"
        rows.append([f"`{section}.{name}`", models, value, text, resume])
    return table(["Key", "`model_id`", "Default", "Meaning", "Resume"], rows)


def section_text(name: str, key: Key, schema: type[BaseModel]) -> Iterator[str]:
    see = f"See {EXPLAINED_IN[name]}." if name in EXPLAINED_IN else ""
    yield f"## {name}\n"
    yield " ".join(filter(None, (key.description, see))) + "\n"
    if name not in KINDS:
        yield section_table(schema, f"{name}.", set())
    elif KINDS[name].registry:
        yield part_table(name)
        yield "Its other keys are those of its published config, and are fixed.\n"
    if name == "conditions":
        yield "`conditions.NAME` is the share of samples given a plug-in's kind, by default 1.\n"
    if schema is DataConfig:
        shared = declared_keys(DatasetConfig).keys() & declared_keys(DataConfig).keys()
        listed = ", ".join(f"`{item}`" for item in sorted(shared))
        yield f"An item of a list in `data.path` may have its own {listed}, and also:\n"
        yield section_table(DatasetConfig, "data.path.N.", shared)


def reference() -> str:
    sections = {
        name: section
        for name, field in Config.model_fields.items()
        for section in sections_in(field.annotation)
    }
    blocks = [INTRODUCTION, "## Top level\n", section_table(Config, "", set(sections))]
    for name in dict.fromkeys([*EXPLAINED_IN, *sections]):
        blocks += section_text(name, declared_keys(Config)[name], sections[name])
    return "\n".join(blocks)


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
