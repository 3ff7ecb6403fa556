"""Every recipe, with validation, EMA and previews, gives the run of one process."""

import json
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import mm
from mm.cli import main
from tests.support import media, pipelines, recipes, runs
from tests.support.subsets import in_ci

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("every-recipe")]

PP, MEGATRON, REPLICATE = "parallel.pp=2", "parallel.mode=megatron", "parallel.replicate=2"
LAYOUTS = {
    "sora": {
        "shard": [],
        "pp": [PP, "sampling.batch_guidance=false"],
        "pp-vpp": [PP, "parallel.vpp=2", "enable_encoder_dp=true", "encoder_offload_interval=2"],
        "tp": ["parallel.tp=2"],
        "cp": ["parallel.cp=2"],
        "replicate": [REPLICATE],
    },
    "distill": {"shard": [], "pp": [PP], "cp": ["parallel.cp=2"]},
    "dmd2": {"shard": []},
    "dmd2-lora": {"shard": ["train.recompute=full"], "pp": [PP], "tp": ["parallel.tp=2"]},
    "dpo": {"shard": [], "pp": [PP, "enable_encoder_dp=true"]},
    "dpo-lora": {"shard": []},
    "vae": {"fsdp2": [], "megatron": [MEGATRON]},
    "own": {"shard": [], "replicate": [REPLICATE], "megatron": [MEGATRON]},
    "sd": {"shard": [], "megatron": [MEGATRON, REPLICATE]},
    "sd-lora": {"shard": []},
}
RUNS = [f"{recipe}/{layout}" for recipe, layouts in LAYOUTS.items() for layout in layouts]
# Every recipe and every layout occurs among these.
IN_CI = ["sora/shard", "sora/pp-vpp", "distill/cp", "dmd2/shard", "dmd2-lora/pp", "dpo/pp"]
IN_CI += ["dpo-lora/shard", "sora/tp", "vae/fsdp2", "vae/megatron", "sd/megatron"]
IN_CI += ["own/shard", "own/replicate", "own/megatron"]
AVERAGED = {
    **dict.fromkeys(["dmd2-lora", "dpo-lora"], "predictor.blocks.1.ffn.net.2.lora_B.weight"),
    "vae": "vae.decoder.conv_out.weight",
    "own": "module.layers.0.weight",
    "sd": "predictor.conv_in.weight",
    "sd-lora": "predictor.mid_block.attentions.0.transformer_blocks.0.attn1.to_q.lora_B.weight",
}


@pytest.fixture(scope="module")
def jobs(wan, saved, clips, held_out, features, tmp_path_factory):
    root = tmp_path_factory.mktemp("recipes")
    watched = [
        *pipelines.SMALL_JOB,
        *(f"data.path={clips}", "data.workers=0", "data.width=32", "ema.decay=0.5"),
        *(f"validation.path={held_out}", "validation.every=2", "validation.draws=1"),
        *("preview.every=4", "preview.batch=1"),
    ]
    prompts = ['preview.prompts=["a", "a cat", "a dog"]', "preview.steps=2", "preview.ema=true"]
    sd = [*watched, *prompts, f"from_pretrained={saved('sd')}", "data.frames=1"]
    dmd2 = [*watched, *pipelines.DMD2, f"distill.teacher={saved('wan')}"]
    pairs = media.write_pairs(root / "pairs.csv", clips)
    dpo = [*watched, *pipelines.DPO, f"from_pretrained={wan}", "preview.steps=1"]
    dpo += [f"data.path={pairs}", f"validation.path={pairs}", "validation.max_clips=3"]
    dpo += ["data.on_overlap=keep"]
    bases = {
        "dmd2": dmd2,
        "dmd2-lora": [*dmd2, "lora.rank=2"],
        "dpo": dpo,
        "dpo-lora": [*dpo, "lora.rank=2", "encode_once=true"],
        "sora": [*watched, *prompts, f"from_pretrained={wan}"],
        "distill": [
            *(*watched, "recipe=distill", f"distill.teacher={saved('wan')}"),
            *("distill.steps=2", "distill.teacher_steps=4"),
        ],
        "vae": [*watched, *pipelines.VAE_JOB, *pipelines.TINY_VAE],
        "own": recipes.job(root),
        "sd": sd,
        "sd-lora": [*sd, "lora.rank=2"],
    }

    def settings(name):
        recipe, layout = name.split("/")
        return [*bases[recipe], *LAYOUTS[recipe].get(layout, []), f"train.output_dir={root}/{name}"]

    # Each run stops half-way and resumes.
    commands = {
        f"{name}-start": ["train", *settings(name), "train.steps=2", "preview=null"]
        for name in RUNS
    }
    commands |= {name: ["train", *settings(name)] for name in RUNS}
    for precision in ("fp16", "bf16"):
        commands[precision] = [
            "train",
            *settings(f"sd/{precision}"),
            f"train.precision={precision}",
        ]
    commands["predict"] = ["predict", root / "own/shard", root / "held.pt", root / "predicted"]
    evaluate = ["eval", wan, root / "sora/shard", "--data", held_out, "--features", features]
    evaluate = [*map(str, evaluate), "--steps", "2", "--samples", "3", "--output"]
    commands["eval"] = [*evaluate, root / "eval"]
    needs = {name: [f"{name}-start"] for name in RUNS}
    needs |= {"predict": ["own/shard"], "eval": ["sora/shard"]}
    outcomes = runs.Outcomes(partial(runs.on_ranks, 2), commands, needs)
    alone = cache(lambda recipe: mm.train(settings(f"{recipe}/alone")))
    return SimpleNamespace(root=root, alone=alone, outcomes=outcomes, evaluate=evaluate)


