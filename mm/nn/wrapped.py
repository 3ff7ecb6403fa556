"""A diffusers transformer as it is, under its own parameter names."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from mm.device import current
from mm.nn.features import Tensors
from mm.nn.predictor import BlockPredictor, Hidden, Inputs, ParallelStyle, styles_of
from mm.nn.wrapping import Forward, wrap_forward


class Wrapped(BlockPredictor):
    def __init__(
        self,
        config: Any,
        model: Any,
        predict: Callable[[Any, Inputs], Tensor | Tensors],
        block_lists: Sequence[str] = (),
        plan: Mapping[str, ParallelStyle] = {},
    ) -> None:
        """Without `block_lists`, blocks are those that diffusers marks, in their own order."""
        super().__init__()
        self.config, self._plan = config, plan
        # Its layers become ours, so that their names gain no prefix.
        self._modules, self._parameters = model._modules, model._parameters
        self._buffers = model._buffers
        self._predict = lambda inputs: predict(model, inputs)
        marked = {*model._repeated_blocks, *(model._no_split_modules or ())}
        self._lists = block_lists or [
            name
            for name, module in self.named_modules()
            if isinstance(module, nn.ModuleList) and {type(m).__name__ for m in module} & marked
        ]
        inside = tuple(f"{name}." for name in self._lists)
        for name, module in self.named_modules():
            wide = name.rpartition(".")[2] in (model._keep_in_fp32_modules or ())
            if wide and not name.startswith(inside):
                wrap_forward(module, _in_fp32)
            elif type(module) is nn.RMSNorm and module.weight is not None and module.eps:
                wrap_forward(module, _fused_norm)

    def named_blocks(self) -> dict[str, nn.Module]:
        lists = ((name, self.get_submodule(name)) for name in self._lists)
        return {f"{name}.{i}": block for name, own in lists for i, block in own.named_children()}

    def parallel_styles(self, block: nn.Module) -> dict[str, ParallelStyle]:
        return styles_of(block, self._plan)

    def usual_lora_targets(self) -> set[str]:
        from diffusers.models.attention import FeedForward

        return {
            name
            for place, block in self.named_blocks().items()
            for inner, module in block.named_modules(prefix=place)
            if isinstance(module, FeedForward) or hasattr(module, "processor")
            for name, layer in module.named_modules(prefix=inner)
            if isinstance(layer, nn.Linear)
        }

    def to_empty(self, *, device: Any, recurse: bool = True) -> Self:
        """Buffers are tables that the model computed, and no file would fill them again."""
        tables = dict(self.named_buffers())
        super().to_empty(device=device, recurse=recurse)
        for name, table in tables.items():
            self.get_buffer(name).copy_(table)
        return self

    def forward(self, inputs: Inputs | Hidden) -> Tensor | Tensors:
        assert isinstance(inputs, Inputs), "it has no pipeline stages"
        return self._predict(inputs)


def _in_fp32(forward: Forward) -> Forward:
    def widened(tensor: Tensor) -> Tensor:
        return tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor

    def run(module: nn.Module, *inputs: Any, **named: Any) -> Any:
        inputs, named = tree_map_only(Tensor, widened, (inputs, named))
        with current().autocast(torch.float32):
            return forward(module, *inputs, **named)

    return run


def _fused_norm(forward: Forward) -> Forward:
    """torch has no fused kernel for half-precision states and an fp32 weight, and warns of that."""

    def run(norm: Any, x: Tensor) -> Tensor:
        return current().rms_norm(x, norm.weight, norm.eps)

    return run
