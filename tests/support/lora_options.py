"""A tiny Wan with a LoRA, as ours and as diffusers' with peft, for the tests of the LoRA's keys."""

import peft
import torch
from diffusers import WanTransformer3DModel

import mm
from mm.nn.features import Text
from mm.nn.states import Inputs
from mm.parallel.experts import Experts
from tests.support import jobs, pipelines

RANK = 4
USUAL_LAYERS = r"blocks\.\d+\.(attn.\.to_([qkv]|out\.0)|ffn.*(proj|2))"


def inputs(samples=3, seed=0):
    generator = torch.Generator().manual_seed(seed)
    latents = torch.randn(samples, 4, 2, 4, 6, generator=generator)
    text = Text(torch.randn(samples, 5, 16, generator=generator), (5,) * samples, 512)
    return Inputs(latents, 1000 * torch.rand(samples, generator=generator), (text,))


def network(folder, *settings):
    """Its config, and the network, whose second factors are not zero as a new LoRA's are."""
    given = [*pipelines.SMALL_JOB, f"from_pretrained={folder}", f"lora.rank={RANK}", *settings]
    config = mm.load_config(given)
    built = Experts(jobs.alone(config))
    generator = torch.Generator().manual_seed(1)
    for name, weight in built.parameters.items():
        if ".lora_B." in name:
            weight.data.normal_(0, 0.1, generator=generator)
    return config, built


def with_peft(folder, ours, layers=USUAL_LAYERS):
    """diffusers' model, with peft's adapters set to ours. `layers` is a pattern of names."""
    theirs = WanTransformer3DModel.from_pretrained(folder, subfolder="transformer")
    theirs.add_adapter(peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules=layers))
    assert _trained(theirs).keys() == ours.parameters.keys()
    for name, weight in _trained(theirs).items():
        weight.data.copy_(ours.parameters[name].data)
    return theirs


def _trained(theirs):
    named = theirs.named_parameters()
    return {f"predictor.{n.replace('.default', '')}": w for n, w in named if w.requires_grad}


def assert_same_pass(ours, output, theirs, expected):
    """The outputs, and every gradient of their squares."""
    torch.testing.assert_close(output, expected, atol=2e-5, rtol=1e-4)
    output.square().mean().backward()
    expected.square().mean().backward()
    gradients = {name: weight.grad for name, weight in ours.parameters.items()}
    wanted = {name: weight.grad for name, weight in _trained(theirs).items()}
    torch.testing.assert_close(gradients, wanted, atol=2e-6, rtol=1e-4)
