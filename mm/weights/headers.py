"""Where each tensor lies in a safetensors or GGUF file, and what a file that is neither holds."""

import json
import math
import struct
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mm.common.errors import UserError, first_line
from mm.common.files import MIB

_MAX_HEADER = 100 * MIB  # safetensors' own limit
_MAX_DIMENSIONS = 8
_MAX_NAME = 1000  # characters
_MAX_GGUF_ENTRIES = 100_000  # tensors, and keys of metadata
_MAX_GGUF_WORDS = 2_000_000  # in all lists. The largest vocabularies with their merges have 800,000
PICKLE = (
    "a pickle, as torch.save writes. Those can run code as they load, so mm does not read them. "
    "Use the .safetensors or .gguf version"
)
_OTHER_STARTS = {
    b"PK\x03\x04": PICKLE,
    b"version https://git-lfs": "a Git LFS pointer, and not the weights. Run `git lfs pull`",
    b"<": "a web page, and not the weights. Download it again from the file's own link",
}


class Entry(NamedTuple):
    path: Path
    start: int
    size: int  # in bytes
    kind: str  # as its file names it: BF16, F8_E4M3, Q4_K
    shape: tuple[int, ...]

    def read(self, skip: int = 0, size: int | None = None) -> Tensor:
        """Its bytes. The file is not mapped, so none of its pages stay with the process."""
        data = torch.empty(self.size if size is None else size, dtype=torch.uint8, device="cpu")
        try:
            with self.path.open("rb") as file:
                file.seek(self.start + skip)
                if file.readinto(data.numpy().data) < len(data):
                    raise _cut_off(self.path)
        except OSError as error:
            raise UserError(f"Cannot read {self.path}: {first_line(error)}.") from None
        return data


class Header(NamedTuple):
    entries: dict[str, Entry]
    metadata: dict[str, Any]


