"""Weights that do not fit a simulated card, whose side stream spoils a slot until it is awaited."""

import re
from types import SimpleNamespace

import numpy as np
import pytest

import mm
from mm.common.files import GIB, MIB
from tests.support import pipelines, runs
from tests.support.subsets import in_ci

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("simulated")]

# 26 MiB of blocks in bf16.
MODEL = ["predictor.from_pretrained=null", "predictor.num_layers=12", "predictor.ffn_dim=1024"]
MODEL += ["predictor.attention_head_dim=64", "predictor.in_channels=3", "predictor.out_channels=3"]
MODEL += ["ae.model_id=pixels", "ae.spatial_factor=4", "text_encoder.max_length=16"]
INT8, PAIR = "predictor.quantize=int8", "predictor.boundary_ratio=0.8"
LONG = ["data.frames=9", "data.height=80", "data.width=96", "train.global_batch_size=1"]
LONG += ["predictor.num_layers=3", "predictor.ffn_dim=4096"]
# The card in MiB, the settings, and what mm then has to choose.
CASES = {
    "bf16": (22, [], "stream_blocks"),
    "int8": (14, [INT8], "stream_blocks"),
    "pair": (24, [INT8, PAIR], "stream_blocks"),
    "long": (38, [INT8, *LONG], "feed_forward_chunks"),
}
VIDEO = ["--prompt", "a", "--frames", 5, "--height", 32, "--width", 32, "--steps", 3]
VIDEO += ["sampling.batch_guidance=false"]  # a batch of two rounds otherwise


def succeeded(command):
    outcome = runs.on_simulated(command)
    assert outcome["status"] == 0, outcome["said"]
    return outcome


@pytest.fixture(scope="module")
def jobs(wan, clips, tmp_path_factory):
    root, commands = tmp_path_factory.mktemp("streaming"), {}
    base = [*pipelines.SMALL_JOB, f"from_pretrained={wan}", f"data.path={clips}", "data.workers=0"]
    base += [*MODEL, "lora.rank=2", "train.steps=2"]

    def on_card(mib, *words):
        return runs.on_card(*words, reported=mib * MIB, capacity=mib * MIB)

    for name, (mib, own, _) in CASES.items():
        for place, size in ((name, mib), (f"{name}-roomy", 1000)):
            commands[place] = on_card(
                size, "train", *base, *own, f"train.output_dir={root / place}"
            )
    for name, size in (("video", 12), ("video-roomy", 1000)):
        words = ["sample", root / "pair", "--output", root / f"{name}.npy", *VIDEO]
        commands[name] = on_card(size, *words)
    outcomes = runs.Outcomes(succeeded, commands, {"video": ["pair"], "video-roomy": ["pair"]})
    return SimpleNamespace(root=root, base=base, outcomes=outcomes)


def estimates(outcome):
    return [GIB * float(gib) for gib in re.findall(r"Memory: about ([\d.]+)", outcome["said"])]


@pytest.mark.parametrize("name", in_ci(CASES, ["pair"]))
def test_a_job_fits_as_estimated_and_keeps_its_curve(jobs, name):
    tight, roomy = jobs.outcomes[name], jobs.outcomes[f"{name}-roomy"]
    assert CASES[name][2] in tight["said"] and CASES[name][2] not in roomy["said"]
    for outcome in (tight, roomy):
        assert estimates(outcome) == [pytest.approx(outcome["peak"], rel=0.15)]
    assert tight["peak"] > 0.75 * CASES[name][0] * MIB  # as many blocks stay as fit
    runs.assert_same_curve(jobs.root / name, jobs.root / f"{name}-roomy", 2e-3 * (name == "long"))


def test_a_video_streams_its_experts_where_one_does_not_fit(jobs):
    assert "train.stream_blocks=" in jobs.outcomes["video"]["said"]
    assert "train.stream_blocks=" not in jobs.outcomes["video-roomy"]["said"]
    assert jobs.outcomes["video"]["peak"] < 1.05 * estimates(jobs.outcomes["video"])[0]
    np.testing.assert_array_equal(*(np.load(jobs.root / f"video{n}.npy") for n in ("", "-roomy")))


@pytest.mark.exhaustive
def test_quantising_is_offered_and_never_chosen(jobs):
    with pytest.raises(mm.UserError, match=r"(?s)does not fit.*\n  predictor.quantize=int8\n"):
        mm.train(jobs.base, "train.memory_gb=0.025", f"train.output_dir={jobs.root}/refused")
