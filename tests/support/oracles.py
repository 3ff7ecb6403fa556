"""A predictor of ours against the diffusers model whose weights it has."""

import torch

import mm


def predictor_like(theirs, *settings):
    """The config's predictor, with the weights of that diffusers model."""
    ours = mm.load_config(*settings).predictor.build().to_empty(device="cpu")
    ours.load_state_dict(theirs.state_dict())
    return ours


def assert_same_outputs_and_gradients(ours, outputs, theirs, expected):
    """`outputs` and `expected` are lists of tensors, which still have their graphs."""
    weights = [torch.randn_like(tensor) for tensor in expected]
    for tensors in (outputs, expected):
        sum((x * weight).sum() for x, weight in zip(tensors, weights, strict=True)).backward()
    torch.testing.assert_close(outputs, expected, atol=2e-5, rtol=0)
    for name, weight in theirs.named_parameters():
        allowed = 1e-4 * weight.grad.abs().max().item() + 1e-6
        assert torch.allclose(ours.get_parameter(name).grad, weight.grad, 0, allowed), name
