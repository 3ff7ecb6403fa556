"""SageAttention, which rounds queries and keys to 8 bits and has no backward pass.

Version 1 has run on a card, and version 2 only as a stand-in. Tensors are [B, L, heads, D].
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from mm.device.packages import failure

_WIDEST_HEAD = 128
# Version 1 also attends to the up to 63 empty keys that fill its last block. From this many keys
# on, they take at most 1.5% of the weight.
_FEWEST_KEYS = 4096
_TOLERANCE = 0.15  # of the expected result's norm. Rounding to 8 bits costs a few hundredths.


def obstacle(device: torch.device, width: int, dtype: torch.dtype) -> str | None:
    """Why it cannot take heads of this width, if it cannot. It is tried on a small case."""
    if dtype == torch.float32:
        return "it needs train.precision=bf16 or fp16"
    if width > _WIDEST_HEAD:
        return f"it takes heads of width {_WIDEST_HEAD} at most, and these have {width}"
    qkv = torch.randn(3, 1, 300, 2, width, generator=torch.Generator().manual_seed(0))
    q, k, v = qkv.to(device, dtype)
    expected = F.scaled_dot_product_attention(*qkv.to(device).transpose(2, 3)).transpose(1, 2)
    try:
        agrees = bool((attention(q, k, v, None) - expected).norm() <= _TOLERANCE * expected.norm())
    except Exception as error:  # Its compiler and its assertions raise errors of any kind.
        return failure(error, "sageattention")
    return None if agrees else f"its results are wrong for heads of width {width}"


def suits(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    """Attention to few keys, or to fewer than there are queries, is cheap and so stays exact."""
    if mask is not None and mask.is_floating_point():
        return False
    has_many_keys = k.shape[1] >= _FEWEST_KEYS and k.shape[1] >= q.shape[1]
    return v.dtype != torch.float32 and q.shape[3] <= _WIDEST_HEAD and has_many_keys


@torch.library.custom_op("mm::sage_attention", mutates_args=())
def attention(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None) -> Tensor:
    """An operator, since the compiler cannot follow the library's choice of a kernel."""
    from sageattention import sageattn

    q, v = q.contiguous(), v.contiguous()
    k = k.clone(memory_format=torch.contiguous_format)  # Version 1 subtracts their mean in place.
    if visible is None:
        return sageattn(q, k, v, tensor_layout="NHD").contiguous()
    # It would ignore a mask without a word, so each sample is given its visible keys alone.
    samples = [
        sageattn(q[index, None], k[index, None, keys], v[index, None, keys], tensor_layout="NHD")
        for index, keys in enumerate(visible.flatten(1).expand(len(q), -1))
    ]
    return torch.cat(samples)


@attention.register_fake
def _attention_shape(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None) -> Tensor:
    return q.new_empty(q.shape)
