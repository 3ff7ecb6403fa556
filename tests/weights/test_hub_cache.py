"""The same weights have one digest wherever they lie, and a failed download is named as such."""

import hashlib
import json
from types import SimpleNamespace

import numpy as np
import pytest
from hf_xet import hash_files
from huggingface_hub import file_download
from safetensors.numpy import save_file

import mm
from mm.cli import main
from mm.common.errors import UserError
from mm.weights.digests import is_digest_of
from mm.weights.location import Location

ID = "someone/part"
SHARDS = ["model-1.safetensors", "model-2.safetensors"]


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "part").mkdir()
    (folder / "config.json").write_text("{}")
    for number, name in enumerate(SHARDS):
        save_file({name: np.full(3, number, np.float32)}, folder / name)
    index = {"weight_map": {name: name for name in SHARDS}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def digest(hashes):
    return hashlib.sha256(json.dumps([sorted(hashes), {}]).encode()).hexdigest()


def part(root):
    return SimpleNamespace(weights_digest=Location(str(root)).digest)


@pytest.mark.parametrize("shared", [1, 2])
def test_a_cache_that_links_to_xet_hashes_gives_the_digest_of_a_copy(folder, hub, tmp_path, shared):
    hub(ID, folder)
    sha256 = [hashlib.sha256((folder / name).read_bytes()).hexdigest() for name in SHARDS]
    xet = [info.hash for info in hash_files([str(folder / name) for name in SHARDS])]
    for own, common in list(zip(sha256, xet, strict=True))[:shared]:
        blob = tmp_path / "hub/models--someone--part/blobs" / own
        (tmp_path / "hub/blobs" / common[:2]).mkdir(parents=True, exist_ok=True)
        blob.rename(tmp_path / "hub/blobs" / common[:2] / common)
        blob.symlink_to(f"../../blobs/{common[:2]}/{common}")

    assert is_digest_of(digest(xet[:shared] + sha256[shared:]), part(ID))
    assert is_digest_of(digest(xet), part(folder))
    assert part(ID).weights_digest() == part(folder).weights_digest() == digest(sha256)
    save_file({SHARDS[0]: np.full(3, 7, np.float32)}, folder / SHARDS[0])
    assert not is_digest_of(digest(xet), part(folder))
    assert not is_digest_of(digest(sha256), part(folder))


@pytest.mark.parametrize("error", [RuntimeError("CAS service error"), ConnectionError("reset")])
def test_a_failed_download_is_not_blamed_on_the_repository(folder, server, monkeypatch, error):
    def fail(*_, **__):
        raise error

    server.repos[ID] = folder
    Location(ID).require("model.safetensors.index.json")
    monkeypatch.setattr(file_download, "http_get", fail)
    with pytest.raises(UserError, match=f"download of {SHARDS[0]} from {ID} failed: {error}"):
        Location(ID).weight_files()
    with pytest.raises(UserError, match="download of config.json"):
        Location(ID).file("config.json")
    with pytest.raises(UserError, match=f"cache lacks {SHARDS[0]}, and the hub is out of reach"):
        Location(ID, offline=True).weight_files()


@pytest.mark.parametrize("listed", [None, [], {}, {"a": 1}, {"a": []}])
def test_a_damaged_index_of_shards_is_refused(folder, listed):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": listed}))
    with pytest.raises(UserError, match="is damaged"):
        Location(str(folder)).weight_files()


def test_a_run_and_a_store_that_hold_xet_hashes_still_open(job, tmp_path, monkeypatch):
    def xet_hashes(files):
        return sorted(info.hash for info in hash_files(list(map(str, files))))

    job += [f"data.cache_dir={tmp_path}/store", "lora.rank=2"]
    stored = ["load_video_features=true", "load_text_features=true"]
    with monkeypatch.context() as released:
        released.setattr("mm.weights.location.weight_hashes", xet_hashes)
        assert main(["encode", *job]) == 0
        run = mm.train(job, stored, "train.steps=1")
    entries = set(tmp_path.glob("store/*/*/*"))
    assert main(["encode", *job]) == 0
    assert set(tmp_path.glob("store/*/*/*")) == entries
    mm.train(job, stored, "train.steps=2")
    assert (run / "checkpoints/step-000002").is_dir()
    assert mm.load(run, "train.device=cpu").generate("a", steps=1).shape == (5, 32, 48, 3)
