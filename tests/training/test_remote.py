"""The mirror, against an S3 server on loopback; and wandb, offline."""

import json
import threading

import numpy as np
import pytest

import mm
from mm.training.logs import mirror
from tests.support import runs

PREVIEW = ["preview.every=2", "preview.steps=1", "preview.prompts=a cat"]
MIRROR = "logging.mirror=s3://bucket/run"


@pytest.fixture
def s3(monkeypatch):
    """A client, and a switch that makes the server refuse everything."""
    import s3fs
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    service, down = DomainDispatcherApplication(create_backend_app), threading.Event()

    def application(request, respond):
        if not down.is_set():
            return service(request, respond)
        respond("403 Forbidden", [("Connection", "close")])
        return []

    server = make_server("127.0.0.1", 0, application, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    for name, value in {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(mirror, "POLL_SECONDS", 0.05)
    s3fs.S3FileSystem.clear_instance_cache()
    client = s3fs.S3FileSystem(use_listings_cache=False)
    client.mkdir("bucket")
    yield client, down
    down.clear()
    client.rm("bucket", recursive=True)
    server.shutdown()


@pytest.mark.slow
def test_a_mirrored_run_can_be_fetched_and_resumed(job, s3, tmp_path):
    run = mm.train(job, PREVIEW, MIRROR, "train.steps=2")
    s3[0].get("bucket/run", str(tmp_path / "fetched"), recursive=True)
    for path in (run / "previews").iterdir():
        assert (tmp_path / "fetched/previews" / path.name).read_bytes() == path.read_bytes()
    runs.assert_same_curve(mm.train(job, f"train.output_dir={tmp_path}/fetched"), mm.train(job), 0)


@pytest.mark.slow
def test_an_outage_never_stops_training_and_the_mirror_catches_up(job, s3, caplog):
    client, down = s3
    down.set()
    run = mm.train(job, PREVIEW, MIRROR, "checkpoint.every=1")
    assert len(runs.metrics(run)) == 4
    assert "Cannot reach logging.mirror" in caplog.text and "behind" in caplog.text
    down.clear()
    assert not client.ls("bucket")
    mm.train(job, PREVIEW, MIRROR)
    assert len(client.glob("bucket/run/checkpoints/*/checkpoint.json")) == 3


def test_a_mirror_that_hangs_does_not_hold_the_job(job, monkeypatch, tmp_path, caplog):
    release = threading.Event()
    monkeypatch.setattr(mirror.Mirror, "_copy", lambda *_: release.wait())
    run = mm.train(job, f"logging.mirror={tmp_path}/copy", "logging.mirror_wait_seconds=0.1")
    release.set()
    assert len(runs.metrics(run)) == 4 and "behind" in caplog.text


@pytest.mark.slow
@pytest.mark.exhaustive
def test_wandb_gets_figures_and_previews_offline(job, tmp_path):
    private = {f"WANDB_{name}_DIR": str(tmp_path / name) for name in ("CONFIG", "CACHE", "DATA")}
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", **private}
    said = runs.finish([*runs.MM, "train", *job, *PREVIEW, "logging.wandb_project=test"], env=env)
    assert "failed" not in said
    (folder,) = (tmp_path / "run/wandb").glob("offline-run-*")
    assert folder.name.endswith((tmp_path / "run/wandb-id").read_text())
    for suffix in ("mp4", "png"):
        assert len(list(folder.glob(f"files/media/**/*.{suffix}"))) == 6
    record = next(folder.glob("*.wandb")).read_bytes()
    losses = runs.curve(tmp_path / "run")[:, 1]
    assert b"a cat" in record
    assert np.sum([json.dumps(loss).encode() in record for loss in losses]) >= 3  # pages cut a few
