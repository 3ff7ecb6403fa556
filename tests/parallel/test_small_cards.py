"""Quantised bases, streaming and 8-bit AdamW on two ranks give the run of one process."""

import pytest

import mm
from tests.support import pipelines, runs
from tests.support.subsets import in_ci

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("small-cards")]

LORA, CP, PP = "lora.rank=2", "parallel.cp=2", "parallel.pp=2"
MODELS = {
    "int8": [LORA, "predictor.quantize=int8"],
    "fp8": [LORA, "predictor.quantize=fp8"],
    "nf4": [LORA, "predictor.quantize=nf4"],
    # The first two blocks, which are one pipeline stage, have nothing to train.
    "late": [LORA, "lora.target_modules=blocks.2.attn1.to_q,blocks.3.ffn.net.2"],
    "middle": [LORA, "lora.target_modules=blocks.1.attn1.to_v", "train.optimizer=muon"],
    "teacher": ["recipe=distill", "distill.teacher_steps=4", "predictor.quantize=int8"],
    "8bit": [
        "train.optimizer=adamw8bit",
        "predictor.from_pretrained=null",
        "predictor.ffn_dim=129",
    ],
}
LEAN = ["train.stream_blocks=3", "train.feed_forward_chunks=2", "train.recompute=full"]
CASES = {
    "int8-shard": [],
    "int8-replicate": ["parallel.replicate=2", *LEAN],
    "int8-compiled": [*LEAN, "train.compile=true"],
    "int8-bf16": ["train.precision=bf16", "train.stream_blocks=1"],
    "fp8-cp": [CP, *LEAN],
    "nf4-shard": [],
    "nf4-pp": [PP],
    "teacher-shard": ["train.stream_blocks=3"],
    "8bit-shard": [],
    "8bit-pp": [PP],
    "late-shard": [*LEAN, "train.offload_activations=true"],
    "late-pp": [PP, "train.recompute=selective"],
    "late-vpp": [PP, "parallel.vpp=2"],
    "middle-pp": [PP],
    "middle-vpp": [PP, "parallel.vpp=2"],
}
IN_CI = ["int8-replicate", "int8-bf16", "fp8-cp", "nf4-pp", "teacher-shard", "8bit-shard"]
IN_CI += ["late-pp"]


@pytest.fixture(scope="module")
def settings(wan, clips, tmp_path_factory):
    root = tmp_path_factory.mktemp("small-cards")
    base = [*pipelines.SMALL_JOB, f"from_pretrained={wan}", f"data.path={clips}", "data.workers=0"]

    def of(name, *more):
        return [*base, *MODELS[name.partition("-")[0]], *more, f"train.output_dir={root / name}"]

    return of


@pytest.mark.parametrize("name", in_ci(CASES, IN_CI))
def test_two_ranks_and_then_one_give_the_curve_of_one(settings, name):
    runs.succeed_on_ranks(2, ["train", *settings(name, *CASES[name], "train.steps=3")])
    run, reference = (mm.train(settings(own)) for own in (name, name.partition("-")[0]))
    runs.assert_same_curve(run, reference, 0.05 if "bf16" in name else 1e-4)
