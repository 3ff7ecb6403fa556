"""Finding loss masks and controls, and reading the masks in step with their clips."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import mm
from mm.data.loader import SampleReader
from mm.data.order import Sample
from mm.data.scanning import scan
from mm.media.writing import write_video
from tests.support import loss_masks, media, pipelines
from tests.support.checking import SIZE, check, listed, run


def picture(path, level=255, columns=slice(None)):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.zeros((32, 64), np.uint8)
    pixels[:, columns] = level
    Image.fromarray(pixels).save(path)


def stills(folder, *names):
    for name in names:
        picture(folder / name, 200)
        (folder / name).with_suffix(".txt").write_text("a")
    return folder


def named(report, root, column="loss_mask_path"):
    return [
        (name, path and Path(path).relative_to(root).as_posix())
        for name, path in listed(report, column)
    ]


def square(frames, height, width):
    """It crosses the picture from corner to corner."""
    clip = np.zeros((frames, height, width, 3), np.uint8)
    for frame in range(frames):
        top, left = (side // 2 * frame // frames for side in (height, width))
        clip[frame, top : top + height // 2, left : left + width // 2] = 255
    return clip


@pytest.mark.parametrize("mask", ["mask.mp4", "frames"])
def test_a_mask_follows_its_clips_span_window_and_crop(tmp_path, mask):
    write_video(tmp_path / "a.mp4", square(32, 96, 128), 8)
    write_video(tmp_path / "mask.mp4", square(32, 96, 128)[:, ::2, ::2], 8)
    loss_masks.write_frames(tmp_path / "frames", square(32, 96, 128))
    row = {"video": "a.mp4", "caption": "a", "start": 1, "crop": [16, 112, 0, 96]}
    manifest = loss_masks.write_manifest(tmp_path / "m.jsonl", [row | {"Loss Mask Path": mask}])
    data = mm.load_config(f"data.path={manifest}", SIZE, "data.window=random", "data.crop=random")
    read = SampleReader(scan(data.data), 0)
    samples = [read(Sample(step, 0, 0, (9, 32, 64))) for step in range(4)]
    for sample in samples:
        assert (sample.loss_mask.float() - sample.video[0]).abs().mean() < 4
    assert (samples[0].loss_mask.float() - samples[1].loss_mask).abs().mean() > 20


def test_a_folder_is_matched_by_name_and_holds_no_clips(tmp_path):
    root = stills(tmp_path / "set", "a.png", "b.v2.jpg", "Caf\u00e9.png", "none.png", "sub/a.png")
    for name in ("a.jpg", "b.v2.png", "cafe\u0301.PNG", "sub/a.png", "spare.png"):
        picture(root / "cut" / name)
    report = check(root, f"data.loss_mask_dir={root}/cut", "data.default_caption=a")
    assert named(report, root / "cut") == [
        ("Caf\u00e9.png", "cafe\u0301.PNG"),
        ("a.png", "a.jpg"),
        ("b.v2.jpg", "b.v2.png"),
        ("none.png", None),
        ("a.png", "sub/a.png"),
    ]
    assert not report["skipped"] and "4 of 5 clips have a loss mask" in report["said"]
    shutil.rmtree(root / "cut/sub")
    assert "could belong to" in check(root, f"data.loss_mask_dir={root}/cut", status=2)["said"]


def test_each_dataset_has_its_own_folders_and_a_row_comes_first(tmp_path):
    write_video(tmp_path / "a.mp4", square(9, 32, 64), 8)
    loss_masks.write_frames(tmp_path / "controls/a", square(9, 32, 64))
    stills(tmp_path / "stills", "a.png")
    for name in ("own.png", "masks/a.png"):
        picture(tmp_path / name)
    row = {"video": "a.mp4", "caption": "a", "loss_mask_path": "own.png"}
    manifest = loss_masks.write_manifest(tmp_path / "m.jsonl", [row])
    both = f"[{{path: {manifest}, control_dir: {tmp_path}/controls}}, {{path: {tmp_path}/stills}}]"
    report = check(both, f"data.loss_mask_dir={tmp_path}/masks")
    assert named(report, tmp_path) == [("a.mp4", "own.png"), ("a.png", "masks/a.png")]
    assert named(report, tmp_path, "control_path") == [("a.mp4", "controls/a"), ("a.png", None)]


def test_validation_clips_do_not_get_the_masks_of_their_namesakes(tmp_path):
    picture(tmp_path / "masks/a.png")
    words = [f"data.path={stills(tmp_path / 'set', 'a.png')}", *SIZE]
    words += [f"validation.path={stills(tmp_path / 'held', 'a.png')}"]
    config = mm.load_config(words, f"data.loss_mask_dir={tmp_path}/masks")
    assert scan(config.data).named_files(0) and not scan(config.held_out).named_files(0)


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("data.loss_mask_dir={}/absent", "absent is not a folder"),
        ("data.loss_mask_dir={}/set", "holds the clips"),
        ("data.control_dir={}/others", "data.control_dir: no file in"),
        ("data.masklabel=true", "no clip has a -masklabel.png"),
    ],
)
def test_a_key_that_finds_nothing_is_refused(tmp_path, word, message):
    picture(tmp_path / "others/a_depth.png")
    root = stills(tmp_path / "set", "a.png")
    assert message in check(root, word.format(tmp_path), status=2)["said"]


def test_masklabels_serve_on_request_and_show_on_the_sheet(tmp_path):
    root = stills(tmp_path / "set", "a.png")
    picture(root / "a-masklabel.png", columns=slice(32))
    words = ["check", f"data.path={root}", *SIZE, "--sheet", tmp_path / "sheet.png"]

    def halves():
        sheet = Image.open(tmp_path / "sheet.png").convert("L")
        return [sheet.getpixel((x, 60)) for x in (60, 170)]

    assert "set data.masklabel=true" in run(*words)[2]
    assert halves() == [200, 200]
    _, printed, said = run(*words, "data.masklabel=true")
    assert "1 clip(s) name a loss mask file." in printed and "not used" not in said
    assert halves()[0] == 200 and halves()[1] < 100


def test_a_clip_whose_mask_is_black_is_skipped(tmp_path):
    root = stills(tmp_path / "set", "a.png", "b.png")
    picture(root / "a-masklabel.png", 3)  # as compression leaves it
    ((name, reason),) = listed(check(root, "data.masklabel=true"), "reason", part="skipped")
    assert name == "a.png" and "black wherever the clip trains" in reason
    picture(root / "b-masklabel.png", 0)
    assert "2 of 2 clips" in check(root, "data.masklabel=true", status=2)["said"]


def test_a_random_window_may_miss_the_subject(tmp_path):
    mask = square(32, 32, 64)
    write_video(tmp_path / "a.mp4", mask, 8)
    mask[:-8] = 0
    write_video(tmp_path / "mask.mp4", mask, 8)
    row = {"video": "a.mp4", "caption": "a", "loss_mask_path": "mask.mp4"}
    manifest = loss_masks.write_manifest(tmp_path / "m.jsonl", [row])
    assert not check(manifest, "data.window=random")["skipped"]
    assert check(manifest, status=2)["skipped"]


def test_recipes_that_cannot_apply_a_mask_refuse_it(job, tmp_path):
    root = stills(tmp_path / "set", "a.png")
    picture(root / "a-masklabel.png")
    vae = [*pipelines.VAE_JOB, *pipelines.TINY_VAE, f"train.output_dir={tmp_path}/vae"]
    for words in (vae, [*job, "recipe=distill"]):
        words = ["check", *words, f"data.path={root}", "data.masklabel=true"]
        status, _, said = run(*words)
        assert status == 2 and "data.use_loss_masks=false" in said
        assert run(*words, "data.use_loss_masks=false")[0] == 0


def test_a_run_that_ignored_the_column_can_keep_its_data(tmp_path):
    stills(tmp_path, "a.png", "mask.png")

    def fingerprint(cells, *words):
        row = {"video": "a.png", "caption": "a"} | cells
        manifest = loss_masks.write_manifest(tmp_path / "m.jsonl", [row])
        return scan(mm.load_config(f"data.path={manifest}", SIZE, *words).data).fingerprint

    cells = {"loss_mask_path": "mask.png"}
    assert fingerprint({}) == fingerprint(cells, "data.use_loss_masks=false") != fingerprint(cells)


@pytest.mark.slow
def test_prepare_carries_masks_that_are_named_after_their_clips(tmp_path):
    (root := tmp_path / "set").mkdir()
    media.write_stills(root, 1)
    (clip,) = (path for path in root.iterdir() if path.suffix != ".txt")
    label = shutil.copy(clip, root / f"{clip.stem}-masklabel.png")
    status, _, said = run(
        "prepare", root, "--output", tmp_path / "out", *SIZE, "data.masklabel=true"
    )
    assert status == 0, said
    ((_, path),) = listed(check(tmp_path / "out"), "loss_mask_path")
    assert Path(path).samefile(label)
