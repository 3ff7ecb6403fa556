"""What trains when the user says nothing: of portrait, short, long, shared and replaced clips."""

import json
import os
import shutil

import numpy as np
import pytest

import mm
from mm.common.progress import silent
from mm.data import index
from mm.data.scanning import bucketed, scan
from mm.data.splits import Clips
from mm.distributed.world import World
from mm.weights.checkpoint import latest_readable, write_manifest
from tests.support import media, recipes, runs
from tests.support.checking import check, listed, run


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    media.write_clip(folder / "a.mp4", 0, seconds=1.125, size=(64, 32))
    media.write_clip(folder / "b.mp4", 1, seconds=0.625, size=(64, 32))
    media.write_clip(folder / "c.mp4", 2, seconds=1.125, size=(32, 64))
    return folder


def trained(data):
    return [os.path.basename(data[clip].media.path) for clip in range(len(data))]  # noqa: PTH119


def clips_of(*words):
    return Clips(mm.load_config(*words), World(), silent)


def write_rows(path, rows):
    path.write_text("\n".join(json.dumps({"text": "a clip", **row}) for row in rows))
    return path


def as_released(run_folder, fingerprint):
    """Release 0.2.0 recorded no checksums beside the listed ones, and left no clips out."""
    folder, manifest = latest_readable(run_folder)
    write_manifest(folder, manifest.model_copy(update={"data": fingerprint}))
    shutil.rmtree(run_folder / "index")


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ([], [(9, 64, 32), (5, 64, 32), (9, 32, 64)]),
        (["data.frames=5"], [(5, 64, 32), (5, 64, 32), (5, 32, 64)]),
        (["data.height=16", "data.width=16"], [(9, 16, 16), (5, 16, 16), (9, 16, 16)]),
        (["data.frames=9", "data.height=16", "data.width=16"], [(9, 16, 16), (9, 16, 16)]),
        (["data.frames=5", "data.buckets=null"], [(5, 480, 832)] * 3),
    ],
)
def test_what_the_user_does_not_state_comes_from_the_data(mixed, stated, expected):
    config = mm.load_config("wan2.1-t2v-1.3b", f"data.path={mixed}", "data.fps=8", stated)
    for data in (config.data, mm.load_config(config).data):
        dataset = scan(data)
        assert [dataset.shape(clip) for clip in range(len(dataset))] == expected


@pytest.mark.parametrize("preset", ["cogvideox-5b-i2v", "vae-small"])
def test_a_model_of_one_size_and_an_autoencoder_keep_their_size(preset):
    assert mm.load_config(preset).data.buckets is None


def test_a_run_samples_at_its_usual_size_and_its_next_stage_is_not_bound_by_that(
    wan, mixed, tmp_path
):
    job = [f"data.path={mixed}", "data.fps=8", "train.steps=1", "train.device=cpu"]
    first = mm.train(f"from_pretrained={wan}", job, f"train.output_dir={tmp_path}/run")
    assert mm.load(first).config.data.shapes == [(9, 64, 32)]
    media.write_clip(tmp_path / "long/a.mp4", 0, seconds=2.125, size=(64, 128))
    later = mm.load_config(f"from_pretrained={first}", f"data.path={tmp_path}/long")
    assert scan(later.data).counts() == {(17, 64, 128): 1}


def test_long_uncut_files_are_refused_unless_a_window_is_given(job, tmp_path):
    path = media.encode(tmp_path / "raw/a.mp4", range(70), rate=1)
    path.with_suffix(".txt").write_text("a walk")
    with pytest.raises(mm.UserError, match=r"a\.mp4.*mm prepare, or set data\.window"):
        mm.train(job, f"data.path={path.parent}")
    assert "data.window" in check(path.parent, status=2)["said"]
    assert len(clips_of(job, f"data.path={path.parent}", "data.window=start")) == 1
    assert len(clips_of(job, f"data.path={path.parent}", "data.frames=61")) == 1  # over a tenth
    spans = write_rows(tmp_path / "raw/m.jsonl", [{"path": "a.mp4", "start": 3, "end": 5}])
    assert len(clips_of(job, f"data.path={spans}")) == 1


