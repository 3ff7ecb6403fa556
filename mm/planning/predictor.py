"""What a predictor's weights and activations take, for one micro-batch on one device."""

import math
import weakref
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple, get_args

import torch
import torch.nn.functional as F
from torch import nn

from mm.config.conditions import Kinds
from mm.config.values import Recompute, Shape
from mm.device import current
from mm.device.cpu import HOST
from mm.families.diffusers_config import DiffusersConfig
from mm.loading.config import Config
from mm.loading.quantized import formats_of
from mm.nn.features import AUDIO, AUDIO_TIMESTEPS, Text, by_name
from mm.nn.lora import linear_layers, targets
from mm.nn.predictor import BlockPredictor, Inputs, Pack, ParallelStyle, Predictor, Transformer
from mm.nn.quantized import quantize
from mm.optim import muon
from mm.optim.eight_bit import state_bytes
from mm.planning.tracing import LiveBytes, shapes_only
from mm.transforms.lora import inject
from mm.transforms.recompute import recompute_block

_CUT = "cut"  # labels what tensor parallelism divides


class Weights(NamedTuple):
    """Parameter counts, and then bytes."""

    total: float
    matrices: float  # in the blocks' linear layers, which are in the run's precision when frozen
    adapters: float
    frozen: float  # all but the adapters, when they do not train
    moments: float  # the optimizer's, for those that do

    @classmethod
    def sum(cls, parts: Iterable["Weights"]) -> "Weights":
        return cls(*map(sum, zip((0,) * len(cls._fields), *parts, strict=True)))


class Pass(NamedTuple):
    """The bytes of a block in one recompute mode."""

    kept: float  # from its forward pass until its backward pass
    cut: float  # the share of that which tensor parallelism divides
    around: float  # kept by the inputs, the embedders, the head and the loss
    work: float  # the most on top of both, at any moment


