"""Operators on CUDA: their kernels' own checks, shared memory, cuDNN's plans and waits."""

import time
from itertools import product

import pytest
import torch
from diffusers.quantizers.gguf.utils import dequantize_functions
from torch.nn.attention import _fa3, _fa4

from mm import device
from mm.cli import main
from mm.device import cuda
from mm.nn.quantized import quantized_linear
from mm.nn.sparse import sparse_attention
from mm.nn.tiles import Sparsity
from mm.transforms.compile import compile_block
from mm.transforms.recompute import recompute_block
from mm.weights.quantization import FORMATS, format_named
from tests.cuda import null_driver, probe
from tests.support import kernels
from tests.support.subsets import in_ci


@pytest.fixture
def card():
    probe.start_afresh()
    return device.current()


def empty(*shape, dtype=torch.bfloat16, **options):
    return torch.zeros(*shape, dtype=dtype, device="cuda", **options)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("width", [6, 12, 64, 256])
def test_the_direct_attention_kernels_take_any_head_width(card, width, dtype, masked):
    q, k = empty(2, 33, 3, width, dtype=dtype), empty(2, 21, 3, width, dtype=dtype)
    visible = ~empty(2, 1, 1, 21, dtype=torch.bool) if masked else None
    out, lse = card.attention_forward(q, k, k, visible)
    grads = card.attention_backward(out, out, lse, q, k, k, visible)
    assert [x.shape for x in (out, *grads)] == [q.shape, q.shape, k.shape, k.shape]
    assert lse.shape == q.shape[:3]


