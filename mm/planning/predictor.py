"""What a predictor's weights and activations take, for one micro-batch on one device."""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple, get_args

import torch
import torch.nn.functional as F
from torch import nn

from mm.config.values import Recompute, Shape
from mm.device import current
from mm.device.cpu import HOST
from mm.families.config import Config
from mm.nn.features import Text
from mm.nn.lora import linear_layers, targets
from mm.nn.predictor import Block, Inputs, Predictor, Transformer
from mm.planning.encoders import IMAGE_TOKENS
from mm.planning.tracing import LiveBytes, shapes_only
from mm.transforms.lora import inject
from mm.transforms.recompute import recompute_block

_CUT = "cut"  # labels what tensor parallelism divides


class Weights(NamedTuple):
    """Parameter counts."""

    total: float
    matrices: float  # in the blocks' linear layers, which are in the run's precision when frozen
    adapters: float

    @classmethod
    def sum(cls, parts: Iterable["Weights"]) -> "Weights":
        return cls(*map(sum, zip((0, 0, 0), *parts, strict=True)))

    def frozen_bytes(self, precision: torch.dtype) -> float:
        return precision.itemsize * self.matrices + 4 * (self.total - self.matrices)


class Pass(NamedTuple):
    """The bytes of a block in one recompute mode."""

    kept: float  # from its forward pass until its backward pass
    cut: float  # the share of that which tensor parallelism divides
    around: float  # kept by the inputs, the embedders, the head and the loss
    work: float  # the most on top of both, at any moment


