from types import SimpleNamespace

import pytest

from tests.support import vision_models


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    root = tmp_path_factory.mktemp("vision")
    names = ("depth", "detector", "text_detector", "segmenter")
    return SimpleNamespace(**{name: getattr(vision_models, name)(root / name) for name in names})
