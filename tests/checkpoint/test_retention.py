import pytest
import torch

import mm
from tests.support import runs


def steps(run):
    return [int(path.name[5:]) for path in sorted(run.glob("checkpoints/step-*"))]


def test_keep_is_remembered_until_it_is_set_again(job):
    job += ["checkpoint.every=1"]
    mm.train(job, "checkpoint.keep=0")
    assert steps(mm.train(job, "train.steps=5")) == [1, 2, 3, 4, 5]
    assert steps(mm.train(job, "train.steps=6", "checkpoint.keep=4")) == [3, 4, 5, 6]
    assert steps(mm.train(job, "train.steps=7")) == [4, 5, 6, 7]


def test_the_best_stay_when_validation_is_switched_off(job, held_out):
    watched = [f"validation.path={held_out}", "validation.max_clips=1", "checkpoint.keep_best=1"]
    job += ["checkpoint.every=1"]
    mm.train(job, watched, "checkpoint.keep=1", "train.steps=2")
    assert steps(run := mm.train(job, "validation=null")) == [2, 4]
    assert (run / "checkpoints/best").readlink().name == "step-000002"


@pytest.mark.parametrize("total", [4, 20], ids=["ends on a bad step", "stops"])
@pytest.mark.slow
def test_a_diverging_run_keeps_the_last_good_checkpoint(job, unbroken, total):
    job += ["checkpoint.every=1", "checkpoint.keep=1"]
    run = mm.train(job, "train.steps=2")
    good = runs.stored(run, "predictor.proj_out.weight")
    if total == 20:
        with pytest.raises(mm.UserError, match="not finite.*goes on from.*step-000002"):
            mm.train(job, "train.lr=1e30", f"train.steps={total}")
        runs.assert_same_curve(mm.train(job, "checkpoint.keep=0"), unbroken(), 0)
    else:
        with pytest.raises(mm.UserError, match="not finite.*goes on from.*step-000002"):
            mm.train(job, "train.lr=1e30", f"train.steps={total}")
        assert steps(run) == [2]
    assert torch.equal(runs.stored(run, "predictor.proj_out.weight", 2), good)


@pytest.mark.parametrize("total", [4, 20], ids=["ends", "stops"])
def test_a_run_whose_loss_explodes_fails_and_keeps_the_last_good_checkpoint(job, total):
    job += ["checkpoint.every=1", "checkpoint.keep=1"]
    run = mm.train(job, "train.steps=2")
    with pytest.raises(mm.UserError, match="diverged.*max_loss_growth.*goes on from.*step-000002"):
        mm.train(job, "train.lr=30", f"train.steps={total}")
    losses = [line["loss"] for line in runs.metrics(run)]
    assert losses[3] > 1000 * losses[0]  # finite, so that only its size can have stopped the run
    assert steps(run) == [2]


def test_a_lora_keeps_every_checkpoint_and_a_pruned_one_is_named(job, tmp_path, caplog):
    job += ["checkpoint.every=1"]
    assert steps(mm.train(job, "lora.rank=2")) == [1, 2, 3, 4]
    with caplog.at_level("INFO", "mm"):
        run = mm.train(job, f"train.output_dir={tmp_path}/full")
    assert steps(run) == [2, 3, 4]
    assert "step-000001 is pruned" in caplog.text
    with pytest.raises(mm.UserError, match="was pruned.*steps 2, 3, 4"):
        mm.load(run / "checkpoints/step-000001")
