from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import mm
from mm import device
from mm.cli import main
from mm.config.schema import TrainConfig
from mm.device import cuda_attention
from tests.support import ascend, runs


@pytest.fixture
def calls():
    return []


@pytest.fixture
def torch_npu(monkeypatch, calls):
    return ascend.install(monkeypatch, calls)


def test_a_missing_device_is_an_error_and_not_a_fallback():
    with pytest.raises(mm.UserError, match="train.device=npu, but torch-npu"):
        device.select("npu")


def test_ascend_is_detected_with_its_own_defaults(torch_npu):
    found = device.select("auto")
    defaults = found.with_defaults(TrainConfig())
    assert (found.describe(), found.backend, found.peak_memory()) == ("Ascend double", "hccl", 123)
    assert (defaults.precision, defaults.recompute, defaults.compile) == (
        "bf16",
        "selective",
        False,
    )


@pytest.mark.slow
def test_ascend_trains_like_the_cpu_through_its_fused_operators(job, tmp_path, torch_npu, calls):
    settings = ["train.device=npu", "train.precision=fp32", f"train.output_dir={tmp_path}/npu"]
    runs.assert_same_curve(mm.train(job, settings), mm.train(job))
    assert {*ascend.OPERATORS, "manual_seed"} <= set(calls)


def test_ascend_hides_padding_without_a_mask_for_each_query(torch_npu):
    sizes, attend = [], torch_npu.npu_fusion_attention

    def measured(*args, **kwargs):
        sizes.extend(x.numel() for x in tree_leaves((args, kwargs)) if torch.is_tensor(x))
        return attend(*args, **kwargs)

    torch_npu.npu_fusion_attention = measured
    qkv, slope = 3 * torch.randn(3, 2, 500, 2, 8, requires_grad=True), torch.randn(2, 500, 2, 8)
    visible = (torch.arange(500) < torch.tensor([[500], [430]]))[:, None, None]
    plain = torch.nn.functional.scaled_dot_product_attention(*qkv.transpose(2, 3), visible)
    outputs = device.select("npu").attention(*qkv, visible), plain.transpose(1, 2)
    results = [(out, *torch.autograd.grad(out, qkv, slope)) for out in outputs]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert 0 < max(sizes) < 500 * 500


@pytest.mark.slow
def test_ascend_streams_blocks_from_pinned_memory_beside_the_work(
    job, torch_npu, calls, monkeypatch
):
    copy, beside = torch.Tensor.copy_, []

    def watched(target, source, non_blocking=False):
        beside.append(non_blocking)
        return copy(target, source)

    monkeypatch.setattr(torch.Tensor, "copy_", watched)
    mm.train(job, "train.device=npu", "lora.rank=2", "train.stream_blocks=4", "train.steps=1")
    assert "pin_memory" in calls
    assert sum(beside) == calls.count("stream") == calls.count("wait_event") > 0


@pytest.mark.parametrize(("hip", "rows"), [(None, 64), ("7.0", 40)])
def test_the_log_sum_exp_is_padded_as_each_makers_kernel_reads_it(hip, rows, monkeypatch):
    """The kernel is a double. torch's own shape functions state these lengths."""
    seen = []

    def kernel(grad, q, k, v, bias, out, lse, *rest, scale):
        seen.append(lse.shape)
        return q, k, v

    kernels = SimpleNamespace(_scaled_dot_product_efficient_attention_backward=kernel)
    monkeypatch.setattr(cuda_attention, "aten", kernels)
    monkeypatch.setattr(torch.version, "hip", hip)
    x = torch.zeros(1, 40, 2, 8)
    cuda_attention.backward(x, x, torch.zeros(1, 40, 2), (x, x, x), None, has_flash=True)
    assert seen == [(1, 2, rows)]


