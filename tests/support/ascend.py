"""A double of torch-npu that computes its documented maths on the host.

The schemas are those registered in the torch-npu 2.13.0 wheel, so torch's dispatcher rejects a
call that the real operator would reject. The assertions are the wheel's documented limits.
"""

import sys
from contextlib import nullcontext
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import torch

from mm.device.npu import Npu

_LIBRARY = torch.library.Library("ascend_double", "DEF")
_SCHEMAS = [
    "npu_fusion_attention(Tensor query, Tensor key, Tensor value, int head_num, str input_layout, "
    "Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None, float scale=1., "
    "float keep_prob=1., int pre_tockens=2147483647, int next_tockens=2147483647, "
    "int inner_precise=0, int[]? prefix=None, int[]? actual_seq_qlen=None, "
    "int[]? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True, "
    'bool sync=False, str softmax_layout="", Tensor? sink=None, Tensor? dropout_mask=None, '
    "int seed=0, int offset=0) -> (Tensor, Tensor, Tensor, Tensor, int, int, int)",
    "npu_fusion_attention_grad(Tensor query, Tensor key, Tensor value, Tensor dy, int head_num, "
    "str input_layout, *, Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None, "
    "Tensor? softmax_max=None, Tensor? softmax_sum=None, Tensor? softmax_in=None, "
    "Tensor? attention_in=None, float scale_value=1., float keep_prob=1.) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    "npu_rms_norm(Tensor input, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)",
    "npu_rotary_mul(Tensor input, Tensor r1, Tensor r2, str rotary_mode='half', "
    "Tensor? rotate=None) -> Tensor",
    "npu_apply_adam_w(Scalar beta1_power, Scalar beta2_power, Scalar lr, Scalar weight_decay, "
    "Scalar beta1, Scalar beta2, Scalar epsilon, Tensor grad, Tensor? max_grad_norm, "
    "bool? amsgrad, bool? maximize, *, Tensor[] out) -> (Tensor, Tensor, Tensor)",
]


def _scores(q, k, v, heads, layout, hide, scale):
    assert layout == "BSND" and q.shape[2] == heads and q.dtype == k.dtype == v.dtype
    scores = scale * torch.einsum("bqnd,bknd->bnqk", q.float(), k.float())
    if hide is None:
        return scores
    assert hide.dtype == torch.bool and hide.shape == (len(q), 1, q.shape[1], k.shape[1])
    return scores.masked_fill(hide, -torch.inf)


def npu_fusion_attention(q, k, v, heads, layout, pse=None, padding=None, hide=None, scale=1.0):
    assert pse is None and padding is None
    scores = _scores(q, k, v, heads, layout, hide, scale)
    out = torch.einsum("bnqk,bknd->bqnd", scores.softmax(-1), v.float()).to(q.dtype)
    largest = scores.detach().amax(-1, keepdim=True)
    total = (scores.detach() - largest).exp().sum(-1, keepdim=True)
    return out, largest.repeat(1, 1, 1, 8), total.repeat(1, 1, 1, 8), torch.empty(0), 0, 0, 0


def npu_fusion_attention_grad(q, k, v, dy, heads, layout, *, atten_mask=None, **saved):
    largest, total, scale = (saved[name] for name in ("softmax_max", "softmax_sum", "scale_value"))
    assert largest.shape == total.shape == (len(q), heads, q.shape[1], 8)
    scores = _scores(q, k, v, heads, layout, atten_mask, scale)
    weights, dtype = (scores - largest[..., :1]).exp() / total[..., :1], q.dtype
    q, k, v, dy, out = (x.float().transpose(1, 2) for x in (q, k, v, dy, saved["attention_in"]))
    slopes = scale * weights * (dy @ v.mT - (dy * out).sum(-1, keepdim=True))
    grads = (slopes @ k, slopes.mT @ q, weights.mT @ dy)
    return *(x.transpose(1, 2).to(dtype) for x in grads), torch.empty(0), torch.empty(0)


def npu_rms_norm(x, gamma, epsilon=1e-6):
    assert x.dtype == gamma.dtype
    inverse = (x.float().pow(2).mean(-1, keepdim=True) + epsilon) ** -0.5
    return (x * inverse * gamma).to(x.dtype), inverse


def npu_rotary_mul(x, r1, r2, mode="half"):
    assert mode == "interleave" and x.dtype == r1.dtype == r2.dtype
    assert r1.shape == r2.shape == (1, x.shape[1], 1, x.shape[3]) and len(x) * x.shape[2] < 1000
    return r1 * x + r2 * torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)


def npu_apply_adam_w(power1, power2, lr, decay, b1, b2, eps, grad, most, amsgrad, maximize, *, out):
    assert most is None and not amsgrad and not maximize
    weight, m, v = out
    m.copy_(b1 * m + (1 - b1) * grad)
    v.copy_(b2 * v + (1 - b2) * grad * grad)
    step = lr / ((v / (1 - power2 * b2)).sqrt() + eps) * m / (1 - power1 * b1)
    weight.copy_(weight - step - lr * decay * weight)
    return weight, m, v


_DEFINED = [_LIBRARY.define(schema) for schema in _SCHEMAS]
OPERATORS = [name for name in _DEFINED if not name.endswith("_grad")]  # that every job calls
for _name in _DEFINED:
    _LIBRARY.impl(_name, globals()[_name], "CompositeImplicitAutograd")


def install(patch, calls):
    """Make `train.device=npu` work. Tensors stay on the host, and collectives on gloo."""

    def recorded(name, function):
        return lambda *args, **kwargs: calls.append(name) or function(*args, **kwargs)

    class Stream:
        """Nothing runs beside anything else here, so it only notes what it is asked."""

        def __init__(self, device=None):
            self.wait_stream = recorded("wait_stream", lambda stream: None)
            self.wait_event = recorded("wait_event", lambda event: None)
            self.record_event = recorded("record_event", object)
            self.synchronize = recorded("synchronize", lambda: None)

    def empty_like(*args, pin_memory=False, **kwargs):
        if pin_memory:
            calls.append("pin_memory")
        return plain_empty_like(*args, **kwargs)

    plain_empty_like = torch.empty_like
    runtime = {
        "Stream": Stream,
        "current_stream": Stream,
        "stream": nullcontext,
        "is_available": lambda: True,
        "device_count": lambda: 8,
        "set_device": lambda device: None,
        "get_device_name": lambda device_name=None: "Ascend double",
        "synchronize": lambda device=None: None,
        "mem_get_info": lambda device=None: (60 << 30, 64 << 30),
        "memory_reserved": lambda device=None: 0,
        "max_memory_allocated": lambda device=None: 123,
        "reset_peak_memory_stats": lambda device=None: None,
        "empty_cache": lambda: None,
        "manual_seed": lambda seed: None,
    }
    module = ModuleType("torch_npu")
    module.__spec__ = ModuleSpec("torch_npu", None)
    module.npu = SimpleNamespace(**{name: recorded(name, f) for name, f in runtime.items()})
    for name in _DEFINED:
        setattr(module, name, recorded(name, getattr(torch.ops.ascend_double, name)))
    construct = Npu.__init__

    def on_the_host(self):
        construct(self)
        self.torch_device = torch.device("cpu")

    patch.setattr(torch, "empty_like", empty_like)
    patch.setitem(sys.modules, "torch_npu", module)
    patch.setattr(Npu, "__init__", on_the_host)
    patch.setattr(Npu, "type", "cpu")
    return module
