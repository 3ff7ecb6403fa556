"""`fast` is sparse and has a coarse stage only from scratch, and never on short clips."""

import numpy as np
import pytest
from safetensors.torch import save_file

import mm
from mm.checkpoint.settings import load_job
from mm.families.flops import Flops
from tests.support import runs
from tests.support import single_files as files

WAN, SCRATCH = "wan2.1-t2v-1.3b", "predictor.from_pretrained=null"


@pytest.mark.parametrize(
    ("settings", "sparsity"),
    [
        ([], 0),
        (["lora.rank=2"], 0),
        (["predictor.sparsity=0.5"], 0.5),
        ([SCRATCH], 0.875),
        ([SCRATCH, "data.frames=17"], 0),
    ],
)
def test_the_stored_config_has_the_sparsity_that_was_chosen(settings, sparsity):
    assert mm.load_config(WAN, "fast", settings).as_tree()["predictor"]["sparsity"] == sparsity


@pytest.mark.parametrize(
    ("settings", "sizes"),
    [
        ([WAN], []),
        ([WAN, "lora.rank=2"], []),
        ([WAN, SCRATCH], [(81, 240, 416)]),
        ([WAN, SCRATCH, "data.stages=null"], []),
        ([WAN, SCRATCH, "data.stages=[{until: 9, frames: 17}]"], [(17, 480, 832)]),
        (["demo"], []),
        (["cogvideox-5b-i2v", SCRATCH], []),
    ],
)
def test_only_a_run_from_scratch_gets_a_coarse_stage(settings, sizes):
    model, *overrides = settings
    assert mm.load_config(model, "fast", overrides).data.stage_shapes == sizes


@pytest.mark.slow
def test_a_run_that_began_with_routing_and_no_stage_keeps_both_under_fast(job):
    job += [SCRATCH, "data.frames=5", "data.height=512", "data.width=512", "train.steps=1"]
    assert mm.load_config(job, "fast").data.stages
    mm.train(job, "train.optimizer=muon", "train.token_routing=0.5")
    resumed = load_job(job, "fast", "train.steps=2")
    assert (resumed.data.stages, resumed.train.token_routing) == ([], 0.5)


def test_a_short_clip_trains_and_is_counted_as_a_dense_one(job, unbroken):
    job += ["fast", "predictor.sparse_tile=[1,1,1]", "train.steps=1"]
    dense = runs.curve(unbroken())
    short = mm.train(job, "predictor.sparsity=0.5")
    np.testing.assert_array_equal(runs.curve(short), dense)
    # The clips have 12 tokens.
    enough = ["predictor.sparsity=0.5", "predictor.sparse_min_tokens=12"]
    long = mm.train(job, enough, f"train.output_dir={short}-long")
    assert runs.curve(long)[0, 1] != dense[0, 1]
    assert mm.load_config(job[1:], f"from_pretrained={long}").predictor.sparsity == 0.5
    spec = mm.load_config(WAN, "fast", "predictor.sparsity=0.5").spec
    assert Flops(spec)((17, 480, 832)) == Flops(mm.load_config(WAN).spec)((17, 480, 832))


def test_a_sparse_file_of_an_earlier_release_is_run_sparsely(job, wan, tmp_path):
    metadata = {"sparse_attention": "predictor.sparsity=0.7 predictor.sparse_tile=[1,1,2]"}
    save_file(files.wan(files.state(wan / "transformer")), tmp_path / "a.safetensors", metadata)
    job += [f"predictor.from_pretrained={tmp_path}/a.safetensors"]
    assert mm.load_config(job).predictor.sparse == (0.7, (1, 1, 2), 0)
    assert mm.load_config(job, "predictor.sparsity=0").predictor.sparsity == 0