def finished(jobs, name):
    assert all(rank["status"] == 0 for rank in jobs.outcomes[name]), jobs.outcomes[name]
    return jobs.root / name


@pytest.mark.parametrize("name", in_ci(RUNS, IN_CI))
def test_losses_averages_and_previews_match_one_process(jobs, name):
    recipe = name.split("/")[0]
    run, reference = finished(jobs, name), jobs.alone(recipe)
    assert "Resuming from" in jobs.outcomes[name][0]["said"]
    runs.assert_same_curve(run, reference)
    assert runs.val_losses(run) == pytest.approx(runs.val_losses(reference), 1e-4)
    for name in ("critic_loss", "margin", "chosen_loss"):
        got, expected = ([line.get(name, 0) for line in runs.metrics(r)] for r in (run, reference))
        assert got == pytest.approx(expected, rel=1e-4, abs=1e-5)
    averaged = "ema." + AVERAGED.get(recipe, "predictor.blocks.1.ffn.net.2.weight")
    torch.testing.assert_close(
        *(runs.stored(r, averaged) for r in (run, reference)), atol=2e-5, rtol=0
    )
    sheets = sorted(reference.glob("previews/step-000004-*.png"))
    assert sheets or recipe == "own"
    for sheet in sheets:
        got, expected = (
            np.array(Image.open(r / "previews" / sheet.name), int) for r in (run, reference)
        )
        np.testing.assert_allclose(got, expected, atol=3)


@pytest.mark.parametrize("precision", in_ci(["fp16", "bf16"], ["fp16"]))
def test_stable_diffusion_shards_in_half_precision(jobs, precision):
    finished(jobs, precision)
    lines = (runs.metrics(r) for r in (jobs.root / "sd" / precision, jobs.alone("sd")))
    got, expected = ([line["loss"] for line in run] for run in lines)
    assert got == pytest.approx(expected, 0.05)


@pytest.mark.parametrize("rank", [0, 1])
def test_every_rank_gets_all_predictions_in_order(jobs, rank):
    finished(jobs, "predict")
    got = torch.load(jobs.root / f"predicted{rank}.pt")
    expected = mm.predict(jobs.root / "own/shard", jobs.root / "held.pt")
    assert got["name"] == expected["name"]
    torch.testing.assert_close(got["y"], expected["y"])


def test_an_evaluation_on_two_ranks_is_that_of_one(jobs, tmp_path):
    folders = (finished(jobs, "eval"), tmp_path)
    assert main([*jobs.evaluate, str(tmp_path)]) == 0
    got, expected = (json.loads((folder / "report.json").read_text()) for folder in folders)
    assert got["prompts"] == expected["prompts"]
    for ours, theirs in zip(got["models"], expected["models"], strict=True):
        for name in theirs["intervals"]:
            assert ours[name] == pytest.approx(theirs[name], rel=1e-4), name
