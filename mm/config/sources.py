"""Files, presets and `key=value` overrides, merged into one untyped tree."""

import copy
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mm.common.errors import UserError, did_you_mean
from mm.common.files import MIB
from mm.common.migrations import without_retired_keys
from mm.common.paths import user_path
from mm.common.runs import names_checkpoint, names_run
from mm.common.text import read_text
from mm.config import mindspeed
from mm.config.foreign import refuse_foreign
from mm.config.moved import in_its_folder
from mm.config.origins import flatten
from mm.config.parsing import MAX_DEPTH, parse_json, parse_yaml
from mm.config.registry import OBJECTIVES, is_plugin
from mm.config.schema import RawConfig

MAX_BYTES = MIB
Tree = dict[str, Any]
Source = str | os.PathLike[str] | Mapping[str, Any]
ConfigSource = Source | RawConfig | Sequence[Source]

_OVERRIDE = re.compile(r"([\w.\-]+)=(.*)", re.DOTALL)


def presets() -> dict[str, Path]:
    package = Path(__file__).parent.parent
    installed, checkout = package / "model_configs", package.parent / "model_configs"
    folder = installed if installed.is_dir() else checkout
    return {path.stem: path for path in sorted(folder.glob("*.json"))}


def find_preset(name: str) -> Path | None:
    return presets().get(name.lower().removesuffix(".json"))


class Merged(NamedTuple):
    tree: Tree
    stated: frozenset[str]  # the dotted keys that the user set, and not a preset


def is_override(text: str) -> bool:
    return bool(_OVERRIDE.fullmatch(text))


def merge_sources(sources: Iterable[ConfigSource]) -> Merged:
    """Files, presets, mappings and configs merge left to right; then overrides apply in order."""
    layers: list[Merged] = []
    overrides: list[Tree] = []
    for source in _unpacked(sources):
        if isinstance(source, RawConfig):
            layers.append(Merged(source.as_tree(), source.stated_keys()))
        elif isinstance(source, Mapping):
            layers.append(_stated(copy.deepcopy(dict(source))))
        elif isinstance(source, str) and (match := _OVERRIDE.fullmatch(source)):
            overrides.append({match[1]: _value(*match.groups())})
        else:
            path = _find(os.fspath(source))
            is_preset = path.resolve() in map(Path.resolve, presets().values())
            layers += [Merged(_read(path), frozenset())] if is_preset else _file_layers(path)
    tree = Tree()
    stated = frozenset[str]()
    for layer in (*layers, *map(_stated, overrides)):
        tree = _layer(tree, layer.tree)
        stated = stated.difference(flatten(layer.tree)) | layer.stated
    # Epochs take the place of steps, but a file's must not undo the steps that were just typed.
    typed = {key for override in overrides for key in override}
    if "train.steps" in typed and "train.epochs" in stated - typed:
        tree = merge(tree, {"train.epochs": None})
        stated -= {"train.epochs"}
    return _with_arrived_files(Merged(without_retired_keys(tree), stated))


def _file_layers(path: Path) -> list[Merged]:
    """A file may name a preset, which then comes just before it."""
    tree = _read(path)
    if (name := tree.pop("preset", None)) is None:
        return [_stated(tree)]
    if not (preset := find_preset(str(name))):
        hint = did_you_mean(str(name), presets())
        raise UserError(f"{path}: there is no preset {str(name)[:60]}.{hint}")
    return [Merged(_read(preset), frozenset()), _stated(tree)]


def _with_arrived_files(merged: Merged) -> Merged:
    """An item of `missing_files` applies once its file exists, unless its key is set otherwise."""
    tree, stated = merged
    if not isinstance(items := tree.get("missing_files"), list):
        return merged
    remaining = []
    for item in items:
        if not (match := _OVERRIDE.fullmatch(str(item))):
            raise UserError(f"missing_files: {str(item)[:60]} should be KEY=PATH.")
        key, path = match.groups()
        if _is_set(tree, key):
            continue
        if os.path.isfile(path):  # noqa: PTH113
            tree = merge(tree, {key: path})
            stated |= _stated({key: path}).stated
        else:
            remaining.append(item)
    return Merged(tree | {"missing_files": remaining}, stated)


def _is_set(tree: Any, key: str) -> bool:
    for name in key.split("."):
        if isinstance(tree, list):
            tree = {str(index): item for index, item in enumerate(tree)}
        if not (isinstance(tree, dict) and name in tree):
            return False
        tree = tree[name]
    return True


def _unpacked(sources: Iterable[ConfigSource]) -> Iterator[Source | RawConfig]:
    for source in sources:
        if isinstance(source, Sequence) and not isinstance(source, str):
            yield from source
        else:
            yield source


