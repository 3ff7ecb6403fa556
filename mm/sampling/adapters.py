"""`--lora PATH[:STRENGTH][@high|@low]`, and a LoRA run's own adapter."""

import hashlib
import logging
import os
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from mm.common.errors import UserError
from mm.common.paths import user_path
from mm.common.runs import names_run, refuse_pruned, split_ema
from mm.device.cpu import HOST
from mm.encoders.text.base import TextEncoder
from mm.families.base import Expert
from mm.families.spec import ModelSpec
from mm.loading.config import Config
from mm.loading.exported import lora_carries, read_lora_metadata, run_id
from mm.loading.lora import locate
from mm.loading.lora.carrying import Origin, run_updates
from mm.loading.lora.names import predictor_layers
from mm.loading.lora.reading import PREDICTOR, has_text_layers, read
from mm.loading.lora.text_layers import text_modules, text_parts
from mm.loading.lora.updates import Update, merge_updates
from mm.loading.sampling_loras import KEYS, split_source
from mm.loading.skipping import check_model
from mm.loading.source import ModelSource
from mm.nn.lora import Adapter, Factors, Kronecker
from mm.weights.carried import Carried

log = logging.getLogger(__name__)

LoraSource = str | os.PathLike[str]
_SAME = 0.02  # the relative distance within which an adapter is a copy, perhaps in bf16


class Lora(NamedTuple):
    name: str
    updates: dict[str, list[Update]]  # by part: predictor, text_encoder.0, connectors, ...
    strength: float = 1.0
    metadata: tuple[Carried, ...] = ()  # of each of its files
    key: str = "--lora"  # the flag or the config key that named it

    def merge_into(self, model: nn.Module, part: str) -> None:
        merge_updates(model, self.updates.get(part, ()), self.strength)

    def merge_into_text(self, encoders: Sequence[TextEncoder]) -> None:
        for part, module in text_modules(encoders).items():
            self.merge_into(module, part)

    def digest(self) -> str:
        digest = hashlib.sha256(repr(sorted(self.updates)).encode())
        for leaf in tree_leaves((self.updates, self.strength)):
            is_tensor = isinstance(leaf, Tensor)
            digest.update(leaf.float().numpy().tobytes() if is_tensor else repr(leaf).encode())
        return digest.hexdigest()


ReadLoras = dict[Hashable, Lora]


def read_lora(
    source: LoraSource, model: ModelSource, key: str = "--lora", known: ReadLoras | None = None
) -> Lora:
    """`known` keeps what was read, for other models that have the same layers and settings."""
    user_path(os.fspath(source), key)
    name, requested, strength = split_source(os.fspath(source), key)
    if known is None or (model.run and names_run(name)):  # That may mean the model's checkpoint.
        known = ReadLoras()
    place = (name, requested, key in KEYS)
    if place not in known:
        known[place] = _read(name, requested, model, key)
    return known[place]._replace(strength=strength, key=key)


def reading_key(config: Config) -> Hashable:
    """Models for which this is equal can share what is `known` to `read_lora`."""
    spec = config.spec
    parts = (spec.predictor, spec.diffusion, *spec.text_encoders)
    return *(part.model_dump_json() for part in parts), "predictor.expert" in config.stated_keys()


def _read(name: str, requested: str, model: ModelSource, key: str) -> Lora:
    spec = model.config.spec
    refuse_pruned(name, key)
    found: dict[str, Path] | dict[str, Adapter]
    trained_on = None
    if names_run(name):
        other = _open_run(name, model)
        assert other.run
        found = other.run.adapters_for(spec.predictor, f"{key}: {name}")
        trained_on = other.run.predictor
        entries = {name: lora_carries(other.config, other.run).to_lora_metadata()}
    else:
        found = files = locate.find(name, requested, key, log.warning)
        entries = {str(path): locate.metadata_of(path) for path in files.values()}
    # A run's or a job's predictor.expert says what it trains, not what this adapter is for.
    firm = key not in KEYS and "predictor.expert" in model.config.stated_keys()
    updates = defaultdict[str, list[Update]](list)
    for expert, item in locate.route(
        found, requested, spec.predictor, f"{key} {name}", log.warning, firm
    ):
        for part, changes in _updates(item, expert, spec, Origin(name, trained_on)).items():
            updates[expert.part if part == PREDICTOR else part] += changes
        if expert.name:
            log.info("%s %s applies to the %s-noise expert.", key, name, expert.name)
    metadata = tuple(
        read_lora_metadata(file, stored, model.config) for file, stored in entries.items()
    )
    return Lora(name, dict(updates), metadata=metadata)


