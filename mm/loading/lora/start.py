"""`lora.from_pretrained`: training that starts from an adapter file or a LoRA run."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from mm.common.errors import UserError, some
from mm.common.runs import names_checkpoint, refuse_pruned
from mm.config.schema import LoraConfig
from mm.families.adapter_shapes import lokr_shapes
from mm.families.base import PredictorConfig
from mm.loading.exported import needed_sparsity
from mm.loading.lora import locate
from mm.loading.lora.carrying import Origin, run_updates
from mm.loading.lora.names import predictor_layers
from mm.loading.lora.reading import PREDICTOR, read
from mm.loading.lora.updates import Update
from mm.loading.trained import Trained
from mm.nn.lora import (
    DOWN,
    FIRST,
    GROWTH,
    SECOND,
    UP,
    Adapter,
    Dora,
    Factors,
    Kronecker,
    linear_layers,
    targets,
)
from mm.weights.carried import Carried, warn_if_denser
from mm.weights.shards import Shard
from mm.weights.source import WeightSource

_KEY = "lora.from_pretrained"


def adapters(source: str, config: PredictorConfig, say: locate.Say) -> dict[str, Adapter]:
    """For each expert that trains and has one, by its suffix."""
    name, requested = locate.split_expert(source)
    found: Mapping[str, Path | Adapter]
    origin = Origin(name)
    if names_checkpoint(name):
        refuse_pruned(name, _KEY)
        run = Trained.open(name)
        found = run.adapters_for(config, f"{_KEY}: {name}")
        origin = Origin(name, run.predictor)
        metadata = Carried(needed_sparsity(run.predictor)).to_lora_metadata()
        warn_if_denser(name, metadata, config.sparsity)
    else:
        found = locate.find(name, requested, _KEY, say)
    routed = locate.route(found, requested, config, f"{_KEY}={name}", say)
    if not any(expert.chosen for expert, _ in routed):
        raise UserError(f"{_KEY}={source} is for the expert that predictor.expert leaves out.")
    for expert, item in routed:
        if not expert.chosen:
            path = item if isinstance(item, Path) else f"An adapter of {name}"
            say("%s is not used, since the %s-noise expert does not train.", path, expert.name)
    for name in {e.name for e in config.experts() if e.chosen} - {e.name for e, _ in routed}:
        say("%s has nothing for the %s-noise expert, which starts afresh.", source, name)

    def fitted(item: object) -> Adapter:
        if isinstance(item, Path):
            return read_adapter(item, config, say)
        updates = run_updates(cast(Adapter, item), config, origin, say, plain=True)
        return _as_adapter(updates, config, origin.name)

    return {expert.suffix: fitted(item) for expert, item in routed if expert.chosen}


def read_adapter(path: Path, config: PredictorConfig, say: locate.Say) -> Adapter:
    warn_if_denser(path, locate.metadata_of(path), config.sparsity)
    updates = read(path, {PREDICTOR: predictor_layers(config)}, config, say, plain=True)
    return _as_adapter(updates[PREDICTOR], config, str(path))


def _as_adapter(updates: Sequence[Update], config: PredictorConfig, name: str) -> Adapter:
    layers = {f"{name}.weight": m for name, m in linear_layers(config.build()).items()}
    is_lokr = any(isinstance(update.delta, Kronecker) for update in updates)

    def trains(update: Update) -> bool:
        target, delta, magnitude = update
        if not all(piece.name in layers for piece in target):
            return False
        if is_lokr:
            return isinstance(delta, Kronecker) and magnitude is None
        by_rows = magnitude is None or magnitude.values.shape[1] == 1
        return isinstance(delta, Factors) and by_rows

    if others := [update.target[0].name for update in updates if not trains(update)]:
        raise UserError(
            f"{_KEY}: only a LoRA, a DoRA by rows or a LoKr on linear layers can be trained "
            f"further, and {name} changes {some(others, 3)} in another way. It can be sampled with "
            "--lora."
        )
    adapter: Adapter = {}
    for update in updates:
        for parameter in dict.fromkeys(piece.name for piece in update.target):
            rows = _rows_of(parameter, update)
            layer = parameter.removesuffix(".weight")
            if isinstance(update.delta, Kronecker):
                adapter[layer] = _lokr_rows(update.delta, rows, f"{_KEY}: {name}", layer)
                continue
            down, up, scale = cast(Factors, update.delta)
            adapter[layer] = factors = Factors(down.float(), up[rows].float(), scale)
            if magnitude := update.magnitude:
                adapter[layer] = Dora(factors, magnitude._replace(values=magnitude.values[rows]))
    return adapter


def _rows_of(parameter: str, update: Update) -> Tensor:
    """Where each row of one of our parameters is in an update, which may fuse or reorder them."""
    sizes = [piece.size for piece in update.target]
    places = zip(update.target, torch.arange(sum(sizes)).split(sizes), strict=True)
    by_start = {piece.start: rows for piece, rows in places if piece.name == parameter}
    return torch.cat([by_start[start] for start in sorted(by_start)])


def _lokr_rows(lokr: Kronecker, rows: Tensor, name: str, layer: str) -> Kronecker:
    size = len(lokr.second)
    groups = rows[::size] // size
    if not torch.equal(rows, (groups[:, None] * size + torch.arange(size)).flatten()):
        raise UserError(
            f"{name} is a LoKr of a fused layer, and its part for {layer} is no Kronecker product. "
            "It cannot be trained further, but can be sampled with --lora."
        )
    return Kronecker(lokr.first[groups], lokr.second)


def complete_type(
    lora: LoraConfig, adapters: Sequence[Adapter], config: PredictorConfig, is_stated: bool
) -> None:
    """The type and its size default to those of the adapters that training starts from."""
    changes = [change for adapter in adapters for change in adapter.values()]
    kinds = {type(change) for change in changes}
    found: Any = "lokr" if Kronecker in kinds else "dora" if Dora in kinds else "lora"
    if found == "lokr" and len(kinds) > 1:
        raise UserError(f"{_KEY}={lora.from_pretrained} is a LoKr for only one of the experts.")
    if not is_stated:
        lora.type = found
    if lora.type != found and (found, lora.type) != ("lora", "dora"):
        raise UserError(
            f"lora.type={lora.type} cannot start from {lora.from_pretrained}, which is of the type "
            f"{found}. Leave out lora.type."
        )
    if found == "lokr":
        lora.lokr_factor = _lokr_factor(lora, adapters, config)
        return
    factors = (change.factors if isinstance(change, Dora) else change for change in changes)
    rank = max(len(cast(Factors, each).down) for each in factors)
    lora.rank = lora.rank or rank
    if lora.rank < rank:
        raise UserError(
            f"lora.rank={lora.rank} is below the rank of {lora.from_pretrained}, {rank}."
        )


def _lokr_factor(
    lora: LoraConfig, adapters: Sequence[Adapter], config: PredictorConfig
) -> int | None:
    """The factor that gives these LoKrs' shapes."""
    model = config.build()
    lokrs = [cast(dict[str, Kronecker], adapter) for adapter in adapters]

    def fits(adapter: Mapping[str, Kronecker], factor: int | None) -> bool:
        return all(
            adapter[name].second.shape == shapes.second
            and torch.equal(adapter[name].second, adapter[shapes.owner].second)
            for name, shapes in lokr_shapes(model, list(adapter), factor, config.file_spec).items()
        )

    sides = {side for adapter in lokrs for lokr in adapter.values() for side in lokr.first.shape}
    for factor in [lora.lokr_factor] if lora.lokr_factor else [None, *sorted(sides)]:
        if all(fits(adapter, factor) for adapter in lokrs):
            return factor
    if lora.lokr_factor:
        raise UserError(
            f"lora.lokr_factor={lora.lokr_factor} does not give the factors of "
            f"{lora.from_pretrained}. Leave it out."
        )
    raise UserError(
        f"{_KEY}: no lora.lokr_factor gives the factors of {lora.from_pretrained}, with one second "
        "factor for the layers that ComfyUI fuses. It can be sampled with --lora."
    )


