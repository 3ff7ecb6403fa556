"""What a predictor's weights take, and where they are when some blocks are streamed."""

import logging
import math
from collections.abc import Iterable, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cache, cached_property
from itertools import takewhile
from typing import NamedTuple

import torch

from mm.device.transfer import host_bytes
from mm.families.adapter_shapes import trained_shapes
from mm.loading.config import Config
from mm.loading.training_adapters import read_training_adapters
from mm.nn.lora import linear_layers, targets
from mm.nn.predictor import Predictor
from mm.nn.projected import ProjectedLinear, projected_layers
from mm.nn.quantized import quantized_layers
from mm.nn.transformer import Transformer
from mm.optim import muon
from mm.optim.eight_bit import state_bytes
from mm.parallel.experts import census
from mm.transforms.order import Build, build_model
from mm.transforms.streaming import RING, streamed
from mm.transforms.training_adapters import branches_of

log = logging.getLogger(__name__)


class Weights(NamedTuple):
    total: float  # parameters
    matrices: float  # those of them in the blocks' linear layers
    adapters: float  # a LoRA's parameters
    frozen: float  # the bytes of all but the adapters, when they do not train
    moments: float  # the optimizer's bytes, for those that train

    @classmethod
    def sum(cls, parts: Iterable["Weights"]) -> "Weights":
        return cls(*map(sum, zip((0,) * len(cls._fields), *parts, strict=True)))


