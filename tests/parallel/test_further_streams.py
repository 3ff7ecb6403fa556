"""Sound beside the video in H3, and VACE's control states, under routing, sparsity and layouts.

The clips are a mix of silent and sounding ones, with and without given pictures.
"""

from functools import cache
from itertools import product

import pytest
import torch

from tests.support import gradients, models, runs
from tests.support.subsets import in_ci

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("further-streams")]

# Three heads make two ranks a ring, and can be cut in three. Both routes cross pipeline stages.
SIZES = {
    "minimax_h3": ["num_layers=6", "num_refiner_layers=2", "num_attention_heads=3", "ffn_dim=36"],
    "vace": ["num_layers=4", "vace_layers=[0,1,3]", "num_attention_heads=3", "ffn_dim=36"],
}
LESS_WORK = ["predictor.sparsity=0.6", "predictor.sparse_tile=[1,2,2]", "train.token_routing=0.4"]
METHODS = {"dense": [], "less-work": LESS_WORK}
COMPILED = ["train.compile=true"]
LAYOUTS = {  # ranks, settings
    "shard": (2, []),
    "pp": (2, ["parallel.pp=2", "enable_encoder_dp=true"]),
    "vpp": (2, ["parallel.pp=2", "parallel.vpp=2", "train.recompute=full"]),
    "ring": (2, ["parallel.cp=2", "train.feed_forward_chunks=2"]),
    "ulysses": (3, ["parallel.cp=3", "train.recompute=selective"]),
    "tp": (3, ["parallel.tp=3", "train.feed_forward_chunks=2"]),
    "compiled-cp": (2, ["parallel.cp=2", *COMPILED]),
    "compiled-tp": (3, ["parallel.tp=3", *COMPILED]),
}
# Tracing sparse attention takes minutes.
CASES = [
    (name, method, layout)
    for name, method, layout in product(SIZES, METHODS, LAYOUTS)
    if method == "dense" or "compiled" not in layout
]
IN_CI = ["minimax_h3-dense-ring", "minimax_h3-less-work-pp", "minimax_h3-less-work-ring"]
IN_CI += ["vace-less-work-vpp", "vace-less-work-ring"]


@pytest.fixture(scope="module")
def job(saved, conditioned, tmp_path_factory):
    root = tmp_path_factory.mktemp("further-streams")

    @cache
    def settings_and_reference(name, method):
        settings = [
            *models.every()[name].job(saved(name), conditioned),
            *(f"predictor.{size}" for size in ("from_pretrained=null", *SIZES[name])),
            *METHODS[method],
            "diffusion.distilled_guidance=1",  # Its second pass would double the compiled graphs.
            *("train.global_batch_size=6", f"data.cache_dir={root}/store-{name}"),
        ]
        gradients.record(alone := root / f"{name}-{method}", *settings)
        return settings, alone

    return settings_and_reference


@pytest.mark.parametrize(("name", "method", "layout"), in_ci(CASES, IN_CI))
def test_every_gradient_is_that_of_one_process(job, tmp_path, name, method, layout):
    settings, alone = job(name, method)
    ranks, split = LAYOUTS[layout]
    runs.succeed_on_ranks(ranks, ["gradients", tmp_path / "split", *settings, *split])
    gradients.assert_same(tmp_path / "split", alone)


@pytest.mark.parametrize(("name", "layout"), in_ci(product(SIZES, ["pp", "ring", "tp"]), []))
def test_bf16_follows_fp32(job, tmp_path, name, layout):
    settings, alone = job(name, "dense")
    ranks, split = LAYOUTS[layout]
    command = ["gradients", tmp_path / "half", *settings, *split, "train.precision=bf16"]
    runs.succeed_on_ranks(ranks, command)
    half, full = (torch.load(folder / "gradients0.pt") for folder in (tmp_path / "half", alone))
    for key in ("losses", "norms"):
        assert half[key] == pytest.approx(full[key], rel=0.02) and half[key] != full[key]


@pytest.mark.parametrize("name", SIZES)
def test_less_work_changes_the_gradients(job, name):
    dense, less = (torch.load(job(name, method)[1] / "gradients0.pt") for method in METHODS)
    key = next(key for key in dense["pieces"] if "blocks.2.attn" in key and "to_q.weight" in key)
    expected, got = dense["pieces"][key][2], less["pieces"][key][2]
    assert (got - expected).norm() > 0.05 * expected.norm()
