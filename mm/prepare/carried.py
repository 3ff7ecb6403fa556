"""The other columns of a source's manifest, as the cells that its clips get in clips.csv."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from mm.config.datasets import DatasetConfig
from mm.data.sources import cells
from mm.data.sources.columns import KEPT_MASK, Columns, is_white_kept, plain
from mm.data.sources.spans import is_blank
from mm.prepare.rows import COLUMNS, Column, numbered

_NUMBER = re.compile(r"-?(?:0|[1-9]\d{0,10})(?:\.\d+)?", re.A)  # a spreadsheet keeps its value


class Carrier:
    def __init__(self, dataset: DatasetConfig) -> None:
        self._dataset = dataset
        self._layout = lru_cache(maxsize=64)(self._lay_out)

    def _lay_out(self, names: tuple[str, ...]) -> tuple[Columns, dict[int, Column]]:
        """A heading that training would take for the clip's own gets `source_` in front."""
        source = Columns(names, self._dataset)
        training = Columns(names, DatasetConfig(path=self._dataset.path))
        conditions = {index for indices in source.conditions.values() for index in indices}
        renamed = set(training.used) - conditions
        replaced = {*source.paths, *source.captions, *source.held_out[:1], *source.audio_begins}
        reserved = {plain(name) for name, _ in COLUMNS}
        headings = {
            index: f"source_{name}" if index in renamed or plain(name) in reserved else name
            for index, name in enumerate(" ".join(_text(name).split()) for name in names)
            if index not in replaced
        }
        columns = numbered(map(cells.guarded, headings.values()))
        return source, dict(zip(headings, columns, strict=True))

    def marks_held_out(self, names: Sequence[str]) -> bool:
        return bool(self._layout(tuple(names))[0].held_out)

    def cells(
        self, names: Sequence[str], values: Sequence[Any], files: Mapping[str, str]
    ) -> dict[Column, str]:
        """`files` has a cell of paths from the dataset for each kind that the row names."""
        source, columns = self._layout(tuple(names))
        replaced = {index for kind in files for index in source.conditions.get(kind, ())}
        headings = {kind: f"{kind}_path" for kind in files}
        masks = [i for i in source.conditions.get("mask", ()) if not is_blank(values[i])]
        if masks and is_white_kept(names[masks[0]]):  # The heading tells what white means.
            headings["mask"] = KEPT_MASK
        found = {(headings[kind], 0): path for kind, path in files.items()}
        for index, column in columns.items():
            if index not in replaced and (text := _text(values[index])):
                found[column] = text if _NUMBER.fullmatch(text) else cells.guarded(text)
        return found


def _text(value: Any) -> str:
    """As it will be read back from the cell."""
    if isinstance(value, list | dict | bool | bytes):
        value = json.dumps(value, ensure_ascii=False, default=_as_json)
    text = "" if value is None else str(value)
    text = text.replace("\0", "").replace("\r\n", "\n").replace("\r", "\n")
    return text.encode(errors="replace").decode().strip()


def _as_json(value: Any) -> str:
    return "embedded data" if isinstance(value, bytes) else str(value)
