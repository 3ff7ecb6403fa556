import pytest
import torch
import torch.nn.functional as F

from mm.device.cpu import Cpu
from mm.families.wan.config import WanConfig
from mm.nn.features import Text
from mm.nn.states import Inputs
from mm.transforms.recompute import recompute_block
from tests.support import pipelines


def pair(**settings):
    ours_only = {"fold_text_padding": settings.pop("fold_text_padding", True)}
    theirs = pipelines.wan_transformer(**settings)
    ours = WanConfig(model_id="wan", **pipelines.WAN | settings | ours_only).create()
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def example(lengths=(3, 21), max_length=512):
    torch.manual_seed(1)
    text = Text.stack([torch.randn(length, 16) for length in lengths], max_length)
    return Inputs(torch.randn(2, 4, 4, 6, 10), torch.tensor([997.3, 12.6]), (text,))


def run_theirs(theirs, inputs):
    (text,) = inputs.text
    padded = F.pad(text.states, (0, 0, 0, text.max_length - text.states.shape[1]))
    return theirs(inputs.latents, inputs.timesteps, padded).sample


def assert_same(ours, theirs, inputs):
    got, expected = ours(inputs), run_theirs(theirs, inputs)
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)
    target = torch.randn_like(got)
    F.mse_loss(got, target).backward()
    F.mse_loss(expected, target).backward()
    for name, weight in theirs.named_parameters():
        error = (ours.get_parameter(name).grad - weight.grad).abs().max()
        assert error <= 1e-4 * min(1, weight.grad.abs().max()) + 1e-8, name


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"fold_text_padding": False},
        {"cross_attn_norm": False},
        {"patch_size": (2, 1, 2), "attention_head_dim": 16},
    ],
)
def test_output_and_gradients_match_diffusers(settings):
    assert_same(*pair(**settings), example())


@pytest.mark.parametrize("lengths", [(1, 1), (7, 8), (23, 2), (24, 24)])
def test_folding_is_exact_at_every_fill(lengths):
    assert_same(*pair(), example(lengths, max_length=24))


def test_folding_is_exact_where_the_device_prefers_repeated_keys(monkeypatch):
    monkeypatch.setattr(Cpu, "bias_is_faster", lambda *_: False)
    assert_same(*pair(), example())


@pytest.mark.parametrize(("recompute", "passes"), [("none", 1), ("selective", 1), ("full", 2)])
def test_recompute_keeps_gradients_and_selective_never_repeats_attention(recompute, passes):
    ours, theirs = pair()
    for block in ours.blocks:
        recompute_block(block, recompute)
    assert_same(ours, theirs, example())
    # Calls answered from the recompute cache never reach a mode further out.
    calls = []

    class Spy(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            calls.append(str(operator))
            return operator(*args, **(kwargs or {}))

    with Spy():
        ours(example()).sum().backward()
    attention = [name for name in calls if "scaled_dot" in name and "backward" not in name]
    assert len(attention) == passes * 2 * len(ours.blocks)
    assert (calls.count("aten.gelu.default") > len(ours.blocks) + 1) == (recompute != "none")
