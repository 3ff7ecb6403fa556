"""Previews with `sampling.loras` get graphs of their own, and leave training's alone."""

from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import mm
from tests.sampling.test_sampling_loras import PREVIEW, frames, loras, panels  # noqa: F401
from tests.support import pipelines, runs, turbo

pytestmark = pytest.mark.slow

COMPILED = "train.compile=true"


@pytest.fixture
def graphs(monkeypatch):
    """Counts the graphs that are compiled, for `training` and for `sampling`."""
    counts = Counter()

    def backend(graph, inputs):
        counts["training" if torch.is_grad_enabled() else "sampling"] += 1
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    torch.compiler.reset()
    yield counts
    torch.compiler.reset()


def test_one_graph_serves_every_preview(job, wan, tmp_path, graphs, panels):  # noqa: F811
    path = turbo.write(wan, tmp_path / "turbo.safetensors")
    job = [*job, COMPILED, "lora.rank=2", "train.lr=1e-2", "train.steps=2", "train.recompute=none"]
    plain = mm.train(job, f"train.output_dir={tmp_path}/plain")
    for_training = graphs.pop("training")
    torch.compiler.reset()
    run = mm.train(job, PREVIEW, "preview.every=1", "preview.batch=0", loras(path))
    assert graphs == {"training": for_training, "sampling": 1}
    runs.assert_same_curve(run, plain, 0)
    expected = frames(plain, "train.compile=false", lora=path)
    np.testing.assert_allclose(panels[2, "prompts"][0], 255 * expected, atol=1.5)


def test_an_adapter_with_other_ranks_in_every_block_is_not_compiled(tmp_path, graphs):
    model = pipelines.save_wan(tmp_path / "deep", num_layers=5)
    even = turbo.write(model, tmp_path / "even.safetensors", rank=5)
    tensors = load_file(even)
    for block in range(5):
        down, up = (
            f"transformer.blocks.{block}.attn1.to_q.lora_{n}.weight" for n in ("down", "up")
        )
        tensors[down] = tensors[down][: block + 1].clone()
        tensors[up] = tensors[up][:, : block + 1].contiguous()
    save_file(tensors, resized := tmp_path / "resized.safetensors")
    frames(model, COMPILED, loras(resized))
    assert not graphs
    frames(model, COMPILED, loras(even))
    assert graphs == {"sampling": 1}
