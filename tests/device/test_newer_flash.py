"""FlashAttention 3 and 4 as stand-ins on the host, behind torch's own adapters."""

import math

import pytest
import torch
from torch.nn.attention import current_flash_attention_impl

from mm.device import cuda_attention, newer_flash
from mm.device.cpu import Cpu
from tests.support import kernels

both_versions = pytest.mark.parametrize("version", [3, 4])


def obstacle(version, major=9):
    return newer_flash.obstacle(f"FlashAttention {version}", Cpu(), major, 36, torch.bfloat16)


@both_versions
def test_a_sound_kernel_passes_its_check_which_leaves_it_off(version):
    with kernels.flash_installed(version, on_the_host=True) as flash:
        assert obstacle(version) is None
        assert flash.calls["backward"] and current_flash_attention_impl() is None


@both_versions
def test_a_ring_of_two_gives_plain_attention_over_all_keys(version):
    generator = torch.manual_seed(0)
    grad, *qkv = (torch.randn(2, n, 3, 12, generator=generator).half() for n in (9, 9, 14, 14))
    q, k, v = qkv
    halves = [(q, *keys) for keys in zip(k.chunk(2, 1), v.chunk(2, 1), strict=True)]
    with kernels.flash_installed(version, on_the_host=True) as flash:
        newer_flash.use(f"FlashAttention {version}")
        parts = [cuda_attention.forward(*half, None, True) for half in halves]
        lse = torch.logaddexp(parts[0][1], parts[1][1])
        out = sum(part * (own - lse).exp()[..., None] for part, own in parts).half()
        first, second = (cuda_attention.backward(grad, out, lse, x, None, True) for x in halves)
    assert flash.calls == {"forward": 2, "backward": 2}
    got = [out, first[0] + second[0], *(torch.cat([first[n], second[n]], 1) for n in (1, 2))]
    leaves = [x.float().requires_grad_() for x in qkv]
    expected = kernels.plain_attention(*leaves)
    references = [expected, *torch.autograd.grad(expected, leaves, grad.float())]
    torch.testing.assert_close([x.float() for x in got], references, atol=3e-3, rtol=0)


def spoiling(which, index, factor):
    def fault(name, q, results):
        if name == which:
            results[index].mul_(factor)

    return fault


def lacking(is_missing):
    def fault(name, q, results):
        if is_missing(name, q):
            raise AssertionError("not in this build")

    return fault


FAULTS = {
    "output": (spoiling("forward", 0, math.nan), "wrong"),
    "log-sum-exp in base 2": (spoiling("forward", 1, math.log2(math.e)), "wrong"),
    "gradient": (spoiling("backward", 1, 1.1), "wrong"),
    "no backward pass": (lacking(lambda name, q: name == "backward"), "not in this build"),
    "no heads of Gemma's": (lacking(lambda name, q: q.shape[3] == 256), "not in this build"),
    "no fp16": (lacking(lambda name, q: q.dtype == torch.float16), "not in this build"),
}


@both_versions
@pytest.mark.parametrize("name", FAULTS)
def test_a_faulty_kernel_is_named_and_left_off(version, name):
    fault, expected = FAULTS[name]
    with kernels.flash_installed(version, fault, on_the_host=True):
        assert expected in obstacle(version)
        assert current_flash_attention_impl() is None


def test_sampling_needs_no_backward_pass():
    with kernels.flash_installed(3, FAULTS["no backward pass"][0], True), torch.no_grad():
        assert obstacle(3) is None


def test_a_missing_package_is_told_from_a_broken_one(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "flash_attn_interface.py").write_text("import a_missing_extension")
    assert "No module named 'a_missing_extension'" in obstacle(3)
    assert obstacle(3, major=10) == obstacle(4, major=8) == "it is not made for this card"
    (tmp_path / "flash_attn.py").touch()  # FlashAttention 2 alone
    assert obstacle(4) == "it is not installed"