@pytest.fixture
def leaky(clips, tmp_path):
    media.write_clip(tmp_path / "leaky/other.mp4", 50)
    shutil.copy(clips / "clip1.mp4", tmp_path / "leaky/copy.mp4")
    (tmp_path / "leaky/copy.txt").write_text("a copy")
    return [f"validation.path={tmp_path}/leaky", "validation.draws=1"]


def test_a_clip_that_validates_does_not_train_and_stays_out(job, clips, leaky, tmp_path):
    rest = shutil.copytree(clips, tmp_path / "rest", ignore=shutil.ignore_patterns("clip1.*"))
    expected = mm.train(job, f"data.path={rest}", f"train.output_dir={tmp_path}/b", "train.steps=2")
    mm.train(job, leaky, "train.steps=1")
    runs.assert_same_curve(mm.train(job, "validation=null", "train.steps=2"), expected)
    assert ("clip1.mp4", "it also validates") in listed(
        check(clips, *leaky), "reason", part="skipped"
    )


def test_a_run_under_way_keeps_the_clips_that_it_trained_on(job, leaky):
    validation = [*leaky, "validation.draws=1"]
    shutil.rmtree(mm.train(job, validation, "data.on_overlap=keep", "train.steps=1") / "index")
    assert len(clips_of(job, validation)) == 6


def test_nothing_left_to_train_is_refused(job, clips):
    job.append(f"validation.path={clips}")
    with pytest.raises(mm.UserError, match="none is left.*data.on_overlap=keep"):
        mm.train(job)
    assert len(clips_of(job, "data.on_overlap=keep")) == 6
    data = clips_of(job, "validation.max_clips=2")
    held = {trained(data.held_out)[clip] for clip in data.held_out_clips}
    assert len(held) == 2 and set(trained(data.train)) == {f"clip{n}.mp4" for n in range(6)} - held


def test_a_recipe_with_its_own_dataset_does_not_validate_on_it(tmp_path):
    job = [*recipes.job(tmp_path), f"train.output_dir={tmp_path}/run"]
    with pytest.raises(mm.UserError, match="is the training data.*data.on_overlap=keep"):
        mm.train(job, f"validation.path={tmp_path}/train.pt")


def test_a_store_has_the_buckets_of_training_and_the_clips_that_were_left_out(wan, mixed, tmp_path):
    held = write_rows(tmp_path / "v.jsonl", [{"path": f"{mixed}/b.mp4"}])
    job = [f"from_pretrained={wan}", f"data.path={mixed}", "data.fps=8", "train.device=cpu"]
    job += [f"data.cache_dir={tmp_path}/store", f"train.output_dir={tmp_path}/run"]
    assert run("encode", *job, f"validation.path={held}")[0] == 0
    stored = ["load_video_features=true", "load_text_features=true", "train.steps=1"]
    assert len(runs.metrics(mm.train(job, stored))) == 1


def test_only_the_windows_and_pairs_that_validate_are_left_out(job, clips, tmp_path):
    whole = write_rows(tmp_path / "m.jsonl", [{"path": f"{clips}/clip0.mp4"}])
    late = write_rows(tmp_path / "v.jsonl", [{"path": f"{clips}/clip0.mp4", "start": 0.7}])
    data = clips_of(job, f"data.path={whole}", f"validation.path={late}", "data.window=all")
    assert data.train.starts.tolist() == [0]
    pairs = media.write_pairs(tmp_path / "p.csv", clips, [(0, 1), (2, 3), (3, 4)])
    held = media.write_pairs(tmp_path / "h.csv", clips, [(5, 4)])
    data = clips_of(job, "recipe=dpo", f"data.path={pairs}", f"validation.path={held}")
    assert trained(data.train) == [f"clip{n}.mp4" for n in range(4)]


