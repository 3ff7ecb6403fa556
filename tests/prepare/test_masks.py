"""`mm prepare --mask`: each instance is marked in each frame, and a clip with none is dropped."""

import shutil

import cv2
import numpy as np
import pytest

from mm.prepare.detector import Detector
from mm.prepare.masks import steady_boxes
from mm.prepare.segmenter import Segmenter
from tests.support import media, runs
from tests.support.checking import SIZE, run
from tests.support.markers import KEEP_ALL, samples
from tests.support.preparing import Page, prepare, rows_of, save_table, table_of, texture
from tests.support.subsets import in_ci

FULL_SIZE = ("data.height=64", "data.width=128", "data.fps=24", "data.frames=25")


def walkers(seconds):
    """Nobody until 1.125 s. Then one red square crosses, and later another enters from below."""
    picture, frame = texture(0)[:64, :128] // 2, round(24 * seconds) - 27
    if frame >= 0:
        picture[8:28, 4 + 3 * frame : 24 + 3 * frame] = (255, 30, 30)
        picture[max(40, 80 - 2 * frame) : 64, 20:44] = (255, 30, 30)
    return picture


@pytest.fixture
def raw(tmp_path):
    media.encode(tmp_path / "raw/a.mp4", np.arange(54) / 24, draw=walkers, pixels="yuv444p")
    return tmp_path / "raw"


@pytest.fixture
def flags(tiny):
    models = ["--detector", tiny.detector, "--segmenter", tiny.segmenter]
    return ["--mask", "person", *models, *KEEP_ALL, "--min-motion", 0]


@pytest.fixture
def calls(monkeypatch):
    """Stand-ins for both models, which know a person by being red. Each call is noted."""
    names = []

    def detect(self, picture):
        names.append("detect")
        found = cv2.connectedComponentsWithStats((picture[..., 0] > 200).astype(np.uint8))[2][1:]
        return [[x / 128, y / 64, (x + w) / 128, (y + h) / 64, 0.95] for x, y, w, h, _ in found]

    def outline(self, picture, boxes):
        names.append("outline")
        mask = np.zeros(picture.shape[:2], bool)
        for left, top, right, bottom in (boxes * [128, 64, 128, 64]).round().astype(int):
            mask[top:bottom, left:right] = True
        return mask

    monkeypatch.setattr(Detector, "__call__", detect)
    monkeypatch.setattr(Segmenter, "__call__", outline)
    return names


@pytest.mark.slow
def test_masks_follow_each_instance_between_the_key_frames(raw, tmp_path, flags, calls):
    out = prepare(raw, tmp_path / "set", *flags)
    assert calls == ["detect"] * 12 + ["outline"] * 6  # of 54 frames
    [(pixels, mask)] = samples(out, *FULL_SIZE, kind="loss_mask")
    truth, marked = pixels > 200, mask > 127
    assert truth[-1, 40:].any() and not truth[0, 40:].any()
    # The nearest key frame's mask, unmoved, would overlap by under 0.45.
    assert ((truth & marked).sum((1, 2)) / (truth | marked).sum((1, 2))).min() > 0.75
    assert Page(out).tags.count("img") == 3


@pytest.mark.slow
def test_a_clip_without_the_subject_is_dropped_until_the_flags_change(raw, tmp_path, flags, calls):
    words = ["prepare", raw, *SIZE, "data.default_caption=x", "--output", out := tmp_path / "set"]
    assert "Dropped: 1 no subject." in run(*words, *flags)[2]
    first, count = rows_of(out), len(calls)
    for again in (flags, flags[6:], [*flags, "--mask-threshold", 0.8]):
        assert rows_of(prepare(raw, out, *again)) == first and len(first) == 1
        assert Page(out).reasons() == {"a.mp4": "no subject"}
    assert len(calls) == count

    status, _, said = run(*words, *flags, "--mask-threshold", 0.99)
    assert status == 2 and "no person in any clip" in said and rows_of(out) == first

    table = table_of(out)
    save_table(out, [*table, ["../raw/a.mp4", "0", "1.125", "mine", "no", "", ""]])
    assert "No subject was found in ../raw/a.mp4 (0 s" in run(*words, *flags)[2]
    table = table_of(out)
    assert "-empty-" in table[1][-1]
    table[1][-1] = ""
    save_table(out, table)
    assert "No subject" not in run(*words, *flags)[2] and table_of(out)[1][3:] == table[1][3:]
    (out / "clips.csv").unlink()
    assert len(rows_of(prepare(raw, out, *flags[6:]))) == 2


