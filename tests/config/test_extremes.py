"""Any value of any key trains, or is refused with a message. None gives a traceback or hangs."""

import random

import pytest

import mm
from mm.cli import main
from mm.config.origins import flatten
from tests.support import pipelines

VALUES = ["9" * 400, "1e300", "1e38", "1000000", "1e-320", "0", "-1", "nan", "[]", "[1e300]", "{}"]
VALUES += ["~nouser/a", "n" * 300, "n/" * 3000, "", "null", "\0"]


@pytest.fixture
def keys(job, held_out, hub, tmp_path, monkeypatch):
    """Every key of every built-in recipe, with a one-step job that uses it."""
    monkeypatch.chdir(tmp_path)  # some values are relative paths
    job += ["train.steps=1", "train.global_batch_size=1", "logging.mirror_wait_seconds=1"]
    jobs = [
        job,
        [*job, "lora.rank=2", "ema.decay=0.5"],
        [*job, f"validation.path={held_out}", "validation.draws=1", "preview.steps=1"],
        [*job, "recipe=distill", "distill.steps=2", "distill.teacher_steps=2"],
        [*job[1:], *pipelines.VAE_JOB, *pipelines.TINY_VAE, "vae.gan_start=1"],
    ]
    trees = [flatten(mm.load_config(words).model_dump(mode="json")) for words in jobs]
    return {key: words for words, tree in [*zip(jobs, trees, strict=True)][::-1] for key in tree}


@pytest.mark.parametrize(
    "count", [40, pytest.param(500, marks=[pytest.mark.slow, pytest.mark.exhaustive])]
)
def test_extreme_values_of_the_schemas_keys(keys, tmp_path, capsys, count):
    rng = random.Random(count)
    for index in range(count):
        key, value = rng.choice(sorted(keys)), rng.choice(VALUES)
        if key == "train.steps" and value in ("1000000", "null"):
            continue
        words = ["train", *keys[key], f"train.output_dir={tmp_path}/{index}", f"{key}={value}"]
        status, said = main(words), capsys.readouterr().err
        assert said.count("mm: error") == {0: 0, 2: 1}[status], (key, value)


@pytest.mark.parametrize(
    "setting",
    [
        "data.height=8192 data.width=8192",
        "data.buckets=[[5,8192,8192]]",
        "train.global_batch_size=1000000",
        f"train.steps={'9' * 400}",
        "train.epochs=1e38",
        "parallel.timeout_seconds=1e300",
        "logging.mirror_wait_seconds=1e300",
        "diffusion.shift=1e38",
        "predictor.subfolder=[1]",
        "diffusion.subfolder=[1]",
        *(
            f"{key}={path}"
            for key in ("data.path", "train.output_dir", "from_pretrained", "data.index_dir")
            for path in ("~nouser/a", "n" * 300)
        ),
    ],
    ids=lambda setting: setting[:40],
)
def test_it_is_refused_by_its_key(job, setting):
    with pytest.raises(mm.UserError, match=setting.partition("=")[0]):
        mm.train(job, setting.split())


def test_a_folder_in_the_locks_place_is_refused(job, tmp_path):
    (tmp_path / "run/.lock").mkdir(parents=True)
    with pytest.raises(mm.UserError, match=r"train.output_dir.*\.lock"):
        mm.train(job)
