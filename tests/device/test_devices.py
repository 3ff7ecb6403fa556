import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import mm
from mm import device
from mm.cli import main
from mm.config.schema import TrainConfig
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


def test_doctor_catches_a_flipped_mask_and_a_missing_kernel(torch_npu, capsys):
    attend = torch_npu.npu_fusion_attention

    def flipped(*args, atten_mask, scale):
        return attend(*args, atten_mask=None if atten_mask is None else ~atten_mask, scale=scale)

    torch_npu.npu_fusion_attention = flipped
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