def start_from(
    shards: Mapping[str, Shard],
    adapter: Adapter,
    lora: LoraConfig,
    config: PredictorConfig,
    open_base: Callable[[], WeightSource],
) -> None:
    """Make fresh adapters compute what `adapter` does. A higher rank keeps its fresh rows."""
    if lora.type == "lokr":
        _start_lokr(shards, cast(dict[str, Kronecker], adapter), lora, config)
        return
    rank, alpha = lora.sizes
    for name, change in adapter.items():
        down, up, scale = change.factors if isinstance(change, Dora) else cast(Factors, change)
        if shard := shards.get(f"{name}.{DOWN}"):
            rows, columns = shard.index
            given = down[rows, columns]
            shard.local[: len(given)].copy_(given)
        if shard := shards.get(f"{name}.{UP}"):
            whole = torch.zeros(shard.shape)
            whole[:, : len(down)] = up * (scale * rank / alpha)
            shard.local.copy_(whole[shard.index])
    if lora.type == "dora":
        _start_growth(shards, adapter, open_base())


def _start_growth(shards: Mapping[str, Shard], adapter: Adapter, base: WeightSource) -> None:
    for name, change in adapter.items():
        if not ((shard := shards.get(f"{name}.{GROWTH}")) and shard.local.numel()):
            continue
        (rows,) = shard.index
        weight = base.rows(f"{name}.weight", change.shape, rows)
        if isinstance(change, Dora):
            lengths = change.of_rows(rows).lengths(weight)
        else:
            factors = cast(Factors, change)
            added = factors._replace(up=factors.up[rows]).dense(weight.device)
            lengths = (weight + added).norm(dim=1)
        shard.local.copy_(lengths - weight.norm(dim=1))


def _start_lokr(
    shards: Mapping[str, Shard],
    adapter: Mapping[str, Kronecker],
    lora: LoraConfig,
    config: PredictorConfig,
) -> None:
    model = config.build()
    layers = targets(model, lora.target_modules, lora.blocks)
    shapes = lokr_shapes(model, layers, lora.lokr_factor, config.file_spec)
    seconds = {shapes[name].owner: lokr.second for name, lokr in adapter.items()}
    for name, (first, _, owner) in shapes.items():
        if owner not in seconds:
            continue
        # A further layer that shares a given second factor must start without an effect.
        given = adapter[name].first if name in adapter else torch.zeros(first)
        for ending, whole in ((FIRST, given), (SECOND, seconds[owner])):
            if shard := shards.get(f"{name}.{ending}"):
                shard.local.copy_(whole[shard.index])
