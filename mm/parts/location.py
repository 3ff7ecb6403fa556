"""Where a published part lives: a folder or a hub id, read the same way."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from mm.common.errors import UserError, first_line, some
from mm.common.memo import digest_of, file_digests
from mm.common.paths import user_path
from mm.common.text import read_json
from mm.parts.hub import MissingFile, OutOfReach, explained

PIPELINE_INDEX = "model_index.json"
_HUB_ID = re.compile(r"\w[\w.\-]*(/\w[\w.\-]*)?")
_WEIGHTS = ("diffusion_pytorch_model.safetensors", "model.safetensors")


@contextmanager
def open_safetensors(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}.") from None


@dataclass(frozen=True)
class Location:
    root: str  # an absolute path or a hub id
    subfolder: str | None = None
    offline: bool = False  # look only in the hub's cache

    @classmethod
    def parse(cls, name: object, key: str) -> "Location":
        path = user_path(str(name), key)
        if str(name) and path.is_dir():
            return cls(str(path.resolve()))
        in_a_folder = "/" in str(name) and path.parent.is_dir()
        if path.exists() or in_a_folder or not _HUB_ID.fullmatch(str(name)):
            raise UserError(f"{key}: {name} is not a folder, nor a hub id such as owner/model.")
        return cls(str(name))

    @property
    def is_local(self) -> bool:
        return Path(self.root).is_absolute()

    def __str__(self) -> str:
        return f"{self.root}/{self.subfolder}" if self.subfolder else self.root

    def require(self, name: str) -> Path:
        """One file, downloaded if need be."""
        if self.is_local:
            if not (path := Path(str(self)) / name).is_file():
                raise MissingFile(f"{self} has no {name}.")
            return path
        from huggingface_hub import hf_hub_download

        inside = self._inside(name)
        with explained(self.root, inside):
            return Path(hf_hub_download(self.root, inside, local_files_only=self.offline))

    def file(self, name: str) -> Path | None:
        """Like `require`, but None if the file does not exist or the hub is out of reach."""
        with suppress(MissingFile, OutOfReach):
            return self.require(name)
        return None

    def cached_file(self, name: str) -> Path | None:
        """One file, if it is on this machine already."""
        return replace(self, offline=True).file(name)

    def json(self, name: str) -> dict[str, Any]:
        return read_json(self.require(name))

    def names(self, suffix: str) -> list[str]:
        """The files with this suffix, here and one folder down. Nothing is downloaded."""
        folder = Path(str(self))
        if not self.is_local:
            from huggingface_hub import list_repo_files, snapshot_download

            try:
                with explained(self.root):
                    listed, start = list_repo_files(self.root), self._inside("")
                names = (name.removeprefix(start) for name in listed if name.startswith(start))
                return sorted(n for n in names if n.endswith(suffix) and n.count("/") < 2)
            except OutOfReach:
                with explained(self.root):
                    cached = snapshot_download(self.root, allow_patterns=[], local_files_only=True)
                folder = Path(str(cached), self.subfolder or "")
        found = (*folder.glob(f"*{suffix}"), *folder.glob(f"*/*{suffix}"))
        return sorted(path.relative_to(folder).as_posix() for path in found)

    def _inside(self, name: str) -> str:
        return f"{self.subfolder}/{name}" if self.subfolder else name

    def folder(self, patterns: Sequence[str]) -> Path:
        """A local folder that holds at least the files that match."""
        if self.is_local:
            return Path(str(self))
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import disable_progress_bars

        inside = self.subfolder or ""
        with explained(self.root), disable_progress_bars():  # they are small, and usually cached
            allowed = [str(Path(inside, pattern)) for pattern in patterns]
            return Path(str(snapshot_download(self.root, allow_patterns=allowed)), inside)

    def weight_files(self) -> list[Path]:
        """Safetensors only: other weight formats can run code as they load."""
        for name in _WEIGHTS:
            if single := self.file(name):
                return [single]
            if index := self.file(f"{name}.index.json"):
                names = sorted(set(read_json(index).get("weight_map", {}).values()))
                files = {name: self.file(name) for name in names}
                if absent := [name for name, file in files.items() if file is None]:
                    raise UserError(f"{self} lacks {some(absent)}, which {index.name} lists.")
                return [file for file in files.values() if file]
        lack = "has" if self.is_local else "is not a folder, and the hub is out of reach or has"
        raise UserError(
            f"{self} {lack} no {' or '.join(_WEIGHTS)}. Weights are read from safetensors only."
        )

    def digest(self) -> str:
        """Identifies the weights and their config, wherever they are kept."""
        files = [file.resolve() for file in self.weight_files()]
        # The hub's cache names each large file by its SHA-256.
        named = [file.name for file in files if re.fullmatch("[0-9a-f]{64}", file.name)]
        hashed = file_digests([str(file) for file in files if file.name not in named])
        settings = {
            key: value
            for key, value in self.json("config.json").items()
            if not key.startswith("_") and not key.endswith("_version")
        }
        return digest_of(sorted(named + hashed), settings)