@pytest.fixture
def large(clips, tmp_path, monkeypatch):
    """Writes a manifest that counts as large, with these fields in each row."""
    monkeypatch.setattr(index, "PROBE_ALL_UP_TO", 0)
    monkeypatch.setattr(index, "_SPOT_CHECKS", 2)
    folder = shutil.copytree(clips, tmp_path / "large")
    sizes = {"height": 48, "width": 64, "duration": 1.5}

    def write(**fields):
        rows = [{"path": f"clip{n}.mp4", **sizes, **fields} for n in range(6)]
        return write_rows(folder / "m.jsonl", rows)

    return write


@pytest.mark.parametrize(
    ("span", "start"), [({"cut": [4, 12], "fps": 6}, 0.5), ({"start": 30, "end": 31.5}, 0)]
)
def test_a_large_manifests_spans_are_placed_by_the_files(job, large, span, start):
    """The files have 8 frames a second, and are as long as the span that they were cut from."""
    data = clips_of(job, f"data.path={large(**span)}").train
    np.testing.assert_allclose([data[clip].media.span.start for clip in range(6)], start)


def test_a_large_run_of_the_last_release_keeps_its_frames(job, large):
    job += [f"data.path={large(cut=[2, 10], fps=7)}", "train.steps=1"]
    whole = scan(mm.load_config(job).data)
    released = bucketed(whole.config, whole.listing.as_stated, whole.included)
    as_released(mm.train(job), released.fingerprint)
    mm.train(job, "train.steps=2")
    np.testing.assert_allclose(clips_of(job).train.starts, 2 / 7)


def test_a_wholly_replaced_large_set_is_noticed(job, large):
    manifest = large()
    job += [f"data.path={manifest}", "train.steps=1"]
    mm.train(job)
    for n in range(6):
        media.write_clip(manifest.with_name(f"clip{n}.mp4"), 20 + n)
    with pytest.raises(mm.UserError, match=r"different dataset: \d replaced"):
        mm.train(job, "train.steps=2")
    status, _, said = run("check", *job)
    assert status == 2 and "different dataset" in said


def test_a_replaced_control_is_noticed_also_in_a_released_run(job, saved, clips, tmp_path):
    control = media.write_clip(tmp_path / "control.mp4", 30)
    rows = [{"path": f"{clips}/clip{n}.mp4", "control_path": str(control)} for n in range(2)]
    job += [
        f"from_pretrained={saved('vace')}",
        f"data.path={write_rows(tmp_path / 'm.jsonl', rows)}",
    ]
    folder = mm.train(job, "train.steps=1")
    as_released(folder, latest_readable(folder)[1].data.partition("-")[0])
    mm.train(job, "train.steps=2")
    media.write_clip(control, 31)
    with pytest.raises(mm.UserError, match="2 with other conditions"):
        mm.train(job, "train.steps=3")


def test_held_out_rows_cannot_change_a_runs_buckets_unnoticed(wan, mixed, tmp_path):
    rows = [{"path": f"{mixed}/a.mp4"}, {"path": f"{mixed}/b.mp4", "held_out": "yes"}]
    job = [f"from_pretrained={wan}", f"data.path={write_rows(tmp_path / 'm.jsonl', rows)}"]
    job += ["data.fps=8", "train.device=cpu", f"train.output_dir={tmp_path}/run"]
    mm.train(job, "train.steps=1", "validation.draws=1")
    media.write_clip(tmp_path / "big.mp4", 3, size=(256, 128))
    write_rows(tmp_path / "m.jsonl", [rows[0], {"path": "big.mp4", "held_out": "yes"}])
    with pytest.raises(mm.UserError, match="held-out clips have changed"):
        mm.train(job, "train.steps=2")


def test_check_fails_where_training_would_stop(clips, tmp_path):
    broken = shutil.copytree(clips, tmp_path / "broken")
    for n in range(4):
        media.damage(broken / f"clip{n}.mp4")
    cases = {
        "unusable: 4 of 6": [broken],
        "validation.path": [clips, f"validation.path={tmp_path}/nowhere"],
        "none is left": [clips, f"validation.path={clips}"],
        "4 of 6 clips": [clips, f"validation.path={broken}"],
    }
    for cause, words in cases.items():
        report = check(*words, status=2)
        assert "Training would stop" in report["said"] and cause in report["said"]
        assert report["clips"]
