"""Sparse attention is dense attention under its mask, on every path."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from einops import rearrange
from hypothesis import given
from hypothesis import strategies as st

from mm import device
from mm.device import tiled
from mm.device.cpu import HOST, Cpu
from mm.nn.tiles import Sparsity, tile_order
from tests.support import ascend
from tests.support.sparse import assert_matches_dense


def shapes(most):
    return st.tuples(*[st.integers(1, most)] * 3)


@given(shapes(12), shapes(5))
def test_every_token_of_any_grid_is_in_one_tile(grid, tile):
    assert sorted(tile_order(grid, tile)) == list(range(math.prod(grid)))


@given(shapes(4), shapes(4))
def test_tiles_that_divide_the_grid_are_its_boxes(counts, tile):
    grid = tuple(np.multiply(counts, tile).tolist())
    tokens, sides = np.arange(math.prod(grid)).reshape(grid), dict(zip("abc", tile, strict=True))
    boxes = rearrange(tokens, "(t a) (h b) (w c) -> (t h w) (a b c)", **sides)
    assert (np.sort(tile_order(grid, tile).reshape(boxes.shape)) == boxes).all()


def test_tiles_of_a_real_clip_and_of_a_still_are_compact():
    for grid, most in (((21, 30, 52), (6, 10, 12)), ((1, 64, 64), (1, 16, 16))):
        for tile in np.split(order := tile_order(grid, (4, 8, 8)), range(256, len(order), 256)):
            assert (np.ptp(np.unravel_index(tile, grid), axis=1) < most).all()


def test_the_share_that_is_kept_is_rounded_up():
    assert Sparsity(0.875, (4, 8, 8)).counts(32760) == (16, 128)
    assert Sparsity(0.7, (1, 1, 1)).counts(10) == (3, 10)
    assert Sparsity(0.99, (4, 8, 8)).counts(513) == (2, 3)
    assert Sparsity(0.875, (4, 8, 8)).tiles(256, (4, 8, 8), HOST) is None
    assert Sparsity(0.0, (1, 1, 1)).tiles(256, (4, 8, 8), HOST) is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("path", ["fused", "chunks", "plain", "ascend"])
@pytest.mark.parametrize(("grid", "text"), [((2, 4, 6), 0), ((3, 5, 3), 0), ((3, 5, 3), 11)])
def test_values_and_gradients_are_those_of_a_mask(grid, text, path, dtype, monkeypatch):
    if path == "ascend":
        ascend.install(monkeypatch, [])
        device.select("npu")
    elif path == "chunks":
        monkeypatch.setitem(tiled._CHUNK, False, 1000)
    elif path == "plain":
        for name in ("attention_forward", "attention_backward"):
            monkeypatch.delattr(Cpu, name)
    assert_matches_dense(grid, (2, 2, 2), text, dtype)


@pytest.mark.parametrize("parts", [2, 7])  # the second is more than there are tiles
def test_the_parts_that_ranks_answer_add_up(parts):
    assert_matches_dense((3, 5, 3), (2, 2, 2), 5, parts=parts)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("backend", ["eager", "inductor"])  # one reads the mask, and one the lists
def test_the_gpus_path_gives_the_same_values(backend, monkeypatch):
    """flex_attention has no backward pass on a CPU."""
    monkeypatch.setattr(Cpu, "tile_attention", staticmethod(tiled.block_sparse))
    compiled = partial(torch.compile, tiled._flex, backend=backend, fullgraph=True)
    monkeypatch.setattr(tiled, "_compiled_flex", compiled)
    assert_matches_dense((3, 13, 15), (2, 8, 8), 20, width=16, grads=False)
