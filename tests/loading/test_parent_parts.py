"""What a run shares with the runs that it starts from, and what it keeps of them."""

import errno
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import mm
from mm.cli import main
from tests.support import pipelines, runs

pytestmark = pytest.mark.xdist_group("parent parts")

SHORT = [
    *pipelines.SMALL_JOB,
    *("data.frames=1", "data.height=16", "data.width=16", "data.workers=0"),
    *("train.steps=1", "train.global_batch_size=1"),
]
VAE_WEIGHTS = "vae/diffusion_pytorch_model.safetensors"


@pytest.fixture(scope="module")
def train(clips):
    def trained(folder, *words):
        return mm.train(SHORT, f"data.path={clips}", f"train.output_dir={folder}", *words)

    return trained


def video(model, *words):
    loaded = mm.load(model, *words, "train.device=cpu")
    return loaded.generate("a", steps=1, frames=1, height=16, width=16)


@pytest.fixture(scope="module")
def trained_pipeline(train, wan, tmp_path_factory):
    """A pipeline, and a LoRA run on it."""
    root = tmp_path_factory.mktemp("parent")
    pipeline = shutil.copytree(wan, root / "pipeline")
    unread = ["conditions.control=0", "conditions.first_frame=0.5"]
    return pipeline, train(root / "run", f"from_pretrained={pipeline}", "lora.rank=2", unread)


@pytest.fixture
def replace(trained_pipeline, wan):
    """Gives one part of that pipeline other weights, for one test."""
    pipeline = trained_pipeline[0]
    others = {
        "vae": pipelines.wan_vae,
        "text_encoder": pipelines.text_encoder,
        "transformer": pipelines.wan_transformer,
    }

    def replaced(name):
        shutil.rmtree(pipeline / name)
        others[name](seed=1).save_pretrained(pipeline / name)

    yield replaced
    shutil.rmtree(pipeline)
    shutil.copytree(wan, pipeline)


STARTS = {
    "run": ["from_pretrained={run}"],
    "predictor": ["from_pretrained={pipeline}", "predictor.from_pretrained={run}"],
    "lora": ["from_pretrained={pipeline}", "lora.from_pretrained={run}"],
    "teacher": ["recipe=distill", "distill.teacher={run}"],
}


@pytest.mark.parametrize(
    ("start", "folder", "key"),
    [
        ("run", "text_encoder", "text_encoder.0"),
        ("predictor", "vae", "ae"),
        ("lora", "transformer", "predictor"),
        ("lora", "vae", "ae"),
        ("teacher", "vae", "ae"),
    ],
)
def test_a_replaced_part_is_refused_unless_the_command_names_it(
    train, trained_pipeline, replace, tmp_path, start, folder, key
):
    pipeline, run = trained_pipeline
    words = [word.format(pipeline=pipeline, run=run) for word in STARTS[start]]
    replace(folder)
    with pytest.raises(mm.UserError, match=f"are not those that .* {key}.from_pretrained="):
        train(tmp_path / "child", words)
    assert runs.checkpoints(train(tmp_path / "child", words, f"{key}.from_pretrained={pipeline}"))


def test_a_model_that_starts_from_a_run_refuses_a_replaced_part(trained_pipeline, replace):
    pipeline, run = trained_pipeline
    replace("text_encoder")
    with pytest.raises(mm.UserError, match="text_encoder.0: the weights .* are not those"):
        mm.SoRAModel(mm.load_config(f"from_pretrained={run}", "train.device=cpu"))
    with pytest.raises(mm.UserError, match="text_encoder.0: the weights .* are not those"):
        video(pipeline, f"predictor.from_pretrained={run}")


def test_adapters_may_go_on_with_another_pipeline(train, trained_pipeline, wan, tmp_path):
    other = shutil.copytree(wan, tmp_path / "other")
    pipelines.wan_vae(seed=1).save_pretrained(other / "vae")
    words = [f"from_pretrained={other}", f"lora.from_pretrained={trained_pipeline[1]}"]
    assert runs.checkpoints(train(tmp_path / "child", words))


