"""`mm plan`, at the published models' real sizes."""

import json
from functools import cache
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mm
from mm.cli import main
from mm.common.files import GIB
from mm.distributed.layout import Layout
from mm.parallel.layouts import valid_layouts
from mm.planning.cluster import Cluster
from mm.planning.encoders import EncoderMemory
from mm.planning.fit import fit
from mm.planning.plan import plan
from mm.planning.sampling import Limits, SamplingMemory, Video, as_arguments
from tests.support.subsets import exhaustive

pytestmark = [pytest.mark.usefixtures("shared_traces"), pytest.mark.xdist_group("plan")]

SMALL, LARGE, LORA = "wan2.1-t2v-1.3b", "wan2.1-t2v-14b", "lora.rank=32"
INT8 = "predictor.quantize=int8"
EIGHT = [LARGE, "train.global_batch_size=8"]


@pytest.fixture
def planned(capsys):
    def planned(*arguments, devices=1, gib=80):
        sizes = ["--devices", str(devices), "--memory-gb", str(gib)]
        assert main(["plan", *arguments, *sizes, "--json"]) == 0
        rows = json.loads(capsys.readouterr().out)
        return next(row for row in rows if row["shard"] == devices)  # the default layout

    return planned


@cache
def model_of(*settings):
    return plan(mm.load_config(settings), Cluster(1, 80)).job


@pytest.mark.parametrize(
    ("job", "devices", "gib", "billions", "each"),
    [
        ([SMALL, LORA], 1, 16, 1.42, 2),
        ([SMALL], 1, 40, 1.42, 12),
        exhaustive([LARGE, LORA], 1, 80, 14.3, 2),
        (EIGHT, 8, 80, 14.3, 12 / 8),
    ],
)
@pytest.mark.slow
def test_the_readmes_jobs_fit_with_defaults_alone(planned, job, devices, gib, billions, each):
    row = planned(*job, devices=devices, gib=gib)
    assert row["fits"] and 0.8 * gib < row["memory_gb"] <= 0.9 * gib
    assert "encode_once=true" in row["settings"] and row["breakdown"]["encoders"] == 0
    assert sum(row["breakdown"].values()) == pytest.approx(row["memory_gb"])
    resting = row["breakdown"]["weights"] + row["breakdown"]["optimizer"] * (LORA not in job)
    assert resting == pytest.approx(billions * 1e9 * each / GIB, rel=0.1)


@pytest.mark.slow
def test_blocks_before_the_first_that_trains_keep_nothing_and_run_once():
    """Beside a model that has only the three blocks which train."""

    def estimate(blocks):
        trained = ",".join(f"blocks.{index}.ffn.net.2" for index in range(blocks - 3, blocks))
        settings = [f"predictor.num_layers={blocks}", f"lora.target_modules={trained}"]
        settings += ["from_pretrained=null", "train.recompute=none", "encode_once=false"]
        return fit(model_of(SMALL, *settings), Layout(), Cluster(1, 80))

    deep, shallow = estimate(9), estimate(3)
    kept = (found.memory.phases["step"]["activations"] for found in (deep, shallow))
    assert next(kept) == pytest.approx(next(kept), rel=0.01)
    # Nine forward and three backward passes of a block, against three of each.
    assert deep.seconds / shallow.seconds == pytest.approx(2, rel=0.02)


@pytest.mark.parametrize(
    ("job", "gib", "host"),
    [
        ([LARGE, INT8], 16, 32),
        exhaustive([LARGE], 24, 40),
        exhaustive(["wan2.2-t2v-a14b", INT8], 16, 48),
    ],
)
@pytest.mark.slow
def test_a_14b_lora_fits_a_small_card(planned, job, gib, host):
    row = planned(*job, LORA, gib=gib)
    assert row["fits"] and 16 < row["host_gb"] <= host
    assert not any("quantize" in setting for setting in row["settings"])
    assert planned(*job, LORA, *row["settings"], gib=80) == row | {"settings": []}


