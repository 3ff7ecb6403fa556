"""Damage to a run's files is reported, set aside and fallen back from."""

import json
import random

import pytest

import mm
from mm.weights.checkpoint import Damaged, read_manifest
from tests.support import runs


def edit(folder, change, *, released=False):
    """`released` leaves it without a checksum, as the first release wrote it."""
    fields = json.loads((path := folder / "checkpoint.json").read_text())
    change(fields)
    if released:
        del fields["checksum"], fields["last_finite"]
    path.write_text(json.dumps(fields))


def rename_files(fields):
    fields["filez"] = fields.pop("files")


HARMS = {
    "flipped": lambda folder: runs.flip_a_bit(folder / "__0_0.distcp"),
    "missing": lambda folder: (folder / "__0_0.distcp").unlink(),
    "no index": lambda folder: (folder / ".metadata").write_bytes(b""),
    "torn": lambda folder: (folder / "checkpoint.json").write_text("{"),
    "no manifest": lambda folder: (folder / "checkpoint.json").unlink(),
    "config": lambda folder: edit(folder, lambda f: f["config"]["train"].update(seed=1)),
    "step": lambda folder: edit(folder, lambda f: f.update(step=1), released=True),
    "files": lambda folder: edit(folder, rename_files, released=True),
    "no files": lambda folder: edit(folder, lambda f: f.update(files={}), released=True),
}


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.slow
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(job, unbroken, caplog, harm):
    run = mm.train(job, "checkpoint.every=1", "train.steps=3")
    HARMS[harm](run / "checkpoints/step-000003")
    runs.assert_same_curve(mm.train(job), unbroken(), 0)
    assert "step-000003 is damaged" in caplog.text
    aside, *others = runs.checkpoints(run)
    assert aside.startswith("damaged-step-000003")
    assert others == ["step-000002", "step-000003", "step-000004"]


def test_no_flipped_bit_of_a_manifest_passes_for_another_one(job):
    folder = mm.train(job, "train.steps=1") / "checkpoints/step-000001"
    whole, data = read_manifest(folder), (path := folder / "checkpoint.json").read_bytes()
    rng, noticed = random.Random(0), 0
    for _ in range(600):
        place, bit = rng.randrange(len(data)), rng.randrange(8)
        path.write_bytes(data[:place] + bytes([data[place] ^ 1 << bit]) + data[place + 1 :])
        try:
            assert read_manifest(folder) == whole
        except Damaged:
            noticed += 1
    assert noticed > 500


def test_a_run_with_only_damaged_checkpoints_does_not_start_over(job):
    run = mm.train(job)
    runs.flip_a_bit(run / "checkpoints/step-000004/__0_0.distcp")
    with pytest.raises(mm.UserError, match="no intact checkpoint"):
        mm.train(job, "train.steps=5")
    assert len(runs.metrics(run)) == 4


@pytest.mark.parametrize("harm", ["flipped", "torn"])
@pytest.mark.slow
def test_a_damaged_best_checkpoint_is_set_aside_and_the_next_is_best(job, held_out, caplog, harm):
    job += [f"validation.path={held_out}", "validation.max_clips=1", "validation.every=1"]
    run = mm.train(job, "checkpoint.keep_best=2", "checkpoint.keep=1", "train.steps=2")
    mm.train(job, "train.lr=0.3", "train.steps=3")  # so that the latest is not among the best
    best, second = sorted((1, 2), key=lambda step: runs.val_losses(run)[step - 1])
    assert (run / "checkpoints/best").readlink().name == f"step-{best:06d}"
    HARMS[harm](run / "checkpoints/best")
    mm.train(job, "train.lr=0.3")
    assert f"step-{best:06d} is damaged" in caplog.text
    assert any(run.glob(f"checkpoints/damaged-step-{best:06d}-*/__0_0.distcp"))
    assert (run / "checkpoints/best").readlink().name == f"step-{second:06d}"


@pytest.mark.parametrize("end", [b"\n", b""], ids=["alone", "joined to the next"])
def test_a_torn_line_of_the_metrics_costs_no_other(job, caplog, end):
    path = mm.train(job) / "metrics.jsonl"
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join([lines[0], lines[1][:25] + end, *lines[2:]]))
    run = mm.train(job, "train.steps=5")
    assert [line["step"] for line in runs.metrics(run)] == [1, 3, 4, 5]
    assert (run / "metrics.damaged.jsonl").read_bytes() == lines[1][:25] + b"\n"
    assert "1 damaged line" in caplog.text


def test_a_damaged_index_is_built_again(job, unbroken):
    run = mm.train(job, "train.steps=2")
    for path in (run / "index").iterdir():
        runs.flip_a_bit(path)
    runs.assert_same_curve(mm.train(job), unbroken(), 0)
