"""A model's fp32 weights as diffusers' safetensors files, without ever holding them all."""

import json
import math
from itertools import accumulate
from pathlib import Path

import torch
from huggingface_hub import split_state_dict_into_shards_factory

from mm.common.files import MIB, write_json
from mm.loading.weights import Shapes
from mm.storage.shards import Shard
from mm.storage.source import WeightSource

_PATTERN = "diffusion_pytorch_model{suffix}.safetensors"
_FILE_BYTES = 5 * 10**9
_HELD_BYTES = 256 * MIB  # or one tensor, if that is larger


def write_weights(folder: Path, shapes: Shapes, source: WeightSource) -> None:
    files = _split(shapes, _FILE_BYTES)
    for name, own in files.items():
        _write_file(folder / name, own, source)
    if len(files) > 1:
        index = {
            "metadata": {"total_size": sum(map(_size, shapes.values()))},
            "weight_map": {key: name for name, own in files.items() for key in own},
        }
        write_json(folder / f"{_PATTERN.format(suffix='')}.index.json", index)


def _size(shape: tuple[int, ...]) -> int:
    return 4 * math.prod(shape)


def _split(shapes: Shapes, limit: int) -> dict[str, Shapes]:
    split = split_state_dict_into_shards_factory(
        dict(shapes), get_storage_size=_size, filename_pattern=_PATTERN, max_shard_size=limit
    )
    return {file: {n: shapes[n] for n in own} for file, own in split.filename_to_tensors.items()}


def _write_file(path: Path, shapes: Shapes, source: WeightSource) -> None:
    """The safetensors library writes only what is all in memory, so the header is made here."""
    groups = _split(shapes, _HELD_BYTES).values()
    names = [name for group in groups for name in group]
    ends = accumulate(_size(shapes[name]) for name in names)
    entries = {
        name: {
            "dtype": "F32",
            "shape": shapes[name],
            "data_offsets": [end - _size(shapes[name]), end],
        }
        for name, end in zip(names, ends, strict=True)
    }
    header = json.dumps({"__metadata__": {"format": "pt"}, **entries}).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for group in groups:
            shards = {name: Shard.of(torch.empty(shape)) for name, shape in group.items()}
            source.read(shards)
            for name in group:
                file.write(shards.pop(name).local.numpy().data)
