"""The LoRA layer against peft's own."""

from copy import deepcopy

import peft
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mm.nn.quantized import QuantizedLinear
from mm.transforms.lora_layer import LoraLinear
from mm.transforms.recompute import recompute_block
from mm.weights.quantization import format_named, pack_column_scales


def both_layers(inputs, outputs, bias, alpha):
    """Ours and peft's, with the same weights."""
    torch.manual_seed(0)
    theirs = nn.Sequential(nn.Linear(inputs, outputs, bias), nn.Tanh())
    settings = peft.LoraConfig(r=2, lora_alpha=alpha, target_modules=["0"], init_lora_weights=False)
    peft.inject_adapter_in_model(settings, theirs)
    ours = deepcopy(theirs)
    ours[0].__class__ = LoraLinear
    return ours, theirs


def output_and_gradients(model, x):
    output = model(x)
    wanted = [tensor for tensor in (x, *model.parameters()) if tensor.requires_grad]
    return output, torch.autograd.grad(output.float().sin().sum(), wanted)


@pytest.mark.parametrize("recompute", ["none", "selective", "full"])
@pytest.mark.parametrize(("inputs", "outputs", "bias", "alpha"), [(24, 8, 1, 3), (8, 24, 0, 2)])
@pytest.mark.parametrize("input_trains", [False, True])
def test_outputs_and_gradients_are_those_of_peft(
    recompute, inputs, outputs, bias, alpha, input_trains
):
    ours, theirs = both_layers(inputs, outputs, bias, alpha)
    recompute_block(ours, recompute)
    x = torch.randn(5, 3, inputs).transpose(0, 1).requires_grad_(input_trains)
    torch.testing.assert_close(output_and_gradients(ours, x), output_and_gradients(theirs, x))


def test_a_base_that_trains_gets_its_gradients():
    ours, theirs = (model.requires_grad_() for model in both_layers(8, 8, True, 2))
    x = torch.randn(3, 8)
    torch.testing.assert_close(output_and_gradients(ours, x), output_and_gradients(theirs, x))


def test_bf16_is_about_as_close_to_fp32_as_with_peft():
    ours, theirs = both_layers(256, 256, True, 3)
    x = torch.randn(64, 256, requires_grad=True)
    exact, (exact_grad, *_) = output_and_gradients(theirs, x)

    def errors(model):
        with torch.autocast("cpu", torch.bfloat16):
            output = model(x)
        assert output.dtype == torch.bfloat16
        (grad,) = torch.autograd.grad(output.float().sin().sum(), x)
        return torch.stack([(output - exact).norm(), (grad - exact_grad).norm()])

    assert (errors(ours) <= 1.1 * errors(theirs)).all()


def test_selective_recompute_keeps_the_low_rank_product():
    products = []

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            if operator is torch.ops.aten.mm.default:
                products.append(tuple(result.shape))
            return result

    ours, _ = both_layers(8, 24, True, 2)
    recompute_block(ours, "selective")
    with Products():
        ours(torch.randn(5, 8)).sum().backward()
    assert products.count((5, 2)) == 2  # that product, and its gradient


@pytest.mark.parametrize("rows", [3, 300])  # A rotation or scale goes on the side with fewer.
@pytest.mark.parametrize("recompute", ["none", "selective"])
@pytest.mark.parametrize("name", ["int8", "int8_convrot16", "nvfp4_awq"])
def test_over_a_quantised_base_it_is_peft_over_the_decoded_one(name, recompute, rows):
    ours, theirs = both_layers(64, 32, True, 3)
    base = ours[0].base_layer = QuantizedLinear(ours[0].base_layer, format_named(name))
    # Any bytes in this range are finite values and scales.
    packed = torch.randint(50, 60, base.weight.shape, dtype=torch.int8)
    base.weight = nn.Parameter(packed, requires_grad=False)
    if base.column_scales is not None:
        base.column_scales = nn.Parameter(pack_column_scales(torch.rand(64) + 0.5), False)
    theirs[0].base_layer.weight.data = base.dense()
    recompute_block(ours, recompute)
    x = torch.randn(1, rows, 64, requires_grad=True)
    found, expected = (tree_leaves(output_and_gradients(model, x)) for model in (ours, theirs))
    for tensor, right in zip(found, expected, strict=True):
        assert (tensor - right).norm() < 1e-5 * right.norm()
