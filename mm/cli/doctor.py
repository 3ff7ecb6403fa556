"""Each fused operator of a device against its plain definition, computed on the host in fp64."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from mm.common.errors import first_line
from mm.config.schema import TrainConfig
from mm.device.base import DTYPES, Device
from mm.device.cpu import HOST
from mm.optim.adamw import create
from mm.weights.shards import Shard

_TOLERANCE = {"fp32": 1e-3, "bf16": 3e-2}  # of the largest expected value
Operator = Callable[..., Tensor]


class Finding(NamedTuple):
    name: str
    passed: bool
    detail: str


def examine(device: Device) -> list[Finding]:
    findings = []
    for precision in _TOLERANCE:
        for name, fused, plain, inputs in _cases(device):
            error = partial(_operator_error, device, DTYPES[precision], fused, plain, inputs)
            findings.append(_finding(f"{name}, {precision}", error, _TOLERANCE[precision]))
    findings.append(_finding("AdamW, fp32", partial(_adamw_error, device), _TOLERANCE["fp32"]))
    return findings


def _finding(name: str, measure: Callable[[], float], tolerance: float) -> Finding:
    try:
        error = measure()
    except Exception as failure:  # a missing kernel is a finding too
        return Finding(name, False, first_line(failure))
    return Finding(name, error <= tolerance, f"error {error:.1e}, limit {tolerance:.0e}")


def _cases(device: Device) -> Iterator[tuple[str, Operator, Operator, list[Tensor]]]:
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(2, length, 4, 128, generator=generator) for length in (72, 40, 40))
    visible = (torch.arange(40) < torch.tensor([[9], [33]])).view(2, 1, 1, 40)
    bias = torch.arange(40.0).view(1, 1, 1, 40) / 8
    for name, mask, offsets in (
        ("attention", None, torch.zeros(())),
        ("attention with a mask", visible, torch.where(visible, 0.0, -math.inf)),
        ("attention with a bias", bias, bias),
    ):
        fused = partial(device.attention, mask=None if mask is None else device.upload(mask))
        yield name, fused, partial(_attention, offsets=offsets), [q, k, v]
    gain = torch.randn(128, generator=generator)
    yield "RMS norm", partial(device.rms_norm, eps=0.1), partial(_rms_norm, eps=0.1), [q, gain]
    angles = torch.randn(72, 1, 64, generator=generator)
    fused = partial(device.rotary, cos=device.upload(angles.cos()), sin=device.upload(angles.sin()))
    yield "rotary positions", fused, partial(_rotary, angles=angles), [q]


def _attention(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor) -> Tensor:
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(q.shape[-1]) + offsets
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v)


def _rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return gain * x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


def _rotary(x: Tensor, angles: Tensor) -> Tensor:
    turned = torch.complex(x[..., 0::2], x[..., 1::2]) * torch.exp(1j * angles.double())
    return torch.view_as_real(turned).flatten(-2)


def _distance(got: Tensor, expected: Tensor) -> float:
    error = ((got.to(HOST).double() - expected).abs().max() / expected.abs().max()).item()
    return math.inf if math.isnan(error) else error


def _operator_error(
    device: Device, dtype: torch.dtype, fused: Operator, plain: Operator, inputs: list[Tensor]
) -> float:
    """The worst of the output and the gradients."""
    there = [device.upload(x.to(dtype, copy=True)).requires_grad_() for x in inputs]
    here = [x.to(dtype).double().requires_grad_() for x in inputs]
    got, expected = fused(*there), plain(*here)
    slope = torch.randn(expected.shape, generator=torch.Generator().manual_seed(1)).to(dtype)
    results = [got, *torch.autograd.grad(got, there, device.upload(slope))]
    references = [expected, *torch.autograd.grad(expected, here, slope.double())]
    return max(map(_distance, results, references))


def _adamw_error(device: Device) -> float:
    """Three updates with a divisor, and a skipped one among them."""
    generator = torch.Generator().manual_seed(0)
    start = torch.randn(300, generator=generator)
    expected = start.double().requires_grad_()
    plain = torch.optim.AdamW([expected], 0.1, (0.8, 0.9), 0.01, 0.2, foreach=False)
    shard = Shard.of(device.upload(start.clone()))
    weight = shard.local
    settings = TrainConfig(lr=0.1, betas=(0.8, 0.9), eps=0.01, weight_decay=0.2)
    fused, steps = create([[shard]], settings)
    for done, skip in ((0, 0), (1, 1), (1, 0), (2, 0)):
        grad = torch.randn(300, generator=generator)
        if not skip:
            expected.grad = grad.double() / 4
            plain.step()
        fused.grad_scale, fused.found_inf = (
            device.upload(torch.tensor(float(x))) for x in (4, skip)
        )
        weight.grad = device.upload(grad)
        steps.fill_(done)
        fused.step()
    return _distance(weight.to(HOST) - start, expected.detach() - start)
