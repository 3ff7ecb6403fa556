"""`preserve` together with each type of adapter, chosen blocks, dropout and a training adapter."""

from functools import partial

import numpy as np
import pytest
import torch

import mm
from tests.support import loss_masks, media, runs, turbo
from tests.support.subsets import in_ci

pytestmark = pytest.mark.slow

HELD = ["data.trigger=zxq", "preserve.class_word=dog", "preserve.every=1", "preserve.clips=1"]
HELD += ["lora.dropout=0.3", "lora.blocks=1-2", "diffusion.sample_steps=2", "data.workers=0"]
HELD += ["train.lr=1e-2", "train.eps=1e-6", "train.steps=4"]
TYPES = ["lora", "lokr", "dora"]


@pytest.fixture
def adapter(wan, tmp_path):
    return turbo.write(wan, tmp_path / "assistant.safetensors")


@pytest.fixture
def on_stills(job, adapter, tmp_path):
    (folder := tmp_path / "stills").mkdir()
    media.write_stills(folder, 4)
    return [*job, *HELD, f"data.path={folder}", f"lora.training_adapters={adapter}"]


def curves(run):
    names = ("loss", "grad_norm", "preserve_loss", "motion_loss")
    return np.array([[line.get(name, 0.0) for name in names] for line in runs.metrics(run)])


# A DoRA scales the base's rows, and so differs on a base that has the adapter merged in.
@pytest.mark.parametrize("kind", in_ci(["lora", "lokr"], ["lora"]))
def test_both_sides_have_the_training_adapter(job, wan, adapter, unbroken, tmp_path, kind):
    job += [*HELD, f"lora.type={kind}", f"data.path={loss_masks.write_dataset(tmp_path / 'data')}"]
    merged = turbo.merged(wan, tmp_path / "merged", (adapter, 1, "transformer"))
    expected = curves(unbroken(f"from_pretrained={merged}"))
    assert expected[1:, 2].all()
    run = mm.train(job, f"lora.training_adapters={adapter}", "train.micro_batch_size=2")
    np.testing.assert_allclose(curves(run), expected, rtol=1e-4)


@pytest.mark.parametrize("kind", in_ci(TYPES, ["dora"]))
def test_a_run_on_stills_resumes_exactly(on_stills, tmp_path, kind):
    on_stills += [f"lora.type={kind}", "ema.decay=0.9"]
    expected = curves(mm.train(on_stills, f"train.output_dir={tmp_path}/unbroken"))
    assert expected[2, 2] and expected[3, 3]
    mm.train(on_stills, "train.steps=1")
    np.testing.assert_array_equal(curves(mm.train(on_stills)), expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kind", "both", "split"),
    [
        ("lora", [], ["parallel.pp=2"]),
        ("lokr", [], ["parallel.tp=2"]),
        ("dora", ["predictor.quantize=int8"], ["train.stream_blocks=4"]),
    ],
)
def test_two_ranks_train_on_stills_as_one_process(on_stills, tmp_path, kind, both, split):
    on_stills += [f"lora.type={kind}", *both]
    one = mm.train(on_stills, f"train.output_dir={tmp_path}/one")
    runs.succeed_on_ranks(2, ["train", *on_stills, *split, "train.recompute=full"])
    np.testing.assert_allclose(curves(tmp_path / "run"), curves(one), rtol=1e-3, atol=1e-9)


@pytest.mark.exhaustive
def test_compiled_blocks_tell_the_base_from_the_adapted_model(on_stills, tmp_path, monkeypatch):
    """The same blocks run with neither adapter, with the training one alone, and with both."""
    on_stills += ["train.recompute=selective"]
    eager = mm.train(on_stills, f"train.output_dir={tmp_path}/eager")
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    run = mm.train(on_stills, "train.compile=true")
    np.testing.assert_allclose(curves(run), curves(eager), rtol=1e-3, atol=1e-9)
