"""Shards to and from torch's distributed checkpoint format."""

import io
import pickle
import queue
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata as meta
from torch.distributed.checkpoint import planner as plans
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from mm.common.errors import UserError, first_line, some
from mm.common.files import GIB
from mm.common.progress import working
from mm.distributed.world import World
from mm.weights.shards import Shard

warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninitialized")

FILE_BYTES = GIB  # a file ends with the tensor that fills it


@working("Saving a checkpoint")
def write(folder: Path, shards: Mapping[str, Shard], world: World) -> None:
    """Collective. A piece that several ranks hold is written by one of them."""
    try:
        dcp.save(
            {},
            storage_writer=_Writer(folder, per_thread_copy_ahead=0),
            planner=_SavePlanner(shards),
            process_group=world.group,
            no_dist=world.size == 1,
        )
    except dcp.CheckpointException as failure:
        raise OSError(_cause(failure)) from failure


@working("Reading a checkpoint")
def read(folder: Path, shards: Mapping[str, Shard]) -> None:
    """Fill the shards in place, from only the stored pieces that overlap them."""
    reader = _Reader(folder)
    stored = reader.read_metadata().state_dict_metadata
    if missing := [name for name in shards if name not in stored]:
        raise UserError(f"{folder} lacks {some(missing)}.")
    for name, shard in shards.items():
        entry = stored[name]
        if not isinstance(entry, meta.TensorStorageMetadata) or tuple(entry.size) != shard.shape:
            raise UserError(f"{name} in {folder} does not have the shape {list(shard.shape)}.")
    try:
        dcp.load({}, storage_reader=reader, planner=_LoadPlanner(shards), no_dist=True)
    except dcp.CheckpointException as failure:
        raise UserError(f"Cannot read {folder}: {_cause(failure)}.") from None


def names(folder: Path) -> set[str]:
    return set(_Reader(folder).read_metadata().state_dict_metadata)


def _cause(failure: dcp.CheckpointException) -> str:
    return first_line(next(iter(failure.failures.values()))[0])


def _chunk(shard: Shard) -> meta.ChunkStorageMetadata:
    return meta.ChunkStorageMetadata(torch.Size(shard.offset), shard.local.shape)


class _Writer(dcp.FileSystemWriter):
    """torch holds a host copy of all of a file's tensors until it closes, so files stay small."""

    def storage_meta(self) -> meta.StorageMeta:
        """torch would pickle the folder's path, whose class only this system can read."""
        return meta.StorageMeta(save_id=self.save_id)

    def write_data(self, plan: plans.SavePlan, planner: plans.SavePlanner) -> Any:
        groups = list[list[plans.WriteItem]]()
        size = FILE_BYTES
        for item in plan.items:
            if size >= FILE_BYTES:
                groups.append([])
                size = 0
            groups[-1].append(item)
            size += item.tensor_storage_size() or 0
        files: queue.Queue[Any] = queue.Queue()
        for index, items in enumerate(groups):
            name = f"{plan.storage_data.prefix}{index}.distcp"
            files.put((Path(self.path, name), name, items))
        try:
            return self._write_data(planner, files)
        except RuntimeError as error:
            # torch.save reports a full disk as an internal error, with the real one behind it.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


class _SavePlanner(dcp.DefaultSavePlanner):
    def __init__(self, shards: Mapping[str, Shard]) -> None:
        super().__init__(flatten_state_dict=False)
        self.shards = shards

    def create_local_plan(self) -> plans.SavePlan:
        items = [
            plans.WriteItem(
                index=meta.MetadataIndex(name, shard.offset),
                type=plans.WriteItemType.SHARD,
                tensor_data=plans.TensorWriteData(
                    _chunk(shard), meta.TensorProperties(shard.local.dtype), torch.Size(shard.shape)
                ),
            )
            for name, shard in self.shards.items()
            if shard.local.numel()
        ]
        return plans.SavePlan(items)

    def resolve_data(self, write_item: plans.WriteItem) -> torch.Tensor:
        return self.shards[write_item.index.fqn].local


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, shards: Mapping[str, Shard]) -> None:
        super().__init__(flatten_state_dict=False)
        self.shards = shards

    def create_local_plan(self) -> plans.LoadPlan:
        assert self.metadata is not None
        stored: Any = self.metadata.state_dict_metadata
        items = []
        for name, shard in self.shards.items():
            if shard.local.numel():
                items += create_read_items_for_chunk_list(name, stored[name], [_chunk(shard)])
        return plans.LoadPlan(items)

    def lookup_tensor(self, index: meta.MetadataIndex) -> torch.Tensor:
        return self.shards[index.fqn].local


class _Reader(dcp.FileSystemReader):
    def read_metadata(self, *args: Any, **kwargs: Any) -> meta.Metadata:
        path = Path(self.path) / ".metadata"
        try:
            index = _IndexUnpickler(io.BytesIO(path.read_bytes())).load()
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise UserError(f"Cannot read {path}: {first_line(error)}.") from None
        if not isinstance(index, meta.Metadata):
            raise UserError(f"{path} is not a checkpoint's index.")
        return index


class _IndexUnpickler(pickle.Unpickler):
    """torch stores the index as a pickle. Admit only its record types, so no code can run."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return getattr(torch, name)
        if module in ("pathlib", "pathlib._local") and name == "PosixPath":
            return Path
        if name in _RECORD_TYPES.get(module, ()):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, which is not allowed")


_RECORD_TYPES = {
    "torch": ("Size",),
    "torch.serialization": ("_get_layout",),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.distributed.checkpoint.metadata": (
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    ),
}
