"""Every family and task, whole and with LoRA, gives the results of one process on each layout."""

from functools import cache
from itertools import product
from types import SimpleNamespace

import pytest

import mm
from tests.support import families, gradients, pipelines, runs
from tests.support.subsets import in_ci, name_of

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
