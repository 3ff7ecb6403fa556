"""What a newer release stored is refused by that name and left alone. A retired key is dropped."""

import hashlib
import json

import pytest

import mm
from mm.checkpoint.retention import prune
from mm.cli import main
from mm.config.schema import CheckpointConfig
from tests.support import runs

NEWER = {
    "format": (lambda fields: fields.update(format_version=2), "format version 2"),
    "field": (lambda fields: fields.update(hours=1.5), "hours"),
    "type": (lambda fields: fields.update(data={"clips": "abc"}), "another form"),
    "section": (lambda fields: fields["config"].update(future={"on": 1}), "future"),
    "key": (lambda fields: fields["config"]["train"].update(future=1), "train.future"),
    "choice": (lambda fields: fields["config"]["train"].update(optimizer="x"), "train.optimizer"),
    "recipe": (lambda fields: fields["config"].update(recipe="future"), "recipe"),
    "part": (lambda fields: fields["config"]["predictor"].update(future=1), "predictor.future"),
    "model": (lambda fields: fields["config"]["ae"].update(model_id="x"), "ae.model_id=x"),
}


def rewrite(checkpoint, change):
    """As another release would have written it, with a checksum that holds."""
    fields = json.loads((path := checkpoint / "checkpoint.json").read_text())
    del fields["checksum"]
    change(fields)
    checksum = hashlib.sha256(json.dumps([fields], sort_keys=True).encode()).hexdigest()
    path.write_text(json.dumps(fields | {"checksum": checksum}))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_newer_checkpoint_is_refused_by_every_reader_and_left_alone(job, tmp_path, capsys):
    run = mm.train(job, "checkpoint.every=1", "train.steps=2")
    manifest = run / "checkpoints/step-000002/checkpoint.json"
    original = manifest.read_bytes()
    for change, evidence in NEWER.values():
        manifest.write_bytes(original)
        rewrite(manifest.parent, change)
        before = contents(run)
        said = f"step-000002 is from a newer release: .*{evidence}"
        with pytest.raises(mm.UserError, match=said):
            mm.train(job, "checkpoint.keep=1")
        with pytest.raises(mm.UserError, match=said):
            mm.load(run)
        with pytest.raises(mm.UserError, match=said):
            mm.load_config(f"from_pretrained={run}")
        assert main(["export", str(run), "--output", f"{tmp_path}/out"]) == 2
        assert "is from a newer release" in capsys.readouterr().err
        assert contents(run) == before


def test_a_newer_lora_run_says_so_as_an_adapter_and_as_a_start(job, wan):
    run = mm.train(job, "lora.rank=2", "train.steps=1")
    rewrite(run / "checkpoints/step-000001", lambda f: f["config"]["lora"].update(future=1))
    with pytest.raises(mm.UserError, match="newer release: .*future"):
        mm.load(wan, lora=[str(run)])
    with pytest.raises(mm.UserError, match="newer release: .*future"):
        mm.load_config(f"from_pretrained={wan}", f"lora.from_pretrained={run}")


def test_pruning_passes_over_a_newer_checkpoint(job):
    run = mm.train(job, "checkpoint.every=1", "train.steps=3")
    rewrite(run / "checkpoints/step-000001", NEWER["field"][0])
    prune(run, CheckpointConfig(keep=1), "", None)
    assert runs.checkpoints(run) == ["step-000001", "step-000003"]


def test_a_typo_beside_a_stored_config_is_not_blamed_on_a_release(job):
    run = mm.train(job, "train.steps=1")
    for use in (lambda typo: mm.load(run, typo), lambda typo: mm.train(job, typo)):
        with pytest.raises(mm.UserError, match="^Unknown key train.stpes"):
            use("train.stpes=3")


@pytest.mark.parametrize("change", [{"format_version": 2}, {"codecs": {}}], ids=str)
def test_a_newer_feature_store_is_refused_and_left_alone(job, tmp_path, capsys, change):
    (store := tmp_path / "store").mkdir()
    (store / "store.json").write_text(json.dumps({"format_version": 1, "weights": {}} | change))
    before = contents(store)
    assert main(["encode", *job, f"data.cache_dir={store}"]) == 2
    assert "store.json is from a newer release" in capsys.readouterr().err
    assert contents(store) == before


def test_a_retired_key_is_still_accepted():
    assert mm.load_config("ltx-2", "predictor.cross_timestep=false") == mm.load_config("ltx-2")
