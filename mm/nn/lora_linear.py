"""A frozen linear layer and its LoRA as one operator, which writes no tensor but its result.

The low-rank product is written first, and the large one adds itself to it. That one is bound by
arithmetic, so the addition costs nothing. The compiler would undo this: it knows no product in
place, and copies the summand. Hence the operator.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mm.nn import quantized


def lora_linear(x: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor) -> Tensor:
    """x @ (weight + up @ down).T + bias, for x [rows, inputs] and tensors of one dtype.

    The weight and the bias get no gradients.
    """
    # This product stays outside, so that selective recompute can keep its small result.
    middle = F.linear(x.detach(), down.detach())
    return _both_products(x, weight, bias, middle, down, up)


def quantized_lora_linear(
    x: Tensor, layer: quantized.QuantizedLinear, bias: Tensor | None, down: Tensor, up: Tensor
) -> Tensor:
    """The same for a quantised layer that has no changes beside its weight."""
    middle = F.linear(x.detach(), down.detach())
    packing = layer.format_name, layer.column_scales
    return _both_quantized_products(x, layer.weight, bias, middle, down, up, *packing)


@torch.library.custom_op("mm::lora_linear", mutates_args=())
def _both_products(
    x: Tensor, weight: Tensor, bias: Tensor | None, middle: Tensor, down: Tensor, up: Tensor
) -> Tensor:
    """`middle` is x @ down.T."""
    return F.linear(middle, up, bias).addmm_(x, weight.T)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _, middle, down, up = inputs
    ctx.save_for_backward(x, weight, middle, down, up)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, middle, down, up = ctx.saved_tensors
    middle_grad = grad @ up
    x_grad = None
    if ctx.needs_input_grad[0]:  # It is the same sum, with each matrix transposed.
        x_grad = _both_products(grad, weight.T, None, middle_grad, up.T, down.T)
    return x_grad, None, None, None, middle_grad.T @ x, grad.T @ middle


@torch.library.custom_op("mm::quantized_lora_linear", mutates_args=())
def _both_quantized_products(
    x: Tensor,
    packed: Tensor,
    bias: Tensor | None,
    middle: Tensor,
    down: Tensor,
    up: Tensor,
    format: str,
    column_scales: Tensor | None,
) -> Tensor:
    x, matrix = quantized.operands(x, packed, format, column_scales)
    return F.linear(middle, up, bias).addmm_(x, matrix.T)


def _save_quantized(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, packed, _, middle, down, up, ctx.format, column_scales = inputs
    ctx.save_for_backward(x, packed, middle, down, up, column_scales)


def _quantized_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, packed, middle, down, up, column_scales = ctx.saved_tensors
    middle_grad = grad @ up
    x_grad = None
    if ctx.needs_input_grad[0]:
        x_grad = quantized.input_gradient(
            grad, packed, column_scales, x.shape[1], ctx.format, [middle_grad, down]
        )
    return x_grad, None, None, None, middle_grad.T @ x, grad.T @ middle, None, None


def _empty_output(x: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


_both_products.register_autograd(_backward, setup_context=_save)
_both_products.register_fake(_empty_output)
_both_quantized_products.register_autograd(_quantized_backward, setup_context=_save_quantized)
_both_quantized_products.register_fake(_empty_output)
# As a dispatch mode sees them.
OPERATORS = (torch.ops.mm.lora_linear.default, torch.ops.mm.quantized_lora_linear.default)
