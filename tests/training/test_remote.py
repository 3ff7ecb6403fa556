"""The mirror, against an S3 server on loopback; and wandb, offline."""

import json
import shutil
import threading
from importlib import import_module
from urllib.parse import quote, urlsplit

import numpy as np
import pytest
from fsspec.implementations.local import LocalFileSystem
from hypothesis import given
from hypothesis import strategies as st

import mm
from mm.cli import main
from mm.common.urls import redact_text, redact_url
from mm.training.logs import mirror
from tests.support import runs

PREVIEW = ["preview.every=2", "preview.steps=1", "preview.prompts=a cat"]
MIRROR = "logging.mirror=s3://bucket/run"


@pytest.fixture
def s3(monkeypatch):
    """A client, and two switches: to refuse everything, and to allow only the prefix `run`."""
    import s3fs
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    service, down = DomainDispatcherApplication(create_backend_app), threading.Event()
    narrow = threading.Event()

    def application(request, respond):
        listed = "prefix=run" in request["QUERY_STRING"]
        within = listed or request["PATH_INFO"].startswith("/bucket/run/")
        if not down.is_set() and (within or not narrow.is_set()):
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
    yield client, down, narrow
    down.clear()
    narrow.clear()
    client.rm("bucket", recursive=True)
    server.shutdown()


@pytest.mark.slow
def test_a_run_mirrored_with_rights_to_one_prefix_can_be_fetched_and_resumed(job, s3, tmp_path):
    s3[2].set()
    run = mm.train(job, PREVIEW, MIRROR, "train.steps=2")
    s3[2].clear()
    s3[0].get("bucket/run", str(tmp_path / "fetched"), recursive=True)
    for path in (run / "previews").iterdir():
        assert (tmp_path / "fetched/previews" / path.name).read_bytes() == path.read_bytes()
    runs.assert_same_curve(mm.train(job, f"train.output_dir={tmp_path}/fetched"), mm.train(job), 0)


@pytest.mark.slow
def test_an_outage_never_stops_training_and_the_mirror_catches_up(job, s3):
    client, down, _ = s3
    run = mm.train(job, PREVIEW, "checkpoint.every=1", "train.steps=1")
    down.set()
    with pytest.raises(mm.UserError, match="incomplete. Cannot reach logging.mirror"):
        mm.train(job, PREVIEW, MIRROR, "checkpoint.every=1")
    assert len(runs.metrics(run)) == 4
    down.clear()
    assert not client.ls("bucket")
    mm.train(job, PREVIEW, MIRROR)
    assert len(client.glob("bucket/run/checkpoints/*/checkpoint.json")) == 3


@pytest.mark.slow
def test_a_mistyped_bucket_is_refused_and_not_created(job, s3, tmp_path):
    with pytest.raises(mm.UserError, match="logging.mirror: cannot write to s3://bukcet/run"):
        mm.train(job, "logging.mirror=s3://bukcet/run")
    assert s3[0].ls("") == ["bucket"] and not (tmp_path / "run").exists()


def test_a_mirror_that_hangs_does_not_hold_the_job(job, monkeypatch, tmp_path):
    release = threading.Event()
    monkeypatch.setattr(mirror.Mirror, "_copy", lambda *_: release.wait())
    with pytest.raises(mm.UserError, match="incomplete.*logging.mirror_wait_seconds"):
        mm.train(job, f"logging.mirror={tmp_path}/copy", "logging.mirror_wait_seconds=0.1")
    release.set()
    assert len(runs.metrics(tmp_path / "run")) == 4


def test_a_lora_restored_from_its_mirror_has_its_base(job, tmp_path):
    base = mm.train(job, "train.steps=1", f"train.output_dir={tmp_path}/base")
    lora = [f"from_pretrained={base}", "lora.rank=2", f"logging.mirror={tmp_path}/copy"]
    run = mm.train(job, lora, "train.steps=1")
    size = {"frames": 1, "height": 16, "width": 16, "steps": 1}
    expected = mm.load(run).generate("a", **size)
    shutil.rmtree(base)
    shutil.rmtree(run)
    shutil.copytree(tmp_path / "copy", run)
    np.testing.assert_array_equal(mm.load(run).generate("a", **size), expected)


