"""What is offered when nothing fits, against trying everything, and how much work that takes."""

from collections import Counter
from functools import cache
from itertools import combinations, product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mm
from mm.common.files import GIB
from mm.distributed.layout import Layout
from mm.families.base import PredictorConfig
from mm.families.diffusers_config import DiffusersConfig
from mm.planning.cluster import Cluster
from mm.planning.fit import fit
from mm.planning.memory import TrainingMemory
from mm.planning.plan import plan
from mm.planning.predictor import PredictorMemory
from mm.planning.sampling import Limits, SamplingMemory, Video
from mm.planning.sampling_advice import refusal
from mm.planning.search import smallest_sets
from mm.planning.workload import Workload
from tests.support.subsets import exhaustive, in_ci

pytestmark = pytest.mark.xdist_group("advice")

A14B = ("wan2.2-t2v-a14b", "lora.rank=32", "train.device=cuda")
CHANGES = [
    ["predictor.quantize=int8", "predictor.quantize=nf4"],
    ["text_encoder.quantize=int8"],
    ["train.optimizer=adamw8bit"],
    ["predictor.expert=low"],
    ["ae.tiling=true"],
]


def fewest(changes, fits):
    """Every set of the smallest size that fits, each in its first degrees that do."""
    for count in range(len(changes) + 1):
        sets = (next(filter(fits, product(*c)), None) for c in combinations(changes, count))
        if found := [each for each in sets if each is not None]:
            return found
    return []


def offered(found):
    return [tuple(line.split()) for line in found.why_none_fits().split("\n  ")[1:]]


@cache
def job_of(*words):
    """It is loaded from the words as a user would give them, and shares no model."""
    config = mm.load_config(words, "train.precision=bf16", "train.compile=true")
    return TrainingMemory(config, Workload.assumed(config), on_host=False)


def fits(words, cluster):
    return fit(job_of(*words), Layout(), cluster).fits


@given(
    st.lists(st.lists(st.tuples(*[st.integers(0, 5)] * 2), min_size=1, max_size=3), max_size=6),
    st.tuples(*[st.integers(0, 20)] * 2),
    st.integers(0, 4),
)
def test_the_search_finds_what_trying_everything_does(gains, needed, optimism):
    """Each degree saves some more of two memories."""

    def saves(degrees, slack=0):
        steps = [step for index, degree in degrees for step in gains[index][: degree + 1]]
        return all(sum(step[n] for step in steps) + slack >= needed[n] for n in (0, 1))

    changes = [[(index, degree) for degree in range(len(g))] for index, g in enumerate(gains)]
    found = smallest_sets(
        [[dict([degree]) for degree in change] for change in changes],
        lambda values: saves(values.items()),
        lambda values: saves(values.items(), optimism),
        {},
    )
    assert sorted(tuple(values.items()) for values in found) == sorted(fewest(changes, saves))


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.usefixtures("shared_traces")
@pytest.mark.parametrize(("card", "host"), [(16, 32), (16, 48), (24, 12), (13, 24), (8, 64)])
def test_the_advice_is_the_fewest_changes_that_fit_the_card_and_the_host(card, host):
    cluster = Cluster(1, card, host)
    *lines, (larger, *_) = offered(plan(mm.load_config(A14B), cluster))
    same_clips = [line for line in lines if "data.frames" not in " ".join(line)]
    assert same_clips == fewest(CHANGES, lambda words: fits((*A14B, *words), cluster))
    for line in lines:
        assert fits((*A14B, *line), cluster), line
    enough = float(larger.removeprefix("train.memory_gb=").removesuffix(","))
    assert fits(A14B, Cluster(1, enough, host)) and not fits(A14B, Cluster(1, enough - 0.01, host))


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.usefixtures("shared_traces")
def test_of_the_users_own_keys_only_those_in_the_way_are_opened():
    own = ["train.stream_blocks=0", "train.recompute=full", "checkpoint.background=true"]
    first, *_ = offered(plan(mm.load_config(A14B, own), Cluster(1, 16, 32)))
    assert first == ("predictor.quantize=int8", "predictor.expert=low", "train.stream_blocks=null")


@pytest.mark.slow
@pytest.mark.parametrize("name", in_ci(["wan", "ltx2", "hunyuan", "cogvideox-5b"], ["wan"]))
def test_quantising_changes_no_trace(job, saved, name):
    """The advice relies on it."""
    words = [*job, f"from_pretrained={saved(name)}", "lora.rank=4", "train.precision=bf16"]
    found = []
    for format in ("null", "int8"):
        config = mm.load_config(
            words, "data.frames=9", "data.width=32", f"predictor.quantize={format}"
        )
        traces = PredictorMemory(config, torch.bfloat16, (9, 256, 256)).traces
        found.append([traces.blocks(1, mode) for mode in ("full", "none")])
    for plain, quantized in zip(*found, strict=True):
        assert quantized[-1] == pytest.approx(plain[-1], rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "card", "host"),
    [(A14B, 16, 32), exhaustive(("ltx-2.3", "lora.rank=32"), 16, 32)],
)
def test_a_plan_where_nothing_fits_does_at_most_twice_the_work(monkeypatch, words, card, host):
    counts = Counter()

    def count(owner, name, kind):
        method = getattr(owner, name)

        def counted(*args, **kwargs):
            counts[kind] += 1
            return method(*args, **kwargs)

        monkeypatch.setattr(owner, name, counted)

    count(PredictorMemory, "_build", "traces")
    count(PredictorConfig, "build", "builds")
    count(DiffusersConfig, "build", "builds")
    config = mm.load_config(words)
    counts.clear()
    assert plan(config, Cluster(1, 80)).estimates[0].fits
    fitting = counts.copy()
    counts.clear()
    lines = offered(plan(config, Cluster(1, card, host)))
    assert len(lines) > 1
    if words == A14B:
        assert lines[0] == ("predictor.quantize=int8", "predictor.expert=low")
    # One build gives the weights and every trace, and the other the FLOPs.
    assert counts["builds"] == fitting["builds"] == 2
    assert counts["traces"] <= 2 * fitting["traces"]


@pytest.mark.slow
@pytest.mark.usefixtures("shared_traces")
@pytest.mark.parametrize(
    ("own", "host", "first"),
    [
        ([], 32, "predictor.quantize=int8"),
        exhaustive([], 20, "predictor.quantize=nf4"),
        exhaustive(["train.stream_blocks=0"], 32, "predictor.quantize=int8 train.stream_blocks="),
    ],
)
def test_a_video_is_offered_what_fits_the_card_and_the_host(own, host, first):
    """The two experts take 53 GiB in bf16, 27 in int8 and 14 in nf4."""
    video, limits = Video((81, 480, 832), 2), Limits(16, host * GIB)

    def settled(*words):
        memory = SamplingMemory(mm.load_config(A14B[0], own, words), torch.bfloat16, False)
        return memory, memory.fit(video, memory.stated(None), limits)

    memory, settings = settled()
    _, line, *_ = refusal(memory, video, memory.stated(None), limits).split("\n  ")
    assert not settings and line.startswith(first) and settled(*line.split())[1]