@pytest.mark.parametrize("masked", [False, True])
def test_cudas_direct_attention_widens_odd_heads_and_keeps_their_scale(masked, monkeypatch):
    """The host's fused kernel stands in for CUDA's, with its rule on widths."""
    aten = torch.ops.aten

    def forward(q, k, v, bias, *_, scale):
        assert q.shape[3] % 8 == 0
        return aten._scaled_dot_product_flash_attention_for_cpu(
            q, k, v, attn_mask=bias, scale=scale
        )

    def backward(grad, q, k, v, bias, out, lse, *_, scale):
        kernel, lse = aten._scaled_dot_product_flash_attention_for_cpu_backward, lse[..., :9]
        return kernel(grad, q, k, v, out, lse, 0.0, False, attn_mask=bias, scale=scale)

    kernels = SimpleNamespace(
        _scaled_dot_product_efficient_attention=forward,
        _scaled_dot_product_efficient_attention_backward=backward,
    )
    monkeypatch.setattr(cuda_attention, "aten", kernels)
    qkv, slope = torch.randn(3, 2, 9, 3, 12, requires_grad=True), torch.randn(2, 9, 3, 12)
    visible = (torch.arange(9) < torch.tensor([[9], [4]]))[:, None, None] if masked else None
    plain = torch.nn.functional.scaled_dot_product_attention(*qkv.transpose(2, 3), visible)
    (expected,) = torch.autograd.grad(plain.transpose(1, 2), qkv, slope)
    with torch.no_grad():
        out, lse = cuda_attention.forward(*qkv, visible, has_flash=False)
        grads = cuda_attention.backward(slope, out, lse, qkv, visible, has_flash=False)
    torch.testing.assert_close((out, torch.stack(grads)), (plain.transpose(1, 2), expected))


def test_without_a_compiler_a_job_goes_on_uncompiled(job, unbroken, monkeypatch, caplog, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.delattr(torch, "compile")
    runs.assert_same_curve(
        mm.train(job, "train.compile=true", "train.steps=1"), unbroken("train.steps=1")
    )
    assert "uncompiled" in caplog.text and "no C++ compiler" in caplog.text
    assert main(["doctor", "train.device=cpu"]) == 0
    assert "no C++ compiler" in capsys.readouterr().out


def test_a_compiler_that_lacks_pythons_headers_is_named(tmp_path, monkeypatch):
    (compiler := tmp_path / "cc").write_text("#!/bin/sh\nexit 1\n")
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    assert "python3-dev" in device.current().compile_obstacle()


@pytest.mark.parametrize("name", ["cpu", "npu"])
def test_no_forward_pass_uses_complex_or_float64(job, torch_npu, name):
    model, seen = mm.SoRAModel(mm.load_config(job, f"train.device={name}")), set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            seen.update(x.dtype for x in tree_leaves((args, result)) if torch.is_tensor(x))
            return result

    with Watch():
        model.compute_loss(model([model.encode(torch.zeros(3, 5, 80, 16), "a", 0)]))
    assert torch.float32 in seen
    assert not any(dtype.is_complex or dtype == torch.float64 for dtype in seen)


@pytest.mark.parametrize("name", ["cpu", "npu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_doctor_passes_a_sound_device(torch_npu, capsys, name):
    assert main(["doctor", f"train.device={name}"]) == 0, capsys.readouterr().out
    assert capsys.readouterr().out.count("\nok ") == 11


def test_doctor_catches_an_ignored_mask_and_a_missing_kernel(torch_npu, capsys):
    attend = torch_npu.npu_fusion_attention

    def narrowed(q, k, v, *args, scale):
        """It drops the channels that hide keys."""
        return attend(q[..., :128], k[..., :128], v[..., :128], *args, scale=scale)

    torch_npu.npu_fusion_attention = narrowed
    del torch_npu.npu_apply_adam_w
    assert main(["doctor"]) == 1
    failed = [line for line in capsys.readouterr().out.splitlines() if line.startswith("FAILED")]
    assert ["mask" in line for line in failed] == [True, True, False]
    assert "npu_apply_adam_w" in failed[2]


@pytest.mark.parametrize(("threads", "length"), [(2, 10), (2, 7), (8, 3)])
def test_attention_is_the_same_when_spread_over_more_threads_than_heads(threads, length):
    host = device.current()
    host._threads = threads
    qkv, slope = torch.randn(3, 1, length, 3, 8, requires_grad=True), torch.randn(1, length, 3, 8)
    plain = torch.nn.functional.scaled_dot_product_attention(*qkv.transpose(2, 3)).transpose(1, 2)
    results = [
        (out, *torch.autograd.grad(out, qkv, slope)) for out in (host.attention(*qkv), plain)
    ]
    torch.testing.assert_close(*results)
