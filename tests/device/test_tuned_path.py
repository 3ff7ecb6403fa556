"""Each speed setting gives the plain curve, on the host and, where there is one, on a GPU."""

import numpy as np
import pytest
import torch.distributed as dist

import mm
from mm.distributed.layout import Layout
from mm.transforms import offload
from tests.support import families, runs

cuda = pytest.mark.cuda


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=cuda)])
def target(request):
    return f"train.device={request.param}"


@pytest.fixture
def check(job, tmp_path):
    def check(*settings, tolerance=1e-3):
        plain = [
            "train.compile=false",
            "train.precision=fp32",
            f"train.output_dir={tmp_path}/tuned",
        ]
        runs.assert_same_curve(mm.train(job, plain, settings), mm.train(job), tolerance)

    return check


def test_bf16_follows_fp32(check, target):
    check(target, "train.precision=bf16", "train.recompute=selective", tolerance=0.05)


@pytest.mark.slow
def test_compiled_blocks_follow_eager_ones(check, target):
    check(target, "train.compile=true", "train.recompute=selective")


def test_offloaded_activations_change_nothing(check, target, monkeypatch):
    monkeypatch.setattr(offload, "_SMALLEST", 0)
    check(target, "train.offload_activations=true", "train.recompute=selective")


@pytest.mark.parametrize(
    "compiled", [False, pytest.param(True, marks=[pytest.mark.slow, pytest.mark.exhaustive])]
)
def test_a_streamed_and_quantised_base_follows_a_resident_one(
    job, check, target, compiled, monkeypatch
):
    monkeypatch.setattr(offload, "_SMALLEST", 0)
    job += ["lora.rank=2", "predictor.quantize=nf4", "train.steps=2"]
    lean = ["train.stream_blocks=4", "train.feed_forward_chunks=2", "train.recompute=selective"]
    check(target, *lean, "train.offload_activations=true", f"train.compile={compiled}")


@pytest.mark.parametrize("mode", ["fsdp2", "megatron"])
@pytest.mark.slow
def test_both_launch_modes_run_on_one_rank(check, target, mode, monkeypatch):
    if mode == "megatron":
        pytest.importorskip("megatron.core")
    monkeypatch.setattr(Layout, "uses_fsdp", True)
    try:
        check(target, f"parallel.mode={mode}", "train.steps=4")
    finally:
        dist.destroy_process_group()


@cuda
@pytest.mark.parametrize("more", [[], ["lora.rank=2"]], ids=["full", "lora"])
@pytest.mark.parametrize(("name", "frames"), [("wan", 5), ("sd", 1)])
def test_graphs_follow_eager_launches(job, check, saved, name, frames, more):
    job += [f"from_pretrained={saved(name)}", f"data.frames={frames}", *more]
    check("train.device=cuda", "train.cuda_graph=true")


def test_offloaded_sampling_gives_the_same_video(saved, target):
    size = {"frames": 5, "height": 32, "width": 32, "steps": 3}
    plain = ["train.compile=false", "train.precision=fp32"]
    offloaded = mm.load(saved("a14b"), target, *plain, offload=True)
    expected = mm.load(saved("a14b"), "train.device=cpu").generate("a cat", **size)
    for _ in range(2):
        np.testing.assert_allclose(offloaded.generate("a cat", **size), expected, atol=2e-3)


@cuda
@pytest.mark.parametrize("name", ["cogvideox-5b", "hunyuan", "ltx"])
def test_other_families_follow_the_host(job, check, saved, name):
    job += [*families.Case(name, "t2v").settings(saved(name)), "train.micro_batch_size=2"]
    check("train.device=cuda", "train.precision=bf16", tolerance=0.05)
