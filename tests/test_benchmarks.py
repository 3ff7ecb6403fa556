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


@pytest.mark.parametrize(
    ("families", "case"), [("ltx2 h3 hunyuan15 vace", "lora"), ("wan", "denoise")]
)
def test_the_step_benchmarks_contenders_agree(families, case):
    """It fails by itself where a first result differs from that of diffusers."""
    words = f"--families {families} --cases {case} --sizes tiny --rounds 0 --no-memory"
    words += " --contenders mm-eager diffusers-eager --set train.device=cpu"
    output = runs.finish([sys.executable, "benchmarks/step.py", *words.split()])
    assert output.count("\ndiffusers-eager ") == len(families.split())
