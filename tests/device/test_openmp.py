"""torch's threads stop spinning while other programs use the cores, and only then."""

import json
import os
import sys
from types import SimpleNamespace

import pytest
import torch

from mm.device import openmp
from tests.support import runs

needs_gnu = pytest.mark.skipif(
    not openmp._gnu_runtime() or len(os.sched_getaffinity(0)) < 2,
    reason="needs GNU's OpenMP and two cores",
)
# The made-up load changes between the measurements. Each gives the CPU time that the other threads
# spend on 20 small operators with pauses between them, and the operators' result.
THROUGH_A_BUSY_SPELL = """
import json, queue, threading, time, torch
from mm import device
from mm.config.schema import TrainConfig
from mm.device import openmp

loads, asked = queue.Queue(), threading.Semaphore(0)
def is_crowded(threads):
    asked.release()
    return loads.get()
openmp._is_crowded = is_crowded
device.select("cpu").configure(TrainConfig())
values = torch.rand(1 << 17)

def measure(crowded):
    loads.put(crowded)
    asked.acquire()
    before = time.process_time() - time.thread_time()
    for _ in range(20):
        total = values.sum()
        time.sleep(0.02)
    return time.process_time() - time.thread_time() - before, total.item()

asked.acquire()
print(json.dumps([measure(crowded) for crowded in (False, True, False)]))
"""


@needs_gnu
@pytest.mark.slow
def test_threads_spin_before_and_after_a_busy_spell_but_not_in_it(monkeypatch):
    for name in openmp.WAIT_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    two = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), "2")
    output = runs.finish([sys.executable, "-c", THROUGH_A_BUSY_SPELL], env=two)
    (before, during, after), sums = zip(*json.loads(output.splitlines()[-1]), strict=True)
    assert during < min(before, after) / 3 and len(set(sums)) == 1


@needs_gnu
@pytest.mark.parametrize("chosen", [None, "OMP_WAIT_POLICY", "GOMP_SPINCOUNT"])
def test_the_users_own_policy_is_left_alone(monkeypatch, chosen):
    started = []
    for name in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
        monkeypatch.delenv(name, raising=False)
    if chosen:
        monkeypatch.setenv(chosen, "any")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(openmp.Thread, "start", lambda thread: started.append(thread))
    openmp.share_cores.__wrapped__()
    assert bool(started) == (chosen is None)


@pytest.mark.parametrize(
    ("cores", "threads", "percents", "own", "crowded"),
    [
        ([0, 1], 2, [100, 100], 1.9, False),  # alone
        ([0, 1], 2, [100, 100], 1.3, True),  # beside one busy process
        ([0, 1], 2, [100, 0], 0, True),  # the same, while this one waits
        ([0, 1], 2, [100, 100, 100, 100], 2, False),  # The others are on other cores.
        ([0, 1, 2, 3], 2, [100] * 4, 2, False),  # There are enough for all.
        ([0, 1, 2, 3], 2, [100] * 4, 1.5, True),
    ],
)
def test_only_load_that_takes_the_threads_cores_counts(
    monkeypatch, cores, threads, percents, own, crowded
):
    wall, cpu = iter([0, 1]), iter([0, own])
    clocks = SimpleNamespace(monotonic=wall.__next__, process_time=cpu.__next__)
    process = SimpleNamespace(cpu_affinity=lambda: cores)
    machine = SimpleNamespace(Process=lambda: process, cpu_percent=lambda *_, percpu: percents)
    monkeypatch.setattr(openmp, "time", clocks)
    monkeypatch.setattr(openmp, "psutil", machine)
    assert openmp._is_crowded(threads) == crowded
