"""What a GPU runs by default, all together on each layout: bf16, blocks that are really compiled,
selective recompute, a memory plan and a store.
"""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import mm
from tests.support import pipelines, runs

pytestmark = [
    pytest.mark.slow,
    pytest.mark.exhaustive,
    pytest.mark.xdist_group("accelerator-defaults"),
]

DEFAULTS = ["train.precision=bf16", "train.compile=true", "train.recompute=selective"]
DEFAULTS += ["train.memory_gb=8", "encode_once=true"]
LAYOUTS = {
    "shard": [],
    "replicate": ["parallel.replicate=2"],
    "pp": ["parallel.pp=2"],
    "tp": ["parallel.tp=2"],
    "tp-full": ["parallel.tp=2", "train.recompute=full"],
    "cp": ["parallel.cp=2"],
}
KEPT = {"kept": [], "offloaded": ["train.offload_activations=true"]}
CHEAPER = {
    "SMALLEST_OFFLOADED": str(1 << 14),  # bytes, so that these small clips are offloaded
    # Scalar kernels build far sooner. tests/device/test_tuned_path.py runs the vectorised ones.
    "TORCHINDUCTOR_VEC_ISA_OK": "0",
}


@pytest.fixture(scope="module")
def jobs(saved, clips, tmp_path_factory):
    root = tmp_path_factory.mktemp("defaults")
    base = [*pipelines.SMALL_JOB, f"from_pretrained={saved('wan')}", f"data.path={clips}"]
    base += ["data.frames=9", "data.height=192", "data.width=256", "train.steps=2"]
    # Selective recompute repeats attention to text only where the clip has far more tokens.
    base += ["text_encoder.max_length=32"]
    # Latents without an autoencoder, which would take most of the time at this size.
    base += ["ae.model_id=pixels", "ae.spatial_factor=16", "predictor.from_pretrained=null"]
    base += ["predictor.in_channels=3", "predictor.out_channels=3", "data.workers=0"]

    def settings(name, *more):
        return [*base, *more, f"train.output_dir={root / name}"]

    commands = {
        f"{layout}-{kept}": ["train", *settings(f"{layout}-{kept}", *DEFAULTS, *split, *moved)]
        for layout, split in LAYOUTS.items()
        for kept, moved in KEPT.items()
    }
    outcomes = runs.Outcomes(partial(runs.on_ranks, 2, compiler="inductor", env=CHEAPER), commands)
    return SimpleNamespace(root=root, outcomes=outcomes, plain=mm.train(settings("plain")))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_defaults_follow_plain_fp32_and_offload_changes_nothing(jobs, layout):
    kept, offloaded = (f"{layout}-{name}" for name in KEPT)
    for stays, moves in zip(jobs.outcomes[kept], jobs.outcomes[offloaded], strict=True):
        assert stays["status"] == moves["status"] == 0, (stays, moves)
        assert "pinned_like" not in stays["calls"] and moves["calls"]["pinned_like"] > 0
    runs.assert_same_curve(jobs.root / kept, jobs.plain, 0.01)
    np.testing.assert_array_equal(*(runs.curve(jobs.root / name) for name in (kept, offloaded)))
