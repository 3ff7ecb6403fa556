"""Frozen linear layers that stay quantised, and are decoded for each product."""

import threading
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mm.device import current
from mm.device.cpu import HOST
from mm.weights.quantization import INT8, Format, format_named
from mm.weights.shards import Shard
from mm.weights.source import WeightSource

_PACKED_AT_ONCE = 1 << 22  # values, which bounds the fp32 copies
_DECODED_AT_ONCE = 1 << 17  # on the host, so that they stay in its cache
_thread = threading.local()


def _scratch(size: int) -> Tensor:
    """Bytes that the next call reuses. Fresh ones for each product leave holes in the heap."""
    if len(getattr(_thread, "scratch", ())) < size:
        with torch.inference_mode(False):
            _thread.scratch = torch.empty(size, dtype=torch.uint8, device=HOST)
    return _thread.scratch[:size]


def _decoded(packed: Tensor, format: str, columns: int, dtype: torch.dtype) -> Tensor:
    unpack = format_named(format).unpack
    if packed.device != HOST:
        return unpack(packed, dtype)[:, :columns]
    matrix = _scratch(len(packed) * columns * dtype.itemsize).view(dtype).view(-1, columns)
    for rows in _row_ranges(matrix, _DECODED_AT_ONCE):
        matrix[rows] = unpack(packed[rows], dtype)[:, :columns]
    return matrix


# Operators, so that neither autograd nor the compiler can see a decoded matrix and keep it.
@torch.library.custom_op("mm::quantized_linear", mutates_args=())
def quantized_linear(x: Tensor, packed: Tensor, bias: Tensor | None, format: str) -> Tensor:
    return F.linear(x, _decoded(packed, format, x.shape[-1], x.dtype), bias)


@torch.library.custom_op("mm::quantized_linear_backward", mutates_args=())
def _input_gradient(grad: Tensor, packed: Tensor, columns: int, format: str) -> Tensor:
    return grad @ _decoded(packed, format, columns, grad.dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, packed, _, ctx.format = inputs
    ctx.columns = x.shape[-1]
    ctx.save_for_backward(packed)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _input_gradient(grad, *ctx.saved_tensors, ctx.columns, ctx.format), None, None, None


quantized_linear.register_autograd(_backward, setup_context=_save)
quantized_linear.register_fake(lambda x, packed, *_: x.new_empty(*x.shape[:-1], len(packed)))
_input_gradient.register_fake(
    lambda grad, _, columns, __: grad.new_empty(*grad.shape[:-1], columns)
)
OPERATOR = torch.ops.mm.quantized_linear.default  # as a dispatch mode sees it


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


class FrozenLinear(nn.Linear):
    """A change merged into its weight would round away, so changes stay beside it."""

    down: Tensor | None
    up: Tensor | None
    change: Tensor | None  # a second matrix, packed in int8

    def __init__(
        self, layer: nn.Linear, weight: Tensor, bias: Tensor | None, factor_dtype: torch.dtype
    ) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.weight = _frozen(weight)
        self.register_parameter("bias", None if bias is None else _frozen(bias))
        self._factor_dtype = factor_dtype
        for name in ("down", "up", "change"):
            self.register_parameter(name, None)

    def _base(self) -> Tensor:
        """A copy of `weight` in fp32."""
        raise NotImplementedError

    def dense(self) -> Tensor:
        """The matrix that it multiplies by, in fp32."""
        matrix = self._base()
        if self.change is not None:
            matrix += INT8.unpack(self.change, torch.float32)
        if self.down is not None and self.up is not None:
            matrix += self.up.float() @ self.down.float()
        return matrix

    def add_product(self, up: Tensor, down: Tensor) -> None:
        up, down = (factor.to(self.weight.device, self._factor_dtype) for factor in (up, down))
        if self.down is not None and self.up is not None:
            up, down = torch.cat([self.up, up], dim=1), torch.cat([self.down, down])
        self.up, self.down = _frozen(up), _frozen(down)

    def add(self, change: Tensor) -> None:
        if self.change is not None:
            change = change + INT8.unpack(self.change, torch.float32)
        self.change = _frozen(INT8.pack(change))


class QuantizedLinear(FrozenLinear):
    """`weight` is packed."""

    def __init__(self, layer: nn.Linear, format: Format) -> None:
        shape = (layer.out_features, format.row_bytes(layer.in_features))
        packed = torch.empty(shape, dtype=torch.int8, device="meta")
        super().__init__(layer, packed, layer.bias, torch.float32)
        self.format, self._format_name = format, format.name

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        bias = None if self.bias is None else self.bias.to(x.dtype)
        output = quantized_linear(x, self.weight, bias, self._format_name)
        if self.change is not None:
            output = output + quantized_linear(x, self.change, None, INT8.name)
        if self.down is not None and self.up is not None:
            output = output + F.linear(F.linear(x, self.down.to(x.dtype)), self.up.to(x.dtype))
        return output

    def _base(self) -> Tensor:
        return self.format.unpack(self.weight, torch.float32)[:, : self.in_features]


def quantize(model: nn.Module, formats: Mapping[str, Format]) -> None:
    """Replace the linear layers of these names. They are left on the meta device."""
    for name, format in formats.items():
        layer = model.get_submodule(name)
        assert isinstance(layer, nn.Linear)
        model.set_submodule(name, QuantizedLinear(layer, format))


def quantized_layers(model: nn.Module) -> dict[str, QuantizedLinear]:
    """By the name of their weight, without what peft's wrappers add."""
    return {
        f"{name.removesuffix('.base_layer')}.weight": layer
        for name, layer in model.named_modules()
        if isinstance(layer, QuantizedLinear)
    }


def fill(model: nn.Module, shards: Mapping[str, Shard], source: WeightSource) -> None:
    """Read these of the model's weights. Only one quantised matrix is ever held decoded."""
    layers = quantized_layers(model)
    source.read({name: shard for name, shard in shards.items() if name not in layers})
    for name in (name for name in shards if name in layers and shards[name].local.numel()):
        shard, layer = shards[name], layers[name]
        if (packed := source.packed(name, layer.format)) is not None:
            shard.local.copy_(packed[shard.index])
            continue
        matrix = torch.empty(len(shard.local), layer.in_features, device=HOST)
        source.read({name: Shard(matrix, (layer.out_features, layer.in_features), shard.offset)})
        for rows in _row_ranges(matrix, _PACKED_AT_ONCE):
            shard.local[rows].copy_(layer.format.pack(matrix[rows].to(current().torch_device)))


def _row_ranges(matrix: Tensor, values: int) -> Iterable[slice]:
    step = max(1, values // matrix.shape[1])
    return (slice(start, start + step) for start in range(0, len(matrix), step))
