"""The benchmarks that reach into the trainer still run, at a tiny size. No figure is judged."""

import re
import sys

import pytest

from tests.support import runs

pytestmark = [
    pytest.mark.slow,
    pytest.mark.exhaustive,
    pytest.mark.skipif(sys.platform != "linux", reason="reads /proc"),
]


def test_the_loop_benchmark_clocks_the_model():
    tiny = ["predictor.num_layers=1", "data.height=16", "data.width=16"]
    output = runs.finish([sys.executable, "benchmarks/loop.py", *tiny])
    assert 0 < float(re.search(r"([\d.]+)% outside the model", output)[1]) < 100


def test_the_memory_benchmark_goes_through_every_phase():
    output = runs.finish([sys.executable, "benchmarks/memory.py", 1])
    assert re.findall(r"^(\w+)  one process", output, re.M) == ["load", "step", "save"]
