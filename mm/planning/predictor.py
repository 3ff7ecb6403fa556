"""What a predictor's passes take on one device, traced with one block of each kind."""

import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from mm.config.conditions import Kinds
from mm.config.values import Recompute, Shape
from mm.device import current
from mm.device.cpu import HOST
from mm.families.capabilities import supports
from mm.families.tracing import condition_shapes, empty_inputs, kind_of
from mm.loading.config import Config
from mm.media.references import ReferenceSets
from mm.nn.block import Block, BlockRunner, ParallelStyle, run_blocks
from mm.nn.features import by_name
from mm.nn.predictor import Predictor
from mm.nn.states import Context, Hidden, Pack
from mm.nn.transformer import Transformer
from mm.planning.live_bytes import LiveBytes, shapes_only
from mm.planning.weights import PredictorWeights
from mm.transforms.order import build_model

_CUT = "cut"  # labels what tensor parallelism divides
# Whether the tensors that arise after a layer of this style are cut.
_LABELS = {"column": _CUT, "gated_column": _CUT, "row": "", "gather": ""}

Batches = Sequence[tuple[Shape, int]]  # of one pass: each shape, and how many samples have it


class BlockBytes(NamedTuple):
    """What a block takes in training, in one recompute mode."""

    kept: float  # from its forward pass until its backward pass
    cut: float  # the share of that which tensor parallelism divides
    around: float  # kept by the inputs, the embedders, the head and the loss
    work: float  # the most on top of both, at any moment


class ForwardBytes(NamedTuple):
    """What a pass without gradients takes."""

    peak: float
    text_keys: float  # that all blocks together can keep from one step of sampling to the next
    states: float  # that the blocks hand to the head, for one sample

    def step_cache(self, setting: float, rows: int, batch: int) -> float:
        """What that adds, for `rows` in all of a step's passes and `batch` in the largest."""
        if setting == 1:
            return 0
        # A threshold keeps two whole steps, and the first block's residual of one row.
        kept = 2 * rows + 1 if setting < 1 else rows
        # The first block's output waits for the last one's.
        return (kept + batch) * self.states


class Handoff(NamedTuple):
    """What one sample passes from block to block, and so from one pipeline stage to the next."""

    split: int  # the bytes that context parallelism and routing divide
    whole: int  # the bytes that every rank has
    whole_share: float  # of the states that blocks change, the share that every rank has
    dtypes: Mapping[str, torch.dtype]  # of the states, by stream


class Traces(NamedTuple):
    """Each is traced when it is first asked for. None depends on how the weights are quantised."""

    blocks: Callable[[int, Recompute], list[BlockBytes]]
    forward: Callable[..., ForwardBytes]
    handoff: Callable[[], Handoff]


