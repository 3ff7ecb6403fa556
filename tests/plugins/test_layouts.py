"""Plug-ins, copied out of the checkout and run against the installed package, on two ranks."""

import json
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import mm
from tests.support import pipelines, plugins, runs
from tests.support.subsets import in_ci

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("installed")]

LAYOUTS = {
    "shard": [],
    "pp": ["parallel.pp=2"],
    "vpp": ["parallel.pp=2", "parallel.vpp=2"],
    "tp": ["parallel.tp=2"],
    "cp": ["parallel.cp=2"],
    "replicate": ["parallel.replicate=2"],
}
PLUGINS = {
    "huber": (["recipe=huber:HuberRecipe", "options.delta=0.5"], "shard pp tp cp"),
    "parts": (
        [*plugins.SMALL_DIT, "conditioner.model_id=own:Hint", "diffusion.model_id=own:OneLevel"],
        "shard pp tp cp",
    ),
    "anchored": (["recipe=own:Anchored"], "vpp"),
    "pair": (["recipe=own:Pair"], "shard replicate tp cp"),
}
RUNS = [f"{name}/{layout}" for name, (_, own) in PLUGINS.items() for layout in own.split()]
IN_CI = ["huber/shard", "parts/pp", "parts/tp", "parts/cp", "anchored/vpp", "pair/replicate"]
# It names nothing in the checkout. It records each command's exit status and messages.
DRIVER = """
import contextlib, io, json, sys
import torch.distributed as dist
import mm.cli
assert mm.__file__.startswith(sys.argv[1]), mm.__file__
dist.init_process_group("gloo")
outcomes = {}
for name, command in json.load(open("commands.json")).items():
    with contextlib.redirect_stderr(io.StringIO()) as said:
        outcomes[name] = [mm.cli.main(command), said.getvalue()]
json.dump(outcomes, open(f"rank{dist.get_rank()}.json", "w"))
dist.barrier()
"""


@pytest.fixture(scope="module")
def jobs(wan, clips, held_out, site, request, tmp_path_factory):
    root = tmp_path_factory.mktemp("plugins")
    work = shutil.copytree(runs.ROOT / "examples/plugins", root / "work")
    shutil.copyfile(plugins.__file__, work / "own.py")
    base = [
        *(*pipelines.SMALL_JOB, f"from_pretrained={wan}", f"data.path={clips}", "data.workers=0"),
        *(
            "data.width=32",
            "ema.decay=0.5",
            "train.micro_batch_size=2",
            "train.global_batch_size=4",
        ),
        *(f"validation.path={held_out}", "validation.every=2", "validation.draws=1"),
        *("preview.every=4", "preview.batch=1", "preview.prompts=a cat", "preview.steps=2"),
    ]

    def settings(name):
        plugin, layout = name.split("/")
        own = [*PLUGINS[plugin][0], *LAYOUTS.get(layout, [])]
        return [*base, *own, f"train.output_dir={root}/{name}"]

    # One launch serves the cases that are to run. Each run stops half-way and resumes.
    items = (item for item in request.session.items if item.module is request.module)
    chosen = [item.callspec.params["name"] for item in items if hasattr(item, "callspec")]
    commands = {
        f"{n}-start": ["train", *settings(n), "train.steps=2", "preview=null"] for n in chosen
    }
    commands |= {name: ["train", *settings(name)] for name in (*chosen, "pair/pp")}
    (work / "commands.json").write_text(json.dumps(commands))
    (root / "driver.py").write_text(DRIVER)
    env = runs.importing_from(site)
    runs.finish(runs.torchrun(2, root / "driver.py", site), cwd=work, env=env, timeout=1400)
    outcomes = [json.loads((work / f"rank{rank}.json").read_text()) for rank in range(2)]
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(work)
        yield SimpleNamespace(root=root, work=work, env=env, settings=settings, outcomes=outcomes)
    for name in ("huber", "small_dit", "own"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("name", in_ci(RUNS, IN_CI))
def test_losses_averages_and_previews_match_one_process(jobs, name):
    assert [rank[name][0] for rank in jobs.outcomes] == [0, 0], jobs.outcomes[0][name]
    assert "Resuming from" in jobs.outcomes[0][name][1]
    run, reference = jobs.root / name, mm.train(jobs.settings(f"{name.split('/')[0]}/alone"))
    runs.assert_same_curve(run, reference)
    assert runs.val_losses(run) == pytest.approx(runs.val_losses(reference), 1e-4)
    averaged = f"ema.{'partner' if 'pair' in name else 'predictor'}.proj_out.weight"
    got, expected = (runs.stored(r, averaged) for r in (run, reference))
    torch.testing.assert_close(got, expected, atol=2e-5, rtol=0)
    sheets = sorted(reference.glob("previews/step-000004-*.png"))
    assert len(sheets) == 2
    for sheet in sheets:
        got, expected = (Image.open(r / "previews" / sheet.name) for r in (run, reference))
        np.testing.assert_allclose(np.array(got, int), np.array(expected, int), atol=3)


def test_a_pipeline_refuses_a_second_network_that_trains(jobs):
    for status, said in (rank["pair/pp"] for rank in jobs.outcomes):
        assert status == 2 and "partner network does not work with parallel.pp=2" in said


def test_a_call_from_a_loss_under_a_pipeline_is_an_error_and_no_deadlock(jobs):
    job = [*jobs.settings("anchored/pp"), "recipe=own:CallsInLoss", "preview=null"]
    said = runs.finish(runs.torchrun(2, "-m", "mm", "train", *job), 1, 300, jobs.work, jobs.env)
    assert "on a prediction, does not work with parallel.pp=2" in said
