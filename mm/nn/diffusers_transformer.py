"""A transformer whose `embed`, blocks and `head` are written over diffusers' own modules."""

from abc import ABC
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from mm.device import current
from mm.nn.block import Block
from mm.nn.layers import TokenWise
from mm.nn.transformer import Transformer
from mm.nn.wrapping import Forward, wrap_forward


class DiffusersBlock(Block, ABC):
    """Is mixed into the class of a diffusers block, whose layers and names it keeps.

    `forward` may call `diffusers_forward`, which is the block's own, or use the layers itself. In
    the first case, it hands the `Context` to the attention processors in place of an argument that
    the block only passes on, such as its mask.
    """

    diffusers_forward: Callable[..., Any]

    def prepare(self) -> None:
        """Sets the attention processors, and adds a `VideoAttention` where video tokens mix."""


class DiffusersTransformer(Transformer, ABC):
    """Takes over the layers of a diffusers model, under their own names.

    Attributes:
        block_class: What the blocks of `block_lists` become.
        layers: The transformer itself, without type checks on the layers that it took over.
    """

    block_class: ClassVar[type[DiffusersBlock]]

    def __init__(self, config: Any, model: Any) -> None:
        """`config` is the family's `DiffusersConfig`, and `model` its `diffusers_model()`."""
        from diffusers.models.attention import FeedForward

        super().__init__(config.patch)
        self.config = config
        self._modules = model._modules
        self._parameters = model._parameters
        self._buffers = model._buffers
        for index, block in enumerate(self.row_blocks().values()):
            _mix_in(self.block_class, block).prepare()
            block.index = index
        in_blocks = {module for block in self.own_blocks() for module in block.modules()}
        in_fp32 = model._keep_in_fp32_modules or ()
        for name, module in self.named_modules():
            if name.rpartition(".")[2] in in_fp32 and module not in in_blocks:
                wrap_forward(module, _in_fp32)
            elif _is_rms_norm(module):
                wrap_forward(module, _fused_norm)
            elif type(module) is nn.LayerNorm and module.weight is None and module in in_blocks:
                wrap_forward(module, _outside_autocast)
            elif isinstance(module, FeedForward):
                _mix_in(_Chunked, module)

    @property
    def layers(self) -> Any:
        return self

    def usual_lora_targets(self) -> set[str]:
        return {
            name
            for place, block in self.named_blocks().items()
            for inner, module in block.named_modules(prefix=place)
            if isinstance(module, _Chunked) or hasattr(module, "processor")
            for name, layer in module.named_modules(prefix=inner)
            if isinstance(layer, nn.Linear)
        }

    def to_empty(self, *, device: Any, recurse: bool = True) -> Self:
        """Buffers keep their values: they are tables, which no file would fill again."""
        tables: Mapping[str, Tensor] = dict(self.named_buffers())
        super().to_empty(device=device, recurse=recurse)
        for name, table in tables.items():
            self.get_buffer(name).copy_(table)
        return self


def split_heads(attention: Any, states: Tensor, *layers: nn.Module) -> list[Tensor]:
    """Projects [B, L, D] by each layer of a diffusers attention, to [B, L, heads, head width]."""
    return [layer(states).unflatten(-1, (attention.heads, -1)) for layer in layers]


def _mix_in(mixin: type, module: nn.Module) -> Any:
    base: type = type(module)
    module.__class__ = _mixed_class(mixin, base)
    return module


@cache  # Modules that share a class share their compiled code too.
def _mixed_class(mixin: type, base: Any) -> type:
    return type(base.__name__, (mixin, base), {"diffusers_forward": base.forward})


class _Chunked(TokenWise):
    diffusers_forward: Callable[..., Tensor]

    def forward(self, states: Tensor) -> Tensor:
        return self.in_chunks(self.diffusers_forward, states)


def _in_fp32(forward: Forward) -> Forward:
    def widened(tensor: Tensor) -> Tensor:
        return tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor

    def run(module: nn.Module, *inputs: Any, **named: Any) -> Any:
        inputs, named = tree_map_only(Tensor, widened, (inputs, named))
        with current().autocast(torch.float32):
            return forward(module, *inputs, **named)

    return run


def _outside_autocast(forward: Forward) -> Forward:
    """CUDA's autocast would keep fp32 copies of a layer norm's input and output, which the memory
    plan does not see. The kernel adds up in fp32 either way."""

    def run(norm: nn.Module, x: Tensor) -> Tensor:
        with current().autocast(torch.float32):
            return forward(norm, x)

    return run


def _is_rms_norm(module: Any) -> bool:
    """Whether it is torch's or diffusers', with no bias."""
    from diffusers.models.normalization import RMSNorm

    if type(module) not in (nn.RMSNorm, RMSNorm):
        return False
    return bool(module.eps) and getattr(module, "bias", None) is None


def _fused_norm(forward: Forward) -> Forward:
    """With half-precision states and an fp32 weight, neither library's norm is one kernel."""

    def run(norm: Any, x: Tensor) -> Tensor:
        if norm.weight is not None:
            return current().rms_norm(x, norm.weight, norm.eps)
        with current().autocast(torch.float32):  # CUDA's would return fp32.
            return F.rms_norm(x, x.shape[-1:], eps=norm.eps)

    return run
