"""What `data.stages` makes of a size and of the noise levels, and which stages are refused."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mm
from mm.config.stages import StageConfig
from mm.data.stages import stages_of
from mm.families.minimax_h3.objective import MiniMaxH3Flow

WAN = "wan2.1-t2v-1.3b"


@given(st.integers(1, 60), st.integers(1, 60), st.floats(0.01, 1), st.integers(1, 30))
def test_a_scaled_size_is_the_nearest_that_the_model_takes(rows, columns, scale, frames):
    bucket = (17, 16 * rows, 32 * columns)
    stage = StageConfig(until=1, scale=scale, frames=frames)
    length, *size = stage.shrink(bucket, (480, 832), (4, 16, 32))
    assert length == min(frames, 17)
    for side, whole, multiple in zip(size, bucket[1:], (16, 32), strict=True):
        possible = range(multiple, whole + 1, multiple)
        assert side in possible
        assert abs(side - whole * scale) <= min(abs(p - whole * scale) for p in possible) + 1e-9


@pytest.fixture(scope="module")
def config():
    return mm.load_config(WAN)


@given(st.sets(st.floats(0.001, 0.999), min_size=1, max_size=4), st.integers(1, 40))
def test_the_stages_partition_the_steps(config, shares, steps):
    stages = [StageConfig(until=s, frames=1 + 4 * n) for n, s in enumerate(sorted(shares))]
    values = {"data.stages": stages, "train.steps": steps, "data.stages_total": steps}
    config = config.with_values(values)
    found = stages_of(config, [(17, 32, 32)])
    assert [step for stage in found for step in stage.steps] == list(range(1, steps + 1))
    for stage in found:
        ((frames, _, _),) = stage.shapes
        index = len(stages) if frames == 17 else frames // 4
        assert {config.data.stage_at(step) for step in stage.steps} == {index}


def levels(objective, frames=2):
    clean = torch.zeros(1, frames, 1, 1)
    return np.array([objective.noise(clean, torch.manual_seed(n)).timestep for n in range(50)])


def test_a_discrete_objective_divides_the_snr_by_the_share_of_tokens():
    objective = mm.load_config("cogvideox-2b").diffusion
    shares = objective.scheduler().alphas_cumprod.numpy()
    snr = shares / (1 - shares)
    wanted = snr[levels(objective)] / 0.125
    drawn = levels(objective.for_stage(0.5, 0.25))
    assert (drawn < levels(objective)).any()
    assert (snr[np.minimum(drawn + 1, 999)] <= wanted).all()
    assert ((snr[np.maximum(drawn - 1, 0)] >= wanted) | (drawn == 0)).all()


def test_h3s_shift_for_stills_follows_the_area_alone():
    def flow(**settings):
        return MiniMaxH3Flow(model_id="minimax_h3", **settings)

    staged = flow(image_shift=3).for_stage(0.5, 0.25)
    np.testing.assert_allclose(levels(staged, 1), levels(flow(shift=1.5)))
    np.testing.assert_allclose(levels(staged, 2), levels(flow(shift=12 / math.sqrt(8))))


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ("[{scale: 0.5}]", r"data\.stages\.0\.until is missing"),
        ("[{until: 5}]", "needs frames, height, width or scale"),
        ("[{until: 0, scale: 0.5}]", r"stages\.0\.until=0: should be a step, or a share"),
        ("[{until: 2.5, scale: 0.5}]", r"until=2\.5: should be a step, or a share"),
        ("[{until: true, scale: 0.5}]", "should be a step, or a share"),
        ("[{until: 1.0, scale: 0.5}]", "should be below 1 as a share"),
        ("[{until: 5, scale: 2}]", r"stages\.0\.scale=2: should be less than or equal to 1"),
        ("[{until: 5, scale: 0.5, height: 32}]", "not both"),
        ("[{until: 5, scale: 0.5}, {until: 5, scale: 0.7}]", "until=5 follows 5"),
        ("[{until: 0.2, scale: 0.5}, {until: 500, scale: 0.7}]", "every one as a share"),
        ("[{until: 5, heigth: 32}]", r"Did you mean data\.stages\.height"),
        ("[{until: 5, height: 250}]", r"stages\.0\.height=250 does not fit .* Use 240 or 256"),
        ("[{until: 5, frames: 16}]", r"stages\.0\.frames=16 does not fit"),
        ("[{until: 5, frames: 85}]", r"stages\.0\.frames=85 is above the run's own 81"),
        ("[{until: 5, frames: 1}] data.skip_stills=true", "would train on stills.* Use 5"),
    ],
)
def test_a_bad_stage_is_refused_by_name(stages, message):
    stages, _, more = stages.partition("] ")
    with pytest.raises(mm.UserError, match=message):
        mm.load_config(WAN, f"data.stages={stages.removesuffix(']')}]", more.split())


def test_a_recipe_without_a_predictor_refuses_stages():
    with pytest.raises(mm.UserError, match=r"data\.stages is for diffusion models, not recipe=vae"):
        mm.load_config("recipe=vae", "data.stages=[{until: 5, scale: 0.5}]")