def test_a_second_stage_reads_the_files_that_its_parent_left_unread(trained_pipeline, clips):
    run = trained_pipeline[1]
    chances = mm.load_config(f"from_pretrained={run}").conditions
    assert (chances.control, chances.first_frame) == (None, 0.5)
    student = ["recipe=distill", f"distill.teacher={run}"]
    assert mm.load_config(student).conditions.control == 0  # it has the teacher's data
    assert mm.load_config(student, f"data.path={clips}").conditions.control is None


def test_a_run_keeps_its_vae_when_that_trains_on_or_is_deleted(train, wan, tmp_path):
    vae_job = ["recipe=vae", *pipelines.TINY_VAE]
    vae = train(tmp_path / "vae", vae_job)
    first = load_file(vae / VAE_WEIGHTS)
    words = [f"from_pretrained={wan}", f"ae.from_pretrained={vae}"]
    run = train(tmp_path / "run", words)
    before = video(run)

    train(vae, vae_job, "train.steps=2")
    assert not load_file(vae / VAE_WEIGHTS)["decoder.conv_out.bias"].equal(
        first["decoder.conv_out.bias"]
    )
    np.testing.assert_array_equal(video(run), before)
    train(run, words, "train.steps=2")
    shutil.rmtree(vae)
    run = train(run.rename(tmp_path / "moved"), words, "train.steps=3")
    child = train(tmp_path / "child", f"from_pretrained={run}")
    shutil.rmtree(run)
    assert main(["export", str(child), "--output", f"{tmp_path}/out"]) == 0
    torch.testing.assert_close(load_file(tmp_path / "out" / VAE_WEIGHTS), first, rtol=0, atol=0)


def test_a_student_is_not_trained_plainly_unasked(train, wan, tmp_path):
    distil = ["recipe=distill", "distill.steps=2", "distill.teacher_steps=4", "distill.guidance=3"]
    student = train(tmp_path / "student", f"from_pretrained={wan}", "lora.rank=2", distil)
    for name, flags in (("merged", ["--merge"]), ("adapter", [])):
        assert main(["export", str(student), "--output", str(tmp_path / name), *flags]) == 0
    with pytest.raises(mm.UserError, match="distilled student.*distilled_guidance to the"):
        train(
            tmp_path / "child", f"from_pretrained={wan}", f"lora.from_pretrained={tmp_path}/adapter"
        )
    beside = [f"from_pretrained={wan}", f"predictor.from_pretrained={student}"]
    for words in ([f"from_pretrained={student}"], [f"from_pretrained={tmp_path}/merged"], beside):
        with pytest.raises(mm.UserError, match="distilled student.*distilled_guidance to 3,"):
            train(tmp_path / "child", words)
    child = train(tmp_path / "child", beside, "diffusion.distilled_guidance=3")
    spec = mm.load_config(f"from_pretrained={wan}", f"predictor.from_pretrained={child}").spec
    assert (spec.diffusion.distilled_guidance, *spec.sampling_defaults()) == (3, 2, 1)


def _fail(monkeypatch, holder, name, code):
    def failing(*arguments, **options):
        raise OSError(code, errno.errorcode[code])

    monkeypatch.setattr(holder, name, failing)


def test_a_lora_keeps_a_base_from_another_disk_and_is_restored_with_it(
    train, wan, tmp_path, monkeypatch
):
    parent = train(tmp_path / "parent", f"from_pretrained={wan}")
    words = [f"from_pretrained={parent}", "lora.rank=2"]
    _fail(monkeypatch, Path, "hardlink_to", errno.EXDEV)
    with monkeypatch.context() as full:
        _fail(full, shutil, "copyfile", errno.ENOSPC)
        with pytest.raises(mm.UserError, match="cannot keep it.*train.output_dir"):
            train(tmp_path / "run", words)
    run = train(tmp_path / "run", words, f"logging.mirror={tmp_path}/mirror")
    before = video(run)
    shutil.rmtree(parent)
    shutil.rmtree(run)

    restored = shutil.copytree(tmp_path / "mirror", tmp_path / "elsewhere/restored")
    np.testing.assert_array_equal(video(restored), before)
    mm.train(restored / "config.json", "train.steps=2")
    assert runs.stored(restored, "optimizer.step") == 2