def combine(sources: Iterable[Source]) -> Tree:
    return merge_sources(sources).tree


def _stated(tree: Tree) -> Merged:
    return Merged(tree, frozenset(flatten(tree)))


def _layer(tree: Tree, update: Tree) -> Tree:
    """Merge one source. Parts that came from the pipeline follow it when it is replaced, and one
    parent run replaces another."""
    pipeline = tree.get("from_pretrained")
    if pipeline and update.get("from_pretrained", pipeline) not in (pipeline, None):
        for section in tree.values():
            for part in section if isinstance(section, list) else [section]:
                if isinstance(part, dict) and part.get("from_pretrained") == pipeline:
                    del part["from_pretrained"]
    predictor = tree.get("predictor")
    parent = predictor.get("from_pretrained") if isinstance(predictor, dict) else None
    if names_checkpoint(parent) and names_run(update.get("from_pretrained")):
        del tree["predictor"]["from_pretrained"]
    return merge(tree, update)


def merge(base: Any, update: Any) -> Any:
    """Sections merge key by key, and anything else is replaced. Dotted keys reach inside."""
    if not isinstance(update, dict):
        return update
    if isinstance(base, list) and update:
        return _merge_items(base, update)
    merged = dict(base) if isinstance(base, dict) else {}
    old, new = merged.get("model_id"), update.get("model_id", merged.get("model_id"))
    # A plug-in objective usually extends the preset's, and should train on the same noise levels.
    if old not in (None, new) and not (is_plugin(new) and old in list(OBJECTIVES)):
        merged = {}  # another model's settings would be unknown keys to this one
    if "from_pretrained" in update:
        merged.pop("subfolder", None)  # it described the previous source
    for key, value in update.items():
        head, _, rest = str(key).partition(".")
        if rest.count(".") >= MAX_DEPTH:
            raise UserError(f"The key {key[:60]}... is nested deeper than {MAX_DEPTH} levels.")
        previous = merged.get(head)
        if head == "path" and (rest or (isinstance(value, dict) and "path" not in value)):
            previous = _as_datasets(previous)
        elif head == "path":
            previous = None  # Another path, or a whole dataset, takes its place.
        merged[head] = merge(previous, {rest: value} if rest else value)
    return merged


def _as_datasets(path: Any) -> Any:
    """A plain path is short for a list of one dataset, so `data.path.0.repeats` can reach it."""
    if isinstance(path, str | os.PathLike) or (isinstance(path, dict) and "path" in path):
        path = [path]
    if not isinstance(path, list):
        return path
    return [{"path": item} if isinstance(item, str | os.PathLike) else item for item in path]


def _merge_items(items: list[Any], update: Tree) -> list[Any]:
    """`1.key` reaches one item of a list, and a bare `key` reaches all of them."""
    items = list(items)
    for key, value in update.items():
        head, _, rest = str(key).partition(".")
        if not head.isdecimal():
            items = [merge(item, {key: value}) for item in items or [None]]
            continue
        index = int(head)
        if index > len(items):
            raise UserError(f"The index in {key} is past the end of a list of {len(items)}.")
        previous = items[index] if index < len(items) else None
        items[index : index + 1] = [merge(previous, {rest: value} if rest else value)]
    return items


def _find(name: str) -> Path:
    path = user_path(name, "CONFIG")
    if path.exists() and not path.is_dir():
        return path
    if preset := find_preset(name):
        return preset
    if path.is_dir():
        raise UserError(
            f"{name} is a folder, not a config. For a run, give {path / 'config.json'}; "
            f"for a diffusers pipeline, from_pretrained={name}."
        )
    known = presets()
    raise UserError(
        f"{name} is not a file, a preset or a key=value override."
        f"{did_you_mean(name.removesuffix('.json'), known)} Presets: {', '.join(known)}."
    )


def _read(path: Path) -> Tree:
    if path.suffix.lower() in (".safetensors", ".gguf"):
        raise UserError(f"{path} is not a config. Give it as predictor.from_pretrained={path}.")
    text = read_text(path, MAX_BYTES)
    refuse_foreign(text, path)
    tree = (parse_json if path.suffix.lower() == ".json" else parse_yaml)(text, path)
    if not isinstance(tree, dict):
        raise UserError(f"{path} should hold config keys and their values.")
    return in_its_folder(mindspeed.translate(tree, path), path)


def _value(key: str, text: str) -> Any:
    """An override stays text for the schema to convert, unless it is null, a list or a mapping."""
    if text == "null":
        return None
    if text[:1] + text[-1:] in ("[]", "{}"):
        try:
            return parse_json(text, key)
        except UserError:
            return parse_yaml(text, key)
    return text
