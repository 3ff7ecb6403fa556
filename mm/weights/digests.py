"""Digests of weight files, and the other form of them that stored runs and features may hold.

A file is identified by its SHA-256. The hub's cache links a snapshot's file to a blob of that name,
and may link that blob to one that all repositories share, which is named by its Xet hash. Release
0.2.0 took the last name in the chain, so what it stored may be made of Xet hashes.
"""

import re
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol

from mm.common.memo import Memo, file_digests

_HASH = re.compile("[0-9a-f]{64}")


class HasWeights(Protocol):
    def weights_digest(self) -> str: ...


def _sha256_name(path: Path) -> str | None:
    """The name of the repository's blob in the hub's cache, if the links pass through one."""
    while True:
        folder = path.parent.resolve()
        in_repository = folder.name == "blobs" and folder.parent.name.startswith("models--")
        if in_repository and _HASH.fullmatch(path.name):
            return path.name
        if not path.is_symlink():
            return None
        path = folder / path.readlink()


def _last_name(path: Path) -> str | None:
    name = path.resolve().name
    return name if _HASH.fullmatch(name) else None


def _named_or_hashed(files: Sequence[Path], name_of: Callable[[Path], str | None]) -> list[str]:
    names = {file: name_of(file) for file in files}
    unnamed = [str(file.resolve()) for file, name in names.items() if not name]
    return [name for name in names.values() if name] + file_digests(unnamed)


def _by_sha256(files: Sequence[Path]) -> list[str]:
    return _named_or_hashed(files, _sha256_name)


def _by_last_name(files: Sequence[Path]) -> list[str]:
    return _named_or_hashed(files, _last_name)


def _by_xet_hash(files: Sequence[Path]) -> list[str]:
    """For weights that have left the cache in which the stored digest was made."""
    from hf_xet import hash_files

    paths = [str(file.resolve()) for file in files]
    found = Memo("xet").recall(lambda path: hash_files([path])[0].hash, [(p, p, p) for p in paths])
    return [value for _, value in found]


# A part builds its digest from those of several locations, so the form cannot be an argument.
_FORM = ContextVar[Callable[[Sequence[Path]], list[str]]]("form", default=_by_sha256)


def weight_hashes(files: Sequence[Path]) -> list[str]:
    """The files' hashes, sorted. Those in the hub's cache are not read."""
    return sorted(_FORM.get()(files))


def is_digest_of(stored: str, part: HasWeights) -> bool:
    """Whether a digest that a run or a feature store holds is that of this part's weights."""
    forms = [_by_sha256, _by_last_name]
    if find_spec("hf_xet"):  # the hub's client brings it, on the platforms that it is built for
        forms.append(_by_xet_hash)
    for form in forms:
        token = _FORM.set(form)
        try:
            if part.weights_digest() == stored:
                return True
        finally:
            _FORM.reset(token)
    return False