@pytest.mark.slow
def test_a_streaming_job_recomputes_less_where_the_host_has_room():
    job = model_of(LARGE, LORA, INT8)
    small, large = (fit(job, Layout(), Cluster(1, 16, host_gb)) for host_gb in (32, 64))
    assert small.fits and large.fits and large.seconds < small.seconds
    assert (small.most_recompute, large.most_recompute) == ("full", "selective")


@pytest.mark.slow
def test_the_settings_of_a_row_are_overrides_that_give_that_row(planned):
    row = planned(SMALL, LORA, "data.crop=random", gib=16)
    again = planned(SMALL, LORA, "data.crop=random", *row["settings"], gib=80)
    assert again == row | {"settings": []}


@pytest.mark.parametrize(
    ("preset", "encoding", "decoding"), [(SMALL, 5.6, 7.6), ("cogvideox-2b", 12.5, 29.5)]
)
@pytest.mark.slow
def test_the_autoencoders_activations_are_those_traced_on_the_meta_device(
    preset, encoding, decoding
):
    config = mm.load_config(preset)
    memory, (shape,) = EncoderMemory(config.spec, torch.bfloat16), config.data.shapes
    found = memory.encoding(shape), memory.decoding(shape, tiled=False)
    assert found == pytest.approx((encoding * GIB, decoding * GIB), rel=0.02)
    assert memory.decoding(shape, tiled=True) < found[1] / 2


@pytest.mark.slow
@pytest.mark.exhaustive
def test_previews_and_validation_count_and_tiles_come_last(planned):
    watched = ["cogvideox-2b", LORA, "preview.prompts=a", "validation.path=elsewhere"]
    roomy, tight = planned(*watched, gib=40), planned(*watched, gib=24)
    assert set(roomy["phases"]) == {"store", "step", "validation", "preview", "decode"}
    assert roomy["host_gb"] > 10  # the text encoder, as it loads
    assert (
        roomy["phases"]["decode"] > 29.5 and "sampling.tiled_decoding=true" not in roomy["settings"]
    )
    assert tight["fits"] and "sampling.tiled_decoding=true" in tight["settings"]
    assert not planned(*watched, "ae.tiling=false", gib=24)["fits"]


@pytest.mark.parametrize(
    ("gib", "arguments"),
    [
        (40, []),
        (30, ["sampling.batch_guidance=false"]),
        (20, ["--offload"]),
    ],
)
@pytest.mark.slow
def test_a_video_gives_up_the_least_that_it_can(gib, arguments):
    """At 720p, with tiles asked for, the denoising passes are what needs most."""
    config = mm.load_config(SMALL, "ae.tiling=true")
    memory, video = SamplingMemory(config, torch.bfloat16, False), Video((161, 720, 1280), 2)
    settings = memory.fit(video, memory.stated(None), Limits(gib))
    assert as_arguments(settings._replace(tiled_decoding=False)) == arguments


@pytest.mark.slow
def test_a_host_without_room_for_a_copy_saves_in_pieces(planned):
    roomy, tight = (planned(*EIGHT, *host, devices=8) for host in ([], ["--host-gb", "128"]))
    assert roomy["host_gb"] == pytest.approx(14.3e9 * 12 / GIB, rel=0.02)
    assert tight["fits"] and tight["host_gb"] < 0.9 * 128
    assert set(tight["settings"]) - set(roomy["settings"]) == {"checkpoint.background=false"}


@pytest.mark.slow
def test_offloaded_activations_and_parked_encoders_count_on_the_host(planned):
    row = planned(SMALL, LORA, "encode_once=false", gib=24)
    parked = planned(SMALL, LORA, "encoder_offload_interval=4", gib=24)
    assert row["fits"] and parked["host_gb"] > 11 and "encode_once=true" not in parked["settings"]
    offloaded = planned(LARGE, LORA, gib=52)
    assert "train.offload_activations=true" in offloaded["settings"] and offloaded["host_gb"] > 12


