"""Each weight's gradient beside diffusers', at the models' real width and 7,168 tokens.

The compiler fuses in other ways there than in a tiny model, and attention takes other kernels.
"""

from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from mm import device
from tests.support.subsets import in_ci

CASES = [
    *((family, "recompute") for family in ("wan", "vace", "cogvideox", "hunyuan", "ltx")),
    *((family, "recompute") for family in ("ltx2", "h3", "hunyuan15")),
    *((family, "lora") for family in ("wan", "ltx2", "h3")),
]


@pytest.fixture
def benchmark_code(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    names = ["trials", "contenders.common", "contenders.ours", "contenders.with_diffusers"]
    return SimpleNamespace(**{name.split(".")[-1]: import_module(name) for name in names})


def errors(code, folder, family, case, size, place, variant):
    """By weight. A gradient under a thousandth of the whole is measured against that thousandth."""
    device.select(place)
    blocks = 2 if family == "hunyuan" else 1  # It has two kinds of block.
    settings = [f"train.device={place}", "train.precision=bf16"]
    code.trials.Trial(family, size, case).write(folder, settings, blocks)
    trial = code.common.read_trial(folder)
    # In bf16, diffusers' H3 adds up the tokens' modulation gradients one at a time, and loses some.
    exact = SimpleNamespace(**vars(trial) | {"precision": "fp32"}) if family == "h3" else trial
    peer = code.with_diffusers.gradients(exact, "diffusers-eager")
    expected = {name: grad.cpu() for name, grad in peer.items()}
    del peer
    device.free_unused()
    found = code.ours.gradients(trial, variant)
    norms = {name: float(grad.norm()) for name, grad in expected.items()}
    floor = float(torch.tensor(list(norms.values())).norm()) / 1000
    assert found.keys() >= {name for name, norm in norms.items() if norm > 0}
    return {
        name: float((grad.cpu() - expected.get(name, 0)).norm()) / max(norms.get(name, 0), floor)
        for name, grad in found.items()
    }


@pytest.mark.cuda
@pytest.mark.slow
@pytest.mark.parametrize(("family", "case"), in_ci(CASES, ["wan-recompute"]))
def test_compiled_gradients_are_diffusers(benchmark_code, family, case, tmp_path, record_property):
    by_weight = errors(benchmark_code, tmp_path, family, case, "wide-7168", "cuda", "mm")
    device.free_unused()  # Other tests share the card.
    record_property("worst_error", max(by_weight.values()))
    assert {name: error for name, error in by_weight.items() if not error < 0.05} == {}
