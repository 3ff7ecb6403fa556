"""Every family and task, whole and with LoRA, gives the results of one process on each layout.

The table of capabilities says which cases must match, and which must be refused.
"""

from functools import cache
from itertools import product
from types import SimpleNamespace

import pytest

import mm
from mm.families.capabilities import refusal
from tests.support import families, gradients, models, pipelines, runs
from tests.support.subsets import in_ci, in_turns, name_of

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("every-family")]

LAYOUTS = {"shard": [], **{name: [f"parallel.{name}=2"] for name in ("pp", "tp", "cp")}}
KINDS = {"full": [], "lora": ["lora.rank=4", "lora.alpha=16"]}
STORED = ["load_video_features=true", "load_text_features=true"]
# Image-to-video's extra features must survive the exchange and the handoff, and the store.
EXTRA = {"encoder-dp": ["parallel.pp=2", "enable_encoder_dp=true"]}
# What an accelerator does by default.
TUNED = [*STORED, "train.compile=true", "train.recompute=selective"]
COMPILED = {f"compiled-{name}": [*TUNED, *LAYOUTS[name]] for name in ("tp", "cp")}
COMPILED |= {
    f"compiled-full-{name}": [*TUNED, "train.recompute=full", *LAYOUTS[name]] for name in LAYOUTS
}
RUNS = [
    *product(families.CASES[:1], ["full"], COMPILED),
    *product(families.CASES, KINDS, LAYOUTS),
    *product([case for case in families.CASES if case.task == "i2v"], ["full"], EXTRA),
]
# Every pair of a family, a kind and a layout occurs among these.
PAIRS = [
    (case, list(KINDS)[(row + column) % 2], layout)
    for row, case in enumerate(families.CASES)
    for column, layout in enumerate(LAYOUTS)
]
GRADIENTS_IN_CI = [name_of(run) for run in RUNS if run in PAIRS or run[2] in EXTRA]
GRADIENTS_IN_CI += ["wan-t2v-full-compiled-full-cp"]
JOBS_IN_CI = ["a14b-i2v-lora-shard", "hunyuan-t2v-full-pp", "cogvideox-5b-t2v-lora-tp"]
JOBS_IN_CI += ["ltx-i2v-full-cp"]


@pytest.fixture(scope="module")
def jobs(saved, clips, tmp_path_factory):
    root = tmp_path_factory.mktemp("families")

    def settings(case, kind):
        return [
            *pipelines.SMALL_JOB,
            *case.settings(saved(case.model)),
            *KINDS[kind],
            f"data.path={clips}",
            f"data.cache_dir={root}/store",
            "data.workers=0",
            f"train.steps={4 if 'a14b' in case.model else 3}",
        ]

    @cache
    def encode(case):
        output = f"train.output_dir={root}/encode-{case}"
        runs.succeed_on_ranks(2, ["encode", *settings(case, "full"), output])

    def split(case, kind, layout):
        # The store keeps the matrix quick. The reference encodes online, so it is tested too.
        encode(case)
        source = (EXTRA | COMPILED).get(layout) or [*STORED, *LAYOUTS[layout]]
        micro = f"train.micro_batch_size={1 if layout.endswith(('shard', 'encoder-dp')) else 2}"
        return [*settings(case, kind), *source, micro]

    @cache
    def gradients_alone(case, kind):
        gradients.record(folder := root / f"gradients-{case}-{kind}", *settings(case, kind))
        return folder

    @cache
    def run_alone(case, kind):
        return mm.train(settings(case, kind), f"train.output_dir={root}/run-{case}-{kind}")

    return SimpleNamespace(split=split, gradients_alone=gradients_alone, run_alone=run_alone)


@pytest.mark.parametrize(("case", "kind", "layout"), in_ci(RUNS, GRADIENTS_IN_CI))
def test_every_gradient_matches_one_process(jobs, tmp_path, case, kind, layout):
    runs.succeed_on_ranks(2, ["gradients", tmp_path, *jobs.split(case, kind, layout)])
    gradients.assert_same(tmp_path, jobs.gradients_alone(case, kind))


