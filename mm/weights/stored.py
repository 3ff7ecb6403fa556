"""A file's tensors with their scales, dense or as they are quantised."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mm.common.errors import UserError
from mm.common.memo import settled_stamp
from mm.weights.finite import not_finite, require_finite
from mm.weights.headers import Entry, read_header
from mm.weights.quantization import FP8, FP8_E5M2, INT8, Format, format_named

FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_ROW_SCALED = {"F8_E4M3": FP8, "F8_E5M2": FP8_E5M2, "I8": INT8}
_TYPES = FLOATS | {kind: format.values for kind, format in _ROW_SCALED.items()}
_COMFY_FORMATS = {"float8_e4m3fn", "float8_e5m2", "int8_tensorwise"}
# Scales of inputs only serve products in fp8, and ours are in the run's precision.
_COMPANION = re.compile(
    r"(^|\.)(scale_weight|weight_scale|scale_input|input_scale|comfy_quant|scaled_fp8)$"
)
_ADAPTER = re.compile(r"[._](lora[._](A|B|up|down)|lora_linear_layer|lokr_w1|hada_w1)")
_MAX_NESTING = 32  # of JSON in the metadata
_BLOCK_NUMBER = re.compile(r"\.\d+\.")
_TABLE = re.compile("embed|embd|shared|relative_attention|rel_b")  # whose values may well be large
# The mean magnitude of a layer's weights. T5's are unusually large, and reach 1.5. Stretched over
# fp8's range for a scale to undo, they are typically 30.
_MAX_PLAIN_MAGNITUDE = 8
_SAMPLED_VALUES = 1 << 14


class StoredTensor(NamedTuple):
    name: str
    entry: Entry
    scale: Entry | None = None  # one number, or one for each row

    @property
    def format(self) -> Format | None:
        """None unless it is a matrix of quantised rows."""
        kind = self.entry.kind
        shape = self.entry.shape
        if kind in FLOATS or len(shape) != 2 or not self._has_rows:
            return None
        return _ROW_SCALED.get(kind) or format_named(kind)

    @property
    def _has_rows(self) -> bool:
        """Whether no block of values spans two rows."""
        if self.entry.kind in _TYPES:
            return bool(self.entry.shape)
        blocks: Any = format_named(self.entry.kind)
        return math.prod(self.entry.shape[1:]) % blocks.values == 0

    def _bytes(self, rows: range) -> Tensor:
        size = self.entry.size // self.entry.shape[0]
        return self.entry.read(rows.start * size, len(rows) * size).view(len(rows), size)

    def _scales(self, rows: range) -> Tensor:
        if not self.scale:
            return torch.ones(1, 1)
        scales = self.scale.read().view(FLOATS[self.scale.kind]).float().view(-1, 1)
        return scales if len(scales) == 1 else scales[rows.start : rows.stop]

    def packed(self, rows: range) -> Tensor:
        if format := _ROW_SCALED.get(self.entry.kind):
            packed = format.join(self._bytes(rows).view(format.values), self._scales(rows))
        else:
            packed = self._bytes(rows).view(torch.int8)
        if not (format or format_named(self.entry.kind)).is_finite(packed):
            raise not_finite(self.name, self.entry.path)
        return packed

    def dense(self, rows: range) -> Tensor:
        """[rows, everything else]."""
        kind = self.entry.kind
        by_row = self._has_rows
        data = self._bytes(rows) if by_row else self.entry.read()[None]
        if kind in _TYPES:
            values = data.view(_TYPES[kind])
        else:
            values = format_named(kind).unpack(data.view(torch.int8), torch.float32)
        if not by_row:
            values = values.view((*self.entry.shape, 1)[0], -1)[rows.start : rows.stop]
        if self.scale:
            values = values.float() * self._scales(rows)
        return require_finite(values, self.name, self.entry.path)


class StoredFile:
    """One file, or the shards of one model."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.path = paths[0] if len(paths) == 1 else paths[0].parent
        self.entries = dict[str, Entry]()
        self.metadata = dict[str, Any]()
        for header in map(read_header, paths):
            self.entries |= header.entries
            self.metadata |= header.metadata
        if any(map(_ADAPTER.search, self.entries)):
            raise UserError(
                f"{self.path} is a LoRA, and not a whole model. Give it to --lora or "
                "lora.from_pretrained."
            )
        if any("quant_state.bitsandbytes" in name for name in self.entries):
            raise self._unreadable("bitsandbytes' format")
        layers = self.json_metadata("_quantization_metadata").get("layers")
        self._declared: Mapping[str, Any] = layers if isinstance(layers, dict) else {}
        self.names = {name for name in self.entries if not _COMPANION.search(name)}
        self._scaled_layers = {
            _BLOCK_NUMBER.sub(".", name.rpartition(".")[0], count=1)
            for name in self.entries
            if name.endswith((".weight_scale", ".scale_weight"))
        }

    def json_metadata(self, key: str) -> dict[str, Any]:
        return self._object(self.metadata.get(key, "{}"), key)

    def _object(self, text: Any, name: str) -> dict[str, Any]:
        try:
            value = {**json.loads(text)}
        except (ValueError, TypeError, RecursionError):
            raise UserError(f"{self.path}: its {name} is not a JSON object.") from None
        if _is_too_deep(value):
            raise UserError(f"{self.path}: its {name} is nested over {_MAX_NESTING} deep.")
        return value

    def _unreadable(self, format: str) -> UserError:
        return UserError(
            f"{self.path} is quantised as {format:.100}, which mm cannot read. Use a bf16, fp16, "
            "fp8 or scaled fp8 file, or a GGUF one such as Q8_0 or Q4_K."
        )

    def tensor(self, name: str) -> StoredTensor:
        """Refuses a format that would be misread."""
        entry = self.entries[name]
        layer = name.removesuffix(".weight")
        scales = (self.entries.get(f"{layer}.{end}") for end in ("weight_scale", "scale_weight"))
        scale = next(filter(None, scales), None)
        declared = self._declared_format(layer)
        if declared and declared not in _COMFY_FORMATS:
            raise self._unreadable(declared)
        if entry.kind == "I8" and not (scale and declared == "int8_tensorwise"):
            raise self._unreadable("an unnamed int8 format")
        if entry.kind not in _TYPES:
            try:
                format_named(entry.kind)
            except KeyError:
                raise self._unreadable(entry.kind) from None
        if scale:
            rows = entry.shape[:1]
            fits = math.prod(scale.shape) == 1 or scale.shape in (rows, (*rows, 1))
            if not (fits and scale.kind in FLOATS and entry.kind in _TYPES):
                raise self._unreadable(f"{entry.kind} with {scale.kind} scales {list(scale.shape)}")
        elif entry.kind in _ROW_SCALED and (declared or self._needs_scale(name)):
            raise UserError(
                f"{self.path} lacks the scale of {name}, which is scaled fp8. Use a file that "
                "holds its scales as weight_scale or scale_weight, or a plain fp8 or bf16 one."
            )
        return StoredTensor(name, entry, scale)

    def _needs_scale(self, name: str) -> bool:
        """Plain fp8 files have no scales, and store the weights themselves."""
        entry = self.entries[name]
        layer = name.removesuffix(".weight")
        if layer == name or len(entry.shape) < 2:
            return False
        if any(f"{layer}.{end}" in self.entries for end in ("input_scale", "scale_input")):
            return True
        if _BLOCK_NUMBER.sub(".", layer, count=1) in self._scaled_layers:  # in another block
            return True
        if _TABLE.search(layer):
            return False
        sample = entry.read(size=min(entry.size, _SAMPLED_VALUES)).view(_TYPES[entry.kind])
        return bool(sample.float().abs().mean() > _MAX_PLAIN_MAGNITUDE)

    def _declared_format(self, layer: str) -> str:
        """ComfyUI states it in the metadata, with or without a prefix, or beside the weight."""
        parts = layer.split(".")
        endings = (".".join(parts[start:]) for start in range(len(parts)))
        stated = next(filter(None, map(self._declared.get, endings)), None)
        if not stated and (beside := self.entries.get(f"{layer}.comfy_quant")):
            stated = self._object(beside.read().numpy().tobytes(), f"{layer}.comfy_quant")
        if not isinstance(stated, dict):
            return str(stated or "")
        options = stated["params"] | stated if isinstance(stated.get("params"), dict) else stated
        return f"{stated.get('format')}{' with convrot' if options.get('convrot') else ''}"


def _is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(_MAX_NESTING):
        containers = (item for item in level if isinstance(item, dict | list))
        level = [
            child
            for item in containers
            for child in (item.values() if isinstance(item, dict) else item)
        ]
    return any(isinstance(item, dict | list) for item in level)


def open_stored(paths: Sequence[Path]) -> StoredFile:
    """Each version of a file has its header read once."""
    return _opened(tuple(paths), tuple(settled_stamp(str(path)) for path in paths))


@lru_cache(16)
def _opened(paths: tuple[Path, ...], stamps: tuple[int, ...]) -> StoredFile:
    return StoredFile(paths)
