"""A small adapter keeps its effect in bf16, and the memory plan counts what that takes."""

import numpy as np
import pytest
import torch
from torch import nn

import mm
from mm.loading.lora.names import own_layers
from mm.loading.lora.updates import Difference, Update, merge_updates
from mm.nn.lora import Factors, Kronecker, Magnitude
from mm.planning.sampling import SamplingSettings, Video
from tests.support import adapters

SMALL = 2e-4  # of the weights' size, and so about a twentieth of bf16's step


@pytest.mark.parametrize("kind", ["lora", "lokr", "dora", "autocast", "convolution"])
def test_a_small_change_moves_the_output_as_it_does_in_exact_arithmetic(kind):
    torch.manual_seed(0)
    layer = nn.Conv1d(64, 64, 1) if kind == "convolution" else nn.Linear(64, 64)
    model = nn.Sequential(layer).bfloat16().requires_grad_(False)
    if kind in ("autocast", "convolution"):  # stored in fp32, from a file in bf16
        model.float()
    x = torch.randn(4096, 64).bfloat16().float()
    weight, magnitude = layer.weight.float().flatten(1), None
    size = SMALL * weight.std().item()
    down, up, first, second = torch.randn(4, 64), torch.randn(64, 4), *torch.randn(2, 8, 8)
    delta, change = Factors(down, up, size / 2), size / 2 * up @ down
    if kind == "lokr":
        delta, change = Kronecker(size * first, second), size * torch.kron(first, second)
    if kind == "convolution":
        delta = Difference(change[..., None])
    if kind == "dora":
        magnitude = Magnitude(weight.norm(dim=1)[:, None, None])
        changed = weight + change
        change = changed * magnitude.values[:, 0] / changed.norm(dim=1, keepdim=True) - weight

    def output(strength):
        own = nn.Sequential(type(layer)(64, 64, *[1] * (kind == "convolution")))
        own.to(layer.weight.dtype).requires_grad_(False).load_state_dict(model.state_dict())
        merge_updates(own, [Update(own_layers(own)["0"]["weight"], delta, magnitude)], strength)
        with torch.autocast("cpu", torch.bfloat16):
            return (own(x.T).T if kind == "convolution" else own(x)).float()

    expected, got = x @ change.T, (output(1.0) - output(-1.0)) / 2
    assert (got * expected).sum() / expected.square().sum() == pytest.approx(1, abs=0.1)


def test_the_plan_counts_what_stays_beside_the_weights_and_they_stream(wan, tmp_path):
    tensors, _ = adapters.random_adapter({"blocks.0.ffn.0": (64, 48), "head.head": (16, 48)})
    tensors["blocks.1.ffn.2", "diff"] = 0.1 * torch.randn(48, 64)
    path = adapters.save(tmp_path / "a.safetensors", tensors)
    plain, adapted = (mm.load(wan, "train.precision=bf16", lora=own) for own in ([], path))

    def held(model):
        return sum(weight.nbytes for weight in model._predictors[0].parameters() if weight.ndim > 1)

    def planned(model):
        return model._fitter._memory.peak(Video((1, 16, 16), 1), SamplingSettings())

    assert planned(adapted) - planned(plain) >= held(adapted) - held(plain) > 48 * 64
    streamed = mm.load(
        wan, "train.precision=bf16", "train.stream_blocks=2", lora=path, offload=True
    )
    size = {"frames": 1, "height": 16, "width": 16, "steps": 2}
    np.testing.assert_array_equal(streamed.generate("a", **size), adapted.generate("a", **size))
