"""Traced FLOPs, against closed forms and torch's own counter."""

import itertools
import math

import diffusers
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import mm
from mm.families.flops import Flops
from mm.families.wan.predictor import Wan
from mm.planning.cluster import Cluster
from mm.planning.plan import plan
from tests.support import runs
from tests.support.subsets import exhaustive

WAN, CLIP = "wan2.1-t2v-1.3b", (81, 480, 832)
TOKENS, WIDTH, TEXT = 21 * 30 * 52, 1536, 512


def wan_block(tokens):
    """Eight square layers, of which two read the text, the feed-forward, and both attentions."""
    layers = (6 * tokens + 2 * TEXT) * WIDTH**2 + 2 * tokens * WIDTH * 8960
    return 2 * layers + 4 * tokens * (tokens + TEXT) * WIDTH


@pytest.mark.parametrize("preset", [WAN, "wan2.1-vace-1.3b"])
def test_the_count_is_torchs_count_of_diffusers_model(preset):
    spec = mm.load_config(preset).spec
    published = spec.predictor.to_published()
    with torch.device("meta"):
        model = getattr(diffusers, published["_class_name"]).from_config(published)
        inputs = (torch.empty(1, 16, 21, 60, 104), torch.empty(1), torch.empty(1, TEXT, 4096))
        control = {"control_hidden_states": torch.empty(1, 96, 21, 60, 104)}
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            model(*inputs, **(control if "vace" in preset else {}))
    assert Flops(spec)(CLIP) == counter.get_total_flops()


def test_routing_and_sparsity_take_off_what_they_skip():
    def estimate(*settings):
        config = mm.load_config(WAN, "train.recompute=none", "encode_once=true", settings)
        seconds = plan(config, Cluster(1, None)).estimates[0].seconds
        return Flops(config.spec, config.train.token_routing)(CLIP), seconds

    flops, seconds = estimate()
    skipped = {
        "predictor.sparsity=0.875": 30 * 0.875 * 4 * TOKENS**2 * WIDTH,
        "train.token_routing=0.5": 24 * (wan_block(TOKENS) - wan_block(TOKENS // 2)),
    }
    for setting, less in skipped.items():
        assert estimate(setting) == pytest.approx((flops - less, seconds * (1 - less / flops)))


@pytest.mark.parametrize(
    ("preset", "routing", "most"),
    [(WAN, 0.0, 6), ("ltx-2.3", 0.0, 9), exhaustive("minimax-h3", 0.3, 16)],
)
def test_many_buckets_take_few_traces_and_are_exact(monkeypatch, preset, routing, most):
    spec = mm.load_config(preset).spec
    lengths = [1, *(spec.ae.fitting_frames(frames) for frames in (25, 49, 81, 121))]
    shapes = list(itertools.product(lengths, range(256, 640, 96), range(256, 640, 64)))
    traced = []
    trace = Flops._trace
    monkeypatch.setattr(Flops, "_trace", lambda *given: traced.append(given[1]) or trace(*given))
    flops = Flops(spec, routing, shapes)
    assert len(traced) <= most
    derived = sorted(set(shapes) - set(traced), key=math.prod)
    for shape in (derived[0], derived[-1]):
        assert flops(shape) == pytest.approx(trace(flops, shape), rel=1e-9)


def test_a_predictor_that_reads_values_trains_all_the_same(job, monkeypatch, caplog):
    def embed(model, inputs, embed=Wan.embed):
        assert inputs.timesteps.min().item() >= 0
        return embed(model, inputs)

    monkeypatch.setattr(Wan, "embed", embed)
    (line,) = runs.metrics(mm.train(job, "train.steps=1"))
    assert line["tflops"] > 0 and "FLOPs are estimated" in caplog.text
