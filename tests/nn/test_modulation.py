"""Modulation by row, against the plain formulas on a table with each token's row."""

import pytest
import torch

from mm.nn import modulation
from mm.nn.layers import FeedForward

SAMPLES, TOKENS, ROWS, WIDTH = 2, 12, 3, 8


def rows_of(kind):
    """What the functions are given, and each token's row."""
    if kind == "runs":
        return None, (torch.arange(TOKENS) // (TOKENS // ROWS)).expand(SAMPLES, -1)
    rows = torch.randint(ROWS, (TOKENS,) if kind == "shared" else (SAMPLES, TOKENS))
    return rows, rows.expand(SAMPLES, -1)


def modulated(x, update, shift, scale, gate, rows):
    return modulation.add_gated(
        x, modulation.scale_and_shift(update, shift, scale, rows), gate, rows
    )


@pytest.mark.parametrize("kind", ["runs", "shared", "each sample's"])
def test_values_and_gradients_are_those_of_the_formulas(kind):
    torch.manual_seed(0)
    states = [torch.randn(SAMPLES, TOKENS, WIDTH, requires_grad=True) for _ in range(2)]
    parts = [torch.randn(SAMPLES, ROWS, WIDTH, requires_grad=True) for _ in range(3)]
    rows, by_token = rows_of(kind)
    shift, scale, gate = (part[torch.arange(SAMPLES)[:, None], by_token] for part in parts)
    expected = states[0] + gate * (states[1] * (1 + scale) + shift)
    got = modulated(*states, *parts, rows)
    torch.testing.assert_close(got, expected)
    slope = torch.randn_like(got)
    torch.testing.assert_close(
        *(torch.autograd.grad(output, states + parts, slope) for output in (got, expected))
    )


@pytest.mark.parametrize("kind", ["runs", "shared", "each sample's"])
def test_a_frozen_modulation_keeps_nothing_as_large_as_the_states(kind):
    states = [torch.randn(SAMPLES, TOKENS, WIDTH, requires_grad=True) for _ in range(2)]
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        modulated(*states, *torch.randn(3, SAMPLES, ROWS, WIDTH), rows_of(kind)[0])
    tables = [x for x in kept if x.is_floating_point() and x.numel() > SAMPLES * ROWS * WIDTH]
    assert kept and not tables


@pytest.mark.parametrize("rows", [None, torch.arange(3072) // 1536])
def test_a_row_in_bf16_gets_the_gradients_of_all_its_tokens(rows):
    parts = torch.ones(3, 1, 2, 4, dtype=torch.bfloat16, requires_grad=True)
    states = torch.ones(1, 3072, 4, dtype=torch.bfloat16)
    modulated(states, states, *parts, rows).sum().backward()
    assert parts.grad[:, 0, 0, 0].tolist() == [1536, 1536, 3 * 1536]


@pytest.mark.slow
def test_it_compiles_before_a_feed_forward_in_chunks():
    layer, (rows, by_token) = FeedForward(WIDTH, WIDTH), rows_of("each sample's")
    x = torch.randn(SAMPLES, TOKENS, WIDTH, requires_grad=True)
    parts = torch.randn(2, SAMPLES, ROWS, WIDTH)
    shift, scale = parts[:, torch.arange(SAMPLES)[:, None], by_token]
    expected = torch.autograd.grad(layer(x * (1 + scale) + shift).sum(), x)
    layer.chunks = 2

    @torch.compile(backend="aot_eager", fullgraph=True)
    def compiled(x):
        return layer(modulation.scale_and_shift(x, *parts, rows))

    torch.testing.assert_close(torch.autograd.grad(compiled(x).sum(), x), expected)
