"""Every layout gives the run of one process. Real processes, over gloo."""

import math
import shutil
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest

import mm
from tests.support import ascend, media, pipelines, runs
from tests.support.subsets import in_ci

# One worker takes both modules that use four ranks, so those processes start once.
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("four-ranks")]

PP, VPP, TP, CP = (f"parallel.{name}=2" for name in ("pp", "vpp", "tp", "cp"))
SHARED, MICRO = "enable_encoder_dp=true", "train.micro_batch_size=2"
LAYOUTS = {
    "shard": (2, []),
    "replicate": (2, ["parallel.replicate=2"]),
    "pp": (2, [PP]),
    "pp-vpp": (2, [PP, VPP]),
    "tp": (2, [TP]),
    "cp": (2, [CP]),
    "cp-encoder-dp": (2, [CP, SHARED]),
    "pp-encoder-dp": (2, [PP, SHARED]),
    "offload": (2, [CP, SHARED, "encoder_offload_interval=3"]),
    "pp-dp": (4, [PP]),
    "pp-cp": (4, [PP, CP, SHARED]),
    "tp-cp": (4, [TP, CP]),
    "replicate-shard": (4, ["parallel.replicate=2"]),
}
# Each layout runs from published weights, and from scratch with micro-batches of two.
STARTS = {"pretrained": [], "scratch": ["predictor.from_pretrained=null", MICRO]}
WHOLE = "train.micro_batch_size=4"  # fewer passes, where each one is slow
NPU = ["train.device=npu", "train.precision=fp32"]
STORED = ["load_video_features=true", "load_text_features=true"]
WATCHED = ["preview.steps=1", "preview.prompts=a", "ema.decay=0.5", "preview.ema=true"]
FURTHER = {
    "uneven-stages": (2, [PP, "parallel.layers_per_stage=[3,1]", "train.recompute=full", MICRO]),
    "megatron-no-pp": (2, ["parallel.mode=megatron", TP, "train.recompute=selective", WHOLE]),
    "npu-fsdp2": (2, [CP, SHARED, *NPU, WHOLE]),
    "npu-megatron": (2, [PP, VPP, *NPU]),
    "stored-shard": (2, [*STORED, MICRO]),
    "stored-pp-vpp": (2, [*STORED, MICRO, PP, VPP]),
    "pp-tp": (4, [PP, TP, SHARED, "encoder_offload_interval=2", MICRO]),
    "tp-shard": (4, [TP, MICRO]),
    "pp-vpp-replicate": (4, [PP, VPP, "parallel.replicate=2", MICRO, *WATCHED]),
    "budget-pp": (2, [PP, MICRO, "train.activation_budget_gb=0.004"]),
    "pp4": (4, ["parallel.pp=4"]),
}
BF16 = {"bf16-fsdp2": (4, [CP]), "bf16-megatron": (4, [PP, VPP])}
EXAMPLES = {"example-fsdp2": "examples/fsdp2.json", "example-megatron": "examples/megatron.json"}
CASES = (
    {
        f"{name}-{start}": (n, own + more)
        for name, (n, own) in LAYOUTS.items()
        for start, more in STARTS.items()
    }
    | FURTHER
    | {
        name: (n, [*own, "train.precision=bf16", "train.recompute=selective", MICRO])
        for name, (n, own) in BF16.items()
    }
)
# One whole job for each layout. Those with encoder DP also give the counts of calls.
IN_CI = [f"{name}-pretrained" for name in ("pp", "cp", "cp-encoder-dp", "pp-encoder-dp")]
IN_CI += [f"{name}-scratch" for name in ("replicate", "tp", "offload")]
IN_CI += ["uneven-stages", "npu-fsdp2", "npu-megatron", "stored-shard"]
IN_CI += ["budget-pp", "pp-tp", "pp-vpp-replicate", "bf16-megatron", *EXAMPLES]
SAMPLE = ["--prompt", "a cat", "--frames", 9, "--height", 48, "--width", 16, "--steps", 3]
SAMPLINGS = {
    "guidance": (2, []),
    "tokens": (2, [CP]),
    "unguided": (2, ["--guidance", 1]),
    "both": (4, []),
}


def batch_of(name):
    """Four samples a step, or eight where ranks take different ones, so that each accumulates."""
    ranks, settings = CASES.get(name, (4, []))
    given = dict(setting.split("=") for setting in settings)
    sharing = math.prod(int(given.get(f"parallel.{axis}", 1)) for axis in ("pp", "tp", "cp"))
    return 4 if sharing == ranks else 8


def mixed_clips(folder):
    """Two buckets and stills, with 18 and 9 tokens; and a clip that fails only when decoded."""
    for index in range(7):
        media.write_clip(folder / f"{index}.mp4", index, size=(48, 48) if index < 4 else (64, 24))
    media.damage(folder / "3.mp4")
    media.write_stills(folder, 2)
    return folder


