"""`lora.training_adapters`: reading them, and what they add to a predictor's tensors."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from mm.common.errors import UserError
from mm.common.memo import digest_of, file_digests
from mm.common.paths import user_path
from mm.common.runs import names_run, refuse_pruned, split_ema
from mm.device.cpu import HOST
from mm.families.base import Expert, PredictorConfig
from mm.loading.config import Config
from mm.loading.lora import locate
from mm.loading.lora.carrying import Origin, run_updates
from mm.loading.lora.names import predictor_layers
from mm.loading.lora.reading import PREDICTOR, has_text_layers, read
from mm.loading.lora.updates import Update
from mm.loading.sampling_loras import split_source
from mm.loading.source import find_checkpoint
from mm.loading.trained import Trained
from mm.nn.lora import Adapter, Factors, linear_layers
from mm.weights.shards import Shard
from mm.weights.source import WeightSource

KEY = "lora.training_adapters"


class Branch(NamedTuple):
    """The sizes of what runs beside a linear layer, and adds the adapters' change to its output."""

    widths: tuple[int, ...]  # inputs, rank and outputs; without a rank if it is a whole matrix
    has_bias: bool


class TrainingAdapters:
    """All of them for one network.

    Attributes:
        branches: By the name of each linear layer that they change.
        others: The names of the other parameters that they change, such as norms and tables.
    """

    def __init__(self, updates: Sequence[tuple[Update, float]], config: PredictorConfig) -> None:
        """Each update comes with its strength, in the order that they apply."""
        model = config.build()
        self._shapes = {name: weight.shape for name, weight in model.named_parameters()}
        self._updates = defaultdict[str, list[tuple[Update, float]]](list)  # by parameter
        for update, strength in updates:
            for name in dict.fromkeys(piece.name for piece in update.target):
                self._updates[name].append((update, strength))
        self.changed = list(self._updates)
        self.branches = self._branches(linear_layers(model))
        self.others = [n for n in self.changed if n.rpartition(".")[0] not in self.branches]

    @property
    def size(self) -> int:
        """How many values the branches' matrices hold."""
        sides = (pair for branch in self.branches.values() for pair in pairwise(branch.widths))
        return sum(inputs * outputs for inputs, outputs in sides)

    def _branches(self, layers: Iterable[str]) -> dict[str, Branch]:
        """A layer has one rank in all blocks, or a resized LoRA would compile a graph for each."""
        ranks = {
            layer: self._rank(f"{layer}.weight")
            for layer in layers
            if f"{layer}.weight" in self._updates or f"{layer}.bias" in self._updates
        }
        kinds = {layer: re.sub(r"\.\d+\.", ".", layer, count=1) for layer in ranks}
        highest = dict.fromkeys(kinds.values(), 1)
        for layer, rank in ranks.items():
            highest[kinds[layer]] = max(highest[kinds[layer]], rank or 0)
        branches = {}
        for layer, rank in ranks.items():
            outputs, inputs = self._shapes[f"{layer}.weight"]
            widths = (inputs, outputs) if rank is None else (inputs, highest[kinds[layer]], outputs)
            branches[layer] = Branch(widths, f"{layer}.bias" in self._updates)
        return branches

    def _rank(self, name: str) -> int | None:
        """Of all the adapters together, or None if one of them is no plain LoRA."""
        rank = 0
        for update, _ in self._updates.get(name, ()):
            if not isinstance(update.delta, Factors) or update.magnitude is not None:
                return None
            rank += len(update.delta.down)
        return rank

    def branch_weights(self, layer: str, base: WeightSource) -> list[Tensor]:
        """The matrices of a layer's branch in the order that they run, and then any bias."""
        widths, has_bias = self.branches[layer]
        name = f"{layer}.weight"
        matrices = (
            self._factors(name, *widths) if len(widths) == 3 else [self.difference(name, base)]
        )
        return [*matrices, self.difference(f"{layer}.bias", base)] if has_bias else matrices

    def _factors(self, name: str, inputs: int, rank: int, outputs: int) -> list[Tensor]:
        """Those of all the adapters, side by side."""
        down = torch.zeros(rank, inputs, device=HOST)
        up = torch.zeros(outputs, rank, device=HOST)
        start = 0
        for update, strength in self._updates.get(name, ()):
            factors = update.delta
            assert isinstance(factors, Factors)
            channels = slice(start, start + len(factors.down))
            down[channels] = factors.down
            scaled = factors.up.float() * factors.scale * strength
            for rows, values in _rows_of(name, update, scaled):
                up[rows, channels] = values
            start = channels.stop
        return [down, up]

    def difference(self, name: str, base: WeightSource) -> Tensor:
        """What they add to a parameter, in fp32. Each one's change is that of the base alone."""
        total = torch.zeros(self._shapes[name], device=HOST)
        for update, strength in self._updates[name]:
            if update.magnitude is None:
                change = update.delta.dense(HOST)
            else:
                before = torch.cat([self._read(p.name, base)[p.rows] for p in update.target])
                change = update.applied_to(before) - before
            change = change.reshape(-1, *update.target[0].row_shape)
            for rows, values in _rows_of(name, update, change):
                total[rows] += strength * values
        return total

    def _read(self, name: str, base: WeightSource) -> Tensor:
        weight = torch.empty(self._shapes[name], device=HOST)
        base.read({name: Shard.of(weight)})
        return weight


