"""What the steps of a video ask of the card."""

from itertools import pairwise

import pytest

import mm
from mm.device.cuda import Cuda
from tests.cuda import probe
from tests.support import turbo

pytestmark = [pytest.mark.slow, pytest.mark.null_driver]


def steps_of(wan, monkeypatch, *overrides):
    """The counts of each step. The first one loads the predictor."""
    monkeypatch.setattr(Cuda, "total_memory", lambda self: None)
    probe.start_afresh()
    model = mm.load(wan, probe.CUDA, "diffusion.sampler=euler", *overrides)
    request = model.request(None, {}, (5, 32, 32), None, 3, None, 0, 1)
    marks = []
    model.latents("a cat", request, None, lambda *_: marks.append(probe.Counts.so_far()))
    assert len(marks) == 4
    return [later.since(earlier) for earlier, later in pairwise(marks)]


def test_a_step_does_not_wait_for_the_card(wan, monkeypatch):
    assert [step.syncs for step in steps_of(wan, monkeypatch, probe.EAGER)[1:]] == [0, 0]


def test_with_adapters_it_waits_once_a_block_and_compiles_nothing(wan, monkeypatch, tmp_path):
    path = turbo.write(wan, tmp_path / "turbo.safetensors")
    steps = steps_of(wan, monkeypatch, f"sampling.loras={path}")
    blocks = mm.load_config(f"from_pretrained={wan}").spec.predictor.dimensions.blocks
    # One more wait is for the layers outside the blocks.
    assert [step.syncs for step in steps[1:]] == [blocks + 1] * 2
    assert not any(step.compiled for step in steps)
