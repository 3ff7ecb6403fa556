"""Jobs with no memory settings, on a simulated card that counts its bytes and can run out."""

import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import mm
from mm.common.files import GIB, MIB
from tests.support import media, models, pipelines, runs
from tests.support.subsets import exhaustive, in_ci

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("simulated")]

FP32 = "train.precision=fp32"
# Deep enough that activations decide, under the autoencoder's peak or above it.
DEEP = [
    *("data.frames=9", "data.height=128", "data.width=128", "predictor.from_pretrained=null"),
    *("predictor.num_layers=12", "predictor.ffn_dim=192", "train.steps=2"),
    *("ae.model_id=pixels", "ae.spatial_factor=4", "text_encoder.max_length=16"),
    *("predictor.in_channels=3", "predictor.out_channels=3", "lora.rank=4"),
]
VACE = ["predictor.num_layers=6", "predictor.vace_in_channels=22", "train.steps=1"]
CARDS = {"none": 160, "mixed": 60, "lean": 24, "offloaded": 14}  # MiB
STORES = {
    "repeats": [],
    "seen-once": ["train.steps=3"],
    "random-crop": ["data.crop=random"],
    "declined": ["encode_once=false"],
    "own-flag": ["load_text_features=false"],
}
PREVIEW = ["data.frames=5", "data.height=384", "data.width=384", "train.steps=1"]
PREVIEW += ["train.global_batch_size=1", "preview.batch=1", "preview.steps=1"]
# The plan takes the longest caption and the most conditions, so these jobs have both.
STREAMS = {
    "hunyuan15_i2v": ["data.height=96", "data.width=96"],
    "ltx2": [
        *("data.height=96", "data.width=96", "conditions.first_and_last=1", "conditions.extend=0"),
        *("conditions.control=1", "conditions.mask=0", "conditions.reference=0"),
    ],
    "minimax_h3": ["data.height=160", "data.width=160", "conditions.first_frame=0"],
}
HEAVY = ["predictor.from_pretrained=null", "predictor.freq_dim=400000"]  # 73 MiB of weights
VIDEO = {"frames": 5, "height": 384, "width": 384, "steps": 2}


@pytest.fixture(scope="module")
def jobs(wan, saved, clips, tmp_path_factory):
    root, card = tmp_path_factory.mktemp("card"), runs.on_card
    base = [*pipelines.SMALL_JOB, f"from_pretrained={wan}", f"data.path={clips}", "data.workers=0"]

    def train(name, *settings):
        return ["train", *base, *settings, f"train.output_dir={root / name}"]

    def sample(name, mib, *more):
        size = (word for key, value in VIDEO.items() for word in (f"--{key}", value))
        words = ["sample", wan, "--prompt", "a", *size, FP32, *more]
        return card(
            *words, "--output", root / f"{name}.npy", reported=mib * MIB, capacity=mib * MIB
        )

    commands = {
        name: card(*train(name, *DEEP), reported=mib * MIB, capacity=mib * MIB)
        for name, mib in CARDS.items()
    }
    commands |= {
        name: card(*train(name, FP32, "train.steps=6", *own), reported=GIB)
        for name, own in STORES.items()
    }
    start, pairs = root / "start", media.write_pairs(root / "pairs.csv", clips)
    mm.train(train("start", *DEEP, "lora=null", "train.steps=1")[1:])
    deep = [*DEEP[:3], f"from_pretrained={start}", "train.steps=1"]
    media.write_stills(shutil.copytree(clips, root / "mixed-shapes"), 2)
    packed = [
        f"data.path={root}/mixed-shapes",
        "train.global_batch_size=8",
        "train.pack_tokens=4864",
    ]
    recipes = {
        "packed": [*deep, *packed, "train.optimizer=muon"],
        "routed": [*deep, "train.token_routing=0.5", "train.micro_batch_size=2"],
        "dpo": [
            *deep,
            *pipelines.DPO,
            "train.global_batch_size=1",
            f"data.path={pairs}",
            "lora.rank=4",
        ],
        "dmd2": [*deep, *pipelines.DMD2, "distill.critic_steps=1", "distill.guidance=1"],
    }
    commands |= {
        name: card(*train(name, *own), reported=60 * MIB, capacity=60 * MIB)
        for name, own in recipes.items()
    }
    commands |= {
        "vace": card(
            *train("vace", *DEEP, f"from_pretrained={saved('vace')}", *VACE),
            reported=40 * MIB,
            capacity=40 * MIB,
        ),
        "resumed": card(*train("repeats", FP32, "train.steps=7"), reported=GIB),
        "overstated": card(*train("overstated", *DEEP), reported=90 * MIB, capacity=60 * MIB),
        "hopeless": card(*train("hopeless", *DEEP), reported=24 * MIB, capacity=6 * MIB),
        "insisted": card(
            *train("insisted", *DEEP, "train.recompute=none", "train.offload_activations=false"),
            "train.feed_forward_chunks=1",
            reported=GIB,
            capacity=60 * MIB,
        ),
        "preview": card(*train("preview", FP32, *PREVIEW), reported=80 * MIB, capacity=80 * MIB),
        "whole": sample("whole", 200),
        "tiled": sample("tiled", 80),
        "parts": sample("parts", 130, *HEAVY),
    }
    outcomes = runs.Outcomes(runs.on_simulated, commands, {"resumed": ["repeats"]})
    return SimpleNamespace(root=root, train=train, outcomes=outcomes)


def succeeded(jobs, name):
    assert jobs.outcomes[name]["status"] == 0, jobs.outcomes[name]["said"]
    return SimpleNamespace(**jobs.outcomes[name])