def _rows_of(name: str, update: Update, values: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """That parameter's parts of a tensor which may fuse several, each with its place."""
    parts = values.split([piece.size for piece in update.target])
    for piece, part in zip(update.target, parts, strict=True):
        if piece.name == name:
            yield piece.rows, part


class _Entry(NamedTuple):
    """One adapter, for one expert that trains."""

    expert: Expert
    source: Path | Trained
    strength: float
    adapter: Adapter  # if the source is a run


def read_training_adapters(config: Config, say: locate.Say) -> dict[str, TrainingAdapters]:
    """For each expert that trains and has any, by its suffix."""
    updates = defaultdict[str, list[tuple[Update, float]]](list)
    for entry in _entries(config, say):
        updates[entry.expert.suffix] += [(u, entry.strength) for u in _updates(entry, say)]
    return {
        suffix: TrainingAdapters(found, config.spec.predictor) for suffix, found in updates.items()
    }


def digests(config: Config) -> dict[str, str]:
    """What a checkpoint records of them, so that their files may move but not change."""
    found = []
    for expert, source, strength, _ in _entries(config, lambda *_: None):
        if isinstance(source, Trained):
            content = digest_of(source.manifest.files, source.ema)
        else:
            files = (source, source.with_name(locate.PEFT_CONFIG))  # which may hold its alpha
            content = digest_of(file_digests([str(file) for file in files if file.is_file()]))
        found.append([expert.name, content, strength])
    return {KEY: digest_of(found)} if found else {}


def _entries(config: Config, say: locate.Say) -> Iterator[_Entry]:
    for text in config.lora.training_adapters if config.lora else ():
        user_path(text, KEY)
        name, requested, strength = split_source(text, KEY)
        refuse_pruned(name, KEY)
        predictor = config.spec.predictor
        found: dict[str, tuple[Path | Trained, Adapter]]
        if names_run(name):
            folder, ema = split_ema(name)
            checkpoint = find_checkpoint(folder, ema)
            assert checkpoint
            run = Trained(*checkpoint, ema)
            adapters = run.adapters_for(predictor, f"{KEY}: {name}")
            found = {label: (run, adapter) for label, adapter in adapters.items()}
        else:
            files = locate.find(name, requested, KEY, say)
            found = {label: (path, {}) for label, path in files.items()}
        routed = locate.route(found, requested, predictor, f"{KEY}={name}", say)
        if not any(expert.chosen for expert, _ in routed):
            raise UserError(f"{KEY}: {text} is for the expert that predictor.expert leaves out.")
        for expert, (source, adapter) in routed:
            if expert.chosen and strength:
                yield _Entry(expert, source, strength, adapter)


def _updates(entry: _Entry, say: locate.Say) -> list[Update]:
    config, source = entry.expert.config, entry.source
    if isinstance(source, Trained):
        return run_updates(entry.adapter, config, Origin(str(source.folder), source.predictor), say)
    if has_text_layers(source):
        raise UserError(
            f"{KEY}: {source} also changes a text encoder or its connectors, and these adapters "
            "are for the predictor alone. Give a file without those tensors."
        )
    return read(source, {PREDICTOR: predictor_layers(config)}, config, say)[PREDICTOR]
