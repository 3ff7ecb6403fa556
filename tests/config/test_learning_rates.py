"""The default rate follows what trains. The values are those of docs/config.md."""

import pytest

import mm


@pytest.mark.parametrize(
    ("settings", "rate"),
    [
        ([], 1e-5),
        (["lora.rank=2"], 1e-4),
        (["lora.rank=2", "train.lr=1e-6"], 1e-6),
        (["predictor.from_pretrained=null"], 1e-4),
        (["recipe=dpo"], 1e-6),
        (["dpo", "lora.rank=2"], 1e-5),
        (["recipe=distill"], 2e-6),
        (["dmd2", "lora.rank=2"], 2e-5),
    ],
)
def test_a_pipelines_rate(wan, settings, rate):
    assert mm.load_config(f"from_pretrained={wan}", settings).train.lr == rate


@pytest.mark.parametrize("preset", ["wan2.1-t2v-1.3b", "ltx-2", "hunyuan-video-i2v"])
def test_a_presets_rate(hub, preset):
    assert mm.load_config(preset).train.lr == 1e-5
    assert mm.load_config(preset, "lora.rank=32").train.lr == 1e-4


def test_a_run_is_fine_tuned_like_published_weights(job):
    run = mm.train(job, "train.steps=1")
    assert mm.load_config(f"from_pretrained={run}").train.lr == 1e-5