@pytest.mark.parametrize(("case", "kind", "layout"), in_ci(RUNS, JOBS_IN_CI))
def test_loss_and_gradient_norm_match_one_process(jobs, tmp_path, case, kind, layout):
    settings = jobs.split(case, kind, layout)
    runs.succeed_on_ranks(2, ["train", *settings, f"train.output_dir={tmp_path}"])
    runs.assert_same_curve(tmp_path, jobs.run_alone(case, kind))


def test_a_layout_that_ran_before_makes_no_new_process_groups(jobs, tmp_path):
    groups = []
    for case in (families.CASES[0], families.CASES[-1]):
        words = ["train", *jobs.split(case, "lora", "cp"), "train.steps=1"]
        outcome = runs.succeed_on_ranks(2, [*words, f"train.output_dir={tmp_path}/{case}"])
        groups.append(outcome[0]["groups"])
    assert 1 < groups[0] == groups[1]


MODELS = models.every()
# Each capability that must leave the result alone: its settings, and those of both runs.
SAME_RESULT = {
    "pp": (LAYOUTS["pp"], ()),
    "tp": (LAYOUTS["tp"], ()),
    "cp": (LAYOUTS["cp"], ()),
    "vpp": ([*LAYOUTS["pp"], "parallel.vpp=2"], models.DEEPER),
    "encoder_dp": ([*EXTRA["encoder-dp"], "encode_once=false"], ()),
    "feed_forward_chunks": (["train.feed_forward_chunks=2"], ()),
    "packing": (["train.pack_tokens=400"], ()),
}
CONDITIONED_IN_CI = [
    name_of((name, list(KINDS)[(row + column) % 2], capability))
    for row, name in enumerate(models.OVER_DIFFUSERS)
    for column, capability in enumerate(("pp", "tp", "cp"))
]
CONDITIONED_IN_CI += ["hunyuan-i2v-full-cp", "wan-last-frame-lora-pp", "cogvideox-1.5-i2v-full-tp"]


@pytest.fixture(scope="module")
def conditioned_jobs(saved, conditioned, tmp_path_factory):
    root = tmp_path_factory.mktemp("conditioned")

    def settings(name, kind, shared=()):
        job = MODELS[name].job(saved(name), conditioned)
        store = [f"data.cache_dir={root}/store-{name}", "encode_once=true"]
        return [*job, *KINDS[kind], *store, "train.global_batch_size=4", *shared]

    @cache
    def alone(name, kind, shared=()):
        folder = root / f"{name}-{kind}-{len(shared)}"
        gradients.record(folder, *settings(name, kind, shared))
        return folder

    return SimpleNamespace(settings=settings, alone=alone)


@pytest.mark.parametrize(
    ("name", "kind", "capability"), in_ci(product(MODELS, KINDS, SAME_RESULT), CONDITIONED_IN_CI)
)
def test_with_conditions_and_sound_a_capability_changes_no_gradient(
    conditioned_jobs, tmp_path, name, kind, capability
):
    overrides, shared = SAME_RESULT[capability]
    settings = conditioned_jobs.settings(name, kind, shared)
    if refusal(mm.load_config(settings).predictor, capability):
        with pytest.raises(mm.UserError, match=f"{overrides[-1]} does not work with predictor"):
            mm.train(settings, overrides, f"train.output_dir={tmp_path}")
        return
    reference = conditioned_jobs.alone(name, kind, shared)
    runs.succeed_on_ranks(2, ["gradients", tmp_path, *settings, *overrides])
    gradients.assert_same(tmp_path, reference)


@pytest.mark.parametrize(("name", "kind"), in_ci(product(MODELS, KINDS), in_turns(MODELS, KINDS)))
def test_with_conditions_and_sound_sharding_changes_no_gradient(
    conditioned_jobs, tmp_path, name, kind
):
    reference = conditioned_jobs.alone(name, kind)
    runs.succeed_on_ranks(2, ["gradients", tmp_path, *conditioned_jobs.settings(name, kind)])
    gradients.assert_same(tmp_path, reference)