class PredictorMemory:
    """Blocks are traced without compiling. Compiled, they take about as much or less."""

    def __init__(
        self,
        config: Config,
        precision: torch.dtype,
        shape: Shape,
        from_files: bool = True,
        smallest: Shape | None = None,
        references: ReferenceSets = (),
        base_clip: Shape | None = None,
    ) -> None:
        """`shape` and `smallest` are the extremes of the training clips.

        `base_clip` is the shape of those that the base generates, which have a pass each.
        """
        self.config = config
        self.spec = replace(config.spec, references=references)
        self.precision = precision
        self.shape = shape
        self._smallest = smallest or shape
        self._base_clip = base_clip
        self.weights = PredictorWeights(config, precision, from_files)
        self.traces = Traces(cache(self._blocks), cache(self._forward), cache(self._trace_handoff))

    @cached_property
    def decoded(self) -> float:
        """What a quantised layer holds inside its operator, where no trace sees it."""
        return self.weights.decoded

    def blocks(self, chunks: int, mode: Recompute) -> list[BlockBytes]:
        """For every block, in the order of `named_blocks`."""
        decoded = self.decoded if self.config.lora else 0
        traced = self.traces.blocks(chunks, mode)
        return [block._replace(work=block.work + decoded) for block in traced]

    def forward(
        self, shape: Shape, batch: int, kinds: Kinds | None = None, frozen: bool = False
    ) -> ForwardBytes:
        """Without `kinds`, the conditions are the most that training has."""
        traced = self.traces.forward(shape, batch, kinds, frozen)
        return traced._replace(peak=traced.peak + self.decoded)

    @property
    def handoff(self) -> Handoff:
        """For the largest clip, once a block of each kind has run."""
        return self.traces.handoff()

    @cached_property
    def _kinds(self) -> dict[str, Hashable]:
        model = self.weights.model
        row = model.row_blocks() if isinstance(model, Transformer) else {}
        return {name: kind_of(block) for name, block in row.items()}

    @cached_property
    def _examples(self) -> dict[Hashable, str]:
        """The name of a block of each kind: the first of those that have the most adapters."""
        names: dict[Hashable, list[str]] = {}
        for name, kind in self._kinds.items():
            names.setdefault(kind, []).append(name)
        return {kind: max(alike, key=self.weights.adapters_in) for kind, alike in names.items()}

    def _build(
        self,
        names: Iterable[str],
        runner: BlockRunner,
        chunks: int | None = None,
        recompute: Recompute = "none",
        frozen: bool = False,
    ) -> Predictor:
        """The predictor with only these blocks in its row. Those that `embed` runs all stay."""
        whole = self.weights.model
        # Building every block takes as long as a trace. A block in the memo is copied as None.
        dropped = (whole.get_submodule(name) for name in self._kinds.keys() - names)
        model = deepcopy(whole, dict.fromkeys(map(id, dropped)))
        if isinstance(model, Transformer):
            model.runner = runner
        build = replace(
            self.weights.build,
            config=self.config.with_values({"train.feed_forward_chunks": chunks}),
            frozen=frozen,
            recompute=[recompute] * len(model.own_blocks()),
            lora_layers=self.weights.lora_layers,
        )
        return build_model(model, build)

    def clips_per_pass(self, shape: Shape) -> int:
        train = self.config.train
        if not train.pack_tokens:
            return self.config.clips_per_pass
        fitting = train.pack_tokens // self.spec.sequence_length(shape)
        return max(1, min(fitting, train.global_batch_size))

    def _fullest_passes(self) -> list[Batches]:
        """A pack of small samples has more text than one of large samples, so both are tried."""
        train = self.config.train
        large, small = self.shape, self._smallest
        count = self.clips_per_pass(large)
        if not train.pack_tokens or small == large:
            return [[(large, count)]]
        room = train.pack_tokens - count * self.spec.sequence_length(large)
        more = min(room // self.spec.sequence_length(small), train.global_batch_size - count)
        # Samples in separate batches have a modulation for each token, as mixed shapes do.
        mixed = [(large, count), (small, more)] if more > 0 else [(large, count - 1), (large, 1)]
        mixed = [(shape, samples) for shape, samples in mixed if samples]
        return [mixed, [(small, self.clips_per_pass(small))]]

    def _blocks(self, chunks: int, mode: Recompute) -> list[BlockBytes]:
        traced: dict[str, BlockBytes] = {}
        fullest = self._fullest_passes()
        if self._base_clip:
            fullest.append([(self._base_clip, 1)])
        for example in self._examples.values():
            passes = [self._train(example, mode, chunks, batches) for batches in fullest]
            for name in passes[0]:
                most = map(max, zip(*(blocks[name] for blocks in passes), strict=True))
                traced[name] = BlockBytes(*most)
        row = (self._examples[kind] for kind in self._kinds.values())
        return [traced[name] for name in (*self.weights.transformer.embed_blocks(), *row)]

    def _train(
        self, example: str, mode: Recompute, chunks: int, batches: Batches
    ) -> dict[str, BlockBytes]:
        """A forward and a backward pass through that block of the row, and those of `embed`."""
        model = self._build([example], partial(_run_in_dtypes, self.handoff.dtypes), chunks, mode)
        live = LiveBytes()
        growth = {name: _Growth(block, live) for name, block in model.named_blocks().items()}
        block = model.get_submodule(example)
        # Every rank computes a LoKr's update whole, so none of its block is counted as cut.
        if not (self.config.lora and self.config.lora.type == "lokr"):
            _label_cut_tensors(block, self.weights.transformer.parallel_styles(block), live)
        conditions = {shape: condition_shapes(self.spec, shape) for shape, _ in batches}
        with shapes_only():
            for weight in model.to_empty(device=HOST).parameters():
                weight.grad = torch.empty_like(weight) if weight.requires_grad else None
            with live:
                inputs = Pack(empty_inputs(self.spec, s, n, conditions[s]) for s, n in batches)
                # The block's input then takes a gradient, as it does in all blocks but the first.
                for stream in inputs[0].all_streams.values():
                    stream.latents.requires_grad_()
                with current().autocast(self.precision):
                    output = model(inputs if len(inputs) > 1 else inputs[0])
                outputs = output if isinstance(output, Pack) else by_name(output).values()
                losses = [F.mse_loss(x.float(), torch.empty(x.shape)) for x in outputs]
                before_backward = live.now
                kept = {name: measured.kept() for name, measured in growth.items()}
                cut = {example: live.by_label[_CUT] / kept[example]}
                torch.autograd.backward(losses)
        around = before_backward - sum(kept.values())
        work = live.peak - before_backward
        return {name: BlockBytes(kept[name], cut.get(name, 0), around, work) for name in kept}

    def _forward(self, shape: Shape, batch: int, kinds: Kinds | None, frozen: bool) -> ForwardBytes:
        if not supports(self.spec.predictor, "batching"):
            batch = 1
        text_keys: dict[nn.Module, int] = {}
        states = [0]

        def run(blocks: Sequence[Block], hidden: Hidden, context: Context) -> Hidden:
            for block in blocks:
                text_keys[block] = _bytes(block.text_keys(hidden.text, context))
            after = run_blocks(blocks, hidden, context)
            states.append(_bytes(after.states(*after.streams)))
            return after

        # A second block shows what stays of the first one's input.
        names = [*self._examples.values(), *list(self._kinds)[:2]]
        model = self._build(names, run, self.config.train.feed_forward_chunks, frozen=frozen)
        peak = self._peak_without_gradients(model, shape, batch, kinds)
        examples = (model.get_submodule(self._examples[kind]) for kind in self._kinds.values())
        all_keys = sum(text_keys[block] for block in examples)
        if self.spec.diffusion.perturbed_passes:  # Such a pass starts from the prompts' states.
            peak += math.ceil(batch / 2) * max(states) // batch
        return ForwardBytes(peak, all_keys / batch, max(states) / batch)

    def _trace_handoff(self) -> Handoff:
        found = []

        def run(blocks: Sequence[Block], hidden: Hidden, context: Context) -> Hidden:
            after = run_blocks(blocks, hidden, context)
            found.append(_handoff(hidden, after, self.weights.transformer.aligned_streams))
            return after

        model = self._build(self._examples.values(), run, frozen=True)
        self._peak_without_gradients(model, self.shape, batch=1)
        return found[0]

    def _peak_without_gradients(
        self, model: Predictor, shape: Shape, batch: int, kinds: Kinds | None = None
    ) -> int:
        conditions = condition_shapes(self.spec, shape, kinds)
        with shapes_only(), torch.no_grad():
            model.to_empty(device=HOST)
            with LiveBytes() as live, current().autocast(self.precision):
                model(empty_inputs(self.spec, shape, batch, conditions))
        return live.peak


def _bytes(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(tree) if isinstance(leaf, Tensor))


def _handoff(before: Hidden, after: Hidden, aligned: Sequence[str]) -> Handoff:
    split = _bytes(after.states(*aligned))
    states = after.states(*after.streams)
    changed = _bytes(states) + (0 if after.text is before.text else after.text.nbytes)
    dtypes = {name: tensor.dtype for name, tensor in states.items()}
    return Handoff(split, _bytes(after) - split, 1 - split / changed, dtypes)


def _run_in_dtypes(
    dtypes: Mapping[str, torch.dtype], blocks: Sequence[Block], hidden: Hidden, context: Context
) -> Hidden:
    """Gives the states the types that they have after a block, which may be wider than before."""
    states = hidden.states(*hidden.streams)
    widened = {name: x.to(dtypes.get(name, x.dtype)) for name, x in states.items()}
    return run_blocks(blocks, hidden.with_states(widened), context)


class _Growth:
    """What a block's forward pass adds to the live bytes."""

    def __init__(self, block: nn.Module, live: LiveBytes) -> None:
        self._added = 0
        self._input_bytes = 0
        self._input = weakref.WeakSet[Any]()

        def before(_: nn.Module, inputs: Any) -> None:
            storage = inputs[0].untyped_storage()
            self._input.add(storage)
            self._input_bytes = storage.nbytes()
            self._added = -live.now

        def after(*_: Any) -> None:
            self._added += live.now

        block.register_forward_pre_hook(before)
        block.register_forward_hook(after)

    def kept(self) -> int:
        """The output counts as the next block's input. So it is not kept if the input is freed."""
        return self._added if self._input else self._added - self._input_bytes


def _label_cut_tensors(
    block: nn.Module, styles: Mapping[str, ParallelStyle], live: LiveBytes
) -> None:
    """They arise from a layer that is cut by outputs, up to the one that joins the ranks again."""

    def switch(label: str, *_: Any) -> None:
        live.label = label

    for name, style in styles.items():
        if style in _LABELS:
            block.get_submodule(name).register_forward_pre_hook(partial(switch, _LABELS[style]))