@given(
    st.lists(st.floats(8, 150), min_size=2, max_size=4),
    st.sampled_from([(), ("train.recompute=selective",), ("train.offload_activations=false",)]),
)
@pytest.mark.slow
def test_more_memory_is_never_slower_and_the_users_keys_stay(budgets, own):
    job = model_of(SMALL, LORA, *own)
    found = [fit(job, Layout(), Cluster(1, gib)) for gib in sorted(budgets)]
    for gib, estimate in zip(sorted(budgets), found, strict=True):
        assert estimate.fits == (estimate.memory.peak <= 0.9 * gib * GIB)
        assert not {word.partition("=")[0] for word in own} & set(estimate.chosen)
        if "train.recompute=selective" in own:
            assert estimate.recompute == {"selective": 29, "none": 1}
    for less, more in pairwise(found):
        assert not less.fits or (more.fits and more.seconds <= less.seconds)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_plan_ranks_every_valid_layout_for_1024_devices(capsys):
    settings = [LARGE, "train.global_batch_size=256"]
    assert main(["plan", *settings, "--devices", "1024", "--memory-gb", "80", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)
    assert len(rows) == len(list(valid_layouts(mm.load_config(settings), 1024, (1, 2, 4))))
    fitting = [row for row in rows if row["fits"]]
    assert fitting == sorted(fitting, key=lambda row: row["step_seconds"]) == rows[: len(fitting)]
    assert fitting and all((row["memory_gb"] <= 72) == row["fits"] for row in rows)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_plan_says_when_nothing_fits(capsys):
    assert main(["plan", LARGE, "--devices", "1", "--memory-gb", "80"]) == 0
    said = capsys.readouterr().out
    assert "None fits" in said and f"\n  {LORA}\n" in said
    assert main(["plan", "demo", "--devices", "2048", "--memory-gb", "80"]) == 2
    assert main(["plan", "demo", "--devices", "1"]) == 2


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_card_that_the_text_encoder_fills_is_offered_only_a_smaller_clip(planned, capsys):
    job = [LARGE, LORA, "data.frames=33", "data.height=720", "data.width=1280"]
    assert main(["plan", *job, "--devices", "1", "--memory-gb", "12"]) == 0
    offered = capsys.readouterr().out.partition("would fit:\n")[2].splitlines()[0].split()
    assert offered == ["data.frames=13", "data.height=496", "data.width=896"]
    assert planned(*job, *offered, gib=12)["fits"]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_advice_leaves_out_tiled_decoding_where_it_is_on_already(saved, capsys):
    job = [f"from_pretrained={saved('hunyuan')}", "data.frames=33", "data.height=256"]
    assert main(["plan", *job, "data.width=256", "--devices", "1", "--memory-gb", "0.1"]) == 0
    offered = capsys.readouterr().out.partition("would fit:\n")[2]
    assert "data.frames=" in offered and "tiled_decoding" not in offered


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stills", "shrunk"), [(256, "1"), pytest.param(768, "01", marks=pytest.mark.exhaustive)]
)
def test_smaller_sizes_are_offered_for_the_datasets_that_need_them(
    wan, clips, planned, capsys, stills, shrunk
):
    job = [f"from_pretrained={wan}", f"data.path=[{clips}, {clips}]", "data.fps=8"]
    for index, (frames, side) in enumerate([(1, stills), (9, 512)]):
        sizes = {"frames": frames, "height": side, "width": side}
        job += [f"data.path.{index}.{name}={value}" for name, value in sizes.items()]
    gib = 0.05
    assert main(["plan", *job, "--devices", "1", "--memory-gb", str(gib)]) == 0
    lines = capsys.readouterr().out.partition("would fit:\n")[2].splitlines()
    (offered,) = [line.split() for line in lines if "data.path." in line]
    assert {word.split(".")[2] for word in offered if word.startswith("data.")} == set(shrunk)
    assert planned(*job, *offered, gib=gib)["fits"]


@pytest.mark.slow
def test_the_data_decides_the_sizes_and_whether_to_store(planned, job):
    job += ["train.device=cuda", "data.buckets=[[5,32,48],[81,480,832]]"]
    assert planned(*job)["memory_gb"] < 0.1 < planned(*job, "data.path=elsewhere")["memory_gb"]
    assert "encode_once=true" in planned(*job)["settings"]
    assert "encode_once=true" not in planned(*job, "train.steps=3")["settings"]


