"""Which adapter files a name stands for, and which expert each of them is for."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import TypeVar

from mm.common.errors import UserError, some
from mm.common.paths import is_rooted, user_path
from mm.families.base import Expert, PredictorConfig
from mm.weights.location import Location, open_safetensors

WEIGHTS = "pytorch_lora_weights.safetensors"
PEFT_WEIGHTS = "adapter_model.safetensors"
PEFT_CONFIG = "adapter_config.json"
DIFFUSERS_PAIR = {"high": WEIGHTS, "low": f"transformer_2/{WEIGHTS}"}
_SUFFIX = ".safetensors"
_UNSAID = ""  # the label of a file that names no expert

Say = Callable[..., None]  # a logger's method
Item = TypeVar("Item")


def file_name(expert: Expert) -> str:
    return f"{expert.name}_noise_model{_SUFFIX}" if expert.name else WEIGHTS


def split_expert(text: str) -> tuple[str, str]:
    """Split `NAME@high` or `NAME@low` in two, unless a file really has that name."""
    match = re.fullmatch(r"(.+)@(high|low)", text, re.IGNORECASE | re.DOTALL)
    return (match[1], match[2].lower()) if match and not os.path.exists(text) else (text, "")  # noqa: PTH110


def find(source: str, requested: str, key: str, say: Say) -> dict[str, Path]:
    """One file or a pair, by the expert that each says it is for. Only they are downloaded."""
    path = user_path(source, key)
    if path.is_file():
        return {_label(path): path}
    place, name = _locate(source, key)
    chosen = {_UNSAID: name} if name else _choose(place, f"{key}: {source}", say)
    chosen = {requested: chosen[requested]} if requested and requested in chosen else chosen
    files = {label: place.require(file) for label, file in chosen.items()}
    for inside in map(PurePosixPath, chosen.values()):
        if inside.name == PEFT_WEIGHTS or not name:  # its alpha may be there
            place.file(str(inside.with_name(PEFT_CONFIG)))
    return {label or _label(path): path for label, path in files.items()}


def _locate(source: str, key: str) -> tuple[Location, str | None]:
    """A folder; or `owner/repo`, with a folder or a file in it."""
    path = user_path(source, key)
    parts = source.rstrip("/").split("/")
    is_file = source.lower().endswith(_SUFFIX)
    local = is_rooted(path) or Path(parts[0]).exists() or {"", ".", ".."} & set(parts)
    if not path.exists() and (is_file or len(parts) > 2) and (local or len(parts) < 3):
        raise UserError(f"{key}: {path} does not exist.")
    if path.exists() or len(parts) < 3:
        return Location.parse(source, key), None
    repo = Location.parse("/".join(parts[:2]), key)
    inside = "/".join(parts[2:])
    return (repo, inside) if is_file else (Location(repo.root, inside), None)


def _choose(place: Location, what: str, say: Say) -> dict[str, str]:
    every = place.names(_SUFFIX)
    names = {name for name in every if "/" not in name or name in DIFFUSERS_PAIR.values()}
    by_expert = {label: [n for n in names if _named(n) == label] for label in DIFFUSERS_PAIR}
    chosen = {label: found[0] for label, found in by_expert.items() if len(found) == 1}
    others = names - {*chosen.values(), *(DIFFUSERS_PAIR[label] for label in chosen)}  # our copies
    if others and len(chosen) < 2:
        chosen = {label: name for label, name in DIFFUSERS_PAIR.items() if name in names}
        if "low" not in chosen and (chosen or len(names) == 1):
            chosen = {_UNSAID: WEIGHTS if chosen else min(names)}
        others = names - set(chosen.values())
    if not chosen:
        example = f" Name one, as in {place}/{every[0]}." if every else ""
        raise UserError(
            f"{what} should hold one {_SUFFIX} file, or a high and low pair. It holds "
            f"{some(every, 12) or 'none'}.{example}"
        )
    if others:
        say("%s: using %s, and not %s.", what, some(list(chosen.values())), some(sorted(others)))
    return chosen


def _named(name: str) -> str:
    """Only "high noise" or "low noise" counts: "low_poly" says nothing about an expert."""
    said = set(re.findall(r"(?<![a-z])(high|low)[_\- ]?noise", name.lower()))
    return said.pop() if len(said) == 1 else _UNSAID


def metadata_of(path: Path) -> dict[str, str]:
    with open_safetensors(path) as file:
        return dict(file.metadata() or {})


def _label(path: Path) -> str:
    by_folder = "low" if path.match(DIFFUSERS_PAIR["low"]) else _UNSAID
    stated = metadata_of(path).get("expert", by_folder)
    return stated if stated in DIFFUSERS_PAIR else _named(path.name)


def route(
    found: Mapping[str, Item],
    requested: str,
    config: PredictorConfig,
    what: str,
    say: Say,
    firm: bool = True,
) -> list[tuple[Expert, Item]]:
    """Assign each file to an expert. For a single file the order of precedence is: `requested`
    (from `@high` or `@low`), the file's label, `predictor.expert`. If `firm`, the last two must
    agree."""
    experts = {expert.name: expert for expert in config.experts()}
    if len(experts) == 1:
        if requested or len(found) > 1:
            reason = f"@{requested} names an expert" if requested else "it is a high and low pair"
            raise UserError(f"{what}: {reason}, but this model has no experts. Give one file.")
        return [(experts[""], item) for item in found.values()]
    if len(found) > 1:
        return [(experts[name], item) for name, item in found.items() if requested in ("", name)]
    ((label, item),) = found.items()
    chosen = [name for name, expert in experts.items() if expert.chosen]
    if requested and label in experts and label != requested:
        say("%s is made for the %s-noise expert, and goes to the %s one.", what, label, requested)
    if not requested and len(chosen) == 1:
        if firm and label in experts and label != chosen[0]:
            raise UserError(
                f"{what} is made for the {label}-noise expert, but predictor.expert={chosen[0]}. "
                f"Give that expert's file, or add @{chosen[0]} to use this one there."
            )
        requested = label or chosen[0]
    if not (requested or label):
        raise UserError(
            f"{what}: say which expert it is for. Add @high or @low, or set predictor.expert."
        )
    return [(experts[requested or label], item)]