def test_a_norm_keeps_its_inputs_type_under_autocast_as_the_plan_assumes(card):
    with card.autocast(torch.bfloat16):
        assert (
            card.rms_norm(empty(2, 8), empty(8, dtype=torch.float32), 1e-6).dtype == torch.bfloat16
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("width", "dtype"),
    in_ci(list(product([64, 128, 256], ["bfloat16", "float32"])), ["128-bfloat16", "256-bfloat16"]),
)
def test_flex_attention_fits_the_shared_memory_and_keeps_its_pipelining(
    card, width, dtype, monkeypatch
):
    """Where a kernel does not fit, newer versions of torch compile it again with one stage."""
    import triton

    built, compile_kernel = [], triton.compile

    def compile_and_note(*args, **kwargs):
        built.append(compile_kernel(*args, **kwargs))
        return built[-1]

    monkeypatch.setattr(triton, "compile", compile_and_note)
    qkv = [empty(1, 1350, 2, width, dtype=getattr(torch, dtype), requires_grad=True) for _ in "qkv"]
    tiles = Sparsity(0.5, (4, 8, 8)).tiles(1350, (5, 15, 18), card.torch_device)
    with (
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        sparse_attention(qkv, tiles).sum().backward()

    flex = [kernel.metadata for kernel in built if kernel.name.startswith("triton_tem")]
    limit = torch.cuda.get_device_properties(0).shared_memory_per_block_optin
    if limit < 128 * 1024 and qkv[0][0, 0, 0].nbytes > 256:  # Such heads are gathered instead.
        assert flex == []
    else:
        assert len(flex) == 2 and flex[0].num_stages > 1, [own.shared for own in flex]
        assert max(own.shared for own in flex) <= limit


@pytest.mark.null_driver
@pytest.mark.parametrize(
    "name",
    [*FORMATS, "int8_convrot256", "nvfp4", "mxfp8", *(kind.name for kind in dequantize_functions)],
)
def test_decoding_a_quantised_matrix_never_waits_for_the_card(card, name):
    format = format_named(name)
    packed = empty(4, format.row_bytes(256), dtype=torch.int8)
    format.unpack(packed, torch.bfloat16)
    before = null_driver.count("syncs")
    assert format.unpack(packed, torch.bfloat16).shape == (4, 256)
    assert null_driver.count("syncs") == before


@pytest.mark.parametrize("tokens", [64, 8192])  # fewer than the matrix has rows, and more
@pytest.mark.parametrize("name", ["int8", "int8_convrot256", "nvfp4", "nvfp4_awq", "mxfp8"])
def test_a_quantised_product_takes_what_the_plan_counts_for_it(card, name, tokens):
    format, size = format_named(name), 4096
    packed, x = empty(size, format.row_bytes(size), dtype=torch.int8), empty(tokens, size)
    scales = empty(size, 4, dtype=torch.int8) if format.has_column_scales else None
    quantized_linear(x, packed, None, name, scales)  # cuBLAS allocates its workspace
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    output = quantized_linear(x, packed, None, name, scales)
    taken = torch.cuda.max_memory_allocated() - before - output.nbytes
    assert 2 * size**2 <= taken <= 1.05 * size**2 * format.decoding_bytes(size, torch.bfloat16)


@pytest.mark.null_driver
@pytest.mark.parametrize(("calls", "expected"), [(30, "flash"), (3000, "cuDNN")])
def test_cudnn_is_chosen_only_where_its_plans_pay(card, calls, expected, monkeypatch):
    """On this clock a plan takes 400 ms, and a call takes 5 ms with flash and 4 with cuDNN."""
    attend, saved = card.attention, []

    def counted(*args):
        saved.append(0.001 if torch.backends.cuda.cudnn_sdp_enabled() else 0)
        return attend(*args)

    def clock():
        return 0.4 * null_driver.count("plans") + 0.005 * len(saved) - sum(saved)

    monkeypatch.setattr(card, "attention", counted)
    monkeypatch.setattr(time, "perf_counter", clock)
    assert card.choose_attention((1, 1000 + calls, 2, 64), torch.bfloat16, calls) == expected
    before, x = null_driver.count("plans"), empty(1, 77 + calls, 2, 64)
    attend(x, x, x)
    assert (null_driver.count("plans") > before) == (expected == "cuDNN")


@pytest.mark.parametrize("compiled", [False, True])
def test_cudnn_never_trains_on_half_a_tile_of_keys(card, compiled, monkeypatch):
    """tests/device/test_cudnn.py checks the gradients on a card."""
    monkeypatch.setattr(cuda, "_KERNELS", {"cuDNN": cuda._KERNELS["cuDNN"]})
    assert card.choose_attention((1, 256, 2, 64), torch.bfloat16) == "cuDNN"
    attend = torch.compile(card.attention, fullgraph=True) if compiled else card.attention
    q, k = (empty(1, length, 2, 64, requires_grad=True) for length in (100, 192))
    lengths = set()

    def note_length(saved):
        if saved.ndim == 4 and saved.shape[3] == 64:
            lengths.add(saved.shape[2])
        return saved

    with torch.autograd.graph.saved_tensors_hooks(note_length, lambda saved: saved):
        attend(q, k, k)
    assert lengths == {100, 200}


def race(card, monkeypatch, flash, ticks):
    """On this clock a call takes 5 ticks with torch's kernels, and `ticks` with the stand-in."""
    attend, calls = card.attention, []

    def counted(*args):
        calls.append(5)
        before = flash.calls["forward"]
        out = attend(*args)
        if flash.calls["forward"] > before:
            calls[-1] = ticks
        return out

    with monkeypatch.context() as patch:
        patch.setattr(card, "attention", counted)
        patch.setattr(time, "perf_counter", lambda: sum(calls))
        return card.choose_attention((1, 1000, 2, 64), torch.bfloat16)


@pytest.fixture
def hopper(card, monkeypatch):
    """Any card passes for one that FlashAttention 3 and 4 are made for."""
    monkeypatch.setattr(card, "_major", 9)
    for adapter in (_fa3, _fa4):
        monkeypatch.setattr(adapter, "_get_device_major", lambda _: 9)
    return card


def fail_at_full_size(name, q, results):
    assert q.shape[1] < 1000, "too long"


@pytest.mark.null_driver
@pytest.mark.parametrize("version", [3, 4])
@pytest.mark.parametrize(
    ("ticks", "fault", "wins"),
    [(3, None, True), (6, None, False), (3, fail_at_full_size, False)],
)
def test_a_newer_flash_wins_only_if_it_works_and_is_faster(
    hopper, monkeypatch, version, ticks, fault, wins
):
    with kernels.flash_installed(version, fault) as flash, probe.messages() as said:
        chosen = race(hopper, monkeypatch, flash, ticks)
        assert chosen == (f"FlashAttention {version}" if wins else "flash")
        flash.calls.clear()
        x = empty(1, 1500, 2, 64)
        hopper.attention(x, x, x)
        out, lse = hopper.attention_forward(x, x, x)  # as ring attention calls it
        hopper.attention_backward(out, out, lse, x, x, x)
    assert flash.calls == ({"forward": 2, "backward": 1} if wins else {})
    assert ["too long" in line for line in said] == ([True] if fault else [])


@pytest.mark.slow
@pytest.mark.null_driver
@pytest.mark.parametrize(
    ("version", "compiled"), in_ci(list(product([3, 4], [False, True])), ["3-True", "4-False"])
)
def test_selective_recompute_keeps_a_newer_flashs_output(hopper, monkeypatch, version, compiled):
    class Attention(torch.nn.Linear):
        def forward(self, x):
            qkv = super().forward(x).unflatten(2, (3, 2, 64)).unbind(2)
            return hopper.attention(*qkv).sin()

    for mode, forwards in (("selective", 1), ("full", 2)):
        block = Attention(16, 384, device="cuda", dtype=torch.bfloat16)
        recompute_block(block, mode)
        if compiled:
            compile_block(block)
        with kernels.flash_installed(version) as flash:
            race(hopper, monkeypatch, flash, 1)
            flash.calls.clear()
            block(empty(1, 99, 16)).sum().backward()
        assert flash.calls == {"forward": forwards, "backward": 1}


@pytest.mark.slow
@pytest.mark.null_driver
def test_compiled_blocks_use_sage_only_while_they_are_asked_to(card, monkeypatch):
    calls, x = kernels.install_sage(monkeypatch), empty(1, 99, 2, 64)
    attend = torch.compile(lambda x: device.current().attention(x, x, x).sin(), fullgraph=True)
    for enabled in (False, True, False):
        with torch.no_grad(), card.sage_attention(enabled):
            assert attend(x).shape == x.shape
    assert calls == [x.shape]


@pytest.mark.null_driver
def test_the_doctor_says_which_optional_kernels_it_found(hopper, monkeypatch, capsys):
    kernels.install_sage(monkeypatch)
    monkeypatch.setattr(device, "select", lambda _: hopper)
    with kernels.flash_installed(3):
        main(["doctor"])
    said = capsys.readouterr().out
    assert "FlashAttention 3 can be used." in said and "SageAttention can be used." in said
    assert "FlashAttention 4 cannot be used, since it is not installed." in said