def estimates(outcome):
    return [GIB * float(gib) for gib in re.findall(r"Memory: about ([\d.]+)", outcome.said)]


@pytest.mark.parametrize("name", in_ci(CARDS, ["none"]))
def test_a_job_fits_its_card_as_estimated_and_keeps_its_curve(jobs, name):
    outcome = succeeded(jobs, name)
    assert estimates(outcome) == [pytest.approx(outcome.peak, rel=0.15)]
    assert ("train.recompute=none" in outcome.said) == (name == "none")
    assert ("train.offload_activations=true" in outcome.said) == (name == "offloaded")
    succeeded(jobs, "none")
    runs.assert_same_curve(jobs.root / name, jobs.root / "none", 0)


@pytest.mark.parametrize("name", in_ci(["vace", "dpo", "dmd2", "packed", "routed"], ["vace"]))
def test_interleaved_blocks_and_other_recipes_fit_as_estimated(jobs, name):
    outcome = succeeded(jobs, name)
    assert estimates(outcome) == [pytest.approx(outcome.peak, rel=0.15)]
    assert "train.recompute=none" not in outcome.said


@pytest.mark.parametrize("recompute", in_ci(["none", "full"], ["none"]))
@pytest.mark.parametrize("name", in_ci(STREAMS, ["ltx2"]))
def test_a_model_with_more_streams_fits_as_estimated(name, recompute, saved, conditioned, tmp_path):
    job = [*models.every()[name].job(saved(name), conditioned), *models.DEEPER]
    job += [*STREAMS[name], "predictor.num_layers=12", "text_encoder.max_length=8"]
    job += [f"train.recompute={recompute}", "encode_once=true", f"train.output_dir={tmp_path}"]
    outcome = SimpleNamespace(**runs.on_simulated(runs.on_card("train", *job, reported=GIB)))
    assert outcome.status == 0, outcome.said
    assert estimates(outcome) == [pytest.approx(outcome.peak, rel=0.15)]


def test_a_first_step_that_runs_out_starts_again_with_less(jobs):
    outcome = succeeded(jobs, "overstated")
    tried = estimates(outcome)
    assert len(tried) == 1 + outcome.said.count("Starting it again") > 1
    assert tried == sorted(set(tried), reverse=True) and tried[-1] > 45 * MIB
    succeeded(jobs, "none")
    runs.assert_same_curve(jobs.root / "overstated", jobs.root / "none", 0)


@pytest.mark.parametrize("name", ["hopeless", "insisted"])
def test_with_nothing_left_to_choose_the_job_says_so(jobs, name):
    outcome = jobs.outcomes[name]
    assert outcome["status"] == 2 and "no leaner settings" in outcome["said"]
    assert ("train.offload_activations=true" in outcome["said"]) == (name == "hopeless")


@pytest.mark.parametrize(
    ("name", "encoded", "stored"),
    [
        ("repeats", 6, ["text", "video"]),
        ("seen-once", 6, []),
        ("random-crop", 12, ["text"]),
        exhaustive("declined", 12, []),
        exhaustive("own-flag", 6, ["video"]),
    ],
)
def test_what_repeats_is_encoded_once_and_the_curve_stays(jobs, name, encoded, stored):
    outcome, store = succeeded(jobs, name), jobs.root / name / "features"
    assert outcome.calls["encode_clip"] == encoded
    assert sorted(path.name for path in store.glob("*") if path.is_dir()) == stored
    if stored:
        (most,) = re.findall(rf"into {re.escape(str(store))} \(up to ([\d.e-]+) GiB", outcome.said)
        assert (
            sum(path.stat().st_size for path in store.rglob("*.safetensors"))
            < 1.5 * float(most) * GIB
        )
    steps = f"train.steps={len(runs.metrics(jobs.root / name))}"
    runs.assert_same_curve(
        jobs.root / name, mm.train(jobs.train(f"host-{name}", *STORES[name], steps)[1:])
    )


def test_a_resumed_run_encodes_nothing_again(jobs):
    assert succeeded(jobs, "resumed").calls == {}


def test_a_video_is_decoded_in_tiles_only_as_an_announced_last_resort(jobs, wan):
    for name, own in (("whole", []), ("tiled", ["ae.tiling=true"])):
        outcome = succeeded(jobs, name)
        assert ("warning: Videos are decoded in tiles" in outcome.said) == (name == "tiled")
        assert outcome.peak < 1.05 * estimates(outcome)[0]
        expected = mm.load(wan, "train.device=cpu", *own).generate("a", **VIDEO)
        np.testing.assert_allclose(np.load(jobs.root / f"{name}.npy"), expected, atol=2e-4, rtol=0)


def test_parts_that_do_not_fit_together_take_turns(jobs, wan):
    outcome = succeeded(jobs, "parts")
    assert "with --offload.\n" in outcome.said and "tiles" not in outcome.said
    expected = mm.load(wan, "train.device=cpu", *HEAVY).generate("a", **VIDEO)
    np.testing.assert_allclose(np.load(jobs.root / "parts.npy"), expected, atol=2e-4, rtol=0)


@pytest.mark.exhaustive
def test_tiled_previews_leave_the_training_latents_whole(jobs):
    assert "warning: Previews are decoded in tiles" in succeeded(jobs, "preview").said
    reference = mm.train(jobs.train("host-preview", *PREVIEW)[1:])
    runs.assert_same_curve(jobs.root / "preview", reference, 1e-6)
    got, expected = (
        np.array(Image.open(run / "previews/step-000001-batch.png"), int)
        for run in (jobs.root / "preview", reference)
    )
    assert 0 < np.abs(got - expected).mean() < 10
