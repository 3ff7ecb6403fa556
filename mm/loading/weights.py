"""Where a predictor's weights come from: published files, a run, or the seed."""

import logging
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from mm.common.errors import UserError, some
from mm.common.runs import names_checkpoint
from mm.common.seeding import derive
from mm.families.base import Expert
from mm.loading.config import Config
from mm.loading.lora import start
from mm.loading.trained import Trained
from mm.nn.lora import GROWTH, SECOND, TRAINED, UP, merge
from mm.nn.model import Model
from mm.nn.projected import fill
from mm.weights.checkpoint import verify_once
from mm.weights.finite import require_finite
from mm.weights.location import open_safetensors
from mm.weights.naming import Shapes
from mm.weights.shards import Shard
from mm.weights.source import WeightSource

log = logging.getLogger(__name__)


@dataclass
class RandomWeights(WeightSource):
    """Each tensor is drawn whole from (seed, name) and then sliced, so no layout shows in it."""

    seed: int
    prefix: str

    def read(self, shards: Mapping[str, Shard]) -> None:
        def draw(name: str, shard: Shard) -> None:
            generator = torch.Generator().manual_seed(derive(self.seed, self.prefix + name))
            shard.local.copy_(_fresh(name, shard.shape, generator)[shard.index])

        # A generator uses one core, which would take minutes over a large model.
        with ThreadPoolExecutor(min(torch.get_num_threads(), 8)) as pool:
            list(pool.map(draw, shards, shards.values()))


class FileWeights(WeightSource):
    """One safetensors file or several, from a folder or the hub."""

    def __init__(self, paths: Sequence[Path], expected: Shapes, unused: Sequence[str] = ()) -> None:
        """`expected` covers the whole model, not only this rank's part."""
        self._homes: dict[str, Path] = {}
        found = {}
        for path in paths:
            with open_safetensors(path) as file:
                for name in file.keys():  # noqa: SIM118
                    if not any(part in name for part in unused):
                        self._homes[name] = path
                        found[name] = tuple(file.get_slice(name).get_shape())
        check_shapes(paths[0].parent, found, expected)

    def read(self, shards: Mapping[str, Shard]) -> None:
        for name, shard in shards.items():
            if shard.local.numel():
                # The file is mapped. Opening it anew drops its pages, so no second copy builds up.
                with open_safetensors(self._homes[name]) as file:
                    values = file.get_slice(name)[shard.index]
                    shard.local.copy_(require_finite(values, name, self._homes[name]))


class RunWeights(WeightSource):
    """A checkpoint's, with any adapters merged into the base that they were trained on."""

    def __init__(self, run: Trained, expert: Expert) -> None:
        """`expert` names that base."""
        verify_once(run.folder)
        self._run = run
        self._prefix = expert.prefix
        self.base: WeightSource | None = None  # unless the checkpoint holds the whole model
        if base := run.base(expert):
            self.base = open_weights(base, run.manifest.config["train"]["seed"])
            self.adapter = run.adapter(base)

    def read(self, shards: Mapping[str, Shard]) -> None:
        if self.base:
            self.base.read(shards)
            merge(shards, self.adapter, self.base)
        else:
            self._run.read({self._prefix + name: shard for name, shard in shards.items()})


def open_weights(expert: Expert, seed: int) -> WeightSource:
    config = expert.config
    if not config.from_pretrained:
        return RandomWeights(seed, expert.prefix)
    if names_checkpoint(config.from_pretrained):
        parent = Trained.open(config.from_pretrained)
        counterpart = {other.suffix: other for other in parent.predictor.experts()}[expert.suffix]
        parent.check_base(counterpart, "start from a run that does not need them")
        return RunWeights(parent, counterpart)
    paths = config.fetch("predictor")
    if config.is_single_file:
        return config.file_weights()
    return FileWeights(paths, config.tensor_shapes(), config.unused_weights)


def fill_base(predictor: Model, expert: Expert, seed: int) -> None:
    """Whatever part of the predictor this rank holds, adapters aside."""
    shards = {name: s for name, s in predictor.shards().items() if not name.endswith(TRAINED)}
    fill(predictor, shards, open_weights(expert, seed))


def fill_adapters(predictor: Model, expert: Expert, config: Config) -> None:
    assert config.lora
    shards = {name: s for name, s in predictor.shards().items() if name.endswith(TRAINED)}
    RandomWeights(config.train.seed, expert.prefix).read(shards)
    if source := config.lora.from_pretrained:
        say = log.debug  # loading the config has warned already
        if adapter := start.adapters(source, config.spec.predictor, say).get(expert.suffix):
            base = partial(open_weights, expert, config.train.seed)
            start.start_from(shards, adapter, config.lora, expert.config, base)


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


def _fresh(name: str, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    if name.endswith((".bias", UP, SECOND, GROWTH)):
        return torch.zeros(shape)
    if not name.endswith(".weight"):  # a table of offsets
        return torch.randn(shape, generator=generator) / math.sqrt(shape[-1])
    if len(shape) == 1:  # a norm's gain
        return torch.ones(shape)
    bound = 1 / math.sqrt(math.prod(shape[1:]))
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)
