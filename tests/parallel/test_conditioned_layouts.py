"""The models with conditions or sound give one process's run on two ranks and on a device."""

from functools import cache
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest

import mm
from tests.support import models, runs
from tests.support.subsets import in_ci

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("conditioned-layouts")]

MODELS = models.every()
LORA = ["lora.rank=4", "lora.alpha=16"]
KINDS = {"full": [], "lora": LORA, "small": [*LORA, "predictor.quantize=int8"]}
LAYOUTS = {"shard": [], **{name: [f"parallel.{name}=2"] for name in ("pp", "tp", "cp")}}
SMALL_CARD = ["train.stream_blocks=true", "train.recompute=full", "train.offload_activations=true"]
FP32 = "train.precision=fp32"


@pytest.fixture(scope="module")
def jobs(saved, conditioned, tmp_path_factory):
    root = tmp_path_factory.mktemp("conditioned")

    def train(name, kind, place, *more):
        job = MODELS[name].job(saved(name), conditioned)
        job += [*KINDS[kind], f"data.cache_dir={root}/store-{name}", "encode_once=true"]
        return ["train", *job, *more, f"train.output_dir={root}/{place}/{name}-{kind}"]

    @cache
    def alone(name, kind):
        return mm.train(train(name, kind, "alone")[1:])

    return SimpleNamespace(root=root, train=train, alone=alone)


@pytest.mark.parametrize("name", in_ci(MODELS, ["ltx2"]))
def test_two_ranks_give_the_run_of_one(jobs, name):
    runs.succeed_on_ranks(2, jobs.train(name, "full", "shard", "train.steps=1"))
    for layout, kind in [*product(LAYOUTS, ["full"]), ("shard", "lora")]:
        outcome = runs.succeed_on_ranks(2, jobs.train(name, kind, layout, *LAYOUTS[layout]))
        assert ("Resuming from" in outcome[0]["said"]) == ((layout, kind) == ("shard", "full"))
        run, reference = jobs.root / layout / f"{name}-{kind}", jobs.alone(name, kind)
        runs.assert_same_curve(run, reference)
        for ours, theirs in zip(*map(runs.metrics, (run, reference)), strict=True):
            assert ours.get("audio_loss", 0) == pytest.approx(theirs.get("audio_loss", 0), 1e-4)


@pytest.mark.parametrize("name", in_ci(MODELS, ["ltx2", "vace"]))
def test_a_resumed_run_is_exactly_the_unbroken_one(jobs, name):
    mm.train(jobs.train(name, "lora", "resumed", "train.steps=1")[1:])
    run = mm.train(jobs.train(name, "lora", "resumed")[1:])
    runs.assert_same_curve(run, jobs.alone(name, "lora"), 0)


def on_card(*words):
    outcome = runs.on_simulated(runs.on_card(*words))
    assert outcome["status"] == 0 and outcome["peak"] > 0, outcome["said"]


@pytest.mark.parametrize("name", in_ci(MODELS, [*models.OVER_DIFFUSERS, "hunyuan-i2v"]))
def test_the_device_gives_the_hosts_run_and_video(jobs, name, tmp_path):
    online = jobs.train(name, "full", "card", FP32, "encode_once=false")
    on_card(*online, "train.steps=1")
    on_card(*online)
    run = jobs.root / "card" / f"{name}-full"
    runs.assert_same_curve(run, jobs.alone(name, "full"))
    on_card(*MODELS[name].sample(run, tmp_path, tmp_path / "card.npy"), FP32, "--offload")
    models.run(*MODELS[name].sample(run, tmp_path, tmp_path / "host.npy"))
    got, expected = np.load(tmp_path / "card.npy"), np.load(tmp_path / "host.npy")
    np.testing.assert_allclose(got, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", in_ci(MODELS, ["hunyuan15_i2v", "minimax_h3"]))
def test_a_small_card_gives_the_hosts_run(jobs, name):
    on_card(*jobs.train(name, "small", "card", FP32, *SMALL_CARD))
    runs.assert_same_curve(jobs.root / "card" / f"{name}-small", jobs.alone(name, "small"))


@pytest.mark.parametrize("name", in_ci(MODELS, ["ltx2", "vace"]))
def test_the_default_precision_follows_fp32(jobs, name):
    on_card(*jobs.train(name, "lora", "bf16", "train.steps=2"))
    half, full = map(runs.curve, (jobs.root / "bf16" / f"{name}-lora", jobs.alone(name, "lora")))
    np.testing.assert_allclose(half[:, 1], full[:2, 1], rtol=0.05)
