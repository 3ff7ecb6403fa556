"""A whole model leaves as one file for ComfyUI, and a run on single files leaves as a pipeline."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import mm
from mm.cli import main
from tests.support import families
from tests.support import single_files as files

PROMPT, TRAINING = "a dog runs", ["train.steps=1", "train.lr=5e-3"]
slow = pytest.mark.slow


def export(run, folder, *flags):
    assert main(["export", str(run), "--output", str(folder), *flags]) == 0
    return folder


@pytest.mark.parametrize(
    ("name", "rename", "parts", "more"),
    [
        ("wan", files.wan, {"diffusion": "transformer"}, []),
        ("wan", files.wan, {"diffusion": "transformer"}, ["lora.rank=2"]),
        pytest.param(
            "a14b",
            files.wan,
            {"high_noise": "transformer", "low_noise": "transformer_2"},
            [],
            marks=slow,
        ),
        pytest.param("hunyuan", files.hunyuan, {"diffusion": "transformer"}, [], marks=slow),
        pytest.param("ltx", files.ltx, {"diffusion": "transformer"}, [], marks=slow),
    ],
    ids=["wan", "merged", "a14b", "hunyuan", "ltx"],
)
def test_the_file_has_the_trained_weights_under_the_authors_names(
    job, saved, tmp_path, name, rename, parts, more
):
    run = mm.train(job, families.Case(name, "t2v").settings(saved(name)), TRAINING, more)
    whole = export(run, tmp_path / "whole", "--merge")
    comfy = export(run, tmp_path / "comfy", "--merge", "--format", "comfyui")
    assert {path.name for path in comfy.glob("*.safetensors")} == {
        f"{stem}_model.safetensors" for stem in parts
    }
    for stem, part in parts.items():
        expected = {key: w.bfloat16() for key, w in rename(files.state(whole / part)).items()}
        torch.testing.assert_close(
            load_file(comfy / f"{stem}_model.safetensors"), expected, rtol=0, atol=0
        )


@pytest.mark.parametrize(
    "name", ["wan", *(pytest.param(n, marks=slow) for n in ("hunyuan", "ltx"))]
)
def test_a_lora_on_single_files_merges_into_a_pipeline_for_diffusers(job, saved, tmp_path, name):
    job += [*families.Case(name, "t2v").settings(saved(name)), *TRAINING, "lora.rank=2"]
    run = mm.train(job, files.parts(name, saved(name), tmp_path))
    merged = families.open_pipeline(export(run, tmp_path / "whole", "--merge"), "t2v")
    ours = families.our_frames(run, "t2v", tmp_path, PROMPT)
    np.testing.assert_allclose(families.their_frames(merged, PROMPT), ours, atol=2e-4)


def test_a_lora_on_a_quantised_file_previews_and_exports_as_one_on_its_values(job, wan, tmp_path):
    dense = files.wan(files.state(wan / "transformer"))
    stored, _, values = files.quantised(dense, "scaled")
    job += [*TRAINING, "lora.rank=2", "preview.every=1", "preview.steps=1"]
    exported = []
    for name, tensors in (("fp8", stored), ("values", values)):
        path = files.save(tmp_path / f"{name}.safetensors", tensors)
        own = [f"predictor.from_pretrained={path}", f"train.output_dir={tmp_path / name}"]
        run = mm.train(job, own, "train.eps=1e-3")
        assert list(run.glob("previews/**/*.*"))
        exported.append(files.state(export(run, tmp_path / f"{name}-lora", "--format", "comfyui")))
    torch.testing.assert_close(*exported, rtol=1e-2, atol=1e-6)