def _open_run(name: str, model: ModelSource) -> ModelSource:
    """`--ema` also holds where the model's own checkpoint is given for its strength."""
    source = ModelSource.find(split_ema(name)[0], (), split_ema(name)[1])
    if model.run and source.run and model.run.folder.samefile(source.run.folder):
        return source if source.run.ema else model
    return source


def _updates(
    item: object, expert: Expert, spec: ModelSpec, origin: Origin
) -> dict[str, list[Update]]:
    if isinstance(item, dict):
        return {PREDICTOR: run_updates(item, expert.config, origin, log.warning)}
    assert isinstance(item, Path)
    parts = {PREDICTOR: predictor_layers(expert.config)}
    if has_text_layers(item):
        parts |= text_parts(spec.text_encoders)
    return read(item, parts, expert.config, log.warning)


def own_adapter(model: ModelSource, loras: Sequence[Lora]) -> Lora:
    """What applies of a LoRA run's own. An adapter from that same run takes its place."""
    if not ((run := model.trained) and run.lora and model.adapted):
        return Lora("", {})
    spec = model.config.spec
    identity = run_id(run)
    updates = {}
    for expert in spec.predictor.experts():
        if not (adapter := run.adapter(expert)):
            continue
        part = expert.part
        trained = run_updates(adapter, expert.config, Origin(str(run.folder)), log.warning)
        for lora in (lora for lora in loras if part in lora.updates):
            same_run = any(entry.run == identity for entry in lora.metadata)
            if same_run or _is_copy(lora.updates[part], trained):
                log.info("--lora %s takes the place of the run's own adapter.", lora.name)
                break
        else:
            updates[part] = trained
    return Lora(str(run.folder), updates)


def _is_copy(updates: Sequence[Update], original: Sequence[Update]) -> bool:
    """For an export that does not name its run. Layouts differ, so the effects are compared."""
    found, expected = _effects(updates), _effects(original)
    return all(
        name in found and (found[name] - effect).norm() <= _SAME * effect.norm()
        for name, effect in expected.items()
    )


def _effects(updates: Sequence[Update]) -> dict[str, Tensor]:
    """What a LoRA's or a LoKr's factors add to each layer's output, for one fixed input."""
    pieces = defaultdict[str, dict[int, Tensor]](dict)
    for target, delta, _ in updates:
        if not isinstance(delta, Factors | Kronecker):
            continue
        probe = torch.arange(delta.shape[1], device=HOST).cos()
        if isinstance(delta, Factors):
            effect = delta.scale * (delta.up.float() @ (delta.down.float() @ probe))
        else:
            groups = probe.view(delta.first.shape[1], -1)
            effect = (delta.first @ groups @ delta.second.T).flatten()
        for piece, rows in zip(target, effect.split([p.size for p in target]), strict=True):
            pieces[piece.name][piece.start] = rows
    return {
        name: torch.cat([rows[start] for start in sorted(rows)]) for name, rows in pieces.items()
    }


def with_their_settings(
    config: Config, loras: Sequence[Lora], kept: Collection[str] = ()
) -> Config:
    """Sample as the adapters were trained to, except where the user says otherwise.

    `kept` are further keys that the user has set, at another time.
    """
    stated = config.stated_keys().union(kept)
    settings: dict[str, Any] = {}
    owners: dict[str, str] = {}
    for lora in (lora for lora in loras if lora.strength):
        carried = (item for entry in lora.metadata for item in entry.settings.items())
        brought = {key: value for key, value in carried if key not in stated}
        for key, value in brought.items():
            if settings.setdefault(key, value) != value:
                raise UserError(
                    f"{lora.key}: {owners[key]} needs {key}={settings[key]}, and {lora.name} needs "
                    f"{value}. Set {key} to choose."
                )
            owners[key] = lora.name
        if brought:
            words = " ".join(f"{key}={value}" for key, value in brought.items() if value)
            log.info("%s %s brings the defaults %s.", lora.key, lora.name, words)
    if not settings:
        return config
    config = config.with_values(settings)
    check_model(config)
    return config
