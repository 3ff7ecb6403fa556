"""Layers that the predictors share. Attribute names follow the published weights."""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mm.config.values import Shape
from mm.device import current
from mm.nn.modulation import gather_rows, scale_and_shift


class Rotary(NamedTuple):
    """[L, 1 or heads, head width / 2] each, fp32. Routed tokens have a batch in front."""

    cos: Tensor
    sin: Tensor


Axes = tuple[tuple[float, ...], ...]  # the positions along time, rows and columns
Table = TypeVar("Table", bound=Callable[..., Any])
_TABLES: list[Any] = []


def cached_table(count: int) -> Callable[[Table], Table]:
    """Keeps the position tables of the last `count` grids, until `forget_tables`."""

    def decorate(function: Table) -> Table:
        _TABLES.append(cached := lru_cache(count)(function))
        return cast(Table, cached)

    return decorate


def forget_tables() -> None:
    for table in _TABLES:
        table.cache_clear()


def counted(grid: Shape) -> Axes:
    return tuple(tuple(range(size)) for size in grid)


def frequencies(count: int, theta: float = 10_000.0) -> np.ndarray:
    return theta ** -(np.arange(count) / max(count, 1))


def constant(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # cached tables are later used in training too
        single = values if isinstance(values, Tensor) else values.astype(np.float32)
        return torch.as_tensor(single).to(device, copy=True)


@cached_table(32)
def rotary_table(
    axes: Axes, pairs: tuple[int, ...], device: torch.device, theta: float = 10_000.0
) -> Rotary:
    """Each axis turns its own channel pairs. NumPy has the fp64 that not every device has."""
    positions = zip(np.meshgrid(*axes, indexing="ij"), pairs, strict=True)
    angles = np.hstack([np.outer(axis, frequencies(count, theta)) for axis, count in positions])
    return Rotary(
        constant(np.cos(angles)[:, None], device), constant(np.sin(angles)[:, None], device)
    )


@cached_table(8)
def position_table(grid: Shape, width: int, device: torch.device) -> Tensor:
    """Absolute positions, [L, width], as plane waves that run obliquely through space and time.

    Motion is a joint function of time and place. With a separate wave for each axis, a small
    model has to discover that product first, and stalls on it.
    """
    scattered = np.outer(np.sqrt([2, 3, 5]), np.arange(1, width // 2 + 1)) % 1 * 2 - 1
    angles = np.indices(grid).reshape(3, -1).T @ (scattered * [[0.7], [1.6], [1.6]])
    return constant(np.hstack([np.sin(angles), np.cos(angles)]), device)


def timestep_embedding(timesteps: Tensor, width: int) -> Tensor:
    """Embeds timesteps [B] or [B, T] as [B, 1 or T, width] in fp32: cosines, and then sines."""
    half = width // 2
    steps = torch.arange(half, dtype=torch.float32, device=timesteps.device)
    rates = torch.exp(-math.log(10_000) * steps / half)
    angles = timesteps.float().reshape(len(timesteps), -1, 1) * rates
    return torch.cat([angles.cos(), angles.sin()], dim=-1)


def modulation_and_embedding(state: Tensor, projection: nn.Module) -> Tensor:
    """[B, T, 7, D]: six modulations for the blocks, then the time state that the head uses."""
    return torch.cat([projection(F.silu(state)).unflatten(-1, (6, -1)), state[:, :, None]], dim=2)


class Padding(NamedTuple):
    """Makes attention treat the last key as several identical ones. One field is set."""

    bias: Tensor | None  # [1, 1, 1, S]: log(count) on that key's score is exactly that
    rows: Tensor | None  # or repeat the key after all, where a bias would be slower

    @classmethod
    def plan(cls, query: Sequence[int], keys: int, repeats: int) -> "Padding":
        """With any repeats, the last two keys must both be padding."""
        device, all_keys = current(), keys + repeats - 1
        if not device.bias_is_faster(query, keys, all_keys):
            return cls(None, torch.arange(all_keys, device=device.torch_device).clamp(max=keys - 1))
        bias = torch.zeros(1, 1, 1, keys, device=device.torch_device)
        if repeats > 1:
            # bf16 would round the count by up to 1.6%. So the last key gets a logarithm that
            # bf16 holds exactly, and the key before it stands for the rest.
            exact = math.floor(32 * math.log(repeats)) / 32
            bias[..., -1].fill_(exact)
            bias[..., -2].fill_(math.log(1 + repeats - math.exp(exact)))
        return cls(bias, None)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self.rows is not None:
            k, v = (gather_rows(x, self.rows).to(x.dtype) for x in (k, v))
        return current().attention(q, k, v, self.bias)


class Norm(nn.Module):
    """Its weights pass through `share`, where tensor parallelism adds up their gradients."""

    def __init__(self, width: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), eps
        self.share: Callable[[Tensor], Tensor] = lambda weight: weight


class RMSNorm(Norm):
    def forward(self, x: Tensor) -> Tensor:
        return current().rms_norm(x, self.share(self.weight), self.eps)


class _HalfLayerNorm(torch.autograd.Function):
    """Keeps its input for the backward pass, where autograd would keep the fp32 copy."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> Tensor:
        normed, *statistics = torch.native_layer_norm(x.float(), x.shape[-1:], weight, bias, eps)
        ctx.save_for_backward(x, *statistics, weight, bias)
        return normed

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, *rest = ctx.saved_tensors
        backward, needed = torch.ops.aten.native_layer_norm_backward, ctx.needs_input_grad[:3]
        return *backward(grad, x.float(), x.shape[-1:], *rest, needed), None


def _layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """In fp32."""
    if x.dtype == torch.float32 or torch.compiler.is_compiling():
        return F.layer_norm(x.float(), x.shape[-1:], weight, bias, eps)
    return _HalfLayerNorm.apply(x, weight, bias, eps)


class LayerNorm(Norm):
    """Computes in fp32 and returns the input's dtype."""

    def __init__(self, width: int, eps: float = 1e-5) -> None:
        super().__init__(width, eps)
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.share(self.weight).float(), self.share(self.bias).float()
        return _layer_norm(x, weight, bias, self.eps).to(x.dtype)


def modulate(
    x: Tensor, shift: Tensor, scale: Tensor, eps: float, rows: Tensor | None = None
) -> Tensor:
    """A layer norm whose gain and offset come from the timestep, computed in fp32."""
    return scale_and_shift(_layer_norm(x, None, None, eps), shift, scale, rows).to(x.dtype)


class Mlp(nn.Module):
    """Two layers, as embedders use them."""

    def __init__(self, inputs: int, width: int, activation: nn.Module) -> None:
        super().__init__()
        self.linear_1, self.linear_2 = nn.Linear(inputs, width), nn.Linear(width, width)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        return self.linear_2(self.activation(self.linear_1(x)))


def named(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


class Gelu(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return current().gelu(x)


class TokenWise(nn.Module):
    """Has a part that treats each token alone, and can do so in `chunks` to hold less at once."""

    chunks = 1

    def in_chunks(self, function: Callable[..., Tensor], *states: Tensor) -> Tensor:
        """Each of `states` is [B, L, ...]. The backward pass rebuilds one chunk at a time."""
        if self.chunks == 1:
            return function(*states)
        length = states[0].shape[1]
        sizes = [length // self.chunks] * (self.chunks - 1)
        pieces = zip(*(x.split([*sizes, length - sum(sizes)], dim=1) for x in states), strict=True)
        options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": False}
        return torch.cat([checkpoint(function, *piece, **options) for piece in pieces], dim=1)


class FeedForward(TokenWise):
    """Two linear layers with `hidden` channels and a GELU between them, under diffusers' names.

    It follows `train.feed_forward_chunks`.
    """

    def __init__(
        self, width: int, hidden: int, activation: nn.Module | None = None, outputs: int = 0
    ) -> None:
        super().__init__()
        widen = named(proj=nn.Linear(width, hidden))
        activation = activation or Gelu()
        self.net = nn.Sequential(widen, activation, nn.Linear(hidden, outputs or width))

    def forward(self, x: Tensor) -> Tensor:
        return self.in_chunks(self.net, x)


def patchify(latents: Tensor, patch: Shape) -> tuple[Tensor, Shape]:
    """Cuts latents [B, C, T, H, W] into patches of that many frames, rows and columns.

    Returns:
        The patches, [B, L, C * patch volume], and their grid.
    """
    sizes = dict(zip(("pt", "ph", "pw"), patch, strict=True))
    patches = rearrange(latents, "b c (t pt) (h ph) (w pw) -> b t h w (c pt ph pw)", **sizes)
    _, frames, rows, columns, _ = patches.shape
    return patches.flatten(1, 3), (frames, rows, columns)


def channels_last(patches: Tensor, channels: int) -> Tensor:
    return rearrange(patches, "b l (c p) -> b l (p c)", c=channels)


class PatchEmbedding(nn.Module):
    """Holds a convolution's weights. Its patches do not overlap, so one matrix product does."""

    def __init__(self, channels: int, width: int, kernel: Sequence[int], bias: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width, channels, *kernel))
        self.bias = nn.Parameter(torch.empty(width)) if bias else None

    def forward(self, patches: Tensor) -> Tensor:
        return F.linear(patches, self.weight.flatten(1), self.bias)
