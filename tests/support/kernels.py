"""Stand-ins for FlashAttention 3 and 4 and SageAttention, which compute attention plainly.

Their arguments, layouts and checks follow `hopper/flash_api.cpp` and `flash_attn/cute/interface.py`
of Dao-AILab/flash-attention, and `core.py` of thu-ml/SageAttention.
"""

import math
import sys
from collections import Counter
from contextlib import contextmanager
from types import ModuleType

import pytest
import torch
from torch.nn import attention
from torch.nn.attention import _fa3, _fa4

FLASH_3_FORWARD = (
    "fwd(Tensor q, Tensor k, Tensor v, Tensor(k_new!)? k_new=None, Tensor(v_new!)? v_new=None, "
    "Tensor? q_v=None, Tensor(out!)? out=None, Tensor? cu_seqlens_q=None, "
    "Tensor? cu_seqlens_k=None, Tensor? cu_seqlens_k_new=None, Tensor? seqused_q=None, "
    "Tensor? seqused_k=None, int? max_seqlen_q=None, int? max_seqlen_k=None, "
    "Tensor? page_table=None, Tensor? kv_batch_idx=None, Tensor? leftpad_k=None, "
    "Tensor? rotary_cos=None, Tensor? rotary_sin=None, Tensor? seqlens_rotary=None, "
    "Tensor? q_descale=None, Tensor? k_descale=None, Tensor? v_descale=None, "
    "float? softmax_scale=None, bool is_causal=False, int window_size_left=-1, "
    "int window_size_right=-1, int attention_chunk=0, float softcap=0.0, "
    "bool is_rotary_interleaved=False, Tensor? scheduler_metadata=None, int num_splits=0, "
    "bool? pack_gqa=None, int sm_margin=0) -> (Tensor(out!), Tensor, Tensor, Tensor)"
)
FLASH_3_BACKWARD = (
    "bwd(Tensor dout, Tensor q, Tensor k, Tensor v, Tensor out, Tensor softmax_lse, "
    "Tensor(dq!)? dq=None, Tensor(dk!)? dk=None, Tensor(dv!)? dv=None, Tensor? cu_seqlens_q=None, "
    "Tensor? cu_seqlens_k=None, Tensor? seqused_q=None, Tensor? seqused_k=None, "
    "int? max_seqlen_q=None, int? max_seqlen_k=None, float? softmax_scale=None, "
    "bool is_causal=False, int window_size_left=-1, int window_size_right=-1, float softcap=0.0, "
    "bool deterministic=False, int sm_margin=0) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)


def scores(q, k, scale=None):
    return torch.einsum("bqhd,bkhd->bhqk", q.float(), k.float()) * (scale or q.shape[3] ** -0.5)


def plain_attention(q, k, v, visible=None, scale=None):
    """[B, L, heads, D], in fp32."""
    logits = scores(q, k, scale)
    logits = logits if visible is None else logits.masked_fill(~visible, -math.inf)
    return torch.einsum("bhqk,bkhd->bqhd", logits.softmax(3), v.float())


class Flash:
    """Counts its calls. `fault` is called with each pass's name, queries and results."""

    def __init__(self, fault=None):
        self.calls, self.fault = Counter(), fault or (lambda *_: None)

    def forward(self, q, k, v, out, scale):
        assert q.dtype != torch.float32 and q.shape[3] % 8 == 0 and q.stride(3) == 1
        self.calls["forward"] += 1
        results = out.copy_(plain_attention(q, k, v, scale=scale)), scores(q, k, scale).logsumexp(3)
        self.fault("forward", q, results)
        return results

    def backward(self, grad, q, k, v, out, lse, scale, results):
        assert lse.shape == (len(q), q.shape[2], q.shape[1]) and lse.dtype == torch.float32
        self.calls["backward"] += 1
        scale = scale or q.shape[3] ** -0.5
        weights, grad = (scores(q, k, scale) - lse[..., None]).exp(), grad.float()
        offsets = torch.einsum("bqhd,bqhd->bhq", grad, out.float())[..., None]
        slopes = weights * (scores(grad, v, 1) - offsets) * scale
        results[0].copy_(torch.einsum("bhqk,bkhd->bqhd", slopes, k.float()))
        results[1].copy_(torch.einsum("bhqk,bqhd->bkhd", slopes, q.float()))
        results[2].copy_(torch.einsum("bhqk,bqhd->bkhd", weights, grad))
        self.fault("backward", q, results)
        return results


def _module(patch, name, **contents):
    module = ModuleType(name)
    vars(module).update(contents)
    patch.setitem(sys.modules, name, module)


def _named(schema, values):
    arguments = torch._C.parse_schema(schema).arguments
    given = dict(zip((argument.name for argument in arguments), values, strict=False))
    return {argument.name: argument.default_value for argument in arguments} | given


def _install_flash_3(patch, library, flash):
    def forward(q, k, v, *rest):
        named = _named(FLASH_3_FORWARD, (q, k, v, *rest))
        results = flash.forward(q, k, v, named["out"], named["softmax_scale"])
        return *results, q.new_empty(0), q.new_empty(0)

    def backward(*values):
        scale = _named(FLASH_3_BACKWARD, values)["softmax_scale"]
        flash.backward(*values[:6], scale, values[6:9])
        return tuple(values[0].new_empty(0) for _ in range(5))

    for schema, kernel in ((FLASH_3_FORWARD, forward), (FLASH_3_BACKWARD, backward)):
        library.impl(library.define(schema), kernel, "CompositeExplicitAutograd")
    _module(patch, "flash_attn_interface")


def _install_flash_4(patch, flash):
    def forward(q, k, v, *, softmax_scale=None, return_lse=False, out=None, **options):
        assert return_lse
        results = flash.forward(q, k, v, out, softmax_scale)
        # Its later releases return two more values, which torch expects from 2.14 on.
        return results if torch.__version__ < "2.14" else (*results, None, None)

    def backward(q, k, v, out, dout, lse, softmax_scale=None, **options):
        results = tuple(map(torch.empty_like, (q, k, v)))
        return flash.backward(dout, q, k, v, out, lse, softmax_scale, results)

    _module(patch, "flash_attn.cute.interface", _flash_attn_fwd=forward, _flash_attn_bwd=backward)


class _OnTheHost(torch.library.Library):
    def __init__(self, namespace, kind, key):
        super().__init__(namespace, kind)

    def impl(self, name, kernel, key):
        super().impl(name, kernel, "CPU")


@contextmanager
def flash_installed(version, fault=None, on_the_host=False):
    """torch's own adapters call it. `on_the_host` lets those take the host's tensors."""
    flash = Flash(fault)
    library = torch.library.Library("flash_attn_3", "FRAGMENT")
    with pytest.MonkeyPatch.context() as patch:
        if version == 3:
            _install_flash_3(patch, library, flash)
        else:
            _install_flash_4(patch, flash)
        for adapter, name in ((_fa3, "fa3"), (_fa4, "fa4")) if on_the_host else ():
            patch.setattr(adapter, "Library", _OnTheHost)
            patch.setattr(adapter, f"_{name}_forward_support_error", lambda *_: None)
            patch.setattr(adapter, f"_{name}_backward_support_error", lambda *_: None)
        if on_the_host:
            patch.setattr(torch._C, "_get_sm_carveout_experimental", lambda: None)
        try:
            yield flash
        finally:
            attention.restore_flash_attention_impl(_raise_warn=False)
            _fa4._fa4_import_module.cache_clear()
            library._destroy()


def install_sage(patch, fault=None, any_length=True):
    """Returns the list of its calls' queries. As in version 1, it changes the keys in place."""
    calls = []
    if any_length:
        patch.setattr("mm.device.sage._FEWEST_KEYS", 1)

    def sageattn(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None, **kwargs):
        assert q.dtype == k.dtype == v.dtype != torch.float32
        assert q.shape[3] <= 128 and q.stride(3) == k.stride(3) == v.stride(3) == 1
        if tensor_layout == "HND":
            return sageattn(*(x.transpose(1, 2) for x in (q, k, v)), "NHD").transpose(1, 2)
        calls.append(q.shape)
        k -= k.mean(1, keepdim=True)
        with torch.autocast(q.device.type, enabled=False):
            out = plain_attention(q, k, v, scale=sm_scale).to(q.dtype)
        return fault(out) if fault else out

    _module(patch, "sageattention", sageattn=sageattn)
    return calls
