"""Each parameter's gradient in bf16 and fp16, on every path that a device can choose.

The yardstick is how far diffusers' gradients move from fp32's at the same precision.
"""

from functools import cache

import pytest
import torch

import mm
from mm import device
from mm.device.cpu import Cpu
from mm.nn.layers import Padding
from mm.nn.states import Context
from tests.support import ascend, families
from tests.support.subsets import in_ci

CASES = {str(case): case for case in families.CASES}
WAN = ["wan-t2v", "wan-i2v", "ti2v-i2v"]
OTHERS = ["cogvideox-2b-t2v", "cogvideox-5b-t2v", "cogvideox-1.5-t2v", "hunyuan-t2v", "ltx-i2v"]
PATHS = [
    *((name, path) for name in WAN + OTHERS for path in ("plain", "ascend", "many-threads")),
    *((name, path) for name in WAN for path in ("repeated-padding", "unfolded")),
]
TRIALS = [(*pair, precision) for pair in PATHS for precision in ("bf16", "fp16")]
# Every family runs on its plain path in bf16, and every path runs in both precisions.
IN_CI = [
    f"{name}-plain-bf16"
    for name in ("wan-t2v", "ti2v-i2v", "cogvideox-5b-t2v", "hunyuan-t2v", "ltx-i2v")
]
IN_CI += ["cogvideox-2b-t2v-plain-fp16", "hunyuan-t2v-ascend-bf16", "wan-t2v-ascend-fp16"]
IN_CI += ["ltx-i2v-many-threads-fp16", "ti2v-i2v-many-threads-bf16"]
IN_CI += ["wan-t2v-repeated-padding-bf16", "ti2v-i2v-repeated-padding-fp16"]
IN_CI += ["wan-t2v-unfolded-fp16", "ti2v-i2v-unfolded-bf16"]
LOSS_SCALE = 1024  # keeps fp16's small gradients from rounding to zero


def gradients(weights, output, slope):
    grads = torch.autograd.grad(
        output.float(), list(weights.values()), slope * LOSS_SCALE, materialize_grads=True
    )
    return dict(zip(weights, grads, strict=True))


@pytest.fixture(scope="module")
def theirs(saved):
    """A case's inputs and the slope of its loss, and diffusers' gradients at each precision."""

    @cache
    def compute(name):
        case = CASES[name]
        model = mm.SoRAModel(mm.load_config(case.settings(saved(case.model)), "data.fps=8"))
        # Enough tokens to a frame that a sum over them would show.
        size = (96, 80) if "1.5" in name else (192, 256)  # the most that diffusers' table has
        clip = torch.rand(3, 5, *size, generator=torch.manual_seed(0)) * 2 - 1
        inputs, target, *_ = model.add_noise([model.encode(clip, "a dog runs far", 1)])
        pipeline, grads = families.open_pipeline(saved(case.model), case.task), {}
        slope = (
            families.run_theirs(pipeline, inputs).detach() - target.values
        ) / target.values.numel()
        for precision, dtype in device.DTYPES.items():
            with Cpu().autocast(dtype):
                output = families.run_theirs(pipeline, inputs)
            grads[precision] = gradients(
                dict(pipeline.transformer.named_parameters()), output, slope
            )
        return inputs, slope, grads

    return compute


@pytest.mark.slow
@pytest.mark.xdist_group("half-precision")
@pytest.mark.parametrize(("name", "path", "precision"), in_ci(TRIALS, IN_CI))
def test_no_gradient_loses_much_more_than_in_diffusers(
    name, path, precision, theirs, saved, monkeypatch
):
    inputs, slope, expected = theirs(name)
    settings = [*CASES[name].settings(saved(CASES[name].model)), "train.device=cpu"]
    if path == "ascend":
        ascend.install(monkeypatch, [])
        settings.append("train.device=npu")
    elif path == "unfolded":
        settings.append("predictor.fold_text_padding=false")
    elif path == "repeated-padding":
        monkeypatch.setattr(Cpu, "bias_is_faster", lambda *_: False)
    predictor, here = mm.SoRAModel(mm.load_config(settings)).predictor, device.current()
    here._threads = 16 if path == "many-threads" else 1
    with here.autocast(device.DTYPES[precision]):
        output = predictor(inputs)
    ours, worse = gradients(predictor.named_weights(), output, slope), {}
    largest = max(grad.norm() for grad in expected["fp32"].values())
    for key, exact in expected["fp32"].items():
        # Some gradients are zero by symmetry, such as that of a key's bias, and are all rounding.
        scale = max(exact.norm(), 1e-4 * largest)
        got, usual = ((grads[key] - exact).norm() / scale for grads in (ours, expected[precision]))
        # One tensor's error is a draw of its rounding, so twice the yardstick is still alike.
        if not got <= 2 * usual + 2 * torch.finfo(device.DTYPES[precision]).eps:
            worse[key] = f"{got:.2%} against {usual:.2%}"
    assert worse == {}


@pytest.mark.parametrize("repeats", [1, 2, 3, 100, 449, 497, 505])
def test_a_bias_in_bf16_still_counts_the_padding(repeats):
    bias = Padding.plan((1, 4, 2, 8), 8, repeats).bias.bfloat16().double()
    assert bias.exp().sum().item() == pytest.approx(7 + repeats, rel=5e-4)


def test_a_frames_modulation_gets_the_gradients_of_all_its_tokens():
    modulation = torch.ones(1, 2, 6, 4, dtype=torch.bfloat16, requires_grad=True)
    context = Context(3072, None, time_rows=torch.arange(3072) // 1536)
    torch.stack(context.per_token(modulation)).sum().backward()
    assert (modulation.grad == 1536).all()
