"""`train.cuda_graph`: one launch for a network's forward pass, and one for the backward.

The graphs of all buckets share their memory. Each adds its gradients to the same buffers, where
torch's `make_graphed_callables` would keep a copy of all gradients for each bucket.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from mm.common.errors import UserError
from mm.device import current, free_unused
from mm.nn.block import Block, run_blocks
from mm.nn.states import Context, Hidden, Inputs
from mm.nn.wrapping import Forward

_WARM_UPS = 2  # They compile, tune and load whatever a capture could not.


class _Pass:
    """A function's forward and backward passes, on tensors that stay where they are."""

    def __init__(self, function: Callable[..., Tensor], examples: Sequence[Tensor]) -> None:
        self._function = function
        self.inputs = [x.detach().clone().requires_grad_(x.requires_grad) for x in examples]
        self.input_grads = [torch.zeros_like(x) if x.requires_grad else None for x in examples]
        self.output = self.output_grad = torch.empty(0)
        self._attached: list[Tensor] = []  # the output with its history, between the two passes
        self.replays: list[Callable[[], None]] = []  # of both, once they are recorded

    def warm_up(self) -> None:
        """The output's gradient is zero, so the weights' gradients stay as they are."""
        output = self._function(*self.inputs)
        self.output, self.output_grad = torch.empty_like(output), torch.zeros_like(output)
        self._attached.append(output)
        self.backward()

    def forward(self) -> None:
        self._attached = [self._function(*self.inputs)]
        self.output.copy_(self._attached[0].detach())

    def backward(self) -> None:
        with current().autocast(torch.float32):
            self._attached.pop().backward(self.output_grad)
        for tensor, grad in zip(self.inputs, self.input_grads, strict=True):
            if grad is not None and tensor.grad is not None:
                grad.copy_(tensor.grad)
            tensor.grad = None


class Graphs:
    """Runs one function of these weights. Each new set of shapes is recorded."""

    def __init__(self, weights: Callable[[], Iterable[nn.Parameter]]) -> None:
        self._weights = weights  # a function, since they are not yet on the device
        self._buffers: dict[nn.Parameter, Tensor] = {}
        self._passes: dict[str, _Pass] = {}
        self._recorder = current().recorder()
        self.waiting = weakref.WeakSet[Any]()  # the forward pass whose backward one is still due

    def __call__(self, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        if not torch.is_grad_enabled():
            return function(*arguments)
        if self.waiting:
            raise UserError(
                "train.cuda_graph holds one pass with gradients at a time, and this recipe runs a "
                "second before the first one's backward pass. Remove it."
            )
        leaves, structure = tree_flatten(arguments)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        key = repr([_signature(leaf) for leaf in leaves])
        if key not in self._passes:
            fixed = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            self._add(key, _Pass(partial(_call, function, fixed, structure), tensors))
        captured = self._passes[key]
        if not captured.replays:
            captured.output_grad.zero_()
            self.bind_gradients()
            captured.replays = [
                self._recorder.record(work) for work in (captured.forward, captured.backward)
            ]
        # The weights are no inputs, so this makes autograd call the backward pass in any case.
        anchor = torch.empty(0, requires_grad=True)
        return _Replay.apply(self, captured, anchor, *tensors)

    def _add(self, key: str, new: _Pass) -> None:
        """Warming up needs the memory that the graphs hold, so they are recorded again later."""
        current().synchronize()  # A replay may still be running.
        for known in self._passes.values():
            known.replays = []
        self._recorder = current().recorder()
        free_unused()
        self.bind_gradients()
        for _ in range(_WARM_UPS):
            self._recorder.warm_up(new.warm_up)
        self._passes[key] = new

    def bind_gradients(self) -> None:
        """Make the weights' gradients the buffers that the graphs add to. A step removes them."""
        if not self._buffers:
            self._buffers = {w: torch.empty_like(w) for w in self._weights() if w.requires_grad}
        if fresh := [buffer for weight, buffer in self._buffers.items() if weight.grad is None]:
            torch._foreach_zero_(fresh)
        for weight, buffer in self._buffers.items():
            if weight.grad is not None and weight.grad is not buffer:
                buffer.copy_(weight.grad)
            weight.grad = buffer


def _signature(leaf: Any) -> Any:
    return (leaf.shape, leaf.dtype, leaf.requires_grad) if isinstance(leaf, Tensor) else leaf


def _call(
    function: Callable[..., Tensor], leaves: list[Any], structure: Any, *tensors: Tensor
) -> Tensor:
    given = iter(tensors)
    filled = [next(given) if leaf is Tensor else leaf for leaf in leaves]
    return function(*tree_unflatten(filled, structure))


class _Replay(torch.autograd.Function):
    """What leaves it is a copy, since the next replay overwrites the pass's own tensors."""

    @staticmethod
    def forward(
        ctx: Any, graphs: Graphs, captured: _Pass, anchor: Tensor, *tensors: Tensor
    ) -> Tensor:
        ctx.graphs, ctx.captured = graphs, captured
        graphs.waiting.add(ctx)
        for fixed, tensor in zip(captured.inputs, tensors, strict=True):
            fixed.copy_(tensor)
        captured.replays[0]()
        return captured.output.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ctx.graphs.waiting.remove(ctx)
        ctx.graphs.bind_gradients()
        ctx.captured.output_grad.copy_(grad)
        ctx.captured.replays[1]()
        return None, None, None, *(g if g is None else g.clone() for g in ctx.captured.input_grads)


def graphed_blocks(
    graphs: Graphs, blocks: Sequence[Block], hidden: Hidden, context: Context
) -> Hidden:
    """With `graphs` given, a `BlockRunner`. The head never reads the text."""

    if hidden.streams:
        raise UserError("train.cuda_graph does not work with blocks that have further streams.")

    def run(video: Tensor, text: Tensor, time: Tensor, context: Context) -> Tensor:
        return run_blocks(blocks, Hidden(video, text, time, context.grid), context).video

    return hidden._replace(video=graphs(run, hidden.video, hidden.text, hidden.time, context))


def graphed_whole(forward: Forward) -> Forward:
    """For a predictor that is no row of blocks, and that has its `Graphs` as `graphs`."""

    def run(predictor: Any, inputs: Inputs) -> Tensor:
        return predictor.graphs(partial(forward, predictor), inputs)

    return run