class PredictorWeights:
    """One expert's weights. Without `from_files` they are a run's own, whatever it started from."""

    def __init__(self, config: Config, precision: torch.dtype, from_files: bool = True) -> None:
        self._config = config
        self._build = Build(config, precision, census(config).first, from_files, eager=True)
        self.blocks = cache(self._blocks)
        self.frozen_model = cache(self._frozen_model)

    @cached_property
    def build(self) -> Build:
        """With two experts, it has the larger of their training adapters."""
        adapters = read_training_adapters(self._config, log.debug).values()
        largest = max(adapters, key=lambda each: each.size, default=None)
        return replace(self._build, training_adapters=largest)

    @cached_property
    def model(self) -> Predictor:
        """On the meta device, before any transform."""
        return self._config.spec.predictor.build()

    @property
    def transformer(self) -> Transformer:
        """Only sampling is planned for a UNet, and that needs no row of blocks."""
        assert isinstance(self.model, Transformer)
        return self.model

    @cached_property
    def lora_layers(self) -> list[str]:
        lora = self._config.lora
        return targets(self.model, lora.target_modules, lora.blocks) if lora else []

    def adapters_in(self, block: str) -> int:
        return sum(layer.startswith(f"{block}.") for layer in self.lora_layers)

    @cached_property
    def forward_only(self) -> int:
        """How many blocks come before the first layer that trains. No backward pass enters them."""
        if not self._config.lora:
            return 0
        later = (*self._block_prefixes, *(f"{name}." for name in self.transformer.head_names))
        if not all(f"{layer}.".startswith(later) for layer in self.lora_layers):
            return 0
        blocks = self.model.named_blocks()
        return len(list(takewhile(lambda block: not self.adapters_in(block), blocks)))

    @cached_property
    def backward_share(self) -> float:
        """The share of the row of blocks that a backward pass goes through."""
        if not isinstance(self.model, Transformer):
            return 1.0
        reached = len(self.model.own_blocks()) - self.forward_only
        return min(1.0, reached / len(self.model.row_blocks()))

    def _frozen_model(self) -> Predictor:
        return build_model(deepcopy(self.model), replace(self.build, frozen=True))

    @cached_property
    def projected(self) -> dict[str, ProjectedLinear]:
        """The layers that are held on a basis when they do not train."""
        return projected_layers(self.frozen_model())

    @cached_property
    def by_name(self) -> dict[str, Weights]:
        """An adapter counts with its layer's weight."""
        lora = self._config.lora
        linear = linear_layers(self.model)
        adapted = {}
        if lora:
            naming = self._config.spec.predictor.file_spec
            shapes = trained_shapes(self.model, self.lora_layers, lora, naming)
            adapted = {f"{layer}.weight": list(own.values()) for layer, own in shapes.items()}
        frozen = {name: weight.nbytes for name, weight in self.frozen_model().named_parameters()}
        for name, layer in quantized_layers(self.frozen_model()).items():
            frozen[name] = layer.format.matrix_bytes(layer.out_features, layer.in_features)
        sizes = {name: weight.numel() for name, weight in self.model.named_parameters()}
        for name, projection in self.projected.items():
            frozen[f"{name}.weight"] += projection.basis.nbytes
            if lora:
                sizes[f"{name}.weight"] = projection.weight.numel() + projection.basis.numel()
        for name, branch in branches_of(self.frozen_model()).items():
            frozen[f"{name}.weight"] += sum(weight.nbytes for weight in branch.parameters())
            sizes[f"{name}.weight"] += sum(weight.numel() for weight in branch.parameters())
        found = {}
        for name, weight in self.model.named_parameters():
            trained = adapted.get(name, []) if lora else [tuple(weight.shape)]
            adapters = sum(map(math.prod, adapted.get(name, [])))
            in_block = name.startswith(self._block_prefixes)
            matrices = sizes[name] if in_block and name.rpartition(".")[0] in linear else 0
            is_matrix = in_block and muon.is_matrix(name, weight)
            moments = sum(self._moment_bytes(shape, is_matrix) for shape in trained)
            found[name] = Weights(sizes[name], matrices, adapters, frozen[name], moments)
        return found

    @cached_property
    def _block_prefixes(self) -> tuple[str, ...]:
        return tuple(f"{name}." for name in self.model.named_blocks())

    def _moment_bytes(self, shape: tuple[int, ...], is_matrix: bool) -> float:
        optimizer = self._config.train.optimizer
        if optimizer == "adamw8bit":
            return state_bytes(shape)
        return math.prod(shape) * (
            4 if optimizer == "muon" and is_matrix and len(shape) == 2 else 8
        )

    def _blocks(self, tp: int) -> list[Weights]:
        """Each block's weights on one of `tp` ranks."""
        blocks = []
        for name, block in self.model.named_blocks().items():
            held = self.frozen_model().get_submodule(name) if self._config.lora else block
            cut_layers = self.transformer.parallel_styles(held)
            parts = []
            for key, _ in block.named_parameters():
                total, matrices, adapters, frozen, moments = self.by_name[f"{name}.{key}"]
                ranks = tp if key.rpartition(".")[0] in cut_layers else 1
                share = 1 / ranks
                if lora := self._config.lora:  # One of a LoRA's factors is cut, and no LoKr's.
                    share = 1 if lora.type == "lokr" else (1 + share) / 2
                counts = (total / ranks, matrices / ranks, adapters * share)
                parts.append(Weights(*counts, frozen / ranks, moments * share))
            blocks.append(Weights.sum(parts))
        return blocks

    @cached_property
    def ends(self) -> tuple[Weights, Weights]:
        """The embedders' weights, and the head's."""
        embed, head = [], []
        for name, weights in self.by_name.items():
            if name.partition(".")[0] in self.transformer.head_names:
                head.append(weights)
            elif not name.startswith(self._block_prefixes):
                embed.append(weights)
        return Weights.sum(embed), Weights.sum(head)

    @cached_property
    def gated(self) -> list[int]:
        """Each block's parameters in fused gated layers, which tensor parallelism copies."""
        return [
            sum(
                block.get_submodule(name).weight.numel()
                for name, style in self.transformer.parallel_styles(block).items()
                if style == "gated_column"
            )
            for block in self.model.own_blocks()
        ]

    @cached_property
    def muon_flops(self) -> int:
        """A LoRA's factors take next to none."""
        blocks = () if self._config.lora else self.model.own_blocks()
        named = (item for block in blocks for item in block.named_parameters())
        return sum(
            muon.flops(*weight.shape) for name, weight in named if muon.is_matrix(name, weight)
        )

    @cached_property
    def decoded(self) -> float:
        return decoded_bytes(self.frozen_model(), self.build.dtype)


def decoded_bytes(model: torch.nn.Module, dtype: torch.dtype) -> float:
    """The most that one of its quantised layers holds for a product."""
    most = 0.0
    for layer in quantized_layers(model).values():
        each = layer.format.decoding_bytes(layer.in_features, dtype)
        most = max(most, layer.out_features * layer.in_features * each)
    return most


class Placement(NamedTuple):
    """The bytes of one frozen model whose blocks may be streamed."""

    staying: float  # the blocks that are not streamed, and the ends
    ring: float  # the slots that the others pass through
    moving: float  # those others
    host: float


def place(blocks: Sequence[Weights], ends: Weights, count: int, whole: bool) -> Placement:
    """Streams `count` blocks. With `whole`, what stays has a copy on the host too."""
    sizes = [part.frozen for part in (*blocks, ends)]
    moving = [sizes[index] for index in streamed(count, len(blocks))]
    ring = sum(max(moving[slot::RING], default=0) for slot in range(RING))
    host = sum(map(host_bytes, sizes if whole and count else moving))
    return Placement(sum(sizes) - sum(moving), ring, sum(moving), host)
