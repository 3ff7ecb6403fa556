"""Frozen layers that stay quantised, and are decoded for each product or lookup."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mm.common.progress import working
from mm.device import current
from mm.device.cpu import HOST
from mm.weights.quantization import (
    INT8,
    Format,
    Rotated,
    format_named,
    pack_column_scales,
    unpack_column_scales,
)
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


def _decoded(packed: Tensor, format: Format, columns: int, dtype: torch.dtype) -> Tensor:
    """The matrix before `_by_columns`."""
    unpack = INT8.unpack if isinstance(format, Rotated) else format.unpack
    if packed.device != HOST:
        return unpack(packed, dtype)[:, :columns]
    matrix = _scratch(len(packed) * columns * dtype.itemsize).view(dtype).view(-1, columns)
    for rows in _row_ranges(matrix, _DECODED_AT_ONCE):
        matrix[rows] = unpack(packed[rows], dtype)[:, :columns]
    return matrix


def _by_columns(values: Tensor, format: Format, column_scales: Tensor | None) -> Tensor:
    """Applies the format's rotation or column scales to the last axis.

    Both are symmetric matrices, so they may go on a layer's input in place of its weight. A
    product takes whichever has fewer rows: the weight for a video, and the input for a caption.
    """
    if isinstance(format, Rotated):
        return format.rotate(values)
    if column_scales is not None:
        return values * unpack_column_scales(column_scales).to(values.dtype)
    return values


def operands(
    x: Tensor, packed: Tensor, format: str, column_scales: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The input and the decoded matrix of the layer's product. Only an operator may call this."""
    kind = format_named(format)
    matrix = _decoded(packed, kind, x.shape[-1], x.dtype)
    if x.numel() < matrix.numel():
        return _by_columns(x, kind, column_scales), matrix
    return x, _by_columns(matrix, kind, column_scales)


# Operators, so that neither autograd nor the compiler can see a decoded matrix and keep it.
@torch.library.custom_op("mm::quantized_linear", mutates_args=())
def quantized_linear(
    x: Tensor, packed: Tensor, bias: Tensor | None, format: str, column_scales: Tensor | None = None
) -> Tensor:
    return F.linear(*operands(x, packed, format, column_scales), bias)


@torch.library.custom_op("mm::quantized_linear_backward", mutates_args=())
def input_gradient(
    grad: Tensor,
    packed: Tensor,
    column_scales: Tensor | None,
    columns: int,
    format: str,
    factors: Sequence[Tensor],
) -> Tensor:
    """`factors` is empty, or two matrices whose product is added."""
    kind = format_named(format)
    matrix = _decoded(packed, kind, columns, grad.dtype)
    if grad.shape[:-1].numel() < len(matrix):
        result = _by_columns(grad @ matrix, kind, column_scales)
        return result.addmm_(*factors) if factors else result
    matrix = _by_columns(matrix, kind, column_scales)
    return torch.mm(*factors).addmm_(grad, matrix) if factors else grad @ matrix


