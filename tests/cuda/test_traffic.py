"""The counts of benchmarks/counts.py, against sums worked out by hand."""

import pytest
import torch

from benchmarks.traffic import Traffic
from mm.nn.lora_linear import lora_linear

ROWS, WIDTH, RANK = 512, 256, 8
STATES = 4 * ROWS * WIDTH  # bytes


def counted(function, *inputs):
    function(*inputs)
    traffic = Traffic()
    with traffic.counting():
        function(*inputs)
    return traffic


def empty(*shape):
    return torch.empty(shape, device="cuda")


def gated(x, gate):
    return (x * gate).sin().T


def test_eager_kernels_each_read_and_write_the_states():
    traffic = counted(gated, empty(ROWS, WIDTH), empty(WIDTH).expand(ROWS, -1))
    assert traffic.other_bytes == {"mul": 2 * STATES + 4 * WIDTH, "sin": 2 * STATES}
    assert traffic.flops == traffic.product_bytes == 0


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_compiled_kernel_does_so_once():
    traffic = counted(torch.compile(gated), empty(ROWS, WIDTH), empty(WIDTH))
    assert list(traffic.other_bytes.values()) == [2 * STATES + 4 * WIDTH]


def test_a_lora_layer_moves_nothing_outside_its_products():
    x, weight = empty(ROWS, WIDTH), empty(WIDTH, WIDTH)
    down, up = empty(RANK, WIDTH), empty(WIDTH, RANK)
    ours = counted(lora_linear, x, weight, empty(WIDTH), down, up)
    plain = counted(lambda: torch.addmm(x @ weight.T, x @ down.T, up.T))
    assert ours.flops == plain.flops == 2 * ROWS * WIDTH * (WIDTH + 2 * RANK)
    assert (ours.other_bytes.total(), plain.other_bytes.total()) == (0, 2 * STATES)
