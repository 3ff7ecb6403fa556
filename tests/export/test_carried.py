"""An export carries what it needs, holds no local path, and leaves nothing behind."""

import json
import shutil
import signal

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import mm
from mm.cli import main
from mm.common.outputs import filling
from mm.export import run as exporting
from tests.support import families, models
from tests.support.subsets import in_ci

COMFYUI = ["--format", "comfyui"]


def export(run, folder, *flags):
    return main(["export", str(run), "--output", str(folder), *flags])


def test_a_students_export_samples_in_its_own_steps(job, wan, tmp_path):
    student = ["recipe=distill", "distill.steps=3", "distill.teacher_steps=3", "train.steps=1"]
    run = mm.train(job, student, "text_encoder.max_length=7")
    assert export(run, tmp_path / "whole") == export(run, tmp_path / "file", *COMFYUI) == 0
    size = {"height": 16, "width": 16}
    pipeline = families.open_pipeline(tmp_path / "whole", "t2v")
    expected = pipeline(
        **size,
        prompt="a dog runs",
        num_frames=1,
        num_inference_steps=3,
        guidance_scale=1,
        max_sequence_length=7,
        generator=torch.Generator().manual_seed(0),
    ).frames[0]
    got = mm.load(tmp_path / "whole").generate("a dog runs", frames=1, seed=0, **size)
    np.testing.assert_allclose(got, expected, atol=2e-4)

    def defaults(*settings):
        spec = mm.load_config(f"from_pretrained={wan}", settings).spec
        return *spec.sampling_defaults(), spec.diffusion.sampler

    for weights in (tmp_path / "whole", tmp_path / "file/diffusion_model.safetensors", run):
        source = f"predictor.from_pretrained={weights}"
        assert defaults(source) == (3, 1, "euler")
        assert defaults(source, "diffusion.sample_steps=8") == (8, 1, "euler")


@pytest.mark.parametrize("entry", [[], {"diffusion": 1}, {"diffusion": {"sample_steps": -1}}])
def test_damaged_settings_are_refused(wan, tmp_path, entry):
    path = shutil.copytree(wan, tmp_path / "model") / "transformer/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"_mm_settings": entry}))
    with pytest.raises(mm.UserError, match="damaged|sample_steps"):
        mm.load_config(f"from_pretrained={tmp_path}/model")


def test_comfyui_gets_no_sparse_weights(job, tmp_path, capsys):
    run = mm.train(job, "predictor.sparsity=0.5", "lora.rank=2", "train.steps=1")
    for flags in (COMFYUI, [*COMFYUI, "--merge"]):
        assert export(run, tmp_path / "out", *flags) == 2
        assert "predictor.sparsity=0" in capsys.readouterr().err and not (tmp_path / "out").exists()
    assert export(run, tmp_path / "out", *COMFYUI, "predictor.sparsity=0") == 0


def test_a_merge_that_bf16_would_undo_is_refused(job, wan, tmp_path, capsys):
    model = shutil.copytree(wan, tmp_path / "model")
    for path in model.glob("transformer/*.safetensors"):
        save_file({name: weight.bfloat16() for name, weight in load_file(path).items()}, path)
    run = mm.train(job, f"from_pretrained={model}", "lora.rank=2", "train.steps=1", "train.lr=1e-6")
    assert export(run, tmp_path / "out", *COMFYUI, "--merge") == 2
    assert "Leave out --merge" in capsys.readouterr().err

    job += [
        f"from_pretrained={run}",
        "lora.rank=2",
        "train.steps=1",
        f"train.output_dir={tmp_path}/b",
    ]
    with pytest.raises(mm.UserError, match="would round away.*lora.from_pretrained="):
        mm.train(job, "train.precision=bf16")
    mm.train(job, "train.precision=fp32")


def test_wan_with_an_image_vae_is_refused(job, tmp_path, capsys):
    from diffusers import AutoencoderKL

    levels = {"block_out_channels": [4] * 4, "norm_num_groups": 2, "latent_channels": 4}
    levels["down_block_types"] = ["DownEncoderBlock2D"] * 4
    levels["up_block_types"] = ["UpDecoderBlock2D"] * 4
    AutoencoderKL(**levels).save_pretrained(tmp_path / "vae")
    fresh = {"from_pretrained": None, "in_channels": 4, "out_channels": 4}
    run = mm.train(job, {"predictor": fresh}, f"ae.from_pretrained={tmp_path}/vae", "train.steps=1")
    for flags in ([], COMFYUI):
        assert export(run, tmp_path / "out", *flags) == 2
        assert "ae.model_id=kl_vae" in capsys.readouterr().err


NAMES = ["wan-i2v", "a14b", "cogvideox-5b", "hunyuan", "ltx", *models.every()]


@pytest.mark.parametrize("name", in_ci(NAMES, ["minimax_h3"]))
def test_no_export_names_a_local_folder(job, saved, conditioned, tmp_path, name):
    model = shutil.copytree(saved(name), tmp_path / "model")
    for path in model.glob("*/*config.json"):  # as the libraries leave them after a local load
        noted = json.loads(path.read_text()) | {"_name_or_path": str(path.parent)}
        path.write_text(json.dumps(noted))
    if name in models.every():
        job += models.every()[name].job(model, conditioned)
    else:
        job += families.Case(name, "i2v" if name == "wan-i2v" else "t2v").settings(model)
    run = mm.train(job, "lora.rank=2", "train.steps=1")
    for number, flags in enumerate([["--merge"], [], COMFYUI]):
        assert export(run, tmp_path / f"out/{number}", *flags) == 0
    export(run, tmp_path / "out/file", "--merge", *COMFYUI)  # not every family has this form
    private = str(tmp_path.parent).encode()
    files = filter(lambda path: path.is_file(), (tmp_path / "out").rglob("*"))
    assert [path for path in files if private in path.read_bytes()] == []


def test_a_terminated_export_removes_what_it_wrote(job, tmp_path, monkeypatch):
    def terminate(*_):
        assert callable(signal.getsignal(signal.SIGTERM)), "it would end the tests"
        signal.raise_signal(signal.SIGTERM)

    run = mm.train(job, "train.steps=1")
    monkeypatch.setattr(exporting, "write_weights", terminate)
    with pytest.raises(SystemExit, match="143"):
        export(run, tmp_path / "exports/out")
    assert not list((tmp_path / "exports").iterdir())
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_the_next_export_removes_a_killed_ones_files_and_spares_a_live_ones(tmp_path):
    home = tmp_path / "exports"
    with filling(home / "killed", "--output") as scratch:
        (scratch / "weights").write_text("half")
        shutil.copytree(home, tmp_path / "at-the-kill")
    shutil.rmtree(home)
    (tmp_path / "at-the-kill").rename(home)
    assert [path.name[0] for path in home.iterdir()] == ["m"]  # it is not hidden
    with filling(home / "first", "--output") as first:
        (first / "weights").write_text("whole")
        with filling(home / "second", "--output"):
            pass
    assert {path.relative_to(home).as_posix() for path in home.rglob("*")} == {
        *("first", "first/weights", "second")
    }
