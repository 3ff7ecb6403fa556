"""The jobs behind tests/released/<commit>, and the program that writes such a folder.

    python -m tests.support.released tests/released/COMMIT

Run it once, from the released commit, and never change what it wrote. It works in a scratch
folder, so the stored paths lead nowhere, as after a move to another machine.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

import mm
from mm.cli import main
from tests.support import families, media, pipelines, recipes, runs

STORED = ["load_video_features=true", "load_text_features=true"]
VIDEO = {"frames": 5, "height": 16, "width": 16, "steps": 2, "seed": 1}
RUNS = {"ema": ["ema.decay=0.5"], "lora": ["lora.rank=2", "lora.alpha=8"]}


def wan_job(root, *settings):
    wan = families.CASES[0].settings(root / "models/wan")
    return [*pipelines.SMALL_JOB, f"data.path={root}/clips", *wan, *settings]


def jobs(root, scratch):
    """Every family, task and recipe, by name."""
    small = [*pipelines.SMALL_JOB, f"data.path={root}/clips"]
    models = {str(c): [*small, *c.settings(root / "models" / c.model)] for c in families.CASES}
    models["sd"] = [*small, f"from_pretrained={root}/models/sd", "data.frames=1"]
    adapted = ("wan-t2v", "cogvideox-5b-t2v", "hunyuan-t2v", "ltx-t2v", "sd")
    return {
        **models,
        **{f"{name}-lora": [*models[name], *RUNS["lora"]] for name in adapted},
        "scratch": wan_job(root, "predictor.from_pretrained=null"),
        "distill": wan_job(root, "recipe=distill", "distill.steps=2", "distill.teacher_steps=4"),
        "vae": [*small, *pipelines.VAE_JOB, *pipelines.TINY_VAE],
        "own": recipes.job(scratch),
    }


def write(root, scratch):
    for name in (*{case.model for case in families.CASES}, "sd"):
        families.save(name, root / "models" / name)
    media.write_dataset(root / "clips", count=3)
    every = jobs(root, scratch) | {name: wan_job(root, *own) for name, own in RUNS.items()}
    curves = {
        name: runs.curve(mm.train(job, f"train.output_dir={scratch / name}")).tolist()
        for name, job in every.items()
    }
    lines = (f" {json.dumps(name)}: {json.dumps(curve)}" for name, curve in curves.items())
    (root / "curves.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    for name, own in RUNS.items():  # stopped half-way
        run = mm.train(wan_job(root, *own, "train.steps=2", f"train.output_dir={root / name}"))
        np.save(root / f"{name}.npy", mm.load(run, ema=name == "ema").generate("a cat", **VIDEO))
    assert main(["encode", *wan_job(root, f"data.cache_dir={root}/store")]) == 0
    for form in ("diffusers", "comfyui"):
        assert main(["export", f"{root}/lora", "--format", form, "--output", f"{root}/{form}"]) == 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as written, tempfile.TemporaryDirectory() as spare:
        write(Path(written), Path(spare))
        shutil.copytree(written, sys.argv[1], ignore=shutil.ignore_patterns(".lock"))
