"""What a device offers. The operators here are torch's own; a device may replace them."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import SimpleNamespace
from typing import Any, ClassVar, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from mm.common.errors import UserError
from mm.common.files import GIB
from mm.config.schema import TrainConfig
from mm.device import sage, tiled

log = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_OWN_ATTENTION = ("mm.tile_attention", "mm.ring_attention", "flex_attention")


class Recorder(Protocol):
    """Records work on the device, to be repeated with one launch."""

    def warm_up(self, work: Callable[[], Any]) -> None:
        """Do the work as `record` would see it."""

    def record(self, work: Callable[[], Any]) -> Callable[[], None]:
        """The result does the work, on the tensors that it used here."""


class Device(ABC):
    type: ClassVar[str]  # torch's name for it
    backend: ClassVar[str]  # for collectives
    missing: ClassVar[str] = ""  # why `available` can be false
    accelerator: ClassVar[bool] = True
    prefers_channels_last: ClassVar[bool] = False  # in its convolutions
    # Of the `train` section. A memory plan, where there is one, chooses `recompute` instead.
    defaults: ClassVar[dict[str, Any]] = {
        "precision": "bf16",
        "compile": True,
        "recompute": "selective",
    }
    torch_device: torch.device
    _uses_sage = False

    @staticmethod
    @abstractmethod
    def available() -> bool: ...

    @abstractmethod
    def describe(self) -> str: ...

    @abstractmethod
    def synchronize(self) -> None: ...

    def wait_for_queue(self) -> None:
        """Until the queued work is done. Copies that run beside it may go on."""
        self.synchronize()

    def total_memory(self) -> int | None:
        """The bytes that this process can have for tensors. None stands for no limit."""
        return None

    def budget_gb(self, train: TrainConfig) -> float | None:
        return train.memory_gb or ((total := self.total_memory()) and total / GIB)

    @abstractmethod
    def peak_memory(self) -> int:
        """The most bytes held since `reset_peak_memory`."""

    @abstractmethod
    def reset_peak_memory(self) -> None: ...

    @abstractmethod
    def release_memory(self) -> None:
        """Hand freed memory back to the system."""

    def seed(self, value: int) -> None:
        """Set the global random state. Samples have their own; this is for the likes of dropout."""
        torch.default_generator.manual_seed(value)

    def with_defaults(self, train: TrainConfig) -> TrainConfig:
        """Fill in the settings that follow the device."""
        unset = {key: value for key, value in self.defaults.items() if getattr(train, key) is None}
        return train.model_copy(update=unset)

    def configure(self, train: TrainConfig) -> TrainConfig:
        """Fill in the defaults, and set the process-wide switches that follow from them."""
        if train.cuda_graph and type(self).recorder is Device.recorder:
            raise UserError(f"train.cuda_graph needs a CUDA device, and this is {self.describe()}.")
        train = self.with_defaults(train)
        if train.compile and (obstacle := self.compile_obstacle()):
            log.warning("Going on uncompiled, which is slower, since %s.", obstacle)
            return train.model_copy(update={"compile": False})
        return train

    def compile_obstacle(self) -> str | None:
        """Why `train.compile` cannot work on this machine, if it is known that it cannot."""
        return None

    def choose_attention(self, query: Sequence[int], dtype: torch.dtype, calls: float = 1) -> str:
        """Of several kernels, use the fastest for this [B, L, heads, D], and name it. Each length
        of queries and keys is expected to come up in this many `calls`."""
        return ""

    def optional_kernels(self) -> dict[str, str | None]:
        """By name, why each kernel from another package cannot be used, or None if it can."""
        return {}

    def sage_obstacle(self, width: int, dtype: torch.dtype) -> str | None:
        """Why SageAttention cannot take heads of this width, if it cannot."""
        return "it needs a CUDA device"

    @contextmanager
    def sage_attention(self, enabled: bool) -> Iterator[None]:
        """Inside, `attention` is approximate and has no gradients."""
        self._uses_sage = enabled
        try:
            yield
        finally:
            self._uses_sage = False

    def recorder(self) -> Recorder:
        raise UserError("train.cuda_graph needs a CUDA device.")

    def autocast(self, dtype: torch.dtype) -> AbstractContextManager[Any]:
        if dtype == torch.float32:
            return torch.autocast(self.type, enabled=False)
        # The cast cache would keep a second copy of every weight for the whole forward pass.
        return torch.autocast(self.type, dtype, cache_enabled=False)

    def in_place_of_cuda(self) -> Any:
        """A `torch` for library modules that name CUDA outright. It sends them here instead."""
        return _Redirected(self)

    def upload(self, tensor: Tensor) -> Tensor:
        """Copy from the host without waiting for the device's queue."""
        return tensor.to(self.torch_device)

    def pinned_like(self, tensor: Tensor) -> Tensor:
        """Empty, in the host memory that `copy_aside` is fastest with."""
        return torch.empty_like(tensor, device="cpu")

    def copy_aside(
        self, targets: Sequence[Tensor], sources: Sequence[Tensor]
    ) -> Callable[[], None]:
        """Copy to or from the host, after the work that is queued and beside what follows it.

        Until the result is called, the tensors must stay alive and only the sources be read.
        """
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)
        return lambda: None

    def attention(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        """q, k, v and the result are [B, L, heads, D]. `mask` is [B or 1, 1, 1, keys]: booleans
        that are true for the keys to attend to, or numbers to add to the scores."""
        q, k = q.to(v.dtype), k.to(v.dtype)
        if self._uses_sage and sage.suits(q, k, v, mask):
            return sage.attention(q, k, v, mask)
        mask = mask.to(v.dtype) if mask is not None and mask.is_floating_point() else mask
        q, k, v = heads_first(q, k, v)
        return F.scaled_dot_product_attention(q, k, v, attn_mask=mask).transpose(1, 2)

    def attention_forward(
        self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """`attention` without autograd, and the scores' log-sum-exp, [B, L, heads] in fp32. By
        that, results over different keys can be merged. This one holds all of the scores."""
        with self.autocast(torch.float32):
            scores = _scores(q, k, visible)
            out = torch.einsum("bqhk,bkhd->bqhd", scores.softmax(3), v.float())
        return out.to(q.dtype), scores.logsumexp(3)

    def attention_backward(
        self,
        grad: Tensor,
        out: Tensor,
        lse: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        visible: Tensor | None = None,
    ) -> Sequence[Tensor]:
        """The gradients of q, k and v through these keys. `out` and `lse` may cover more keys."""
        with self.autocast(torch.float32):
            grad, weights = grad.float(), (_scores(q, k, visible) - lse[..., None]).exp()
            slopes = torch.einsum("bqhd,bkhd->bqhk", grad, v.float())
            slopes = weights * (slopes - (grad * out).sum(3, keepdim=True)) * q.shape[3] ** -0.5
            dq = torch.einsum("bqhk,bkhd->bqhd", slopes, k.float())
            dk = torch.einsum("bqhk,bqhd->bkhd", slopes, q.float())
            return [x.to(q.dtype) for x in (dq, dk, torch.einsum("bqhk,bqhd->bkhd", weights, grad))]

    def tile_attention(
        self, q: Tensor, k: Tensor, v: Tensor, chosen: Tensor, visible: Tensor | None
    ) -> Tensor:
        """Attention to the chosen tiles alone. mm/device/tiled.py has the shapes."""
        return tiled.gathered(q, k, v, chosen, visible)[0]

    def is_attention(self, operator: Any) -> bool:
        """Whether a dispatched operator is a fused attention kernel."""
        return "_scaled_dot_product_" in str(operator) or str(operator).startswith(_OWN_ATTENTION)

    def bias_is_faster(self, query: Sequence[int], keys: int, all_keys: int) -> bool:
        """Whether attention over `keys` with a bias beats `all_keys` without one."""
        return True

    def gelu(self, x: Tensor) -> Tensor:
        return F.gelu(x, approximate="tanh")

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], weight.to(x.dtype), eps)

    def rotary(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Turn each adjacent channel pair of x [B, L, heads, D] by the [L, 1 or heads, D / 2]."""
        first, second = x.unflatten(-1, (-1, 2)).unbind(-1)
        turned = (first * cos - second * sin, first * sin + second * cos)
        # The compiler stores what is stacked, so it is rounded before that.
        return torch.stack([half.to(x.dtype) for half in turned], dim=-1).flatten(-2)

    def adamw_kernel(self) -> Callable[..., Any] | None:
        """An update of one weight, to use in place of torch's fused one."""
        return None


def as_bias(visible: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """What hides keys when it is added to the scores."""
    return None if visible is None else torch.where(visible, 0.0, -torch.inf).to(dtype)


def heads_first(*tensors: Tensor) -> list[Tensor]:
    """Between our [B, L, heads, ...] and the kernels' [B, heads, L, ...], either way."""
    return [tensor.transpose(1, 2) for tensor in tensors]


def _scores(q: Tensor, k: Tensor, visible: Tensor | None) -> Tensor:
    scores = torch.einsum("bqhd,bkhd->bqhk", q.float(), k.float()) * q.shape[3] ** -0.5
    return scores if visible is None else scores.masked_fill(~visible, -torch.inf)


class _Redirected:
    def __init__(self, device: Device) -> None:
        self._target = device.torch_device
        self.cuda = SimpleNamespace(
            current_device=lambda: device.torch_device, synchronize=device.synchronize
        )

    def zeros(self, *size: Any, device: Any = None, **options: Any) -> Tensor:
        return torch.zeros(*size, device=self._target if device == "cuda" else device, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


def is_out_of_memory(error: BaseException) -> bool:
    """By its words too, since the compiler and some backends raise errors of their own."""
    words = ("out of memory", "can't allocate memory", "not enough memory")
    said = any(phrase in str(error) for phrase in words)
    return said or isinstance(error, torch.OutOfMemoryError | MemoryError)
