"""The one builder: the transforms that every model goes through, in their order.

Training, sampling, the planner and `SoRAModel` all call `build_model`.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch
from torch import nn

from mm.common.errors import UserError
from mm.config.values import Recompute
from mm.device import current
from mm.distributed.layout import Layout
from mm.distributed.mesh import Mesh
from mm.families.base import PredictorConfig
from mm.loading.config import Config
from mm.loading.projection import project
from mm.loading.quantized import formats_of
from mm.loading.training_adapters import TrainingAdapters
from mm.nn.lora import linear_layers
from mm.nn.model import Model
from mm.nn.quantized import quantize
from mm.nn.transformer import Transformer
from mm.nn.wrapping import wrap_forward
from mm.transforms.compile import compile_block, share_first_graph
from mm.transforms.context_parallel import split_tokens
from mm.transforms.dropout import add_dropout
from mm.transforms.graphs import Graphs, graphed_blocks, graphed_whole
from mm.transforms.lora import inject
from mm.transforms.offload import offloaded
from mm.transforms.recompute import recompute_block, waiting
from mm.transforms.streaming import Slots, WeightStream
from mm.transforms.training_adapters import add_branches
from mm.weights.shards import is_distributed

M = TypeVar("M", bound=Model)


@dataclass(frozen=True)
class Build:
    """How a model, or one pipeline stage of it, is to be built."""

    config: Config
    dtype: torch.dtype  # of frozen matrices
    weights: PredictorConfig | None = None  # a predictor that names them can be quantised
    from_files: bool = True  # false if the weights are a run's own, whatever it started from
    frozen: bool = False
    mesh: Mesh | None = None  # without one, it runs in this process and needs no process group
    sharded: bool = True
    stage: range | None = None  # the blocks that it keeps; all of them by default
    recompute: Sequence[Recompute] = ()  # for each of those; none by default
    lora_layers: Sequence[str] | None = None  # for a model that already lacks some blocks
    adapters: Sequence[str] = ()  # further ones, if it has a LoRA
    training_adapters: TrainingAdapters | None = None  # `fill` sets their weights
    slots: Slots | None = None  # if it takes turns on the device with another model
    eager: bool = False  # no compiling, graphs, offloading or streaming
    device: torch.device | None = None  # where its weights are filled; the current one by default

    @property
    def layout(self) -> Layout:
        return self.mesh.layout if self.mesh else Layout()

    @property
    def has_frozen_base(self) -> bool:
        return self.frozen or bool(self.config.lora)


def build_model(model: M, build: Build, fill: Callable[[Model], None] | None = None) -> M:
    """Transform the model in place, and return it.

    With `fill`, the model comes on the meta device, and only the weights that this rank keeps are
    allocated for `fill` to set. Without it, the weights stay where they are.
    """
    for transform in TRANSFORMS:
        transform(model, build)
    device = build.device or current().torch_device
    if build.mesh is None:
        # Streaming comes last, since `fill` may add a LoRA file's factors beside the weights.
        if fill:
            fill(model.to_empty(device=device))
        if stream := _weight_stream(model, build):
            stream.start()
        return model
    # Streamed weights are hidden first, so that they are neither sharded nor put on the device.
    if stream := _weight_stream(model, build):
        stream.hide()
    _shard(model, build, build.mesh)
    if fill:
        model.to_empty(device=device)
        with stream.loading() if stream else nullcontext():
            fill(model)
    return model


def quantize_base(model: Model, build: Build) -> None:
    if build.weights and build.has_frozen_base:
        quantize(model, formats_of(model, build.weights, build.from_files))


def project_adaln(model: Model, build: Build) -> None:
    if not (build.weights and build.has_frozen_base):
        return
    forms, adapters = build.weights.forms(), build.training_adapters
    if not (forms and adapters and any(map(forms.makes_curve, adapters.changed))):
        project(model, build.weights, build.config, download=not build.eager)


def freeze(model: Model, build: Build) -> None:
    if build.frozen:
        model.requires_grad_(False).eval().store_matrices_in(build.dtype)


def add_lora(model: Model, build: Build) -> None:
    if build.frozen or not build.config.lora:
        return
    names = None
    if build.lora_layers is not None:
        present = linear_layers(model)
        names = [name for name in build.lora_layers if name in present]
    naming = build.weights.file_spec if build.weights else None
    inject(model, build.config.lora, build.dtype, names, build.adapters, naming)


def pipeline_parallel(model: Model, build: Build) -> None:
    if build.stage is not None and isinstance(model, Transformer):
        model.keep_stage(build.stage)


def tensor_parallel(model: Model, build: Build) -> None:
    if build.mesh and build.layout.tp_size > 1 and isinstance(model, Transformer):
        from mm.transforms.tensor_parallel import parallelize_block  # DTensor is slow to import

        for block in model.own_blocks():
            parallelize_block(block, model.parallel_styles(block), build.mesh.devices["tp"])


def add_training_adapters(model: Model, build: Build) -> None:
    if build.training_adapters:
        add_branches(model, build.training_adapters, build.dtype)


def context_parallel(model: Model, build: Build) -> None:
    if build.mesh and build.layout.cp_size > 1 and isinstance(model, Transformer):
        split_tokens(model, build.mesh.cp_group)


def chunk_feed_forwards(model: Model, build: Build) -> None:
    model.chunk_feed_forwards(build.config.train.feed_forward_chunks or 1)


def recompute_and_compile(model: Model, build: Build) -> None:
    train = build.config.train
    blocks = model.own_blocks()
    modes: Sequence[Recompute] = build.recompute or ["none"] * len(blocks)
    for block, mode in zip(blocks, modes, strict=True):
        if build.eager or not train.compile:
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
    if train.compile and not build.eager and isinstance(model, Transformer):
        share_first_graph(model.row_blocks().values())


def offload_activations(model: Model, build: Build) -> None:
    if build.eager or not build.config.train.offload_activations:
        return
    blocks: list[nn.Module] = model.own_blocks()
    if isinstance(model, Transformer):
        blocks = blocks[: waiting(len(blocks), build.layout)]
    for block in blocks:
        wrap_forward(block, offloaded)


def lora_dropout(model: Model, build: Build) -> None:
    lora = build.config.lora
    if lora and lora.dropout and not build.frozen:
        add_dropout(model, build.config)


def capture_graphs(model: Model, build: Build) -> None:
    if build.eager or build.frozen or not build.config.train.cuda_graph:
        return
    if isinstance(model, Transformer):
        graphs = Graphs(nn.ModuleList(model.own_blocks()).parameters)
        model.runner = partial(graphed_blocks, graphs)
    else:
        model.graphs = Graphs(model.parameters)  # type: ignore[assignment]
        wrap_forward(model, graphed_whole)


def _weight_stream(model: Model, build: Build) -> WeightStream | None:
    count = build.config.train.stream_blocks
    if build.eager or not (count and build.weights and build.has_frozen_base):
        return None
    if count is True:
        count = len(model.own_blocks())
    # Under FSDP2, a block that stays takes less as a shard than in a slot.
    whole = bool(build.slots) and not build.layout.uses_fsdp
    return WeightStream(model, count, build.slots or Slots(), whole)


def _shard(model: Model, build: Build, mesh: Mesh) -> None:
    """Blocks are gathered in the run's precision; the rest in fp32, as timestep embedders need."""
    if not (build.sharded and mesh.layout.uses_fsdp):
        return
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    if scalars := [name for name, weight in model.named_weights().items() if not weight.ndim]:
        raise UserError(f"FSDP2 cannot shard the scalar {scalars[0]}. Give it the shape [1].")
    ranks = mesh.devices[("replicate", "shard") if mesh.layout.replicate > 1 else "shard"]
    # A frozen block is stored in the precisions that it runs in.
    gathered = None if model.fp32_matrices and build.has_frozen_base else build.config.dtype
    mixed = MixedPrecisionPolicy(gathered, torch.float32, cast_forward_inputs=False)
    for block in model.own_blocks():
        fully_shard(block, mesh=ranks, mp_policy=mixed)
    sharded = fully_shard(model, mesh=ranks)
    if build.weights and build.config.audio_ae:  # a rank with a silent clip skips some layers
        if not hasattr(sharded, "set_reduce_scatter_unused_params"):
            raise UserError("Sharding a model with sound needs torch 2.13 or newer.")
        sharded.set_reduce_scatter_unused_params(True)


TRANSFORMS: Sequence[Callable[[Model, Build], None]] = (
    quantize_base,
    project_adaln,
    freeze,
    add_lora,
    pipeline_parallel,
    tensor_parallel,
    add_training_adapters,
    context_parallel,
    chunk_feed_forwards,
    recompute_and_compile,
    offload_activations,
    lora_dropout,
    capture_graphs,
)