class PredictorMemory:
    """Blocks are traced one of each kind, as they run without compiling, which only saves."""

    def __init__(self, config: Config, precision: torch.dtype, shape: Shape) -> None:
        self.config, self.spec = config, config.spec
        self.precision, self.shape = precision, shape
        self._whole = self.spec.predictor.build()
        self.block_weights = cache(self._block_weights)
        self._forward: dict[tuple[Shape, int], float] = {}

    @cached_property
    def weights(self) -> dict[str, Weights]:
        """By parameter name. An adapter counts with its layer's weight."""
        layers, lora = linear_layers(self._whole), self.config.lora
        adapted = set(targets(self._whole, lora.target_modules)) if lora else set()
        inside, found = tuple(f"{name}." for name in self._whole.named_blocks()), {}
        for name, weight in self._whole.named_parameters():
            layer, count = name.rpartition(".")[0], weight.numel()
            matrix = layer in layers and name.startswith(inside)
            rank = lora.sizes[0] if lora and layer in adapted and weight.ndim == 2 else 0
            found[name] = Weights(count, count * matrix, rank * sum(weight.shape))
        return found

    def _block_weights(self, tp: int) -> list[Weights]:
        """Each block's parameter counts on one of `tp` ranks."""
        blocks = []
        for name, block in self._transformer.named_blocks().items():
            cuts, own = block.parallel_styles(), []
            for key, _ in block.named_parameters():
                total, matrices, adapters = self.weights[f"{name}.{key}"]
                ranks = tp if key.rpartition(".")[0] in cuts else 1
                # Only one of an adapter's two factors is cut.
                own.append(Weights(total / ranks, matrices / ranks, adapters * (1 + 1 / ranks) / 2))
            blocks.append(Weights.sum(own))
        return blocks

    @cached_property
    def end_weights(self) -> tuple[Weights, Weights]:
        """The parameter counts of the embedders, and of the head."""
        model, ends = self._transformer, (list[Weights](), list[Weights]())
        for name, weights in self.weights.items():
            if (part := name.partition(".")[0]) not in model.block_lists:
                ends[part in model.head_names].append(weights)
        return Weights.sum(ends[0]), Weights.sum(ends[1])

    @property
    def _transformer(self) -> Transformer:
        assert isinstance(self._whole, Transformer)
        return self._whole

    @cached_property
    def _kinds(self) -> dict[type, str]:
        return {type(block): name for name, block in self._whole.named_blocks().items()}

    @cached_property
    def _traced(self) -> dict[type, dict[Recompute, Pass]]:
        return {
            kind: {mode: self._train(name, mode) for mode in get_args(Recompute)}
            for kind, name in self._kinds.items()
        }

    @cached_property
    def blocks(self) -> list[Mapping[Recompute, Pass]]:
        return [self._traced[type(block)] for block in self._whole.own_blocks()]

    def forward(self, shape: Shape, batch: int) -> float:
        """The peak of a pass without gradients."""
        if (shape, batch) not in self._forward:
            predictor = self._only(list(self._kinds.values())).requires_grad_(False)
            predictor.store_matrices_in(self.precision)
            with shapes_only(), torch.no_grad():
                predictor.to_empty(device=HOST)
                with LiveBytes() as live, current().autocast(self.precision):
                    predictor(self._inputs(shape, batch))
            # From the second block on, the first one's input is still held.
            width = self.spec.predictor.dimensions.width * self.precision.itemsize
            self._forward[shape, batch] = live.peak + batch * self.spec.tokens(shape) * width
        return self._forward[shape, batch]

    def _only(self, blocks: Sequence[str]) -> Predictor:
        predictor = self.spec.predictor.build()
        if isinstance(predictor, Transformer):
            predictor.drop_blocks([name for name in predictor.named_blocks() if name not in blocks])
        return predictor

    def _train(self, name: str, mode: Recompute) -> Pass:
        predictor, live, marks = self._only([name]), LiveBytes(), list[int]()
        if lora := self.config.lora:
            present = linear_layers(predictor)
            names = [
                layer for layer in targets(self._whole, lora.target_modules) if layer in present
            ]
            inject(predictor, lora, self.precision, names)
        (block,) = predictor.own_blocks()
        received = weakref.WeakSet[Any]()

        def note_input(_: nn.Module, inputs: Any) -> None:
            received.add(storage := inputs[0].untyped_storage())
            marks.extend([live.now, storage.nbytes()])

        block.register_forward_pre_hook(note_input)
        block.register_forward_hook(lambda *_: marks.append(live.now))
        _label_cut_tensors(block, live)
        recompute_block(block, mode)
        with shapes_only():
            for weight in predictor.to_empty(device=HOST).parameters():
                weight.grad = torch.empty_like(weight) if weight.requires_grad else None
            with live:
                inputs = self._inputs(self.shape, self.config.train.micro_batch_size)
                # So that the block's input takes a gradient, as it does in all but the first.
                inputs.latents.requires_grad_()
                with current().autocast(self.precision):
                    output = predictor(inputs)
                loss = F.mse_loss(output.float(), torch.empty(output.shape))
                kept, cut = live.now, live.by_label[_CUT]
                # The output counts, as the next block's input. So this one's does if it is kept.
                before, input_bytes, after = marks
                own = after - before - input_bytes * (not received)
                loss.backward()
        return Pass(own, cut / own, kept - own, live.peak - kept)

    def _inputs(self, shape: Shape, batch: int) -> Inputs:
        """Empty inputs for this clip shape, with captions of the greatest length."""
        spec, (frames, *area) = self.spec, self.spec.ae.latent_shape(shape)
        frames += spec.lead_frames(frames)
        stored = spec.stored_shapes(shape, IMAGE_TOKENS)
        text = tuple(
            Text(torch.empty(batch, e.max_length, width), (e.max_length,) * batch, e.max_length)
            for e, width in zip(spec.text_encoders, spec.text_widths, strict=True)
        )
        return Inputs(
            torch.empty(batch, spec.ae.latent_channels, frames, *area),
            torch.empty((batch, frames) if spec.diffusion.condition_frames else (batch,)),
            text,
            {name: torch.empty(batch, *size) for name, size in stored.items()},
        )


def _label_cut_tensors(block: nn.Module, live: LiveBytes) -> None:
    """They arise from a layer that is cut by outputs, up to the one that joins the ranks again."""

    def switch(label: str) -> Any:
        return lambda *_: setattr(live, "label", label)

    assert isinstance(block, Block)
    for name, style in block.parallel_styles().items():
        if style in ("column", "row", "gather"):
            block.get_submodule(name).register_forward_pre_hook(switch(_CUT * (style == "column")))
