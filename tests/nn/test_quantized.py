"""Quantised matrices and layers, against closed forms and the gguf package."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from mm.nn.quantized import QuantizedLinear
from mm.weights.quantization import FORMATS, FP8, format_named

# Appendix E of the QLoRA paper, rounded.
NF4 = [-1, -0.696193, -0.525073, -0.394917, -0.284441, -0.184773, -0.09105, 0]
NF4 += [0.07958, 0.16093, 0.246112, 0.337915, 0.44071, 0.562617, 0.722957, 1]
# Half the widest gap between levels, as a share of the largest value.
WORST = {"int8": 1 / 254, "fp8": 16 / 448, "fp8_e5m2": 1 / 14, "nf4": (1 - 0.696193) / 2}


@given(st.sampled_from(list(WORST)), st.integers(1, 9), st.integers(1, 200), st.integers(0, 99))
def test_any_rows_decode_alone_within_half_a_level(name, rows, columns, seed):
    generator, format = torch.Generator().manual_seed(seed), FORMATS[name]
    sizes = 10.0 ** torch.randint(-6, 3, (rows, 1), generator=generator)
    matrix = torch.randn(rows, columns, generator=generator) * sizes
    matrix[0] *= seed % 2
    packed, start = format.pack(matrix), seed % rows
    assert packed.shape == (rows, format.row_bytes(columns)) and packed.dtype == torch.int8
    error = format.unpack(packed[start:], torch.float32)[:, :columns] - matrix[start:]
    assert (error.abs() <= 1.001 * WORST[name] * matrix[start:].abs().amax(1, True)).all()


def test_nf4_takes_the_nearest_of_the_published_levels():
    matrix, levels = torch.randn(5, 128, generator=torch.manual_seed(0)), torch.tensor(NF4)
    groups = matrix.view(-1, 64, 1)
    scales = groups.abs().amax(1, keepdim=True)
    expected = levels[(groups / scales - levels).abs().argmin(-1)] * scales[:, 0]
    got = FORMATS["nf4"].unpack(FORMATS["nf4"].pack(matrix), torch.float32)
    torch.testing.assert_close(got, expected.view(5, 128), atol=1e-5, rtol=0)


def test_fp8_values_from_a_file_are_kept_exactly():
    values = torch.randn(3, 7, generator=torch.manual_seed(0)).to(torch.float8_e4m3fn)
    got = FP8.unpack(FP8.join(values, torch.tensor(0.3)), torch.float32)
    assert torch.equal(got, values.float() * 0.3)


@pytest.mark.parametrize("name", ["Q8_0", "Q4_0", "Q5_1", "Q3_K", "Q4_K", "Q5_K", "Q6_K"])
def test_gguf_blocks_decode_as_in_its_own_package(name):
    import gguf

    format = format_named(name)
    # Below 60, any two bytes are a small and finite fp16 scale.
    shape = (3, format.row_bytes(512))
    packed = torch.randint(0, 60, shape, generator=torch.manual_seed(0), dtype=torch.int8)
    theirs = gguf.dequantize(packed.numpy().view("uint8"), gguf.GGMLQuantizationType[name])
    expected = torch.from_numpy(theirs[1:])
    got = format.unpack(packed[1:], torch.float32)
    assert (got - expected).abs().max() < 2e-3 * expected.abs().max()  # decoded in fp16


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", ["int8", "fp8", "nf4"])
def test_a_layer_has_the_dense_gradient_and_saves_no_decoded_matrix(name, compiled, monkeypatch):
    monkeypatch.setattr("mm.nn.quantized._DECODED_AT_ONCE", 70 * 16)  # in three pieces
    torch.manual_seed(0)
    plain, format, saved = nn.Linear(70, 40), FORMATS[name], []
    layer = QuantizedLinear(plain, format)
    layer.weight = nn.Parameter(format.pack(plain.weight.detach()), requires_grad=False)
    x, grad = torch.randn(2, 3, 70, requires_grad=True), torch.randn(2, 3, 40)
    run = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        got = run(x)
    expected = F.linear(x, format.unpack(layer.weight, torch.float32)[:, :70], plain.bias)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, grad) for y in (got, expected)))
    assert [tensor.dtype for tensor in saved] == [torch.int8]
