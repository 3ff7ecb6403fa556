"""Saving and exporting without a second copy of the model."""

import threading
import weakref

import diffusers
import pytest
import torch

import mm
from mm.checkpoint import saver
from mm.cli import main
from mm.distributed.world import World
from mm.export import weights as export_weights
from mm.loading.weights import RunWeights
from mm.weights import tensors
from mm.weights.shards import Shard
from tests.support import runs


@pytest.mark.parametrize(
    ("free", "own", "waits"),
    [(1 << 30, [], False), (1 << 20, [], True), (1 << 30, ["checkpoint.background=false"], True)],
)
def test_a_save_waits_where_the_host_has_no_room_for_a_copy(job, monkeypatch, free, own, waits):
    threads, write = [], tensors.write
    monkeypatch.setattr(saver, "free_host_memory", lambda: free)
    monkeypatch.setattr(
        tensors, "write", lambda *args: threads.append(threading.current_thread()) or write(*args)
    )
    mm.train(job, own, "checkpoint.every=2")
    assert [thread is threading.main_thread() for thread in threads] == [waits, True]


def test_host_copies_are_dropped_file_by_file(tmp_path, monkeypatch):
    alive, most = weakref.WeakSet(), []

    def to_host(tensor):
        alive.add(copy := tensor.clone())
        most.append(len(alive))
        return copy

    monkeypatch.setattr(torch.Tensor, "cpu", to_host)
    monkeypatch.setattr(tensors, "FILE_BYTES", 3 * 400)
    tensors.write(tmp_path, {str(n): Shard.of(torch.ones(100)) for n in range(30)}, World())
    assert len(most) == 30 and max(most) <= 4


def test_a_checkpoint_of_many_files_resumes(job, tmp_path, monkeypatch):
    whole = mm.train(job, f"train.output_dir={tmp_path}/whole")
    monkeypatch.setattr(tensors, "FILE_BYTES", 100_000)
    assert len(list(mm.train(job, "train.steps=2").glob("checkpoints/*/*.distcp"))) > 5
    runs.assert_same_curve(mm.train(job), whole, 0)


@pytest.mark.parametrize("more", [[], ["lora.rank=2"]], ids=["full", "merged"])
def test_an_export_holds_a_few_tensors_at_a_time(job, tmp_path, monkeypatch, more):
    run, held, read = mm.train(job, more), [], RunWeights.read
    expected = mm.load(run, "train.device=cpu")._predictors[0].state_dict()

    def watched(self, shards):
        held.append(sum(s.local.nbytes for s in shards.values()))
        read(self, shards)

    monkeypatch.setattr(RunWeights, "read", watched)
    monkeypatch.setattr(export_weights, "_HELD_BYTES", 60_000)
    monkeypatch.setattr(export_weights, "_FILE_BYTES", 200_000)
    assert main(["export", str(run), "--merge", "--output", f"{tmp_path}/out"]) == 0
    assert max(held) <= 60_000 < sum(held) / 5
    assert len(list(tmp_path.glob("out/transformer/*.safetensors"))) > 1
    got = diffusers.WanTransformer3DModel.from_pretrained(tmp_path / "out/transformer").state_dict()
    torch.testing.assert_close(dict(got), dict(expected), atol=0, rtol=0)
