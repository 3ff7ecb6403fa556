"""What holds for a whole process: the allocator, the compiler, the streams and NCCL's groups."""

import os
import re
import sys

import pytest
import torch

from tests.cuda import probe
from tests.cuda.probe import CUDA, EAGER
from tests.support import runs
from tests.support.jobs import Jobs

SANITIZED = """
import sys
from torch.cuda import _sanitizer
from torch.utils.checkpoint import set_checkpoint_early_stop
from mm.cli import main
from mm.device.cuda import Cuda
from mm.transforms import offload

_sanitizer.enable_cuda_sanitizer()
# A recompute stops early by an exception, which the sanitizer loses if a tensor is freed meanwhile.
(whole_recompute := set_checkpoint_early_stop(False)).__enter__()
offload._SMALLEST = 0
Cuda.total_memory = lambda self: None
if sys.argv[1] == "forget-to-wait":
    copy_aside = Cuda.copy_aside
    Cuda.copy_aside = lambda *arguments: copy_aside(*arguments) and (lambda: None)
sys.exit(main(sys.argv[2:]))
"""


@pytest.fixture
def jobs(saved, clips, held_out, tmp_path):
    return Jobs(saved, clips, held_out, tmp_path)


def test_segments_are_expandable():
    probe.start_afresh()
    held = torch.empty(1 << 28, device="cuda")
    segments = [own for own in torch.cuda.memory_snapshot() if own["total_size"] >= held.nbytes]
    assert [own["is_expandable"] for own in segments] == [True]


@pytest.mark.parametrize("variable", ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_the_users_allocator_settings_are_left_alone(variable, monkeypatch):
    changes = []
    monkeypatch.setenv(variable, "max_split_size_mb:512")
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", changes.append)
    probe.start_afresh()
    assert changes == []


@pytest.mark.slow
def test_without_a_c_compiler_a_job_goes_on_uncompiled(jobs, tmp_path):
    """Its sparse attention would take flex_attention, and torch has a Triton kernel for outer
    products."""
    tools = {"CC": "no-such-compiler", "TRITON_CACHE_DIR": str(tmp_path / "triton")}
    sparse = ["predictor.attention_head_dim=16", "predictor.sparse_tile=[2,8,8]", "train.steps=1"]
    sparse += [
        "data.buckets=[[9,128,128]]",
        "train.pack_tokens=null",
        "validation=null",
        "preview=null",
    ]
    script = (
        "import sys, torch; from mm.cli import main; status = main(sys.argv[1:]); "
        "torch.ones(4, 8, 1, device='cuda') @ torch.ones(4, 1, 8, device='cuda'); sys.exit(status)"
    )
    command = [sys.executable, "-c", script, *jobs.train("less-work", "card", *sparse), CUDA]
    said = runs.finish(command, env=tools)
    assert "uncompiled" in said and "no C compiler" in said and "Trained to step 1" in said


@pytest.mark.slow
@pytest.mark.parametrize(
    "mistake", ["none", pytest.param("forget-to-wait", marks=pytest.mark.exhaustive)]
)
def test_torchs_sanitizer_finds_no_race_between_the_streams(jobs, mistake):
    settings = ["train.offload_activations=true", "train.recompute=full", "preview=null"]
    train = jobs.train("streamed", "card", *settings, "validation=null", CUDA, EAGER)
    status = 0 if mistake == "none" else 1
    said = runs.finish([sys.executable, "-c", SANITIZED, mistake, *train], expect=status)
    assert ("data race" in said) == (mistake != "none")


@pytest.mark.slow
@pytest.mark.null_driver
@pytest.mark.parametrize(
    "layout",
    [
        "parallel.cp=2",
        *(
            pytest.param(f"parallel.{size}", marks=pytest.mark.exhaustive)
            for size in ("tp=2", "replicate=2", "replicate=1")
        ),
    ],
)
def test_two_ranks_take_their_budget_after_nccls_buffers(jobs, layout, tmp_path):
    """The null driver takes 256 MiB for each communicator, and 450 for its context."""
    (script := tmp_path / "rank.py").write_text(
        "import sys\nfrom mm.cli import main\nfrom tests.cuda import null_driver\n"
        "status = main(sys.argv[1:])\nprint('communicators:', null_driver.count('communicators'))\n"
        "sys.exit(status)"
    )
    train = jobs.train("wan-t2v", "card", layout, "train.micro_batch_size=1", CUDA, EAGER)
    path = os.pathsep.join([str(runs.ROOT), os.environ["PYTHONPATH"]])
    cards = {"NULL_CARDS": "2", "NULL_MIB": "4096", "PYTHONPATH": path}
    said = runs.finish(runs.torchrun(2, script, *train), env=cards)
    communicators = int(re.search(r"communicators: (\d+)", said)[1])
    budget = float(re.search(r"Memory: about \S+ of (\S+) GiB", said)[1])
    assert communicators > 0
    assert budget == pytest.approx((4096 - 450 - 256 * communicators) / 1024, abs=0.01)
    assert "Trained to step 2" in said
