"""Datasets in `data.path` with their own repeats, sizes and windows."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import mm
from mm.checkpoint.settings import load_job
from mm.common.errors import UserError
from mm.config.data import DataConfig
from mm.data import check
from mm.data.cutting import cut_windows
from mm.data.order import Order, order_of
from mm.data.scanning import scan
from mm.data.splits import held_out_of
from mm.planning.workload import Workload
from tests.support import checking, media, runs

SHAPES = [(1, 16, 16), (5, 16, 32), (9, 32, 32)]
CLIPS = st.lists(st.tuples(st.integers(0, 2), st.integers(1, 6)), min_size=1, max_size=30)


def listed(*sources):
    return json.dumps([{**source, "path": str(source["path"])} for source in sources])


def epoch(order, number=0):
    first = number * order.steps_per_epoch + 1
    return [s for step in range(first, first + order.steps_per_epoch) for s in order.samples(step)]


@pytest.fixture(scope="module")
def stills(tmp_path_factory):
    media.write_stills(folder := tmp_path_factory.mktemp("stills"), 2)  # 48 x 48
    return folder


@given(CLIPS, st.integers(1, 7), st.integers(0, 3))
def test_each_clip_comes_as_often_as_it_repeats_apart_from_the_last_batch(clips, size, number):
    bucket, repeats = np.array(clips).T
    order = Order(SHAPES, bucket, size, seed=0, repeats=repeats)
    drawn = epoch(order, number)
    extra = np.bincount([sample.clip for sample in drawn]) - repeats
    assert extra.min() >= 0 and extra.sum() == -repeats.sum() % size
    assert all(sample.shape == SHAPES[bucket[sample.clip]] for sample in drawn)
    step = drawn[-1].step
    assert Order(SHAPES, bucket, size, seed=0, repeats=repeats).samples(step) == drawn[-size:]


@given(st.integers(1, 12), st.integers(0, 40), st.integers(1, 9), st.booleans())
def test_windows_start_where_their_stride_or_count_says(frames, spare, number, by_stride):
    key = "window_stride" if by_stride else "window_count"
    config = DataConfig(path=[{"path": "a", key: number}, {"path": "b"}], fps=8)
    seconds = np.full(2, (frames + spare) / 8)
    clips, offsets, lengths = cut_windows(config, np.arange(2), seconds, np.full(2, frames))
    starts = list(range(0, spare + 1, number))
    if not by_stride:
        starts = sorted({int(start + 1e-9) for start in np.linspace(0, spare, number)})
    assert clips.tolist() == [0] * len(starts) + [1]
    assert (8 * offsets).tolist() == pytest.approx([*starts, 0])
    assert (8 * lengths).tolist() == pytest.approx([frames] * len(starts) + [frames + spare])


def test_repeats_even_out_a_small_and_a_large_folder(clips, stills, tmp_path):
    path = listed({"path": stills, "repeats": 3}, {"path": clips})
    config = mm.load_config(f"data.path={path}", checking.SIZE)
    dataset = scan(config.data)
    names = Counter(Path(dataset[s.clip].media.file).name for s in epoch(order_of(dataset, 4, 0)))
    assert names == {"still0.png": 3, "still1.png": 3} | {f"clip{n}.mp4": 1 for n in range(6)}
    words = [f"data.path={path}", *checking.SIZE, f"train.output_dir={tmp_path}"]
    _, printed, _ = checking.run("check", *words, "train.global_batch_size=4")
    assert f"Source 0, {stills.as_posix()}: 2 clip(s), 3 repeats, 50% of the samples." in printed
    assert "3 step(s) per epoch" in printed and "kohya" not in printed


def test_a_share_near_the_whole_is_not_rounded_to_it(clips, stills, tmp_path):
    path = listed({"path": stills, "weight": 999}, {"path": clips, "weight": 1})
    words = [f"data.path={path}", *checking.SIZE, f"train.output_dir={tmp_path}"]
    printed = checking.run("check", *words)[1]
    assert "99.90% of the samples" in printed and " 0.10% of the samples" in printed


def test_weights_are_reported_as_shares(clips, stills):
    report = checking.check(listed({"path": stills, "weight": 3}, {"path": clips, "weight": 1}))
    assert [(s["clips"], s["share"]) for s in report["sources"]] == [(2, 0.75), (6, 0.25)]


@pytest.mark.parametrize(
    ("data", "own", "bucket", "others"),
    [  # The clips have 12 frames of 48 x 64.
        ({"frames": 5, "height": 16, "width": 32}, {"height": 96, "width": 96}, (5, 96, 96), None),
        ({"frames": 5, "height": 16, "width": 32}, {"frames": 1}, (1, 16, 32), None),
        ({}, {"frames": 5}, (5, 48, 64), (9, 48, 64)),
        ({}, {"height": 32, "width": 32}, (9, 32, 32), (9, 48, 64)),
        ({"frames": 5, "height": 16, "width": 32}, {"buckets": [[9, 64, 64]]}, (9, 64, 64), None),
        (
            {"frames": 5, "height": 16, "width": 32},
            {"buckets": "auto_size", "height": 32, "width": 96},
            (5, 48, 64),
            None,
        ),
        ({"buckets": [[5, 16, 32]]}, {"frames": 9}, (9, 16, 32), None),
        (
            {"buckets": "auto", "frames": 5, "height": 64, "width": 64},
            {"buckets": None},
            (5, 64, 64),
            (5, 48, 64),
        ),
    ],
)
def test_what_a_dataset_states_is_fixed_and_the_rest_is_as_for_data(
    clips, data, own, bucket, others
):
    path = [{"path": clips, **own}, clips]
    config = mm.load_config({"data": {"path": path, "fps": 8, **data}})
    for data in (config.data, DataConfig(**config.as_tree()["data"])):  # as a run stores it
        dataset = scan(data)
        assert dataset.counts(0) == {bucket: 6}
        assert dataset.counts(1) == {others or (5, 16, 32): 6}


def test_sources_with_sizes_do_not_sway_the_buckets_of_the_others(clips, tmp_path):
    for index in range(7):  # These would be the commonest, and make the size smaller.
        media.write_clip(tmp_path / f"{index}.mp4", index, 0.7, size=(24, 32))
    path = [{"path": tmp_path, "height": 32, "width": 32}, clips]
    dataset = scan(mm.load_config({"data": {"path": path, "fps": 8}}).data)
    assert dataset.counts() == {(9, 48, 64): 6, (5, 32, 32): 7}


def test_a_folder_may_be_listed_for_lengths_that_its_clips_do_not_all_have(clips):
    path = listed(*({"path": clips, "frames": frames} for frames in (5, 17, 33)))
    report = checking.check(path, "data.on_error=fail")
    assert [source["clips"] for source in report["sources"]] == [6, 0, 0] and not report["skipped"]
    said = checking.check(listed({"path": clips, "frames": 17}), status=2)["said"]
    assert "too short" in said
    weighted = listed(*({"path": clips, "frames": frames, "weight": 1} for frames in (5, 17)))
    assert "data.path.1 needs more frames" in checking.check(weighted, status=2)["said"]


def test_a_clip_that_validates_trains_at_no_size(clips, tmp_path):
    for name in ("clip0.mp4", "clip0.txt"):
        shutil.copy(clips / name, tmp_path)
    path = listed({"path": clips, "repeats": 2}, {"path": clips, "frames": 5, "window": "all"})
    report = checking.check(path, f"validation.path={tmp_path}")
    assert [source["clips"] for source in report["sources"]] == [5, 10]
    assert ("clip0.mp4",) not in checking.listed(report)


@pytest.mark.parametrize("clips_sizes", [{"frames": 5, "height": 16, "width": 32}, {}])
def test_other_clips_validate_at_the_sizes_that_train(
    clips, stills, held_out, clips_sizes, tmp_path
):
    shutil.copytree(held_out, held := tmp_path / "held")
    Image.fromarray(media.scene(7, 48, 48)).save(held / "still.png")
    (held / "still.txt").write_text("a still")
    path = listed({"path": stills, "height": 96, "width": 96}, {"path": clips, **clips_sizes})
    config = mm.load_config(f"data.path={path}", f"validation.path={held}", checking.SIZE)
    expected = tuple(clips_sizes.values()) or (9, 32, 64)
    assert held_out_of(config, scan(config.data)).counts() == {expected: 3, (1, 96, 96): 1}


def test_the_contact_sheet_shows_every_dataset_and_each_clip_once(clips, stills, monkeypatch):
    labels = []
    draw = check.grid
    monkeypatch.setattr(check, "grid", lambda *given: labels.extend(given[1]) or draw(*given))
    checking.check(listed({"path": stills, "repeats": 500}, {"path": clips}))
    shown = sorted(label.split()[1] for label in labels)
    assert shown == [*(f"clip{n}.mp4" for n in range(6)), "still0.png", "still1.png"]


def test_a_dataset_without_a_usable_clip_is_refused_with_the_cause(clips, stills):
    said = checking.check(
        listed({"path": stills}, {"path": clips}), "data.skip_stills=true", status=2
    )["said"]
    assert "still0.png: a still" in said and "data.skip_stills=false" in said


def test_pairs_repeat_together(clips, tmp_path):
    first = media.write_pairs(tmp_path / "a.csv", clips, [(0, 1)])
    second = media.write_pairs(tmp_path / "b.csv", clips, [(2, 3), (4, 5)])
    path = [{"path": first, "repeats": 2, "frames": 5}, second]
    dataset = scan(DataConfig(path=path, pairs=True, frames=9, height=32, width=32, fps=8))
    drawn = sorted((sample.clip, sample.shape[0]) for sample in epoch(order_of(dataset, 2, 0)))
    assert drawn == [(0, 5), (0, 5), (2, 9), (4, 9)] and dataset.epoch_samples == 4


def test_a_folders_name_changes_nothing_and_is_pointed_out(stills, tmp_path):
    for name in ("10_hero", "2024_trip"):
        shutil.copytree(stills, tmp_path / "img" / name)
    words = [*checking.SIZE, f"train.output_dir={tmp_path / 'run'}", "train.global_batch_size=1"]
    _, printed, _ = checking.run("check", f"data.path={tmp_path / 'img'}", *words)
    assert "4 step(s) per epoch" in printed and "such as 10_hero. " in printed
    assert f"mm import {(tmp_path / 'img').as_posix()} --output" in printed
    hero = tmp_path / "img/10_hero"
    assert checking.check(hero)["numbered_folders"] == [hero.as_posix()]
    assert checking.check(hero, "data.path.0.repeats=10")["numbered_folders"] == []


@pytest.mark.parametrize(
    "words",
    [
        ["data.path=a", "data.path.0.repeats=10", "data.path.1=b"],
        ["data.path=[a, b]", "data.path.0.repeats=10"],
        ["data.path.0.path=a", "data.path.0.repeats=10", "data.path.1.path=b"],
        ["data.path={path: a, repeats: 10}", "data.path.1.path=b"],
    ],
)
def test_overrides_reach_a_dataset_however_it_was_written(words):
    found = [(Path(item.path).name, item.repeats) for item in mm.load_config(words).data.datasets]
    assert found == [("a", 10), ("b", None)]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("data.repeats=3", r"Did you mean data\.path\.0\.repeats\?"),
        ("num_repeats=3", r"Did you mean data\.path\.0\.repeats\?"),
        ("data.path.1.num_repeats=3", r"Did you mean data\.path\.1\.repeats\?"),
        ("train.height=32", r"Did you mean data\.height"),
        ("data.path.1.repeats=0", r"data\.path\.1\.repeats=0: should be greater"),
        ("data.path.1.repeats=1.5", r"data\.path\.1\.repeats=1\.5"),
        ("data.path.weight=1 data.path.1.repeats=2", "weights or repeats, not both"),
        ("data.path.loss_weight=0", "every loss_weight is 0"),
        ("data.path.1.height=50", r"data\.path\.1\.height=50 does not fit"),
        ("data.path.1.frames=8", r"data\.path\.1\.frames=8 does not fit"),
        ("validation.path=v validation.path.0.width=50", r"validation\.path\.0\.width=50"),
        ("data.path.1.buckets=[[5,32,50]]", r"data\.path\.1\.buckets \[5, 32, 50\]: width=50"),
        ("data.path.1.window=random load_video_features=true", r"data\.path\.1\.window=random"),
        ("data.path.1.window=start data.path.1.window_count=2", "need window=all"),
    ],
)
def test_mistakes_name_the_key(wan, words, message):
    with pytest.raises(UserError, match=message):
        mm.load_config(f"from_pretrained={wan}", "data.path=[a, b]", words.split())


def test_the_plan_is_for_the_sample_with_the_most_tokens(job, clips, stills):
    # The still has fewer pixels than a clip of 9 x 32 x 48, and twice its tokens.
    path = listed({"path": stills, "frames": 1, "height": 96, "width": 96}, {"path": clips})
    config = mm.load_config(job, f"data.path={path}", "data.frames=9")
    for workload in (Workload.of(config, [scan(config.data)]), Workload.assumed(config)):
        assert (workload.largest, workload.smallest) == ((1, 96, 96), (9, 32, 48))


@pytest.mark.slow
def test_a_run_stores_resumes_and_notices_other_settings(job, clips, stills, tmp_path, unbroken):
    path = listed(
        {"path": stills, "repeats": 2, "height": 64, "width": 64, "loss_weight": 0.5},
        {"path": clips, "frames": 9},
        {"path": clips, "height": 48, "width": 64, "buckets": "auto_size"},
    )
    more = [f"data.path={path}", "train.global_batch_size=4", "data.workers=0"]
    more += ["data.stages=[{until: 1, scale: 0.5}]"]
    run = mm.train(job, more, "train.steps=2", "encode_once=true")
    again = f"train.output_dir={run}"
    for change, said in [
        ("data.path.0.repeats=3", "data.path.0.repeats was 2 and is now 3"),
        ("data.path.1.height=64", "data.path.1.height was left out and is now 64"),
    ]:
        with pytest.raises(UserError, match=f"{said}.*data.on_change=continue"):
            mm.train(again, "train.steps=4", change)
        status, _, refusal = checking.run("check", *job, *more, change)
        assert status == 2 and said in refusal
    runs.assert_same_curve(mm.train(again, "train.steps=4"), unbroken(*more))
    assert mm.load(run).config.data.shapes == [(9, 32, 48)]

    mm.train(again, "train.epochs=1", "data.path.0.repeats=4", "data.on_change=continue")
    last = runs.metrics(run)[-1]
    assert last["step"] == (2 * 4 + 6 + 6) / 4 and "changed setting(s)" in last["data_change"]
    assert load_job(again).data.datasets[0].repeats == 4


@pytest.mark.slow
def test_what_follows_a_run_takes_the_sizes_that_it_trained_at(
    wan, clips, held_out, features, tmp_path
):
    path = listed({"path": clips, "frames": 5, "height": 32, "width": 32})
    words = [f"from_pretrained={wan}", f"data.path={path}", "data.fps=8", "train.steps=1"]
    words += [f"validation.path={held_out}", "validation.draws=1"]
    run = mm.train(words, "train.global_batch_size=1", f"train.output_dir={tmp_path / 'run'}")
    other = [f"data.path={held_out}", f"train.output_dir={tmp_path / 'next'}"]
    for start in ([f"from_pretrained={run}"], ["recipe=distill", f"distill.teacher={run}"]):
        assert mm.load_config(start, other).data.all_shapes == [(5, 32, 32)]
    words = ["--data", held_out, "--features", features, "--output", tmp_path / "report"]
    status, _, said = checking.run(
        "eval", run, *words, "--samples", 1, "--max-prompts", 1, "--steps", 1
    )
    assert status == 0 and "(3 at 5x32x32)" in said
    (model,) = json.loads((tmp_path / "report/report.json").read_text())["models"]
    assert model["val_loss"] == pytest.approx(runs.val_losses(run)[-1], 1e-5)
