import hashlib
import sys

import pytest

from mm.common.memo import file_digests
from mm.common.paths import cache_folder


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have their own cache folders")
def test_the_cache_folder_follows_xdg(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache_folder() == tmp_path / "xdg/mm"
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache_folder() == tmp_path / ".cache/mm"


def test_a_digest_is_computed_once_for_each_version_of_a_file(tmp_path, monkeypatch):
    path = tmp_path / "weights"
    for content in (b"old", b"new"):
        path.write_bytes(content)
        expected = [hashlib.sha256(content).hexdigest()]
        assert file_digests([str(path)]) == expected
        with monkeypatch.context() as patch:
            patch.setattr("mm.common.memo.sha256", None)
            assert file_digests([str(path)]) == expected