@pytest.fixture(scope="module")
def jobs(wan, tmp_path_factory):
    root = tmp_path_factory.mktemp("layouts")
    pipelines.text_encoder("t5", width=8).save_pretrained(root / "t5")
    pipelines.letter_tokenizer().save_pretrained(root / "t5")
    base = [
        *pipelines.SMALL_JOB,
        f"from_pretrained={wan}",
        f"text_encoder.1.from_pretrained={root}/t5",
        f"data.path={mixed_clips(root / 'clips')}",
        "data.buckets=[[5,48,48],[9,48,16]]",
        f"data.cache_dir={root}/store",
        "data.workers=1",
        "train.steps=6",
        "train.global_batch_size=8",
    ]

    def train(name, *settings):
        return ["train", *base, *settings, f"train.output_dir={root / name}"]

    def sample(name, *settings):
        return [
            "sample",
            wan,
            *SAMPLE,
            *settings,
            "train.device=cpu",
            "--output",
            root / f"{name}.npy",
        ]

    commands = {"encode": (2, ["encode", *base])}
    for name, (ranks, settings) in CASES.items():
        # Without encoder DP, encoding is the same on most layouts. The store spares repeating it.
        online = SHARED in settings or name in BF16 or (ranks == 2 and name.endswith("pretrained"))
        batch = f"train.global_batch_size={batch_of(name)}"
        commands[name] = (ranks, train(name, *settings, batch, *([] if online else STORED)))
    for name, (ranks, settings) in SAMPLINGS.items():
        commands[name] = (ranks, sample(name, *settings))
    commands |= {name: (4, train(name, file)) for name, file in EXAMPLES.items()}
    commands["strict"] = (2, train("strict", PP, "data.on_error=fail"))
    commands["impossible"] = (2, train("impossible", "parallel.tp=3"))
    needs = {name: ["encode"] for name in (*CASES, *EXAMPLES)}
    outcomes = runs.Outcomes(lambda command: runs.on_ranks(*command), commands, needs)

    @cache
    def alone(start, batch):
        sizes = ["train.micro_batch_size=1", f"train.global_batch_size={batch}"]
        every = ["checkpoint.every=1", "checkpoint.keep=0"]
        return mm.train(train(f"{start}-{batch}", *STARTS[start], *sizes, *every)[1:])

    return SimpleNamespace(root=root, outcomes=outcomes, train=train, alone=alone)


def succeeded(jobs, name):
    assert all(rank["status"] == 0 for rank in jobs.outcomes[name]), jobs.outcomes[name]
    return jobs.root / name


@pytest.mark.parametrize("name", in_ci([*CASES, *EXAMPLES], IN_CI))
def test_loss_and_gradient_norm_match_one_process(jobs, name):
    start = "scratch" if name.endswith("scratch") else "pretrained"
    reference = jobs.alone(start, batch_of(name))
    assert len(runs.metrics(reference)) == 6
    runs.assert_same_curve(succeeded(jobs, name), reference, 0.05 if name in BF16 else 1e-4)
    assert "3.mp4" in jobs.outcomes[name][0]["said"]


@pytest.mark.parametrize("name", ["npu-fsdp2", "npu-megatron"])
def test_ascend_operators_run_on_every_rank(jobs, name):
    assert all(set(ascend.OPERATORS) <= set(rank["calls"]) for rank in jobs.outcomes[name])


@pytest.mark.parametrize("layout", ["cp", "pp"])
def test_encoder_dp_halves_each_ranks_encoding(jobs, layout):
    alone = jobs.outcomes[f"{layout}-pretrained"][0]["calls"]
    shared = [rank["calls"] for rank in jobs.outcomes[f"{layout}-encoder-dp-pretrained"]]
    for call in ("encode_clip", "encode_caption"):
        assert (alone[call], [rank[call] for rank in shared]) == (24, [12, 12])
    assert sum(rank["read_frames"] for rank in shared) == alone["read_frames"]


def test_ranks_share_the_filling_of_the_store(jobs):
    counts = [rank["calls"]["encode_clip"] for rank in jobs.outcomes["encode"]]
    assert sum(counts) == 8 > max(counts)
    assert all(rank["calls"] == {} for rank in jobs.outcomes["stored-shard"])


def test_later_stages_neither_decode_nor_encode(jobs):
    assert jobs.outcomes["pp-pretrained"][1]["calls"] == {}


def test_a_run_moves_between_layouts_and_samples_from_each(jobs):
    # The first leg stops with features still cached.
    first = [PP, SHARED, "encoder_offload_interval=3", "checkpoint.every=1", "checkpoint.keep=0"]
    runs.succeed_on_ranks(2, jobs.train("cached", *first, "train.steps=4"))
    later = shutil.ignore_patterns("step-00000[2-4]")
    shutil.copytree(jobs.root / "cached", jobs.root / "relay", ignore=later)
    runs.succeed_on_ranks(4, jobs.train("relay", TP, "train.steps=2"))
    third = runs.succeed_on_ranks(2, jobs.train("relay", "train.steps=4"))
    assert "Resuming from" in third[0]["said"]
    reference = jobs.alone("pretrained", 8)
    relay = mm.train(jobs.train("relay", "checkpoint.keep=0")[1:])
    runs.assert_same_curve(relay, reference)
    for step in (1, 2, 4, 6):  # saved under pp 2, tp 2 with shard 2, shard 2, and one process
        got, expected = (
            mm.load(run / f"checkpoints/step-{step:06d}").generate("a", steps=2)
            for run in (relay, reference)
        )
        np.testing.assert_allclose(got, expected, atol=1e-3)


@pytest.mark.parametrize("name", SAMPLINGS)
def test_sampling_gives_the_one_process_video(jobs, wan, name):
    guidance = 1 if name == "unguided" else None
    expected = mm.load(wan).generate(
        "a cat", frames=9, height=48, width=16, steps=3, guidance=guidance
    )
    np.testing.assert_allclose(np.load(f"{succeeded(jobs, name)}.npy"), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(("name", "cause"), [("strict", "3.mp4"), ("impossible", "parallel.tp=2")])
def test_a_mistake_ends_every_rank_with_its_cause(jobs, name, cause):
    assert all(rank["status"] == 2 and cause in rank["said"] for rank in jobs.outcomes[name])
