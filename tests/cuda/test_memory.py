"""Jobs at full size stay within their plan and their card, with the allocator's fragments."""

import re

import pytest

from tests.cuda import full_size
from tests.cuda.probe import EAGER
from tests.support.runs import ROOT
from tests.support.subsets import in_ci

pytestmark = [pytest.mark.slow, pytest.mark.null_driver]

LORA = "lora.rank=32"
ROWS = {
    "Wan 1.3B, LoRA": ["wan2.1-t2v-1.3b", LORA],
    "Wan 1.3B, in full": ["wan2.1-t2v-1.3b"],
    "Wan 14B, LoRA": ["wan2.1-t2v-14b", LORA],
    "Wan 2.2 5B, LoRA": ["wan2.2-ti2v-5b", LORA],
    "Wan 2.2 A14B, LoRA on both experts": ["wan2.2-t2v-a14b", LORA],
    "CogVideoX 5B, LoRA": ["cogvideox-5b", LORA],
    "LTX-Video, LoRA": ["ltx-video", LORA],
    "HunyuanVideo, LoRA": ["hunyuan-video", LORA],
}
OTHER_FAMILIES = {"wan2.1-vace-1.3b": 24, "hunyuan-video-1.5": 24, "ltx-2.3": 48, "minimax-h3": 80}


def documented_cells():
    """What the manual says that each job needs on each card, where it fits one."""
    page = (ROOT / "docs/devices.md").read_text()
    table = re.search(r"^\| Job \| Clip .*\n(?:\|.*\n)+", page, re.M)[0]
    header, _, *rows = (
        [cell.strip() for cell in row.split("|")[1:-1]] for row in table.splitlines()
    )
    return {
        (row[0], int(card)): need
        for row in rows
        for card, need in zip(header[3:], row[3:], strict=True)
        if need != "–" and "on 8 cards" not in row[0]
    }


CELLS = documented_cells()
SMALLEST = {row: min(card for own, card in CELLS if own == row) for row in ROWS}


def need_of(plan):
    if "stream_blocks" in plan:
        return "stream"
    if "offload_activations" in plan:
        return "offload"
    return next(mode for mode in ("full", "selective", "none") if f"{mode} in" in plan)


def assert_within_plan(trained):
    """A job that needs more than its plan's margin runs out of memory, and plans again."""
    peaks = f"Allocated {trained.allocated_gib:.1f} GiB, reserved {trained.reserved_gib:.1f}."
    print(peaks, *trained.plans, trained.steps[-1])
    assert len(trained.steps) == 3 and len(trained.plans) == 1
    assert trained.allocated_gib <= 1.05 * trained.planned_gib


@pytest.mark.parametrize(("row", "card"), in_ci(CELLS, ["Wan 1.3B, LoRA-16"]))
def test_a_documented_job_fits_its_card(row, card, tmp_path):
    preset, *settings = ROWS[row]
    trained = full_size.train(preset, card, tmp_path, *settings, EAGER)
    assert_within_plan(trained)
    # HunyuanVideo's tensors of over 3 GiB leave such holes that the allocator waits to unmap them.
    assert trained.steps[-1].syncs == 1 or preset == "hunyuan-video"
    assert need_of(trained.plans[0]) == CELLS[row, card]


@pytest.mark.exhaustive
@pytest.mark.parametrize("row", ROWS)
def test_a_documented_job_fits_its_smallest_card_compiled(row, tmp_path):
    preset, *settings = ROWS[row]
    trained = full_size.train(preset, SMALLEST[row], tmp_path, *settings)
    assert_within_plan(trained)
    assert [step.compiled > 0 for step in trained.steps] == [True, False, False]
    assert need_of(trained.plans[0]) == CELLS[row, SMALLEST[row]]


@pytest.mark.exhaustive
@pytest.mark.parametrize("preset", OTHER_FAMILIES)
def test_another_familys_lora_fits_its_plan(preset, tmp_path):
    assert_within_plan(full_size.train(preset, OTHER_FAMILIES[preset], tmp_path, LORA, EAGER))


@pytest.mark.exhaustive
@pytest.mark.parametrize("graphs", ["false", "true"])
def test_stable_diffusions_lora_fits_a_small_card(graphs, tmp_path):
    settings = [LORA, EAGER, f"train.cuda_graph={graphs}"]
    trained = full_size.train("stable-diffusion-1.5", 8, tmp_path, *settings)
    print(f"Reserved {trained.reserved_gib:.1f} GiB.", trained.steps[-1])
    assert len(trained.steps) == 3 and trained.steps[-1].syncs == 1


@pytest.mark.parametrize("stored", ["true", "false"])
def test_the_graphs_of_all_buckets_fit_the_plan(stored, tmp_path):
    """Without a store, the autoencoder runs while the graphs hold a step's activations."""
    settings = ["predictor.num_layers=4", "train.cuda_graph=true", "train.recompute=none", EAGER]
    trained = full_size.train("wan2.1-t2v-1.3b", 48, tmp_path, *settings, f"encode_once={stored}")
    assert_within_plan(trained)
    assert trained.steps[-1].captures == 0 < trained.steps[-1].replays
    # A job that fills its margin waits for the allocator to unmap its holes.
    assert trained.steps[-1].syncs == 1