@torch.library.custom_op("mm::quantized_row_statistics", mutates_args=())
def row_statistics(
    directions: Tensor, packed: Tensor, format: str, column_scales: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Each row's length in fp32, and its products with the `directions`, [count, inputs]."""
    kind = format_named(format)
    matrix = _decoded(packed, kind, directions.shape[1], directions.dtype)
    matrix = _by_columns(matrix, kind, column_scales)
    lengths = torch.linalg.vector_norm(matrix, dim=1, dtype=torch.float32)
    return lengths, F.linear(matrix, directions)


@row_statistics.register_fake
def _empty_statistics(directions: Tensor, packed: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    lengths = directions.new_empty(len(packed), dtype=torch.float32)
    return lengths, directions.new_empty(len(packed), len(directions))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, packed, _, ctx.format, column_scales = inputs
    ctx.columns = x.shape[-1]
    ctx.save_for_backward(packed, column_scales)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    others = [None] * (len(ctx.needs_input_grad) - 1)
    return input_gradient(grad, *ctx.saved_tensors, ctx.columns, ctx.format, []), *others


quantized_linear.register_autograd(_backward, setup_context=_save)
quantized_linear.register_fake(lambda x, packed, *_: x.new_empty(*x.shape[:-1], len(packed)))
input_gradient.register_fake(
    lambda grad, packed, scales, columns, *_: grad.new_empty(*grad.shape[:-1], columns)
)
OPERATOR = torch.ops.mm.quantized_linear.default  # as a dispatch mode sees it


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


class FrozenMatrix(nn.Module):
    """A change merged into its weight would round away, so changes stay beside it."""

    weight: Tensor
    down: Tensor | None
    up: Tensor | None
    change: Tensor | None  # a second matrix, packed in int8

    def __init__(self, weight: Tensor, factor_dtype: torch.dtype) -> None:
        nn.Module.__init__(self)
        self.weight = _frozen(weight)
        self._factor_dtype = factor_dtype
        # Libraries take a layer's dtype from its first parameter in floats, so a bias comes first.
        for name in ("bias", "down", "up", "change"):
            self.register_parameter(name, None)

    def _base(self) -> Tensor:
        """A copy of `weight` in fp32."""
        raise NotImplementedError

    def dense(self) -> Tensor:
        """The matrix with its changes, in fp32."""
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


class FrozenLinear(FrozenMatrix, nn.Linear):
    def __init__(
        self, layer: nn.Linear, weight: Tensor, bias: Tensor | None, factor_dtype: torch.dtype
    ) -> None:
        super().__init__(weight, factor_dtype)
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.register_parameter("bias", None if bias is None else _frozen(bias))


class QuantizedLinear(FrozenLinear):
    """`weight` is packed."""

    column_scales: Tensor | None  # packed too

    def __init__(self, layer: nn.Linear, format: Format) -> None:
        super().__init__(layer, _unfilled(layer, format), layer.bias, torch.float32)
        self.format, self.format_name = format, format.name
        self.register_parameter("column_scales", None)
        if format.has_column_scales:
            scales = torch.empty(layer.in_features, device="meta")
            self.column_scales = _frozen(pack_column_scales(scales))

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        bias = None if self.bias is None else self.bias.to(x.dtype)
        output = quantized_linear(x, self.weight, bias, self.format_name, self.column_scales)
        if self.change is not None:
            output = output + quantized_linear(x, self.change, None, INT8.name)
        if self.down is not None and self.up is not None:
            output = output + F.linear(F.linear(x, self.down.to(x.dtype)), self.up.to(x.dtype))
        return output

    def _base(self) -> Tensor:
        matrix = self.format.unpack(self.weight, torch.float32)[:, : self.in_features]
        if self.column_scales is not None:
            matrix *= unpack_column_scales(self.column_scales)
        return matrix


class QuantizedEmbedding(FrozenMatrix):
    """A table of tokens, of which only the rows that are looked up are decoded."""

    embed_scale: Tensor | None  # Gemma's table multiplies its rows by this

    def __init__(self, layer: nn.Embedding, format: Format, dtype: torch.dtype) -> None:
        super().__init__(_unfilled(layer, format), torch.float32)
        self.num_embeddings, self.embedding_dim = layer.weight.shape
        self.format = format
        self._dtype = dtype
        self.register_buffer("embed_scale", getattr(layer, "embed_scale", None), persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        flat = ids.flatten()
        rows = self._decoded(self.weight.index_select(0, flat))
        if self.change is not None:
            rows = rows + INT8.unpack(self.change.index_select(0, flat), torch.float32)
        if self.down is not None and self.up is not None:
            rows = rows + self.up.index_select(0, flat) @ self.down
        rows = rows.to(self._dtype).unflatten(0, ids.shape)
        return rows if self.embed_scale is None else rows * self.embed_scale.to(self._dtype)

    def _decoded(self, packed: Tensor) -> Tensor:
        return self.format.unpack(packed, torch.float32)[:, : self.embedding_dim]

    def _base(self) -> Tensor:
        return self._decoded(self.weight)


def _unfilled(layer: nn.Linear | nn.Embedding, format: Format) -> Tensor:
    rows, columns = layer.weight.shape
    return torch.empty(rows, format.row_bytes(columns), dtype=torch.int8, device="meta")


def quantize(
    model: nn.Module, formats: Mapping[str, Format], dtype: torch.dtype = torch.float32
) -> None:
    """Replace the layers of these names, on the meta device. Tables give their rows in `dtype`."""
    replaced = dict[nn.Module, nn.Module]()
    for name, format in formats.items():
        layer = model.get_submodule(name)
        if isinstance(layer, nn.Embedding):
            replaced[layer] = QuantizedEmbedding(layer, format, dtype)
        else:
            assert isinstance(layer, nn.Linear)
            replaced[layer] = QuantizedLinear(layer, format)
    # T5's table has two names.
    for name, layer in list(model.named_modules(remove_duplicate=False)):
        if layer in replaced:
            model.set_submodule(name, replaced[layer])


def quantized_layers(model: nn.Module) -> dict[str, QuantizedLinear]:
    """By the name of their weight, without what peft's wrappers add."""
    return {
        f"{name.removesuffix('.base_layer')}.weight": layer
        for name, layer in model.named_modules()
        if isinstance(layer, QuantizedLinear)
    }


@working("Loading weights")
def fill(model: nn.Module, shards: Mapping[str, Shard], source: WeightSource) -> None:
    """Read these of the model's weights. Only one quantised matrix is ever held decoded."""
    layers = quantized_layers(model)
    formats = {name: layer.format for name, layer in layers.items()}
    for name, table in model.named_modules():
        if isinstance(table, QuantizedEmbedding):
            formats[f"{name}.weight"] = table.format
    scaled = {name.removesuffix("weight") + "column_scales": name for name in layers}
    quantized = {*formats, *scaled}
    source.read({name: shard for name, shard in shards.items() if name not in quantized})
    for name, shard in shards.items():
        if name not in quantized or not shard.local.numel():
            continue
        if name in scaled:
            shard.local.copy_(pack_column_scales(source.column_scales(scaled[name]))[shard.index])
        elif (packed := source.packed(name, formats[name])) is not None:
            shard.local.copy_(packed[shard.index])
        else:
            _read_and_pack(name, layers[name], shard, source)


def _read_and_pack(name: str, layer: QuantizedLinear, shard: Shard, source: WeightSource) -> None:
    matrix = torch.empty(len(shard.local), layer.in_features, device=HOST)
    source.read({name: Shard(matrix, (layer.out_features, layer.in_features), shard.offset)})
    for rows in _row_ranges(matrix, _PACKED_AT_ONCE):
        shard.local[rows].copy_(layer.format.pack(matrix[rows].to(current().torch_device)))


def _row_ranges(matrix: Tensor, values: int) -> Iterable[slice]:
    step = max(1, values // matrix.shape[1])
    return (slice(start, start + step) for start in range(0, len(matrix), step))