@pytest.fixture
def vault(tmp_path, monkeypatch):
    """A file system in tmp_path/vault, whose errors quote the password. It lets hunter2 in."""

    class Vault(LocalFileSystem):
        protocol, cachable = "vault", False

        def __init__(self, password="", **_):
            if password != "hunter2":
                raise ConnectionError(f"No login with {password}")
            super().__init__()

        @staticmethod
        def _get_kwargs_from_urls(path):
            return {"password": urlsplit(path).password}

        @classmethod
        def _strip_protocol(cls, path):
            return f"{tmp_path}/vault{urlsplit(path).path}" if "://" in path else path

    monkeypatch.setitem(import_module("fsspec.registry")._registry, "vault", Vault)


def test_a_password_is_neither_stored_nor_shown(job, vault, tmp_path, capsys):
    def train(*words):
        return main(["train", *job, *words]), capsys.readouterr().err

    url = "logging.mirror=vault://me:{}@host/run"
    status, said = train(url.format("hunter3"), "train.steps=1")
    assert status == 2 and "No login with ***" in said and "hunter" not in said
    status, said = train("train.steps=2")
    assert status == 2 and "Give logging.mirror again" in said
    assert train(url.format("hunter2"), "train.steps=2")[0] == 0
    assert len(runs.metrics(tmp_path / "vault/run")) == 2
    status, said = train(url.format("hunter2"), f"train.output_dir={tmp_path}/other")
    assert status == 2 and "another run" in said and "hunter" not in said
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [path for path in files if b"hunter" in path.read_bytes()] == []


@given(st.text("abcXYZ019/+=?#@:%& ", min_size=1), st.sampled_from(["", "simplecache::"]))
def test_any_password_or_token_is_removed(middle, chain):
    secret = f"Q{middle.replace('::', ':')}Q"
    for form in ("ftp://me:{}@host:21/run", "https://host:443/run?token={}", "s3://b/run?sig={}"):
        url = chain + form.format(secret)
        assert "Q" not in redact_url(url) + redact_text(f"{url!r} {quote(url)}", url)
        with pytest.raises(mm.UserError, match="Give logging.mirror again"):
            mirror.check_url(redact_url(url))


@pytest.mark.parametrize(
    "url", ["s3://b/run", "sftp://me@host:22/run", "abfs://box@account/run", "/a:b@c?", "C:/a@b"]
)
def test_a_url_without_secrets_is_stored_as_it_is(url):
    assert redact_url(url) == url


@pytest.mark.parametrize("url", ["s3:/bucket/run", "me@host:run"])
def test_a_mistyped_url_is_not_taken_for_a_folder(url):
    with pytest.raises(mm.UserError, match="logging.mirror.*is not a URL"):
        mirror.check_url(url)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_wandb_gets_figures_and_previews_offline(job, tmp_path):
    private = {f"WANDB_{name}_DIR": str(tmp_path / name) for name in ("CONFIG", "CACHE", "DATA")}
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", **private}
    job += ["logging.wandb_project=test", "logging.mirror=memory://me:hunter2@run"]
    said = runs.finish([*runs.MM, "train", *job, *PREVIEW], env=env)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [path for path in files if b"hunter2" in path.read_bytes()] == []
    assert "failed" not in said
    (folder,) = (tmp_path / "run/wandb").glob("offline-run-*")
    assert folder.name.endswith((tmp_path / "run/wandb-id").read_text())
    for suffix in ("mp4", "png"):
        assert len(list(folder.glob(f"files/media/**/*.{suffix}"))) == 6
    record = next(folder.glob("*.wandb")).read_bytes()
    losses = runs.curve(tmp_path / "run")[:, 1]
    assert b"a cat" in record
    assert np.sum([json.dumps(loss).encode() in record for loss in losses]) >= 3  # pages cut a few