@pytest.mark.slow
def test_preserving_adds_passes_and_no_second_base(planned, capsys):
    """In forward passes, a LoRA's step is two. A held one has the base's and two more."""
    job = [SMALL, LORA, "data.frames=17", "train.global_batch_size=2", "train.recompute=none"]
    off, usual, always = (
        planned(*job, "preview=null", *own, gib=500)
        for own in (
            ["preserve.weight=0"],
            ["preserve.weight=1"],
            ["preserve.weight=1", "preserve.every=1"],
        )
    )
    times = [row["step_seconds"] / off["step_seconds"] for row in (usual, always)]
    assert times == pytest.approx([(2 + 3 / 4) / 2, (2 + 3) / 2])
    for part in ("weights", "activations", "optimizer"):
        assert always["breakdown"][part] == off["breakdown"][part]
    assert always["breakdown"]["features"] > off["breakdown"]["features"]
    assert main(["plan", *job, "preserve.weight=1", "--devices", "1", "--memory-gb", "500"]) == 0
    assert "1.25 pass(es) with gradients and 0.25 without" in capsys.readouterr().out


@pytest.mark.slow
def test_every_network_and_pass_of_a_recipe_counts(planned):
    """In bytes a weight: 4 if it trains, 8 more for its moments, and about 2 if it is frozen."""
    fixed = ["data.frames=17", "train.global_batch_size=1", "train.recompute=none", "preview=null"]
    plain, dmd2, dpo, lora, shared = (
        planned(SMALL, *own, *fixed, gib=500)
        for own in ([], ["dmd2"], ["dpo"], [LORA], ["dmd2", LORA])
    )
    parts = (row["breakdown"] for row in (plain, dmd2, dpo))
    each = [(own["weights"] + own["optimizer"]) * GIB / 1.42e9 for own in parts]
    assert each == pytest.approx([12, 26, 14], rel=0.01)
    assert shared["breakdown"]["weights"] < 1.1 * lora["breakdown"]["weights"]
    assert shared["breakdown"]["optimizer"] == pytest.approx(2 * lora["breakdown"]["optimizer"])
    assert dpo["breakdown"]["activations"] > 1.7 * plain["breakdown"]["activations"]
    # In forward passes: six updates, two trajectories and three judgements; two clips, twice.
    times = [3 * row["step_seconds"] / plain["step_seconds"] for row in (dmd2, dpo)]
    assert times == pytest.approx([6 * 3 + 2 * 4 + 3, 2 * (3 + 1)])


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["minimax-h3", exhaustive("ltx-2.3")])
def test_the_largest_models_train_in_full_on_64_cards_with_pp_and_cp(capsys, preset):
    # The billions of weights are those of the blocks, rounded down.
    # H3's first two blocks refine the text, and are together larger than one of the others.
    billions, blocks, short = {"minimax-h3": (32, 52, 1), "ltx-2.3": (18, 48, 0)}[preset]
    cluster = ["--devices", "64", "--memory-gb", "80", "--json"]
    assert main(["plan", preset, "train.global_batch_size=16", *cluster]) == 0
    fitting = [row for row in json.loads(capsys.readouterr().out) if row["fits"]]
    kinds = {(row["pp"] > 1, row["cp"] > 1) for row in fitting}
    assert kinds >= {(True, False), (False, True), (True, True)}
    for row in fitting:
        # The device that peaks may hold the smallest stage, with two moments and all in fp32.
        held = blocks // (row["pp"] * row["vpp"]) * row["vpp"] - short
        sharers = 64 / row["replicate"] / row["pp"]
        least = 12 * billions * 1e9 * held / blocks / sharers / GIB
        resting = row["breakdown"]["weights"] + row["breakdown"]["optimizer"]
        assert resting > least or row["phases"]["store"] == row["memory_gb"]
        assert row["memory_gb"] <= 72
