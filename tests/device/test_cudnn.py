"""Gradients where cuDNN's attention alone gives wrong ones, beside plain attention in fp64."""

import math

import pytest
import torch

from mm import device
from mm.config.schema import TrainConfig
from mm.device import cuda, cudnn

WIDTH = 128


@pytest.fixture
def card(monkeypatch):
    monkeypatch.setattr(cuda, "_KERNELS", {"cuDNN": cuda._KERNELS["cuDNN"]})
    card = device.select("cuda")
    card.configure(TrainConfig(precision="bf16", compile=True))
    if card.choose_attention((1, 256, 2, WIDTH), torch.bfloat16) != "cuDNN":
        pytest.skip("cuDNN's attention does not run on this card")
    return card


def drawn(*lengths):
    generator = torch.manual_seed(0)
    return [torch.randn(2, n, 3, WIDTH, generator=generator).bfloat16() for n in lengths]


def plain(q, k, v, mask=None):
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(q.shape[3])
    if mask is not None:
        scores = scores + (mask if mask.is_floating_point() else mask.log())
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(3), v)


def gradients(attend, qkv, slope, mask=None):
    qkv = [x.detach().requires_grad_() for x in qkv]
    return torch.autograd.grad(attend(*qkv, mask), qkv, slope)


def assert_right(attend, qkv, slope, mask=None):
    """The first channel is left out, since a test may fill it with what bf16 cannot cancel."""
    expected = gradients(plain, [x.double() for x in qkv], slope.double(), mask)
    on_card = None if mask is None else mask.cuda()
    found = gradients(attend, [x.cuda() for x in qkv], slope.cuda(), on_card)
    for ours, right in zip(found, expected, strict=True):
        assert ours.isfinite().all()
        assert (ours.cpu() - right)[..., 1:].norm() < 0.02 * right[..., 1:].norm()


def mask_of(kind, keys):
    return {
        "none": None,
        "flags": (torch.arange(keys) < torch.tensor([[keys], [keys - 9]]))[:, None, None],
        "bias": (torch.arange(keys) % 3).float()[None, None, None],
    }[kind]


@pytest.mark.cuda
@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_may_come_in_several_layouts(card, compiled):
    *qkv, slope = drawn(*[400 if compiled else 300] * 4)  # Each length has its own plan.

    def heads_first(*inputs):
        return card.attention(*inputs).transpose(1, 2).contiguous().transpose(1, 2) * 1

    usual = torch.compile(card.attention) if compiled else card.attention
    assert_right(usual, qkv, slope)
    other = slope.transpose(1, 2).contiguous().transpose(1, 2)
    assert_right(torch.compile(heads_first) if compiled else usual, qkv, other)


@pytest.mark.cuda
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kind", ["none", "flags", "bias"])
def test_half_a_tile_of_keys_may_all_score_far_below_zero(card, kind, compiled):
    torch.compiler.reset()
    attend = torch.compile(card.attention, fullgraph=True) if compiled else card.attention
    for keys in (64, 72, 192):
        q, k, v, slope = drawn(500, keys, keys, 500)
        q[..., 0], k[..., 0] = 36, -36
        assert_right(attend, (q, k, v), slope, mask_of(kind, keys))


@pytest.mark.parametrize("kind", ["none", "flags", "bias"])
@pytest.mark.parametrize("keys", [63, 64, 128, 192])
def test_hidden_keys_change_no_result(keys, kind):
    q, k, v = (x.double() for x in drawn(5, keys, keys))
    mask = mask_of(kind, keys)
    longer = cudnn.with_safe_length(k, v, mask)
    assert longer[0].shape[1] % 128 != 64
    torch.testing.assert_close(plain(q, *longer), plain(q, k, v, mask))
