"""The transforms that every network is built through, in their one order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import nn

from mm.common.errors import UserError
from mm.config.values import Recompute
from mm.distributed.mesh import Mesh
from mm.families.base import PredictorConfig
from mm.loading.config import Config
from mm.loading.quantized import formats_of
from mm.nn.model import Model
from mm.nn.predictor import BlockPredictor, Transformer
from mm.nn.quantized import quantize
from mm.nn.wrapping import wrap_forward
from mm.transforms.compile import compile_block
from mm.transforms.context_parallel import split_tokens
from mm.transforms.graphs import Graphs, graphed_blocks, graphed_whole
from mm.transforms.lora import inject
from mm.transforms.offload import offloaded
from mm.transforms.recompute import recompute_block, waiting
from mm.transforms.streaming import Slots, Stream
from mm.weights.shards import is_distributed


@dataclass(frozen=True)
class Build:
    """How one stage of a network is to be built."""

    config: Config
    mesh: Mesh
    stage: range  # of a transformer's blocks
    recompute: Sequence[Recompute]  # for each of them
    frozen: bool = False
    sharded: bool = True
    weights: PredictorConfig | None = None  # where a predictor's come from, and in which format
    slots: Slots | None = None  # if it takes turns on the device with another network
    adapters: Sequence[str] = ()  # beside its own, if it has a LoRA
    streams: list[Stream] = field(default_factory=list)  # `stream` leaves its own here

    @property
    def has_frozen_base(self) -> bool:
        return self.frozen or bool(self.config.lora)


def quantize_base(model: Model, build: Build) -> None:
    if build.weights and build.has_frozen_base:
        quantize(model, formats_of(model, build.weights))


def freeze(model: Model, build: Build) -> None:
    if build.frozen:
        model.requires_grad_(False).eval().store_matrices_in(build.config.dtype)


def add_lora(model: Model, build: Build) -> None:
    if build.config.lora and not build.frozen:
        inject(model, build.config.lora, build.config.dtype, more=build.adapters)


def pipeline_parallel(model: Model, build: Build) -> None:
    if isinstance(model, Transformer):
        model.keep_stage(build.stage)
        if not (build.frozen or any(weight.requires_grad for weight in model.parameters())):
            raise UserError(
                f"lora.target_modules leaves the stage of blocks {build.stage.start} to "
                f"{build.stage.stop - 1} nothing to train."
            )


def tensor_parallel(model: Model, build: Build) -> None:
    if build.mesh.layout.tp_size > 1 and isinstance(model, BlockPredictor):
        from mm.transforms.tensor_parallel import parallelize_block  # DTensor is slow to import

        for block in model.own_blocks():
            parallelize_block(block, model.parallel_styles(block), build.mesh.devices["tp"])


def context_parallel(model: Model, build: Build) -> None:
    if build.mesh.layout.cp_size > 1 and isinstance(model, Transformer):
        split_tokens(model, build.mesh.cp_group)


def chunk_feed_forwards(model: Model, build: Build) -> None:
    model.chunk_feed_forwards(build.config.train.feed_forward_chunks or 1)


def recompute_and_compile(model: Model, build: Build) -> None:
    train = build.config.train
    for block, mode in zip(model.own_blocks(), build.recompute, strict=True):
        if not train.compile:
            recompute_block(block, mode)
            continue
        # torch 2.13 fails on a compiled graph that both has DTensor weights and repeats attention.
        # So there, selective keeps all attention, and full recomputes around the graph.
        sharded = any(map(is_distributed, block.parameters()))
        if sharded and mode == "full":
            compile_block(block, any_length=not train.cuda_graph)
            recompute_block(block, mode)
            continue
        recompute_block(block, mode, sharded, "unpacked" if train.pack_tokens else "all")
        compile_block(block, any_length=not train.cuda_graph)
        if train.pack_tokens:  # a pack's attention breaks the graph, so this goes around the pieces
            recompute_block(block, mode, passes="packed")


def offload_activations(model: Model, build: Build) -> None:
    blocks: list[nn.Module] = model.own_blocks()
    if isinstance(model, BlockPredictor):
        blocks = blocks[: waiting(len(blocks), build.mesh.layout)]
    for block in blocks if build.config.train.offload_activations else ():
        wrap_forward(block, offloaded)


def capture_graphs(model: Model, build: Build) -> None:
    if not build.config.train.cuda_graph or build.frozen:
        return
    if isinstance(model, Transformer):
        graphs = Graphs(nn.ModuleList(model.own_blocks()).parameters)
        model.runner = partial(graphed_blocks, graphs)
    else:
        model.graphs = Graphs(model.parameters)  # type: ignore[assignment]
        wrap_forward(model, graphed_whole)


def stream(model: Model, build: Build) -> None:
    count = build.config.train.stream_blocks
    if count and build.weights and build.has_frozen_base:
        count = len(model.own_blocks()) if count is True else count
        # Under FSDP2, a block that stays takes less as a shard than in a slot.
        whole = bool(build.slots) and not build.mesh.layout.uses_fsdp
        build.streams.append(Stream(model, count, build.slots or Slots(), whole))
        build.streams[0].hide()


def shard(model: Model, build: Build) -> None:
    """Blocks are gathered in the run's precision; the rest in fp32, as timestep embedders need."""
    if not (build.sharded and (layout := build.mesh.layout).uses_fsdp):
        return
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    if scalars := [name for name, weight in model.named_weights().items() if not weight.ndim]:
        raise UserError(f"FSDP2 cannot shard the scalar {scalars[0]}. Give it the shape [1].")
    ranks = build.mesh.devices[("replicate", "shard") if layout.replicate > 1 else "shard"]
    mixed = MixedPrecisionPolicy(build.config.dtype, torch.float32, cast_forward_inputs=False)
    for block in model.own_blocks():
        fully_shard(block, mesh=ranks, mp_policy=mixed)
    sharded = fully_shard(model, mesh=ranks)
    if build.weights and build.config.audio_ae:  # a rank with a silent clip skips some layers
        if not hasattr(sharded, "set_reduce_scatter_unused_params"):
            raise UserError("Sharding a model with sound needs torch 2.13 or newer.")
        sharded.set_reduce_scatter_unused_params(True)


TRANSFORMS: Sequence[Callable[[Model, Build], None]] = (
    quantize_base,
    freeze,
    add_lora,
    pipeline_parallel,
    tensor_parallel,
    context_parallel,
    chunk_feed_forwards,
    recompute_and_compile,
    offload_activations,
    capture_graphs,
    stream,
    shard,
)
