"""`--output NAME.safetensors`: an export as one file, or as one for each of two experts."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from mm.common.errors import UserError
from mm.common.files import replacing
from mm.common.outputs import check_named, not_ours
from mm.loading.sampling_loras import by_stage, split_source
from mm.loading.source import ModelSource

_KEY = "--output"


def names_a_file(output: Path) -> bool:
    return output.suffix.lower() == ".safetensors" and not output.is_dir()


def check_file(output: Path, source: ModelSource, expert: str) -> None:
    """The file may be replaced, unless the run depends on it. `expert` may name the one to hold."""
    experts = (source.run.predictor if source.run else source.config.spec.predictor).experts()
    if expert and not any(other.name == expert and other.chosen for other in experts):
        raise UserError(f"RUN: it has not trained a {expert}-noise expert. Leave out @{expert}.")
    check_named(output, _named_paths(source), _KEY)


def _named_paths(source: ModelSource) -> Iterator[str]:
    """Every text in the run's config, and each file of weights in the folders that it names."""
    trees = [source.config.as_tree(), *([source.run.manifest.config] if source.run else [])]
    for tree in trees:
        yield from _texts(tree)
    for key, adapters in by_stage(source.config):
        yield from (split_source(adapter, key)[0] for adapter in adapters)
    for part in source.config.spec.weighted_parts.values():
        for model in (part, *part.components().values()):
            with suppress(UserError):
                for place in model.weight_locations if model.is_cached() else ():
                    yield from map(str, place.weight_files())


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str) and "\0" not in value:
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def place_files(written: Mapping[str, Path], output: Path) -> list[Path]:
    """Moves each expert's file to its name. Of two, neither has the name that the user gave."""
    moves = dict.fromkeys(written.values(), output)
    if len(written) > 1:
        for expert, path in written.items():
            moves[path] = output.with_stem(f"{output.stem}_{expert}_noise")
            if os.path.lexists(moves[path]):
                raise not_ours(moves[path], _KEY)
    for path, target in moves.items():
        with replacing(target) as scratch:
            path.replace(scratch)
    return list(moves.values())
