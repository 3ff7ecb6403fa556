"""Digests of weight files.

A file is identified by its SHA-256. The hub's cache links a snapshot's file to a blob of that name,
so files in it need not be read.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Protocol

from mm.common import migrations
from mm.common.memo import SHA256, file_digests


class HasWeights(Protocol):
    def weights_digest(self) -> str: ...


def _sha256_name(path: Path) -> str | None:
    """The name of the repository's blob in the hub's cache, if the links pass through one."""
    while True:
        folder = path.parent.resolve()
        in_repository = folder.name == "blobs" and folder.parent.name.startswith("models--")
        if in_repository and SHA256.fullmatch(path.name):
            return path.name
        if not path.is_symlink():
            return None
        path = folder / path.readlink()


def _sha256_hashes(files: Sequence[Path]) -> list[str]:
    names = {file: _sha256_name(file) for file in files}
    unnamed = [str(file.resolve()) for file, name in names.items() if not name]
    return [name for name in names.values() if name] + file_digests(unnamed)


# A part builds its digest from those of several locations, so the hasher cannot be an argument.
_HASHER = ContextVar[Callable[[Sequence[Path]], list[str]]]("hasher", default=_sha256_hashes)


def weight_hashes(files: Sequence[Path]) -> list[str]:
    """The files' hashes, sorted."""
    return sorted(_HASHER.get()(files))


def is_digest_of(stored: str, part: HasWeights) -> bool:
    """Whether a digest that a run or a feature store holds is that of this part's weights."""
    for hasher in (_sha256_hashes, *migrations.earlier_weight_hashers()):
        token = _HASHER.set(hasher)
        try:
            if part.weights_digest() == stored:
                return True
        finally:
            _HASHER.reset(token)
    return False
