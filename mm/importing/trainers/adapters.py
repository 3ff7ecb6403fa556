"""A LoRA's dropout, its layers, and the frozen adapters that it trains over."""

import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from mm.config.blocks import as_ranges
from mm.families.base import PredictorConfig
from mm.importing.trainers.model import in_models
from mm.importing.trainers.table import Table
from mm.importing.trainers.translation import Translation
from mm.loading.resolve import load_config
from mm.nn.lora import block_of, targets
from mm.nn.model import Model
from mm.nn.transformer import Transformer

_HUB_FILE = re.compile(r"\w[\w.\-]*/[\w.\-]+/[\w.\-]+\.safetensors", re.ASCII)


def has_lora(translation: Translation) -> bool:
    return any(key.startswith("lora") for key in translation.imported.settings)


def set_dropout(translation: Translation, by_token: float | None, by_rank: float | None) -> None:
    """Ours is the second kind, which is drawn once for a sample. A channel must survive both."""
    if not (rates := [rate for rate in (by_token, by_rank) if rate]):
        return
    translation.set("lora.dropout", round(1 - math.prod(1 - rate for rate in rates), 6))
    if by_token:
        translation.advise(
            "That trainer's dropout is drawn for each token. lora.dropout is drawn once for a "
            "whole sample, which disturbs it more at the same rate."
        )


def set_training_adapters(
    translation: Translation,
    table: Table,
    key: str,
    strengths: Sequence[float] = (),
    on_hub: bool = False,
) -> None:
    """The files that `key` names. With `on_hub`, the trainer also takes `owner/repo/file`."""
    names = table.get(key, list[str] | str, [])
    entries = []
    for index, text in enumerate([names] if isinstance(names, str) else names):
        path, found = translation.locate(table, key, text)
        if not found and (other := in_models(translation, "lora", path.name)):
            entry = other.as_posix()
        elif not found and on_hub and _HUB_FILE.fullmatch(text):
            entry = text
        else:
            entry = path.as_posix()
            if not found:
                translation.list_missing(path)
        strength = strengths[index] if index < len(strengths) else 1
        entries.append(entry if strength == 1 else f"{entry}:{strength:g}")
    translation.set("lora.training_adapters", entries or None)


def set_merged_adapters(
    translation: Translation, table: Table, key: str, strengths: Sequence[float] = ()
) -> None:
    """Adapters that a trainer merges into the base. Without a LoRA, the key is listed as unused."""
    if key in table and has_lora(translation):
        set_training_adapters(translation, table, key, strengths)
        translation.advise(
            f"The adapters of {table.key(key)} are on only while training. If the LoRA will be "
            "used on top of them, list them in sampling.loras too."
        )


def predictor_of(translation: Translation) -> PredictorConfig:
    """That of the model which has been chosen."""
    imported = translation.imported
    pipeline = imported.settings.get("from_pretrained", "")
    is_local = Path(pipeline).is_absolute()
    return load_config(
        {"from_pretrained": pipeline} if is_local else imported.preset
    ).spec.predictor


def set_layers(
    translation: Translation, model: Model, is_chosen: Callable[[str], bool], cause: str
) -> None:
    """Narrow the usual layers down to those that the settings named by `cause` choose."""
    layers = targets(model, None)
    if not (chosen := list(filter(is_chosen, layers))):
        translation.leave_out(
            f"{cause}, which leave no layer of mm's model. It adapts the attention and "
            "feed-forward layers."
        )
        return
    if chosen != layers and isinstance(model, Transformer):
        numbers = model.block_numbers()
        homes = [block_of(model, name) for name in chosen]
        used = {numbers[block] for block in homes if block}
        if all(homes) and used != set(numbers.values()):
            translation.set("lora.blocks", as_ranges(used))
            layers = targets(model, None, as_ranges(used))
    if chosen != layers:
        translation.set("lora.target_modules", _endings(chosen, layers))


def _endings(chosen: list[str], layers: list[str]) -> list[str]:
    """A layer that is chosen in every block is named once."""

    def ending(name: str) -> str:
        return re.sub(r"^.*?\.\d+\.", "", name)

    left = set(layers) - set(chosen)
    whole = {
        end for end in map(ending, chosen) if not any(name.endswith(f".{end}") for name in left)
    }
    return list(dict.fromkeys(ending(name) if ending(name) in whole else name for name in chosen))
