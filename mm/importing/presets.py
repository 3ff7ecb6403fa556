"""Which of several presets a predictor's file belongs to."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from mm.common.errors import UserError
from mm.config.registry import PREDICTORS
from mm.config.sources import Tree, combine, presets
from mm.weights.stored import open_stored


def preset_tree(preset: str) -> Tree:
    return combine([presets()[preset]])


def has_section(preset: str, section: str) -> bool:
    return section in preset_tree(preset)


def closest_preset(names: Sequence[str], path: Path | None) -> tuple[str, dict[str, Any]]:
    """The first that the file's shapes contradict least, and the keys that make it fit them.

    A file that cannot be read leaves the choice to the order. Loading the config says why.
    """
    if not path:
        return names[0], {}
    sections = {name: preset_tree(name)["predictor"] for name in names}
    keys = {key for section in sections.values() for key in section}
    contradictions = {}
    for name, section in sections.items():
        with suppress(UserError):
            contradictions[name] = _contradictions(section, keys, path)
    if not contradictions:
        return names[0], {}
    best = min(contradictions, key=lambda name: len(contradictions[name]))
    stated = {key: value for key, value in contradictions[best].items() if key in sections[best]}
    return best, {f"predictor.{key}": value for key, value in stated.items()}


def _contradictions(section: Tree, keys: set[str], path: Path) -> dict[str, Any]:
    schema = PREDICTORS[section["model_id"]]
    if not (schema.file_spec and (probe := schema.file_spec.probe(open_stored([path])))):
        return {}
    fields = schema.model_fields
    known = {key: fields[key].get_default(call_default_factory=True) for key in keys} | section
    shown = schema.file_spec.read_settings(probe, known)
    return {
        key: _plain(shown[key])
        for key in sorted(keys & shown.keys())
        if _plain(shown[key]) != _plain(known[key])
    }


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value
