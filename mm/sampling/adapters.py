"""`--lora PATH[:STRENGTH][@high|@low]`."""

import hashlib
import logging
import math
import os
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from mm.common.errors import UserError
from mm.common.paths import user_path
from mm.common.runs import is_checkpoint, is_run
from mm.families.base import Expert
from mm.families.spec import ModelSpec
from mm.loading.lora import locate
from mm.loading.lora.names import by_flattened_name, own_layers, predictor_layers
from mm.loading.lora.reading import PREDICTOR, has_text_layers, read
from mm.loading.lora.updates import Update, merge_updates
from mm.loading.source import ModelSource
from mm.nn.lora import Adapter

log = logging.getLogger(__name__)

LoraSource = str | os.PathLike[str]


class Lora(NamedTuple):
    updates: dict[str, list[Update]]  # by part: predictor, predictor_2, text_encoder.0, ...
    strength: float

    def merge_into(self, model: nn.Module, part: str) -> None:
        merge_updates(model, self.updates.get(part, ()), self.strength)

    def digest(self) -> str:
        digest = hashlib.sha256(repr(sorted(self.updates)).encode())
        for leaf in tree_leaves(self):
            is_tensor = isinstance(leaf, Tensor)
            digest.update(leaf.float().numpy().tobytes() if is_tensor else repr(leaf).encode())
        return digest.hexdigest()


def read_lora(source: LoraSource, model: ModelSource) -> Lora:
    user_path(os.fspath(source), "--lora")
    spec, (name, requested, strength) = model.config.spec, split_source(os.fspath(source))
    found: dict[str, Path] | dict[str, Adapter]
    if is_run(Path(name)) or is_checkpoint(Path(name)):
        run = ModelSource.find(name, ()).run
        found = run.adapters_for(spec.predictor, f"--lora: {name}") if run else {}
    else:
        found = locate.find(name, requested, "--lora", log.warning)
    # A run's own predictor.expert says what it trained, not what this adapter is for.
    firm = "predictor.expert" in model.config.stated_keys()
    updates = defaultdict[str, list[Update]](list)
    for expert, item in locate.route(
        found, requested, spec.predictor, f"--lora {name}", log.warning, firm
    ):
        for part, own in _updates(item, expert, spec).items():
            updates[part + expert.suffix * (part == PREDICTOR)] += own
        if expert.name:
            log.info("--lora %s applies to the %s-noise expert.", name, expert.name)
    return Lora(dict(updates), strength)


def _updates(item: object, expert: Expert, spec: ModelSpec) -> dict[str, list[Update]]:
    if isinstance(item, dict):
        layers = own_layers(expert.config.build())
        return {PREDICTOR: [Update(layers[name]["weight"], own) for name, own in item.items()]}
    assert isinstance(item, Path)
    parts = {PREDICTOR: predictor_layers(expert.config)}
    if has_text_layers(item):
        for index, encoder in enumerate(spec.text_encoders):
            parts[f"text_encoder.{index}"] = by_flattened_name(own_layers(encoder.outline()))
    return read(item, parts, expert.config, log.warning)


def split_source(text: str) -> tuple[str, str, float]:
    """The name, the expert and the strength. The last two may come in either order."""
    text, expert = locate.split_expert(text)
    name, colon, number = text.rpartition(":")
    if not colon or Path(text).exists():
        return text, expert, 1.0
    try:
        if math.isfinite(strength := float(number)):
            return (*((name, expert) if expert else locate.split_expert(name)), strength)
    except ValueError:
        pass
    raise UserError(
        f"--lora: {text} does not exist, and {number} is not a strength. The form is "
        "PATH[:STRENGTH][@high|@low]."
    )
