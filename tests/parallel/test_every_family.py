"""Every family and task, whole and with LoRA, gives the run of one process on each layout."""

from itertools import product
from types import SimpleNamespace

import pytest

import mm
from tests.support import families, pipelines, runs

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


def name_of(run):
    return "-".join(map(str, run))


@pytest.fixture(scope="module")
def jobs(saved, clips, tmp_path_factory):
    root = tmp_path_factory.mktemp("families")

    def settings(case, kind, name):
        return [
            *pipelines.SMALL_JOB,
            *case.settings(saved(case.model)),
            *KINDS[kind],
            f"data.path={clips}",
            f"data.cache_dir={root}/store",
            "data.workers=0",
            f"train.steps={4 if 'a14b' in case.model else 3}",
            f"train.output_dir={root}/{name_of((case, kind, name))}",
        ]

    commands = {}
    for run in RUNS:
        # The store keeps the matrix quick. The reference encodes online, so it is tested too.
        source = (EXTRA | COMPILED).get(run[2]) or [*STORED, *LAYOUTS[run[2]]]
        commands.setdefault(f"encode-{run[0]}", ["encode", *settings(*run)])
        micro = f"train.micro_batch_size={1 if run[2].endswith(('shard', 'encoder-dp')) else 2}"
        commands[name_of(run)] = ["train", *settings(*run), *source, micro]
    return SimpleNamespace(
        root=root, settings=settings, outcomes=runs.launch_many(2, root / "launch", commands)
    )


@pytest.mark.parametrize("run", RUNS, ids=name_of)
def test_loss_and_gradient_norm_match_one_process(jobs, run):
    outcome = jobs.outcomes[name_of(run)]
    assert all(rank["status"] == 0 for rank in outcome), outcome
    reference = jobs.root / name_of((*run[:2], "alone"))
    if not reference.exists():
        mm.train(jobs.settings(*run[:2], "alone"))
    runs.assert_same_curve(jobs.root / name_of(run), reference)


def test_a_layout_that_ran_before_makes_no_new_process_groups(jobs):
    first, last = (name_of((families.CASES[i], "lora", "cp")) for i in (0, -1))
    assert 1 < jobs.outcomes[first][0]["groups"] == jobs.outcomes[last][0]["groups"]