def test_doubtful_boxes_count_only_beside_sure_ones_and_a_gap_is_bridged():
    def box(left, score):
        return [left, 0, left + 0.4, 0.4, score]

    stray = [0.7, 0.7, 0.9, 0.9, 0.6]
    found = [[box(0, 0.5)], [box(0.1, 0.9), box(0.12, 0.6), stray], [], [box(0.2, 0.9)]]
    found += [[box(0.3, 0.5), stray], [box(0.4, 0.3)], []]
    lefts = [boxes[:, 0].round(2).tolist() for boxes in steady_boxes(found, 0.8)]
    assert lefts == [[0], [0.1], [0.15], [0.2], [0.3], [], []]


@pytest.mark.slow
def test_mistakes_are_refused_before_any_work(raw, tmp_path, tiny, flags):
    own_code = shutil.copytree(tiny.detector, tmp_path / "own")
    config = '{"model_type": "theirs", "auto_map": {"AutoConfig": "theirs.Config"}}'
    (own_code / "config.json").write_text(config)
    (own_code / "theirs.py").write_text("raise SystemExit")
    for words, message in (
        ([*flags, "--mask", "Person, trafic_light"], "Did you mean traffic light?"),
        ([*flags, "--mask", " ,"], "--mask needs a label"),
        ([*flags, "--detector", tiny.depth], "is not an object detector"),
        ([*flags, "--detector", own_code], "--detector: cannot load"),
        ([*flags, "--segmenter", tiny.detector], "is not a SAM 2 model"),
        (["--control", "depth", "--depth-model", tiny.detector], "is not a Depth Anything"),
        (["--transcriber", tiny.detector], "is not a Whisper model"),
        (["--control", "edges", "--depth-model", tiny.depth], "without --control depth"),
    ):
        status, _, said = run("prepare", raw, *SIZE, "--output", tmp_path / "set", *words)
        assert status == 2 and message in said, said
    assert not (tmp_path / "set").exists()


@pytest.mark.slow
@pytest.mark.exhaustive
def test_detr_offers_only_the_80_labels_that_coco_has_examples_of(raw, tmp_path):
    status, _, said = run("prepare", raw, *SIZE, "--output", tmp_path / "set", "--mask", "hat")
    assert status == 2 and "does not know 'hat'" in said
    assert len(said.split("It knows: ")[1].split(".")[0].split(", ")) == 80


@pytest.mark.slow
@pytest.mark.parametrize("kind", in_ci(["detector", "text_detector"], ["detector"]))
def test_the_models_run_on_an_accelerator_as_on_the_host(raw, tmp_path, tiny, flags, kind):
    words = ["prepare", raw, *SIZE, "data.default_caption=x", *flags, "--mask-rate", 1]
    words += ["--detector", getattr(tiny, kind), "--mask", "person,traffic light"]
    words += ["--mask-threshold", 0.1, "--control", "depth", "--depth-model", tiny.depth]
    assert run(*words, "--output", tmp_path / "host")[0] == 0
    outcome = runs.on_simulated(runs.on_card(*words, "--output", tmp_path / "card"))
    assert outcome["status"] == 0, outcome
    rows = rows_of(tmp_path / "host")
    assert rows == rows_of(tmp_path / "card") and all("-mask-" in r["loss_mask_path"] for r in rows)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_detr_and_sam2_find_the_man_in_the_car(footage, tmp_path):
    raw = tmp_path / "raw"
    raw.mkdir()
    (raw / "list.csv").write_text(f"path,end,caption\n{footage}/carphone_pristine.mp4,1.125,x\n")
    out = prepare(raw, tmp_path / "set", "--mask", "person", "--mask-rate", 1)
    [(_, mask)] = samples(out, "data.height=144", "data.width=176", kind="loss_mask")
    face, jacket, window, roof = (
        mask[:, y, x] for y, x in ((60, 85), (130, 50), (40, 160), (8, 20))
    )
    assert face.all() and jacket.all() and not window.any() and not roof.any()
