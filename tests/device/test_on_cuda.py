"""Every family and recipe on a real GPU, with the host in fp32 as the reference."""

import numpy as np
import pytest
import torch

import mm
from mm import device
from mm.cli import main
from mm.config.schema import TrainConfig
from mm.transforms.graphs import Graphs
from tests.support import models, pipelines, runs
from tests.support.jobs import MODELS, OTHERS, Jobs
from tests.support.sparse import assert_matches_dense
from tests.support.subsets import in_ci

pytestmark = pytest.mark.cuda

CUDA = "train.device=cuda"
PLAIN = [CUDA, "train.precision=fp32", "train.compile=false"]
# The first part of ci/gpu.sh leaves out the exhaustive cases, most of which compile.
FAMILIES = ["wan-t2v", "cogvideox-5b-t2v", "hunyuan-t2v", "ltx-t2v", "sd"]
FEATURES = ["offloaded", "streamed", "vae", "dmd2", "less-work"]


@pytest.fixture
def jobs(saved, clips, held_out, tmp_path):
    return Jobs(saved, clips, held_out, tmp_path)


@pytest.mark.parametrize("name", in_ci([*MODELS, *OTHERS], [*FAMILIES, *FEATURES]))
def test_a_run_that_moves_between_devices_is_the_hosts(jobs, name):
    reference = mm.train(jobs.train(name, "host")[1:])
    for place, first, then in (("there", [], PLAIN), ("back", PLAIN, [])):
        mm.train(jobs.train(name, place, *first, "train.steps=1")[1:])
        run = mm.train(jobs.train(name, place, *then)[1:])
        runs.assert_same_curve(run, reference, 1e-3)
        assert runs.val_losses(run)[-1:] == pytest.approx(runs.val_losses(reference)[-1:], 1e-3)


@pytest.mark.parametrize("name", in_ci([*MODELS, *OTHERS], ["wan-t2v", "hunyuan-t2v"]))
def test_the_defaults_follow_fp32(jobs, name):
    """Those are bf16, and compiled blocks for the transformers."""
    run = mm.train(jobs.train(name, "card", CUDA)[1:])
    runs.assert_same_curve(run, mm.train(jobs.train(name, "host")[1:]), 0.05)


@pytest.mark.parametrize("name", in_ci(MODELS, ["wan-t2v"]))
def test_a_video_from_the_card_is_the_hosts(jobs, name):
    mm.train(jobs.train(name, "card", "train.steps=1")[1:])
    videos = {}
    for place, settings in (("host", ["train.device=cpu"]), ("plain", PLAIN), ("usual", [CUDA])):
        assert main([*jobs.sample(name, place), *settings]) == 0
        videos[place] = np.load(jobs.root / place / f"{name}.npy")
    np.testing.assert_allclose(videos["plain"], videos["host"], atol=2e-3, rtol=0)
    assert np.abs(videos["usual"] - videos["host"]).mean() < 0.05 * videos["host"].std()


@pytest.mark.exhaustive
def test_sage_attention_gives_nearly_the_same_video(tmp_path):
    pytest.importorskip("sageattention")
    wan = pipelines.save_wan(tmp_path / "wan", attention_head_dim=64)
    size = {"frames": 33, "height": 352, "width": 352, "steps": 2, "guidance": 1}  # 4,356 tokens
    exact = mm.load(wan, CUDA).generate("a cat", **size)
    approximate = mm.load(wan, CUDA, "sampling.sage_attention=true").generate("a cat", **size)
    assert 0 < np.abs(exact - approximate).mean() < 0.02


@pytest.mark.exhaustive
def test_fp16_follows_fp32(jobs):
    run = mm.train(jobs.train("wan-t2v", "card", CUDA, "train.precision=fp16")[1:])
    losses = [runs.curve(r)[0, 1] for r in (run, mm.train(jobs.train("wan-t2v", "host")[1:]))]
    assert losses[0] == pytest.approx(losses[1], 0.01)


@pytest.mark.parametrize("name", in_ci(models.every(), ["minimax_h3"]))
def test_conditions_and_sound_follow_fp32(name, saved, conditioned, tmp_path):
    job = [*models.every()[name].job(saved(name), conditioned), "train.steps=2", "lora.rank=2"]
    run = mm.train(job, CUDA, f"train.output_dir={tmp_path}/card")
    runs.assert_same_curve(run, mm.train(job, f"train.output_dir={tmp_path}/host"), 0.05)


@pytest.mark.parametrize(
    "dtype", [pytest.param(torch.float32, marks=pytest.mark.exhaustive), torch.bfloat16]
)
@pytest.mark.parametrize("text", [0, 21])
@pytest.mark.parametrize("tile", [(4, 8, 8), (2, 5, 5)], ids=["flex", "gathered"])
def test_sparse_attention_is_dense_attention_under_its_mask(tile, text, dtype):
    """The second tile goes through the kernels that a ring uses too."""
    device.select("cuda").configure(TrainConfig(precision="fp32"))
    assert_matches_dense((5, 15, 18), tile, text, dtype, width=128)


def test_graphs_of_several_shapes_share_memory_and_give_eager_gradients():
    device.select("cuda").configure(TrainConfig(precision="fp32"))
    layers = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.GELU(), torch.nn.Linear(64, 8))
    graphs, rows = Graphs(layers.cuda().parameters), (40, 500, 40, 7, 500, 40)
    batches = [torch.randn(count, 8, device="cuda", requires_grad=True) for count in rows]
    leaves = [*layers.parameters(), *batches]
    expected = torch.autograd.grad(sum(layers(x).square().mean() for x in batches), leaves)
    for x in batches:
        graphs(layers, x).square().mean().backward()
    torch.testing.assert_close([leaf.grad for leaf in leaves], list(expected))
