"""`train.cuda_graph`: one launch for all blocks' forward pass, and one for the backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from mm.device import current
from mm.nn.predictor import Block, Context, Hidden, run_blocks


class _Blocks(nn.Module):
    """Tensors in and tensors out, as capturing needs. Everything else is fixed."""

    def __init__(self, blocks: Sequence[Block], leaves: list[Any], structure: Any) -> None:
        super().__init__()
        self.blocks, self._structure = nn.ModuleList(blocks), structure
        self._leaves = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = iter(tensors)
        leaves = [next(given) if leaf is Tensor else leaf for leaf in self._leaves]
        video, text, time, context = tree_unflatten(leaves, self._structure)
        for block in self.blocks:
            video, changed = block(video, text, time, context)
            text = text if changed is None else changed
        return (video,)  # the head never reads the text


class Graphs:
    """A `BlockRunner`. Each new set of shapes is captured once."""

    def __init__(self) -> None:
        self._graphs = dict[str, Any]()

    def __call__(self, blocks: Sequence[Block], hidden: Hidden, context: Context) -> Hidden:
        if not torch.is_grad_enabled():
            return run_blocks(blocks, hidden, context)
        leaves, structure = tree_flatten((hidden.video, hidden.text, hidden.time, context))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        key = repr([(x.shape, x.requires_grad) if isinstance(x, Tensor) else x for x in leaves])
        if key not in self._graphs:
            examples = tuple(t.detach().clone().requires_grad_(t.requires_grad) for t in tensors)
            self._graphs[key] = current().capture(_Blocks(blocks, leaves, structure), examples)
        # Without a gradient to add to, autograd would keep the graph's own buffer as the gradient,
        # and the next micro-batch would overwrite it.
        for weight in (weight for block in blocks for weight in block.parameters()):
            if weight.requires_grad and weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        return hidden._replace(video=self._graphs[key](*tensors)[0])