def read_header(path: Path) -> Header:
    """The content decides the format, whatever the suffix."""
    try:
        with path.open("rb") as file:
            start = file.read(64)
            size = path.stat().st_size
            if start.startswith(b"GGUF"):
                header = _Gguf(path, file, size).header()
            elif start[8:9] == b"{" and int.from_bytes(start[:8], "little") <= _MAX_HEADER:
                header = _safetensors(path, file)
            else:
                raise _something_else(path, start)
        if any(len(name) > _MAX_NAME for name in header.entries):
            raise ValueError(f"a tensor's name has over {_MAX_NAME:,} characters")
        if (end := max((e.start + e.size for e in header.entries.values()), default=0)) > size:
            raise _cut_off(path, f" It has {size:,} of {end:,} bytes.")
        if not start.startswith(b"GGUF"):
            with safe_open(path, "np"):  # which checks that types, shapes and places agree
                return header
        return header
    except UserError:
        raise
    except OSError as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}.") from None
    except (SafetensorError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(
            f"{path} has a damaged header: {first_line(error)}. Download it again."
        ) from None


def _cut_off(path: Path, detail: str = "") -> UserError:
    return UserError(f"{path} is cut off, as by an unfinished download.{detail} Download it again.")


def _something_else(path: Path, start: bytes) -> UserError:
    if len(start) <= 8:
        return _cut_off(path)
    known = (what for mark, what in _OTHER_STARTS.items() if start.lstrip().startswith(mark))
    other = PICKLE if start[0] == 0x80 and start[1] <= 5 else "not a safetensors or GGUF file"
    return UserError(f"{path} is {next(known, other)}.")


def _safetensors(path: Path, file: BinaryIO) -> Header:
    file.seek(0)
    length = int.from_bytes(file.read(8), "little")
    if len(text := file.read(length)) < length:
        raise _cut_off(path)
    try:
        listed = json.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    metadata = listed.pop("__metadata__", None) or {}
    entries = {}
    for name, entry in listed.items():
        begin, end = entry["data_offsets"]
        place = (8 + length + begin, end - begin)
        entries[name] = Entry(path, *place, entry["dtype"], tuple(entry["shape"]))
    return Header(entries, metadata)


def _is_size(value: object) -> bool:
    return type(value) is int and value >= 0


class _Gguf:
    """gguf's own reader takes 13 s and 670 MiB over UMT5's vocabulary, and does not return from a
    false count. This one skips long lists, and checks each count against the file and a limit."""

    def __init__(self, path: Path, file: BinaryIO, size: int) -> None:
        import gguf

        self.path = path
        self.file = file
        self.size = size
        self.gguf = gguf
        self.words = 0
        self.codes = {
            kind: np.dtype(scalar).char
            for kind, scalar in gguf.GGUFReader.gguf_scalar_to_np.items()
        }

    def header(self) -> Header:
        self.file.seek(4)
        if (version := self.number("I")) not in (2, 3):
            raise ValueError(f"GGUF version {version} is unknown")
        tensors, fields = self.count(), self.count()
        if max(tensors, fields) > _MAX_GGUF_ENTRIES:
            raise ValueError(f"it claims {tensors:,} tensors and {fields:,} keys")
        metadata = {self.text(): self.value(self.number("I")) for _ in range(fields)}
        listed = [
            (self.text(), self.shape(), self.number("I"), self.number("Q")) for _ in range(tensors)
        ]
        alignment = metadata.get("general.alignment", self.gguf.GGUF_DEFAULT_ALIGNMENT)
        if not (_is_size(alignment) and alignment):
            raise ValueError(f"its alignment is {alignment!r}")
        start = -(-self.file.tell() // alignment) * alignment
        entries = dict[str, Entry]()
        for name, stored, number, offset in listed:
            if name in entries:
                raise ValueError(f"it lists {name} twice")
            if offset % alignment:
                raise ValueError(f"{name} does not start at a multiple of {alignment} bytes")
            kind = self.gguf.GGMLQuantizationType(number)
            values, size = self.gguf.GGML_QUANT_SIZES[kind]
            # ComfyUI-GGUF reshapes a tensor whose rows do not fill whole blocks.
            shape = tuple(metadata.get(f"comfy.gguf.orig_shape.{name}") or stored)
            count = math.prod(stored)
            if not all(map(_is_size, shape)) or count % values or count != math.prod(shape):
                raise ValueError(f"{name} cannot have the shape {list(shape[:_MAX_DIMENSIONS])}")
            entries[name] = Entry(
                self.path, start + offset, count // values * size, kind.name, shape
            )
        filled = (name for name, entry in entries.items() if entry.size)
        for first, second in pairwise(sorted(filled, key=lambda name: entries[name].start)):
            if entries[first].start + entries[first].size > entries[second].start:
                raise ValueError(f"{first} and {second} overlap")
        return Header(entries, metadata)

    def number(self, code: str) -> Any:
        if len(data := self.file.read(struct.calcsize(code))) < struct.calcsize(code):
            raise _cut_off(self.path)
        return struct.unpack(code, data)[0]

    def count(self) -> int:
        if (count := self.number("Q")) > self.size - self.file.tell():
            raise _cut_off(self.path)
        return count

    def text(self) -> str:
        if (length := self.count()) > _MAX_HEADER - self.file.tell():
            raise ValueError(f"it is longer than {_MAX_HEADER // MIB} MiB")
        return self.file.read(length).decode(errors="replace")

    def shape(self) -> tuple[int, ...]:
        if (dimensions := self.number("I")) > _MAX_DIMENSIONS:
            raise ValueError(f"a tensor has {dimensions} dimensions")
        return tuple(self.number("Q") for _ in range(dimensions))[::-1]

    def value(self, kind: int) -> Any:
        kinds = self.gguf.GGUFValueType
        if kind == kinds.STRING:
            return self.text()
        if kind != kinds.ARRAY:
            return self.number(self.codes[kind])
        item, count = self.number("I"), self.count()
        if item == kinds.ARRAY:
            raise ValueError("its metadata has lists inside a list")
        if item == kinds.STRING:
            self.words += count
            if self.words > _MAX_GGUF_WORDS:
                raise ValueError(f"its lists claim over {_MAX_GGUF_WORDS:,} words")
            for _ in range(count):
                self.file.seek(self.count(), 1)
        elif count <= _MAX_DIMENSIONS:
            return [self.number(self.codes[item]) for _ in range(count)]
        else:
            self.file.seek(count * struct.calcsize(self.codes[item]), 1)
        return None