class PredictorMemory:
    """Blocks are traced one of each kind, as they run without compiling, which only saves."""

    def __init__(
        self,
        config: Config,
        precision: torch.dtype,
        shape: Shape,
        from_files: bool = True,
        smallest: Shape | None = None,
    ) -> None:
        """Without `from_files`, the weights are a run's own, whatever it started from."""
        self.config, self.spec = config, config.spec
        self.precision, self.shape = precision, shape
        self._smallest = smallest or shape
        self._whole = self.spec.predictor.build()
        expert = next(expert for expert in self.spec.predictor.experts() if expert.chosen)
        self._formats = formats_of(self._whole, expert.config, from_files)
        self.block_weights, self.blocks = cache(self._block_weights), cache(self._blocks)
        self._forward: dict[tuple[Shape, int, Kinds | None], float] = {}

    @cached_property
    def weights(self) -> dict[str, Weights]:
        """By parameter name. An adapter counts with its layer's weight."""
        layers, lora = linear_layers(self._whole), self.config.lora
        adapted = set(targets(self._whole, lora.target_modules)) if lora else set()
        small, one_moment = (self.config.train.optimizer == name for name in ("adamw8bit", "muon"))
        inside, found = tuple(f"{name}." for name in self._whole.named_blocks()), {}
        for name, weight in self._whole.named_parameters():
            layer, count = name.rpartition(".")[0], weight.numel()
            matrix = layer in layers and name.startswith(inside)
            rank = lora.sizes[0] if lora and layer in adapted and weight.ndim == 2 else 0
            frozen = count * (self.precision.itemsize if matrix else 4)
            if weight.ndim == 2 and (format := self._formats.get(layer)):
                frozen = len(weight) * format.row_bytes(weight.shape[1])
            trained: list[tuple[int, ...]] = [] if lora else [weight.shape]
            trained += [(rank, weight.shape[1]), (len(weight), rank)] if rank else []
            each = (
                4 if one_moment and name.startswith(inside) and muon.is_matrix(name, weight) else 8
            )
            moments = sum(state_bytes(s) if small else each * math.prod(s) for s in trained)
            found[name] = Weights(count, count * matrix, rank * sum(weight.shape), frozen, moments)
        return found

    @cached_property
    def muon_flops(self) -> int:
        """A LoRA's factors take next to none."""
        blocks = () if self.config.lora else self._whole.own_blocks()
        named = (item for block in blocks for item in block.named_parameters())
        return sum(
            muon.flops(*weight.shape) for name, weight in named if muon.is_matrix(name, weight)
        )

    @cached_property
    def decoded(self) -> float:
        """The most that a quantised layer holds for one product: its matrix, and for formats
        under a byte a weight, about as much again on the way there."""
        layers = [self.weights[f"{name}.weight"] for name in self._formats]
        size = self.precision.itemsize
        return max((w.total * (size + 2 * (w.frozen < w.total)) for w in layers), default=0)

    def _block_weights(self, tp: int) -> list[Weights]:
        """Each block's parameter counts on one of `tp` ranks."""
        blocks = []
        for name, block in self._transformer.named_blocks().items():
            cuts, own = self._transformer.parallel_styles(block), []
            for key, _ in block.named_parameters():
                total, matrices, adapters, frozen, moments = self.weights[f"{name}.{key}"]
                ranks = tp if key.rpartition(".")[0] in cuts else 1
                # Only one of an adapter's two factors is cut.
                share = (1 + 1 / ranks) / 2 if self.config.lora else 1 / ranks
                counts = (total / ranks, matrices / ranks, adapters * share)
                own.append(Weights(*counts, frozen / ranks, moments * share))
            blocks.append(Weights.sum(own))
        return blocks

    @cached_property
    def end_weights(self) -> tuple[Weights, Weights]:
        """The parameter counts of the embedders, and of the head."""
        model, ends = self._transformer, (list[Weights](), list[Weights]())
        inside = tuple(f"{name}." for name in model.named_blocks())
        head = model.head_names if isinstance(model, Transformer) else ()
        for name, weights in self.weights.items():
            if not name.startswith(inside):
                ends[name.partition(".")[0] in head].append(weights)
        return Weights.sum(ends[0]), Weights.sum(ends[1])

    @property
    def _transformer(self) -> BlockPredictor:
        assert isinstance(self._whole, BlockPredictor)
        return self._whole

    @cached_property
    def _kinds(self) -> dict[type, str]:
        return {type(block): name for name, block in self._whole.named_blocks().items()}

    def clips_per_pass(self, shape: Shape) -> int:
        train = self.config.train
        if not train.pack_tokens:
            return self.config.clips_per_pass
        fitting = train.pack_tokens // self.spec.sequence_length(shape)
        return max(1, min(fitting, train.global_batch_size))

    def _fullest(self) -> list[list[tuple[Shape, int]]]:
        """The passes that may take the most memory, as shapes and their counts. A pack of small
        samples has more text than one of large samples."""
        (large, small), most = (self.shape, self._smallest), self.config.train.pack_tokens
        count = self.clips_per_pass(large)
        if not most or small == large:
            return [[(large, count)]]
        left = (most - count * self.spec.sequence_length(large)) // self.spec.sequence_length(small)
        more = min(left, self.config.train.global_batch_size - count)
        # Samples in separate batches have a modulation for each token, as mixed shapes do.
        mixed = [(large, count), (small, more)] if more > 0 else [(large, count - 1), (large, 1)]
        return [[own for own in mixed if own[1]], [(small, self.clips_per_pass(small))]]

    def _blocks(self, chunks: int) -> list[Mapping[Recompute, Pass]]:
        def fullest(name: str, mode: Recompute) -> Pass:
            passes = (self._train(name, mode, chunks, batches) for batches in self._fullest())
            return Pass(*map(max, zip(*passes, strict=True)))

        traced = {
            kind: {mode: fullest(name, mode) for mode in get_args(Recompute)}
            for kind, name in self._kinds.items()
        }
        return [traced[type(block)] for block in self._whole.own_blocks()]

    def forward(self, shape: Shape, batch: int, kinds: Kinds | None = None) -> float:
        """The peak of a pass without gradients. The conditions are by default training's most."""
        batch = batch if self.spec.predictor.family.batched else 1
        if (key := (shape, batch, kinds)) not in self._forward:
            predictor = self._only(list(self._kinds.values())).requires_grad_(False)
            predictor.store_matrices_in(self.precision)
            predictor.chunk_feed_forwards(self.config.train.feed_forward_chunks or 1)
            conditions = self._conditions(shape, kinds)
            with shapes_only(), torch.no_grad():
                predictor.to_empty(device=HOST)
                with LiveBytes() as live, current().autocast(self.precision):
                    predictor(self._inputs(shape, batch, conditions))
            # From the second block on, the first one's input is still held.
            width = self.spec.predictor.dimensions.width * self.precision.itemsize
            held = max(1, self.spec.predictor.held_states) * batch
            self._forward[key] = live.peak + held * self.spec.tokens(shape) * width
        return self._forward[key] + self.decoded

    def _only(self, blocks: Sequence[str]) -> Predictor:
        """A wrapped model cannot run without a kind of block, so it keeps one of each."""
        config = self.spec.predictor
        predictor = (config.shallow() if isinstance(config, DiffusersConfig) else config).build()
        if isinstance(predictor, Transformer):
            predictor.drop_blocks([name for name in predictor.named_blocks() if name not in blocks])
        return predictor

    def _train(
        self, name: str, mode: Recompute, chunks: int, batches: Sequence[tuple[Shape, int]]
    ) -> Pass:
        predictor, live = self._only([name]), LiveBytes()
        predictor.chunk_feed_forwards(chunks)
        if lora := self.config.lora:
            present = linear_layers(predictor)
            quantize(predictor, {k: format for k, format in self._formats.items() if k in present})
            names = [
                layer for layer in targets(self._whole, lora.target_modules) if layer in present
            ]
            inject(predictor, lora, self.precision, names)
        blocks, kind = predictor.own_blocks(), type(self._whole.get_submodule(name))
        block = next(block for block in blocks if type(block) is kind)
        growth = {own: _Growth(own, live) for own in blocks}
        _label_cut_tensors(block, self._transformer.parallel_styles(block), live)
        for own in blocks:
            recompute_block(own, mode)
        conditions = {shape: self._conditions(shape, None) for shape, _ in batches}
        with shapes_only():
            for weight in predictor.to_empty(device=HOST).parameters():
                weight.grad = torch.empty_like(weight) if weight.requires_grad else None
            with live:
                inputs = Pack(self._inputs(s, count, conditions[s]) for s, count in batches)
                # So that the block's input takes a gradient, as it does in all but the first.
                inputs[0].latents.requires_grad_()
                with current().autocast(self.precision):
                    output = predictor(inputs if len(inputs) > 1 else inputs[0])
                outputs = output if isinstance(output, Pack) else by_name(output).values()
                losses = [F.mse_loss(own.float(), torch.empty(own.shape)) for own in outputs]
                kept, cut = live.now, live.by_label[_CUT]
                each = {own: measured.kept() for own, measured in growth.items()}
                torch.autograd.backward(losses)
        work = live.peak - kept + self.decoded * bool(lora)
        return Pass(each[block], cut / each[block], kept - sum(each.values()), work)

    def _conditions(self, shape: Shape, kinds: Kinds | None) -> Mapping[str, Sequence[int]]:
        if kinds is None:
            return self.spec.stored_shapes(shape)
        return {name: tensor.shape for name, tensor in self.spec.outline(shape, kinds).items()}

    def _inputs(self, shape: Shape, batch: int, shapes: Mapping[str, Sequence[int]]) -> Inputs:
        """Empty inputs for this clip shape, with captions of the greatest length."""
        spec, (frames, *area) = self.spec, self.spec.ae.latent_shape(shape)
        conditions = {name: torch.empty(*size) for name, size in shapes.items()}
        frames += spec.lead_frames(frames)
        frames += sum(own.shape[1] for own in spec.conditioning.leading(conditions))
        conditions |= {AUDIO_TIMESTEPS: torch.empty(1)} if AUDIO in conditions else {}
        by_frame = spec.diffusion.condition_frames or any(n.startswith("clean_") for n in shapes)
        text = tuple(
            Text(torch.empty(batch, e.max_states, width), (e.max_states,) * batch, e.max_states)
            for e, width in zip(spec.text_encoders, spec.text_widths, strict=True)
        )
        return Inputs(
            torch.empty(batch, spec.ae.latent_channels, frames, *area),
            torch.empty((batch, frames) if by_frame else (batch,)),
            text,
            {name: torch.stack([own] * batch) for name, own in conditions.items()},
        )


class _Growth:
    """What a block's forward pass adds to the live bytes."""

    def __init__(self, block: nn.Module, live: LiveBytes) -> None:
        self._added, self._input, self._received = 0, 0, weakref.WeakSet[Any]()

        def before(_: nn.Module, inputs: Any, named: Any) -> None:
            self._received.add(storage := (*inputs, *named.values())[0].untyped_storage())
            self._added, self._input = -live.now, storage.nbytes()

        def after(*_: Any) -> None:
            self._added += live.now

        block.register_forward_pre_hook(before, with_kwargs=True)
        block.register_forward_hook(after)

    def kept(self) -> int:
        """The output counts, as the next block's input. So this one's does if it is kept."""
        return self._added - self._input * (not self._received)


def _label_cut_tensors(
    block: nn.Module, styles: Mapping[str, ParallelStyle], live: LiveBytes
) -> None:
    """They arise from a layer that is cut by outputs, up to the one that joins the ranks again."""

    def switch(label: str) -> Any:
        return lambda *_: setattr(live, "label", label)

    for name, style in styles.items():
        if style in ("column", "row", "gather"):
            block.get_submodule(name).register_forward_pre_hook(switch(_CUT * (style == "column")))
