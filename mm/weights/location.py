"""Where a published part lives: a folder, a hub id or one file in either, read the same way."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from safetensors import SafetensorError, safe_open

from mm.common.errors import UserError, first_line, some
from mm.common.memo import digest_of
from mm.common.paths import is_rooted, user_path
from mm.common.progress import working
from mm.common.runs import followed, refuse_pruned
from mm.common.text import read_json
from mm.weights.digests import weight_hashes
from mm.weights.headers import PICKLE
from mm.weights.hub import MissingFile, OutOfReach, explained

PIPELINE_INDEX = "model_index.json"
MODULAR_INDEX = "modular_model_index.json"
_HUB_ID = re.compile(r"\w[\w.\-]*(/\w[\w.\-]*)?")
_FILE_SUFFIXES = (".safetensors", ".sft", ".gguf")
_PICKLE_SUFFIXES = (".ckpt", ".pt", ".pth", ".bin")
_WEIGHTS = ("diffusion_pytorch_model.safetensors", "model.safetensors")


@contextmanager
def open_safetensors(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}.") from None


def count_weights(paths: Sequence[Path], unused: tuple[str, ...] = ()) -> int:
    """From the files' headers, without the tensors whose names start with one of `unused`."""
    count = 0
    for path in paths:
        with open_safetensors(path) as file:
            used = (name for name in file.keys() if not name.startswith(unused))  # noqa: SIM118
            count += sum(math.prod(file.get_slice(name).get_shape()) for name in used)
    return count


@dataclass(frozen=True)
class Location:
    root: str  # an absolute path, a hub id, or owner/repo/path for a file there
    subfolder: str | None = None
    offline: bool = False  # look only in the hub's cache
    weight_names: ClassVar[tuple[str, ...]] = _WEIGHTS

    @classmethod
    def parse(cls, name: object, key: str, files: bool = False) -> "Location":
        """With `files`, the name may be that of one file of weights."""
        path = followed(user_path(str(name), key))
        if str(name) and path.is_dir():
            return cls(path.resolve().as_posix())
        refuse_pruned(str(name), key)
        if file := cls._parse_file(str(name), path, key):
            if not files:
                raise UserError(
                    f"{key}: {name} is one file, and not a folder. A part of a model may be one: "
                    f"give a preset or a pipeline, and predictor.from_pretrained={name}. For a "
                    "LoRA, use --lora or lora.from_pretrained."
                )
            return file
        in_a_folder = "/" in str(name) and path.parent.is_dir()
        if path.exists() or in_a_folder or not _HUB_ID.fullmatch(str(name)):
            raise UserError(f"{key}: {name} is not a folder, nor a hub id such as owner/model.")
        return cls(str(name))

    @classmethod
    def parse_inside(cls, name: str, key: str) -> "Location":
        """Like `parse`, and a folder on the hub may be given as owner/repo/folder."""
        *repo, inside = name.split("/", 2)
        if len(repo) == 2 and _HUB_ID.fullmatch("/".join(repo)) and not Path(repo[0]).exists():
            return cls("/".join(repo), inside)
        return cls.parse(name, key)

    @classmethod
    def _parse_file(cls, name: str, path: Path, key: str) -> "Location | None":
        suffix = path.suffix.lower()
        parts = name.split("/")
        if suffix not in (*_FILE_SUFFIXES, *_PICKLE_SUFFIXES):
            return None
        if path.is_file():  # a link keeps its name, since the hub's cache has blobs without one
            return cls((path.parent.resolve() / path.name).as_posix())
        local = is_rooted(path) or Path(parts[0]).exists() or {"", ".", ".."} & set(parts)
        if local or len(parts) == 1:
            raise UserError(f"{key}: {path} does not exist.")
        if len(parts) == 2 or not _HUB_ID.fullmatch("/".join(parts[:2])):
            return None
        if suffix in _PICKLE_SUFFIXES:
            raise UserError(f"{key}: {name} is {PICKLE}.")
        return cls(name)

    @property
    def is_file(self) -> bool:
        path = Path(self.root)
        named = path.suffix.lower() in (*_FILE_SUFFIXES, *_PICKLE_SUFFIXES)
        return named and (not path.is_dir() if self.is_local else self.root.count("/") > 1)

    @property
    def is_local(self) -> bool:
        return is_rooted(self.root)

    def __str__(self) -> str:
        return f"{self.root}/{self.subfolder}" if self.subfolder else self.root

    def require(self, name: str) -> Path:
        """One file, downloaded if need be. A modular pipeline's index serves as the usual one."""
        try:
            return self._download(name)
        except (MissingFile, OutOfReach) as error:
            source = replace(self, offline=self.offline or isinstance(error, OutOfReach))
            if name == PIPELINE_INDEX and (modular := source.file(MODULAR_INDEX)):
                return modular
            raise

    def _download(self, name: str) -> Path:
        if self.is_local:
            if not (path := Path(str(self)) / name).is_file():
                raise MissingFile(f"{self} has no {name}.")
            return path
        from huggingface_hub import hf_hub_download

        inside = self._inside(name)
        with explained(self.root, inside), working(f"Fetching {inside} from {self.root}"):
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
                with explained(self.root, downloading=False):
                    listed = list_repo_files(self.root)
                    start = self._inside("")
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
            allowed = [Path(inside, pattern).as_posix() for pattern in patterns]
            return Path(str(snapshot_download(self.root, allow_patterns=allowed)), inside)

    def weight_files(self) -> list[Path]:
        """Safetensors or GGUF only: other weight formats can run code as they load."""
        if self.is_file and self.is_local:
            path = Path(self.root)
            return [replace(self, root=path.parent.as_posix(), subfolder=None).require(path.name)]
        if self.is_file:
            *repo, name = self.root.split("/", 2)
            return [replace(self, root="/".join(repo), subfolder=None).require(name)]
        unanswered = None
        for name in self.weight_names:
            for candidate in (name, f"{name}.index.json"):
                try:
                    found = self.require(candidate)
                except MissingFile:
                    continue
                except OutOfReach as error:  # the cache may hold the weights under a later name
                    unanswered = unanswered or error
                    continue
                return [found] if candidate == name else self._shards(found)
        raise unanswered or UserError(
            f"{self} has no {' or '.join(self.weight_names)}. Weights are read from "
            "safetensors only."
        )

    def _shards(self, index: Path) -> list[Path]:
        listed = read_json(index).get("weight_map")
        names = list(listed.values()) if isinstance(listed, dict) else []
        if not names or not all(isinstance(name, str) for name in names):
            raise UserError(f"{index} is damaged: its weight_map must name a file for each tensor.")
        files = []
        absent = []
        for name in sorted(set(names)):
            try:
                files.append(self.require(name))
            except MissingFile:
                absent.append(name)
        if absent:
            raise UserError(f"{self} lacks {some(absent)}, which {index.name} lists.")
        return files

    def digest(self) -> str:
        """Identifies the weights and their config, wherever they are kept."""
        hashes = weight_hashes(self.weight_files())
        settings = {
            key: value
            for key, value in ({} if self.is_file else self.json("config.json")).items()
            if not key.startswith("_") and not key.endswith("_version")
        }
        return digest_of(hashes, settings)
