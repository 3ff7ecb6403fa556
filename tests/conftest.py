import functools
import os
import re
import runpy
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

os.environ["XDG_CACHE_HOME"], _user_cache = tempfile.mkdtemp(), os.environ.get("XDG_CACHE_HOME")
# Tests get their own memo files, but share the hub's downloads with the user.
os.environ.setdefault("HF_HOME", f"{_user_cache or os.path.expanduser('~/.cache')}/huggingface")  # noqa: PTH111
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
_startup = Path(__file__).parent / "support/startup"
runpy.run_path(str(_startup / "sitecustomize.py"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(_startup)]))

import pytest
import torch
from hypothesis import settings
from packaging.version import Version

import mm
from mm import device
from tests.support import (
    downloads,
    families,
    heap,
    hubs,
    media,
    models,
    pipelines,
    pools,
    runs,
    traces,
)

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Slow tests' fixtures launch torchrun, which takes many minutes on two cores."""
    for item in items:
        if item.get_closest_marker("slow") and not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(1500))
    if "PYTEST_XDIST_WORKER" in os.environ:  # quick tests last, so that the workers end together
        items.sort(key=lambda item: not item.get_closest_marker("slow"))


def pytest_sessionfinish():
    pools.close_all()


@pytest.fixture(autouse=True, scope="module")
def _settled_heap():
    heap.settle()


@pytest.fixture(autouse=True)
def _on_the_host(request):
    if request.node.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    is_hunyuan_1 = re.search("hunyuan(?!15)", request.node.name)
    if is_hunyuan_1 and Version(version("transformers")).release < (5, 22):
        pytest.skip("HunyuanVideo is refused on this version of transformers")
    device.select("cpu")


@pytest.fixture(scope="session")
def wan(tmp_path_factory):
    """A tiny random Wan pipeline, saved by diffusers."""
    return pipelines.save_wan(tmp_path_factory.mktemp("wan"))


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folder of any family's tiny pipeline, by its name."""
    return functools.cache(lambda name: families.save(name, tmp_path_factory.mktemp("model")))


@pytest.fixture
def shared_traces(monkeypatch):
    traces.share(monkeypatch)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An empty hub cache, with the hub offline. Call it with an id and a folder to add a model."""
    return hubs.offline(tmp_path / "hub", monkeypatch)


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A hub on 127.0.0.1, and an empty cache."""
    with hubs.serving(tmp_path / "hub", monkeypatch) as running:
        yield running


@pytest.fixture(scope="session")
def clips(tmp_path_factory):
    return media.write_dataset(tmp_path_factory.mktemp("clips"), count=6)


@pytest.fixture(scope="session")
def conditioned(tmp_path_factory):
    """A manifest of clips with sound, controls, masks and references."""
    return models.write_dataset(tmp_path_factory.mktemp("conditioned"))


@pytest.fixture(scope="session")
def footage(tmp_path_factory):
    return downloads.footage(tmp_path_factory.mktemp("footage"))


@pytest.fixture(scope="session")
def templates(tmp_path_factory):
    return downloads.templates(tmp_path_factory.mktemp("templates"))


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """A folder with the wheel installed. Its tests share the xdist group `installed`, so that
    only one worker builds it."""
    root = tmp_path_factory.mktemp("wheel")
    runs.install(root, root / "site")
    return root / "site"


@pytest.fixture(scope="session")
def held_out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("held-out")
    for index in range(3):
        media.write_clip(folder / f"held{index}.mp4", 100 + index)
    return folder


@pytest.fixture(scope="session")
def features(tmp_path_factory):
    return pipelines.save_vision_model(tmp_path_factory.mktemp("features"))


@pytest.fixture
def job(wan, clips, tmp_path):
    """Overrides for a short run in tmp_path/run."""
    return [
        f"from_pretrained={wan}",
        f"data.path={clips}",
        f"train.output_dir={tmp_path / 'run'}",
        *pipelines.SMALL_JOB,
    ]


@pytest.fixture
def unbroken(job, tmp_path):
    """Trains `job`, with any more overrides, in a folder of its own."""
    return lambda *more: mm.train(job, f"train.output_dir={tmp_path}/unbroken", more)
