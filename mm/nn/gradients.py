"""Where a backward pass goes. It ends at the first layer that trains."""

from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves


def trains(module: nn.Module) -> bool:
    return any(weight.requires_grad for weight in module.parameters())


def needs_gradients(tree: Any) -> bool:
    """Whether any tensor in these nested tuples and mappings takes a gradient."""
    return any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in tree_leaves(tree))
