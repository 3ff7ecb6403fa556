"""Merging as ComfyUI does it, against closed forms and comfy-kitchen's own quantisers."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mm.loading.source import ModelSource
from mm.sampling.pipeline import Pipeline
from mm.weights.quantization import FP8, FP8_E5M2, INT8, MXFP8, NVFP4, ROTATED
from mm.weights.requantizing import requantize
from tests.support import comfy_formats, single_files

LAYER = "blocks.0.ffn.net.2"  # of 48 rows and 64 columns
DRAWS = 256


def matrix_of(rows, columns, seed=0):
    return 0.02 * torch.randn(rows, columns, generator=torch.Generator().manual_seed(seed))


def again(values, format, before=None):
    before = INT8.pack(values) if before is None else before
    packed = requantize(values, before, format, torch.Generator().manual_seed(0))
    assert packed.shape == (len(values), format.row_bytes(values.shape[1]))
    return format.unpack(packed, torch.float32)[:, : values.shape[1]]


@settings(max_examples=20)
@given(
    st.sampled_from([FP8, FP8_E5M2, INT8, ROTATED[4], MXFP8]), st.integers(1, 12), st.integers(0, 9)
)
def test_rounding_is_right_on_average(format, quarters, seed):
    row = matrix_of(1, 4 * quarters, seed)
    rounded = again(row.repeat(DRAWS, 1), format)
    step = (rounded.amax(0) - rounded.amin(0)).max()
    # A draw between two neighbours deviates by at most half a step, and this allows five of those.
    assert (rounded.mean(0) - row).abs().max() <= 2.5 * step / DRAWS**0.5 + row.abs().max() / 500
    assert step <= row.abs().max() / 4


def test_plain_fp8_goes_to_a_neighbour_and_gets_no_scale():
    values = torch.full((DRAWS, 16), 1.03125)  # a quarter of the way from 1 to 1.125
    plain = FP8.join(values.to(FP8.values), torch.ones(1))
    rounded = again(values, FP8, plain)
    assert set(rounded.unique().tolist()) == {1, 1.125}
    assert (rounded > 1).float().mean() == pytest.approx(0.25, abs=0.02)


def test_rows_that_shared_a_scale_share_one_again():
    values = matrix_of(6, 8) * torch.arange(1.0, 7)[:, None]
    before = FP8.join(values.to(FP8.values), torch.tensor([2.0, 2, 2, 3, 3, 3]))
    packed = requantize(values, before, FP8, torch.Generator())
    scales = packed[:, -4:].flatten().clone().view(torch.float32)
    expected = values.abs().view(2, -1).amax(1).repeat_interleave(3) / 448
    torch.testing.assert_close(scales, expected)


def test_nvfp4_is_dithered_and_loses_some_of_its_largest_values():
    """ComfyUI adds up to 5/8 of a step of 2 to a 6, and what reaches 7 or falls below 5 is a 4."""
    values = torch.tensor([6.0, -1.5, 0, 3] * 4).repeat(4 * DRAWS, 1)
    rounded = again(values, NVFP4).view(-1, 4)
    assert (rounded[:, 0] < 5).float().mean() == pytest.approx(0.2, abs=0.02)
    assert (rounded[:, 1] + 1.5).abs().gt(0.1).float().mean() == pytest.approx(0.2, abs=0.02)
    assert not rounded[:, 2].any()


@pytest.mark.slow
@pytest.mark.parametrize("convrot", [False, True])
def test_int8_has_the_noise_of_comfy_kitchen(convrot):
    tensor = pytest.importorskip("comfy_kitchen.tensor")
    values = matrix_of(128, 256) * torch.linspace(0.5, 2, 256)
    theirs = tensor.QuantizedTensor.from_float(
        values, "TensorWiseINT8Layout", per_channel=True, convrot=convrot, stochastic_rounding=1
    ).dequantize()
    ours = again(values, ROTATED[256] if convrot else INT8)
    assert (ours - values).norm().item() == pytest.approx((theirs - values).norm().item(), rel=0.02)


def merged(wan, file, adapters, *more):
    source = ModelSource.find(wan, [f"predictor.from_pretrained={file}", "train.device=cpu", *more])
    return Pipeline(source, adapters, None, merge=True)


def adapter(path, size, seed=0):
    """A file that changes one layer by about this much a weight, and that change."""
    up, down = 50 * size * matrix_of(48, 1, seed), 50 * matrix_of(1, 64, seed + 1)
    tensors = {f"{LAYER}.lora_up.weight": up, f"{LAYER}.lora_down.weight": down}
    return single_files.save(path, tensors), up @ down


def layer_of(pipeline):
    return pipeline._predictors[0].get_submodule(LAYER)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_each_adapter_is_rounded_to_the_files_dtype_in_turn(wan, tmp_path, dtype):
    tensors = {name: t.to(dtype) for name, t in single_files.state(wan / "transformer").items()}
    file = single_files.save(tmp_path / "base.safetensors", tensors)
    large, first = adapter(tmp_path / "large.safetensors", 1e-2)
    small, second = adapter(tmp_path / "small.safetensors", torch.finfo(dtype).eps / 100, seed=2)
    pipeline = merged(wan, file, [large, small])
    before = (tensors[f"{LAYER}.weight"] + first).to(dtype).float()
    after = (before + second).to(dtype).float()
    assert (layer_of(pipeline).weight != after).float().mean() < 0.002  # where a tie falls
    share = ((after - before) * second).sum() / second.square().sum()
    noise = (after - before - share * second).norm() / second.norm()
    assert share < 0.8 and pipeline.survival() == pytest.approx(
        (share.item(), noise.item()), abs=0.01
    )


@pytest.mark.slow
@pytest.mark.parametrize("form", [*comfy_formats.FORMS, "Q8_0"])
def test_a_quantised_layer_holds_what_survival_reports(wan, tmp_path, form):
    tensors = single_files.state(wan / "transformer")
    if form == "Q8_0":
        values = single_files.save_gguf(file := tmp_path / "base.gguf", tensors)
    else:
        stored, values = comfy_formats.quantised(tensors, form)
        file = single_files.save(tmp_path / "base.safetensors", stored)
    path, update = adapter(tmp_path / "lora.safetensors", 0.05)
    pipeline = merged(wan, file, [path])
    layer = layer_of(pipeline)
    change = layer.dense() - values[f"{LAYER}.weight"]
    share = (change * update).sum() / update.square().sum()
    noise = (change - share * update).norm() / update.norm()
    assert pipeline.survival() == pytest.approx((share.item(), noise.item()), abs=0.01)
    if form != "nvfp4_awq":  # There ComfyUI's update is multiplied by the columns' scales too.
        assert share == pytest.approx(1, abs=0.05)
    assert layer.down is None and (layer.change is not None) == (form == "Q8_0")
