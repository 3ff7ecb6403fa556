"""Giving a predictor's shards their first values: published, a run's, or fresh from the seed."""

import logging
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from mm.common.errors import UserError, some
from mm.common.runs import names_checkpoint
from mm.common.seeding import derive
from mm.config.schema import Config
from mm.families.base import Expert, PredictorConfig
from mm.families.spec import ModelSpec
from mm.loading.lora import start
from mm.loading.trained import Trained
from mm.nn.lora import DOWN, UP
from mm.nn.predictor import Predictor
from mm.parts.location import open_safetensors
from mm.storage.shards import Fill, Shard, shards_of

log = logging.getLogger(__name__)

Shapes = Mapping[str, tuple[int, ...]]


def base_shards(predictor: Predictor) -> dict[str, Shard]:
    """Whatever part of the predictor this rank holds, adapters aside."""
    return {name: s for name, s in shards_of(predictor).items() if not name.endswith((DOWN, UP))}


def fill(shards: Mapping[str, Shard], expert: Expert, seed: int) -> None:
    filler(expert, seed)(shards)


def filler(expert: Expert, seed: int) -> Fill:
    """Reads and checks what it can once, and then fills any of the expert's shards."""
    config = expert.config
    if not config.from_pretrained:
        return partial(initialise, seed=seed, prefix=expert.prefix)
    if names_checkpoint(config.from_pretrained):
        parent = Trained.open(config.from_pretrained)
        (theirs,) = (own for own in parent.predictor.experts() if own.suffix == expert.suffix)
        return parent.filler(theirs, filler)
    paths, shapes = config.fetch("predictor"), shapes_of(config)
    return partial(load_published, paths=paths, expected=shapes, unused=config.unused_weights)


def fill_adapters(predictor: Predictor, expert: Expert, config: Config) -> None:
    assert config.lora
    shards = {name: s for name, s in shards_of(predictor).items() if name.endswith((DOWN, UP))}
    initialise(shards, config.train.seed, expert.prefix)
    if source := config.lora.from_pretrained:
        say = log.debug  # loading the config has warned already
        if adapter := start.adapters(source, ModelSpec.of(config).predictor, say).get(
            expert.suffix
        ):
            start.start_from(shards, adapter, config.lora)


def shapes_of(config: PredictorConfig) -> Shapes:
    return {name: tuple(weight.shape) for name, weight in config.build().named_parameters()}


def check_shapes(source: object, found: Shapes, expected: Shapes) -> None:
    """Strict: every expected tensor is there with its shape, and there is no other."""
    if missing := [name for name in expected if name not in found]:
        raise UserError(f"The weights in {source} lack {some(missing)}.")
    if unknown := [name for name in found if name not in expected]:
        raise UserError(f"The weights in {source} have unknown tensors: {some(unknown)}.")
    for name, shape in expected.items():
        if found[name] != shape:
            raise UserError(
                f"{name} in {source} has the shape {list(found[name])}, "
                f"but the predictor needs {list(shape)}."
            )


def load_published(
    shards: Mapping[str, Shard], paths: Sequence[Path], expected: Shapes, unused: Sequence[str] = ()
) -> None:
    """Read this rank's slices. `expected` covers the whole model, not only this rank's part."""
    homes: dict[str, Path] = {}
    found = {}
    for path in paths:
        with open_safetensors(path) as file:
            for name in file.keys():  # noqa: SIM118
                if not any(part in name for part in unused):
                    homes[name], found[name] = path, tuple(file.get_slice(name).get_shape())
    check_shapes(paths[0].parent, found, expected)
    for name, shard in shards.items():
        if shard.local.numel():
            # The file is mapped. Opening it anew drops its pages, so no second copy builds up.
            with open_safetensors(homes[name]) as file:
                shard.local.copy_(file.get_slice(name)[shard.index])


def initialise(shards: Mapping[str, Shard], seed: int, prefix: str) -> None:
    """Each tensor is drawn whole from (seed, name) and then sliced, so no layout shows in it."""

    def draw(name: str, shard: Shard) -> None:
        generator = torch.Generator().manual_seed(derive(seed, prefix + name))
        shard.local.copy_(_fresh(name, shard.shape, generator)[shard.index])

    # A generator uses one core, which would take minutes over a large model.
    with ThreadPoolExecutor(min(torch.get_num_threads(), 8)) as pool:
        list(pool.map(draw, shards, shards.values()))


def _fresh(name: str, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    if name.endswith((".bias", UP)):
        return torch.zeros(shape)
    if not name.endswith(".weight"):  # a table of offsets
        return torch.randn(shape, generator=generator) / math.sqrt(shape[-1])
    if len(shape) == 1:  # a norm's gain
        return torch.ones(shape)
    bound = 1 / math.sqrt(math.prod(shape[1:]))
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)
