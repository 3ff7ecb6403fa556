"""With chosen blocks, dropout and training adapters, two ranks have one process's gradients."""

import numpy as np
import pytest
from PIL import Image

import mm
from tests.support import gradients, models, pipelines, runs, turbo
from tests.support.subsets import in_ci

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("every-recipe")]

LAYOUTS = {"shard": [], **{name: [f"parallel.{name}=2"] for name in ("tp", "pp", "cp")}}
# What both jobs have, and what only the two ranks have.
KINDS = {
    "recomputed": ([], ["train.recompute=full"]),
    "compiled": ([], ["train.compile=true", "train.recompute=selective"]),
    "streamed": (["predictor.quantize=int8"], ["train.stream_blocks=4", "train.recompute=full"]),
    "packed": (["data.buckets=[[5,32,48],[5,32,32]]"], ["train.pack_tokens=64"]),
    "lokr": (["lora.type=lokr"], []),
    "dora": (["lora.type=dora"], []),
}
CASES = [("wan", "recomputed", layout) for layout in LAYOUTS]
CASES += [("wan", kind, "shard") for kind in ("streamed", "packed")]
CASES += [("wan", kind, "tp") for kind in ("compiled", "lokr", "dora")]
CASES += [("minimax_h3", "recomputed", "tp"), ("ltx2", "recomputed", "cp")]
CASES += [("vace", "recomputed", "pp")]


def options(folder, tmp_path):
    path = turbo.write(folder, tmp_path / "assistant.safetensors")
    return ["lora.rank=4", "lora.dropout=0.4", f"lora.training_adapters={path}", "data.workers=0"]


@pytest.mark.parametrize(
    ("name", "kind", "layout"), in_ci(CASES, ["wan-recomputed-tp", "wan-recomputed-pp"])
)
def test_the_gradients_are_one_processs(
    wan, saved, clips, conditioned, tmp_path, name, kind, layout
):
    folder = wan if name == "wan" else saved(name)
    job = [*pipelines.SMALL_JOB, f"from_pretrained={folder}", f"data.path={clips}"]
    job.append("lora.blocks=1-3")
    if name in models.every():
        job = [*models.every()[name].job(folder, conditioned), "lora.blocks=1"]
    both, split = KINDS[kind]
    job += [*options(folder, tmp_path), "train.global_batch_size=4", *both]
    gradients.record(tmp_path / "alone", *job)
    runs.succeed_on_ranks(2, ["gradients", tmp_path / "split", *job, *split, *LAYOUTS[layout]])
    gradients.assert_same(tmp_path / "split", tmp_path / "alone")


@pytest.mark.parametrize("layout", in_ci(["shard", "tp", "pp"], []))
def test_the_previews_and_the_steps_after_them_are_one_processs(wan, job, tmp_path, layout):
    job += [*options(wan, tmp_path), "train.steps=2", "train.lr=1e-2", "train.eps=1e-6"]
    job += ["preview.every=1", "preview.steps=2", "preview.prompts=a cat", "preview.batch=0"]
    job.append(f"sampling.loras={turbo.write(wan, tmp_path / 'turbo.safetensors', seed=1)}")
    runs.succeed_on_ranks(2, ["train", *job, *LAYOUTS[layout]])
    alone = mm.train(job, f"train.output_dir={tmp_path}/alone")
    runs.assert_same_curve(tmp_path / "run", alone)
    paths = (run / "previews/step-000002-prompts.png" for run in (tmp_path / "run", alone))
    np.testing.assert_allclose(*(np.array(Image.open(path), int) for path in paths), atol=2)
