"""The index gives what a fresh scan gives, and reads only what has changed."""

import random
import shutil
import tarfile
import time

import pytest

import mm
from mm.data import store
from mm.data.scanning import scan
from tests.support import audit, media, runs


@pytest.fixture
def cold(tmp_path_factory, monkeypatch):
    """Call it to lose the user's cache, as in a new container."""

    def lose():
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        time.sleep(0.06)  # a file that has just been written is not trusted to stay as it is

    return lose


def scanned(path, index=None):
    config = mm.load_config({"data": {"path": path, "buckets": [[5, 32, 48]], "fps": 8}})
    data = scan(config.data, index=index)
    return data.fingerprint, [data[clip] for clip in range(len(data))], data.skipped


def pack(folder, name, *stems):
    with tarfile.open(folder / name, "w") as tar:
        for path in (p for stem in stems for p in sorted(folder.parent.glob(f"loose/{stem}.*"))):
            tar.add(path, path.name)


def test_a_restart_reads_only_the_files_that_changed(clips, tmp_path, cold):
    loose, index = shutil.copytree(clips, tmp_path / "loose"), tmp_path / "index"
    (shards := tmp_path / "shards").mkdir()
    pack(shards, "a.tar", "clip0", "clip1")
    pack(shards, "b.tar", "clip2")

    def read(folder):
        cold()
        with audit.reads() as paths:
            scanned(folder, index)
        return {path.name for path in paths if folder in (path, path.parent)}

    assert len(read(loose)) == 13 and read(shards) == {"shards", "a.tar", "b.tar"}
    assert read(loose) == read(shards) == set()
    (loose / "clip1.txt").write_text("edited")
    media.write_clip(loose / "clip2.mp4", 9)
    pack(shards, "b.tar", "clip2", "clip3")
    assert read(loose) == {"loose", "clip1.txt", "clip2.txt", "clip2.mp4"}
    assert read(shards) == {"shards", "b.tar"}


@pytest.mark.parametrize("manifest", [False, True])
@pytest.mark.slow
def test_after_any_edits_the_index_equals_a_fresh_scan(clips, tmp_path, cold, manifest):
    data, rng = shutil.copytree(clips, tmp_path / "data"), random.Random(0)
    edits = [
        lambda path: shutil.copy(clips / f"clip{rng.randrange(6)}.mp4", path),
        lambda path: path.with_suffix(".txt").write_text(f"caption {rng.randrange(10)}"),
        lambda path: path.with_suffix(".txt").unlink(missing_ok=True),
        lambda path: path.write_bytes(b"broken"),
        lambda path: path.unlink(missing_ok=True),
    ]
    for turn in range(25):
        path = data / rng.choice(["", "deep/er"]) / f"clip{rng.randrange(1, 4)}.mp4"
        path.parent.mkdir(parents=True, exist_ok=True)
        rng.choice(edits)(path)
        if manifest and turn % 5 == 0:
            rows = [f"{p.relative_to(data)},row {turn}" for p in sorted(data.rglob("*.mp4"))]
            (data / "metadata.csv").write_text("\n".join(["file_name,text", *rows]))
        kept = scanned(data, tmp_path / "index")
        cold()
        assert kept == scanned(data)


def test_a_finished_run_says_so_without_its_data(job, clips, tmp_path, caplog):
    job += [f"data.path={shutil.copytree(clips, tmp_path / 'data')}", "train.steps=1"]
    mm.train(job)
    shutil.rmtree(tmp_path / "data")
    with caplog.at_level("INFO"):
        mm.train(job)
    assert "already at step 1" in caplog.text


def test_runs_share_an_index_where_the_user_says(job, clips, tmp_path, cold):
    job += [f"data.index_dir={tmp_path}/index", "train.steps=1"]
    mm.train(job)
    cold()
    with audit.reads() as paths:
        mm.train(job, f"train.output_dir={tmp_path}/other")
    assert [path.suffix for path in paths if clips in path.parents] in ([".mp4"] * 2, [".mp4"] * 3)


@pytest.mark.slow
def test_a_large_store_is_gone_through_again_only_when_it_changes(job, clips, cold, monkeypatch):
    monkeypatch.setattr(store, "_CHECK_ALL_UP_TO", 0)
    job += ["encode_once=true", "train.global_batch_size=1", "data.workers=0"]
    run = mm.train(job, "train.steps=1")
    cold()
    asked, video_path = [], store.Store.video_path
    monkeypatch.setattr(
        store.Store, "video_path", lambda self, clip: asked.append(clip) or video_path(self, clip)
    )
    with audit.reads() as paths:
        mm.train(job, "train.steps=2")
    assert len(asked) == 1 and not [path for path in paths if clips in path.parents]
    (entry := next(run.glob("features/video/*/*"))).unlink()
    assert len(runs.metrics(mm.train(job, "train.steps=3"))) == 3 and entry.exists()
